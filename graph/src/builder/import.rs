//! What an importer builds a graph with.

use std::sync::Arc;

use super::{Axis, Graph, Tensor};
use crate::imported::Imported;
use crate::length::Length;
use crate::model::Action;
use crate::op::{Constant, Input};
use crate::{
    Array, DType, Devices, GraphError, ImportedOp, Mode, SourceOpId, Stored, UNNAMED, bind,
};

#[doc(hidden)]
impl Graph {
    /// An input of any dtype. If it `decides` a shape, each new value of it compiles once.
    #[track_caller]
    pub fn input_of<'g>(
        &'g self,
        dtype: DType,
        name: &str,
        axes: &[Axis<'g>],
        decides: bool,
    ) -> Tensor<'g> {
        let input = self.build(name, |op| {
            op.op(Input { name: op.name.clone(), start: Vec::new() }, &[], dtype, axes)
        });
        self.state.borrow_mut().model.deciding.extend(input.id.filter(|_| decides));
        input
    }

    /// A constant of any dtype.
    #[track_caller]
    pub fn constant_of<'g>(
        &'g self,
        name: &str,
        value: Arc<Array>,
        axes: &[Axis<'g>],
    ) -> Tensor<'g> {
        let dtype = value.dtype();
        self.build(name, |op| op.op(Constant { value }, &[], dtype, axes))
    }

    /// A first value for [`variable_from`](Self::variable_from). `value` must have as many bytes as
    /// the type.
    #[track_caller]
    pub fn stored<'g>(
        &'g self,
        name: &str,
        value: Stored,
        dtype: DType,
        axes: &[Axis<'g>],
    ) -> Tensor<'g> {
        self.build(name, |op| op.push(Action::Stored(value), &[], dtype, axes))
    }

    /// The value at `position`, called `value`, of the op called `name`. It has no axes until
    /// [`infer_shapes`](Self::infer_shapes) or [`Tensor::declare`] gives it some.
    ///
    /// Only [`Mode::Train`] needs the `training` operands, which the op gets last. Updates among
    /// them are applied instead. Of several such updates of one variable, the last counts.
    #[track_caller]
    pub fn imported<'g>(
        &'g self,
        name: &str,
        op: &Arc<dyn ImportedOp>,
        [operands, training]: [&[Tensor<'g>]; 2],
        (position, value): (usize, &str),
    ) -> Tensor<'g> {
        let value = self.state.borrow().scope.qualify(value);
        let mode = self.state.borrow().scope.mode;
        let training = if mode == Some(Mode::Eval) { &[] } else { training };
        let imported = Imported {
            op: op.clone(),
            unnamed: self.axis(UNNAMED, 1).id,
            position,
            name: value,
            is_pinned: false,
            mode,
            training_operands: if mode.is_some() { 0 } else { training.len() },
        };
        let operands = [operands, training].concat();
        let value =
            self.build(name, |op| op.push(Action::Imported(imported), &operands, DType::F32, &[]));
        // Its name says where it is in its file. No line of Rust made it.
        value.id.inspect(|id| self.state.borrow_mut().model.source_ops[id.index()].location = None);
        value
    }

    /// Notes that the model's file stores the variable `copy` only as `original`.
    pub fn note_separated(&self, copy: Tensor<'_>, original: Tensor<'_>) {
        let names = [copy.name(), original.name()];
        self.state.borrow_mut().separated.push(names);
    }

    /// The names of each such pair.
    pub fn separated(&self) -> Vec<[String; 2]> {
        self.state.borrow().separated.clone()
    }

    /// Gives the imported `values` their types, by trying some lengths for the open axes. It fails
    /// only if nothing is open, for then no call could succeed.
    pub fn infer_shapes(&self, values: &[Tensor<'_>]) -> Result<(), GraphError> {
        self.check()?;
        let values: Vec<_> = values.iter().filter_map(|value| value.id).collect();
        bind::infer_shapes(&mut self.state.borrow_mut().model, &values)
    }
}

#[doc(hidden)]
impl<'g> Tensor<'g> {
    /// Gives an imported value the type that its file declares. An axis that is `None` has a length
    /// that only binding can tell.
    pub fn declare(self, dtype: DType, axes: &[Option<Axis<'g>>]) {
        let model = &mut self.graph.state.borrow_mut().model;
        let is_imported = |id: &SourceOpId| model.entry(*id).is_imported();
        if let Some(id) = self.id.filter(is_imported) {
            let axis = |(position, axis): (usize, &Option<Axis<'g>>)| match axis {
                Some(axis) => (Some(axis.id), Length::Product(vec![axis.id])),
                None => (None, Length::Of { op: id, position }),
            };
            let axes = axes.iter().enumerate().map(axis).collect();
            model.retype(id, dtype, axes);
        }
    }

    /// Splits this one op, input or variable along its axis at `position` over all of `devices`.
    #[track_caller]
    pub fn shard(self, devices: Devices, position: usize) -> Self {
        let (Some(id), Some(axis)) = (self.id, self.axes().get(position).copied()) else {
            let problem = format!("{:?} is {self}, which has no axis {position}", self.name());
            return self.graph.refuse("shard", problem);
        };
        let devices = devices.parallel(axis);
        if let Err(problem) = devices.check() {
            return self.graph.refuse("shard", problem);
        }
        let model = &mut self.graph.state.borrow_mut().model;
        model.source_ops[id.index()].hint.devices = Some(Arc::new(devices));
        if let Action::Imported(imported) = &mut model.entries[id.index()].action {
            imported.is_pinned = true;
        }
        self
    }
}
