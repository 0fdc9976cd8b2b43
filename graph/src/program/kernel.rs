//! The work that back ends do, on views of planned memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Call, Fused, Instr, Repeat};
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
    /// In a [`Repeat`], the round's slice of the cursor with this number.
    Cursor(usize),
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

impl View {
    /// The greatest power of two that its first element is sure to lie at a multiple of, from the start
    /// of a buffer.
    pub fn alignment(&self) -> usize {
        let moves = if let Storage::Cursor(_) = self.storage { self.dtype.size() } else { 0 };
        1 << (self.offset | moves | 1 << (usize::BITS - 1)).trailing_zeros()
    }

    /// The bytes of its storage from its first element to its last, for this `shape`.
    pub fn span(&self, shape: &[usize]) -> Range<usize> {
        let axes = shape.iter().zip(&self.strides);
        let last = axes.fold(0, |last: usize, (len, by)| {
            last.saturating_add(len.saturating_sub(1).saturating_mul(*by))
        });
        let elements = if shape.contains(&0) { 0 } else { last.saturating_add(1) };
        self.offset..self.offset.saturating_add(elements.saturating_mul(self.dtype.size()))
    }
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
    /// The *lanes* of a loop, which may run side by side: none uses what another writes.
    Repeat(Vec<Repeat>),
}

impl From<Call> for Kernel {
    fn from(call: Call) -> Self {
        Self::Call(Box::new(call))
    }
}

impl Kernel {
    /// The dtype of each of its values.
    pub fn dtypes(&self) -> Vec<DType> {
        match self {
            Self::Fused(fused) => fused.values.iter().map(|value| value.dtype).collect(),
            Self::Call(call) => {
                let operands = call.inputs.iter().chain(call.outputs.iter().flatten());
                operands.map(|operand| operand.view.dtype).collect()
            }
            Self::Repeat(lanes) => {
                lanes.iter().flat_map(|lane| &lane.kernels).flat_map(Self::dtypes).collect()
            }
        }
    }

    /// How many [cursors](Storage::Cursor) it needs.
    pub fn cursor_count(&self) -> usize {
        if let Self::Repeat(lanes) = self {
            lanes.last().map_or(0, Repeat::cursor_count)
        } else {
            0
        }
    }

    /// How many kernels that are no loops it runs at most, one after another.
    pub fn launches(&self) -> usize {
        let Self::Repeat(lanes) = self else { return 1 };
        let round =
            |lane: &Repeat| lane.kernels.iter().map(Self::launches).fold(0, usize::saturating_add);
        lanes.iter().map(|lane| round(lane).saturating_mul(lane.rounds)).max().unwrap_or(0)
    }

    /// Calls `visit` with each view, its shape and whether it is written. Unless it is a loop, those
    /// that are not come first.
    pub fn visit(&mut self, visit: &mut dyn FnMut(&mut View, &[usize], bool)) {
        match self {
            Self::Fused(fused) => {
                fused.visit_loads(visit);
                fused.visit_stores(visit);
            }
            Self::Repeat(lanes) => lanes.iter_mut().for_each(|lane| lane.visit(visit)),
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
