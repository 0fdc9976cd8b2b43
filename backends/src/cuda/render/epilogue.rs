//! An [`Epilogue`], as a fused kernel of its own or as the end of one that multiplies.

use hetr_graph::program::{Epilogue, Fused, FusionKind, Instr, Store, Value, View};
use hetr_graph::{Binary, DType, Elementwise, Scalar};

use super::Renderer;
use super::function::{Function, emit};
use super::scalar::{apply, literal};

/// The values that compute what is stored to `to`, from the first of them, which loads `from`.
fn values(from: &View, epilogue: &Epilogue, to: &View) -> Vec<Value> {
    let Epilogue { bias, residual, activation, floor, ceiling } = epilogue;
    let (mut values, wide) = (Vec::new(), from.dtype.widened());
    let mut push = |dtype, instr| {
        values.push(Value { dtype, instr });
        values.len() - 1
    };
    let mut last = push(from.dtype, Instr::Load(from.clone()));
    if *epilogue != Epilogue::default() {
        last = push(wide, Instr::Apply(Elementwise::Cast, vec![last]));
    }
    for term in bias.iter().chain(residual) {
        let strides =
            [&vec![0; to.strides.len() - term.shape.len()], &term.view.strides[..]].concat();
        let load = push(term.view.dtype, Instr::Load(View { strides, ..term.view.clone() }));
        let term = push(wide, Instr::Apply(Elementwise::Cast, vec![load]));
        last = push(wide, Instr::Apply(Elementwise::Binary(Binary::Add), vec![last, term]));
    }
    if let Some(function) = activation {
        last = push(wide, Instr::Apply(Elementwise::Unary(*function), vec![last]));
    }
    for (bound, function) in [(floor, Binary::Max), (ceiling, Binary::Min)] {
        let Some(bound) = bound else { continue };
        let bound = push(wide, Instr::Constant(Scalar::Float(*bound)));
        last = push(wide, Instr::Apply(Elementwise::Binary(function), vec![last, bound]));
    }
    push(to.dtype, Instr::Apply(Elementwise::Cast, vec![last]));
    values
}

impl Renderer<'_> {
    /// Writes `from` to `to`, which may be the same, with the epilogue applied.
    pub(super) fn finish(&mut self, shape: &[usize], from: &View, epilogue: &Epilogue, to: &View) {
        if from != to || *epilogue != Epilogue::default() {
            let values = values(from, epilogue, to);
            let stores = vec![Store { value: values.len() - 1, view: to.clone() }];
            self.fused(&Fused { shape: shape.into(), kind: FusionKind::Map, values, stores });
        }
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
        let values = values(&View { dtype, ..to.clone() }, epilogue, to);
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
