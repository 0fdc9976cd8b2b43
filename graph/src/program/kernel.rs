//! The work that back ends do, on views of planned memory.

use serde::{Deserialize, Serialize};

use super::{Call, Fused, Instr};
use crate::DType;

/// A block of a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Storage {
    /// Memory for one call, shared by all programs of the device.
    Arena,
    /// An index into [`Program::constants`](super::Program::constants). Never written.
    Constant(usize),
    /// An index into [`Program::variables`](super::Program::variables).
    Variable(usize),
}

/// A strided tensor in memory. The kernel that holds the view gives its shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    /// The block that holds it.
    pub storage: Storage,
    /// Bytes from the start of the block to the first element.
    pub offset: usize,
    /// The type of the elements. A bool is a byte, 0 or 1.
    pub dtype: DType,
    /// Elements between neighbours along each axis. Zero repeats an element, and the stride of an
    /// axis of length one is arbitrary.
    pub strides: Vec<usize>,
}

/// The strides of a dense tensor whose axes lie in memory in `order`, outermost first.
pub fn dense_strides(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Vec<usize> {
    let (mut strides, mut stride) = (vec![0; shape.len()], 1);
    for axis in order.rev() {
        strides[axis] = stride;
        stride *= shape[axis];
    }
    strides
}

/// One piece of work for a back end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kernel {
    Fused(Fused),
    Call(Box<Call>),
}

impl From<Call> for Kernel {
    fn from(call: Call) -> Self {
        Self::Call(Box::new(call))
    }
}

impl Kernel {
    /// Calls `visit` with each view, its shape and whether it is written; first those that are not.
    pub fn visit(&mut self, visit: &mut dyn FnMut(&mut View, &[usize], bool)) {
        match self {
            Self::Fused(fused) => {
                fused.visit_loads(visit);
                fused.visit_stores(visit);
            }
            Self::Call(call) => {
                let Call { inputs, outputs, epilogue, then, .. } = &mut **call;
                let read =
                    inputs.iter_mut().chain(&mut epilogue.bias).chain(&mut epilogue.residual);
                read.for_each(|input| visit(&mut input.view, &input.shape, false));
                then.iter_mut().for_each(|map| map.visit_loads(visit));
                let written = outputs.iter_mut().flatten();
                written.for_each(|output| visit(&mut output.view, &output.shape, true));
                then.iter_mut().for_each(|map| map.visit_stores(visit));
            }
        }
    }
}

impl Fused {
    fn visit_loads(&mut self, visit: &mut dyn FnMut(&mut View, &[usize], bool)) {
        for value in &mut self.values {
            if let Instr::Load(view) = &mut value.instr {
                visit(view, &self.shape, false);
            }
        }
    }

    fn visit_stores(&mut self, visit: &mut dyn FnMut(&mut View, &[usize], bool)) {
        self.stores.iter_mut().for_each(|store| visit(&mut store.view, &self.shape, true));
    }
}

/// An index that a [`CheckIndex`](crate::op::CheckIndex) refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BadIndex {
    /// The [`Call::source`] of the check.
    pub check: usize,
    /// The index.
    pub index: i64,
}
