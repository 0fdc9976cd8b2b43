//! An [`Epilogue`], as a fused kernel of its own or as the end of one that multiplies.

use hetr_graph::DType;
use hetr_graph::program::{Epilogue, Instr, Value, View};

use super::Renderer;
use super::function::{Function, emit};
use super::scalar::{apply, literal};
use crate::codegen::rewrite;

impl Renderer<'_> {
    /// Writes `from` to `to`, which may be the same, with the epilogue applied.
    pub(super) fn finish(&mut self, shape: &[usize], from: &View, epilogue: &Epilogue, to: &View) {
        rewrite::finishing(shape, from, epilogue, to).iter().for_each(|map| self.fused(map));
    }
}

impl Function {
    /// Stores `sum`, an expression of `dtype`, to an element of `to` with the epilogue applied.
    /// `element` names that element of any view with the axes of `to`.
    pub fn store(
        &mut self,
        (sum, dtype): (&str, DType),
        epilogue: &Epilogue,
        to: &View,
        element: impl Fn(&mut Self, &View) -> String,
    ) {
        let values = rewrite::epilogue(&View { dtype, ..to.clone() }, epilogue, to);
        for (at, Value { dtype, instr }) in values.iter().enumerate() {
            let expression = match instr {
                _ if at == 0 => sum.into(),
                Instr::Load(view) => element(self, view),
                Instr::Constant(value) => literal(*dtype, *value),
                Instr::Apply(function, operands) => {
                    let names =
                        Vec::from_iter(operands.iter().map(|operand| format!("e{operand}")));
                    apply(*function, values[operands[0]].dtype, &names, *dtype)
                }
                other => unreachable!("no epilogue has {other:?}"),
            };
            emit!(self, "const {dtype} e{at} = {expression};");
        }
        emit!(self, "{} = e{};", element(self, to), values.len() - 1);
    }
}
