//! Work that a back end hands to its own fused kernels.

use hetr_graph::program::{Epilogue, Fused, FusionKind, Instr, Store, Value, View};
use hetr_graph::{Binary, Elementwise, Reduction, Scalar};

use crate::problem::MatMul;

/// The values that compute what is stored to `to`, from the first of them, which loads `from`.
pub fn epilogue(from: &View, work: &Epilogue, to: &View) -> Vec<Value> {
    let Epilogue { bias, residual, activation, floor, ceiling } = work;
    let (mut values, wide) = (Vec::new(), from.dtype.widened());
    let mut push = |dtype, instr| {
        values.push(Value { dtype, instr });
        values.len() - 1
    };
    let mut last = push(from.dtype, Instr::Load(from.clone()));
    if *work != Epilogue::default() {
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

/// The map that writes `from` to `to`, which may be the same, with `work` applied, unless that would
/// change nothing.
pub fn finishing(shape: &[usize], from: &View, work: &Epilogue, to: &View) -> Option<Fused> {
    (from != to || *work != Epilogue::default()).then(|| {
        let values = epilogue(from, work, to);
        let stores = vec![Store { value: values.len() - 1, view: to.clone() }];
        Fused { shape: shape.into(), kind: FusionKind::Map, values, stores }
    })
}

/// The sum over the first axis of `all`, which is `[parts, shape..]`.
pub fn sum_of_parts(parts: usize, shape: &[usize], all: View, total: &View) -> Fused {
    let view = View { strides: [&[0], &total.strides[..]].concat(), ..total.clone() };
    let instrs = [Instr::Load(all), Instr::Reduce(Reduction::Sum, 0)];
    Fused {
        shape: [&[parts], shape].concat(),
        kind: FusionKind::Reduce { axes: vec![0] },
        values: instrs.map(|instr| Value { dtype: total.dtype, instr }).into(),
        stores: vec![Store { value: 1, view }],
    }
}

/// The matmul as a sum over the axes `[batch.., m, n, k]`.
pub fn matmul(MatMul { batch, m, n, k, lhs, rhs, out }: &MatMul) -> Fused {
    let at = batch.len();
    let spread = |view: &View, axes: [usize; 2]| {
        let mut strides = [&view.strides[..at], &[0; 3]].concat();
        [strides[at + axes[0]], strides[at + axes[1]]] = [view.strides[at], view.strides[at + 1]];
        View { strides, ..view.clone() }
    };
    let loads = [spread(lhs, [0, 2]), spread(rhs, [2, 1])];
    let loads = loads.map(|view| Value { dtype: view.dtype, instr: Instr::Load(view) });
    let work = [
        Instr::Apply(Elementwise::Cast, vec![0]),
        Instr::Apply(Elementwise::Cast, vec![1]),
        Instr::Apply(Elementwise::Binary(Binary::Mul), vec![2, 3]),
        Instr::Reduce(Reduction::Sum, 4),
    ];
    Fused {
        shape: [batch, &[*m, *n, *k][..]].concat(),
        kind: FusionKind::Reduce { axes: vec![at + 2] },
        values: loads
            .into_iter()
            .chain(work.map(|instr| Value { dtype: out.dtype, instr }))
            .collect(),
        stores: vec![Store { value: 5, view: spread(out, [0, 1]) }],
    }
}
