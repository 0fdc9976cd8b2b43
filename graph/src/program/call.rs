//! The kernel that runs one op whole. The op's own shape rule says whether it is well formed.

use serde::{Deserialize, Serialize};

use super::{Claim, Fused, FusionKind, Instr, Layout, View, dense_strides};
use crate::op::{Canonical, Dot, Signature};
use crate::{DType, Dim, Op, Type, UNNAMED, Unary, ensure};

/// An op that the back end [claims](Claim), in its [canonical](crate::op::Rules::canonical)
/// form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The op.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<Operand>,
    /// One for each of its results. Of several, those that nothing reads are `None`.
    pub outputs: Vec<Option<Operand>>,
    /// What is done to the result before it is stored.
    pub epilogue: Epilogue,
    /// A map that follows, and is all that reads the result. The kernel may apply it to each part of
    /// its sums, and never store those. Its shape is `[rows, channels]`, and each of its
    /// views is dense like the result, or repeats along the rows or along both axes.
    pub then: Option<Fused>,
    /// Whether the second operand, an f32, is rounded to the dtype of the first as it is read.
    pub rounds_weights: bool,
    /// The index of the op that the user wrote, for errors.
    pub source: usize,
}

/// A tensor that a [`Call`] reads or writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand {
    /// Its lengths.
    pub shape: Vec<usize>,
    /// Where it is.
    pub view: View,
}

/// Elementwise work on the result of a [`Call`], in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Epilogue {
    /// Added along the op's [`bias_axes`](crate::op::Rules::bias_axes). It has the dtype of the
    /// result or of the accumulator.
    pub bias: Option<Operand>,
    /// Added too. It has the shape and the strides of the result.
    pub residual: Option<Operand>,
    /// Applied to the sum.
    pub activation: Option<Unary>,
    /// The second operand of a [`Binary::Max`](crate::Binary::Max).
    pub floor: Option<f64>,
    /// The second operand of a [`Binary::Min`](crate::Binary::Min).
    pub ceiling: Option<f64>,
}

impl Operand {
    /// Whether it is row-major without gaps.
    pub fn is_dense(&self) -> bool {
        let Self { shape, view } = self;
        let dense = dense_strides(shape, 0..shape.len());
        shape.contains(&0)
            || (0..shape.len()).all(|axis| shape[axis] == 1 || view.strides[axis] == dense[axis])
    }

    fn ty(&self) -> Type {
        let dims = self.shape.iter().map(|&len| Dim::unlabelled(len));
        Type { dtype: self.view.dtype, dims: dims.collect() }
    }
}

impl Call {
    /// A call with no epilogue.
    pub fn new(op: impl Into<Op>, inputs: Vec<Operand>, outputs: Vec<Option<Operand>>) -> Self {
        let (op, epilogue) = (op.into(), Epilogue::default());
        Self { op, inputs, outputs, epilogue, then: None, rounds_weights: false, source: 0 }
    }

    /// The result of an op that has one.
    pub fn output(&self) -> &Operand {
        self.outputs[0].as_ref().expect("a call writes something")
    }

    /// The second operand of a matmul or a convolution.
    pub fn weights(&self) -> Option<&Operand> {
        self.op.rules().bias_axes().map(|_| &self.inputs[1])
    }

    /// What `rule` says of each result that is written, given the op and the types of that result.
    pub fn for_results<R>(&self, mut rule: impl FnMut(&Op, &Signature<'_>) -> R) -> Vec<R> {
        let mut inputs: Vec<_> = self.inputs.iter().map(Operand::ty).collect();
        if let (true, [first, second, ..]) = (self.rounds_weights, &mut inputs[..]) {
            second.dtype = first.dtype;
        }
        let mut apply = |op: &Op, result| {
            rule(op, &Signature { operands: inputs.iter().collect(), result: &result })
        };
        if !self.op.has_value() {
            return vec![apply(&self.op, Type::unit())];
        }
        let ops = self.op.rules().results();
        let written = self.outputs.iter().enumerate().filter_map(|(at, output)| {
            Some(apply(ops.get(at).unwrap_or(&self.op), output.as_ref()?.ty()))
        });
        written.collect()
    }

    /// Whether the kernel of `claim` can run it.
    pub fn fits(&self, claim: &Claim) -> bool {
        let mut operands = self.inputs.iter().chain(self.outputs.iter().flatten());
        claim.op == self.op.kind()
            && (claim.layout != Layout::Dense || operands.all(Operand::is_dense))
            && (claim.epilogue || self.epilogue == Epilogue::default())
            && (claim.maps || self.then.is_none())
            && (claim.rounds_weights || !self.rounds_weights)
            && self.epilogue.activation.is_none_or(|own| claim.activations.contains(&own))
            && !self.for_results(|op, types| claim.covers(op, types)).contains(&false)
    }

    /// Checks the shapes and dtypes against each other. Whether views fit their storage is left.
    pub fn check(&self) -> Result<(), String> {
        let rules = self.op.rules();
        let results = rules.results();
        ensure!(results.is_empty() || results.contains(&self.op), "it is none of its results");
        let count = results.len().max(usize::from(self.op.has_value()));
        let writes = count == 0 || self.outputs.iter().any(Option::is_some);
        ensure!(self.outputs.len() == count && writes, "it has {count} results");
        let check = |op: &Op, types: &Signature<'_>| {
            op.as_read(types, |types| op.check_rule(types, &[UNNAMED.into()]))?;
            let dtype = rules.indices(types).map_or(DType::I64, |(at, _)| types.operands[at].dtype);
            ensure!(matches!(dtype, DType::I32 | DType::I64), "indices cannot be {dtype}");
            ensure!(is_canonical(op, types), "it is not in its canonical form");
            Ok(())
        };
        self.for_results(check).into_iter().collect::<Result<(), String>>()?;
        let dtypes = || self.inputs.iter().map(|input| input.view.dtype).take(2);
        let can_round = dtypes().eq([DType::BF16, DType::F32]) && rules.bias_axes().is_some();
        ensure!(can_round || !self.rounds_weights, "it has no weights to round");
        self.then.iter().try_for_each(|map| self.check_map(map))?;
        if self.epilogue != Epilogue::default() {
            let axes = rules.bias_axes().ok_or("it cannot have an epilogue")?;
            let (Epilogue { bias, residual, .. }, Operand { shape, view }) =
                (&self.epilogue, self.output());
            let channels = &shape[shape.len() - axes..];
            let fits = |bias: &Operand| {
                bias.shape == channels
                    && [view.dtype, view.dtype.widened()].contains(&bias.view.dtype)
            };
            ensure!(bias.iter().all(fits), "the bias is unlike the channels");
            let is_alike = |term: &Operand| {
                (&term.shape, term.view.dtype, &term.view.strides)
                    == (shape, view.dtype, &view.strides)
            };
            ensure!(residual.iter().all(is_alike), "the residual is unlike the output");
        }
        Ok(())
    }

    /// The shape of a map that [follows](Self::then), if one can.
    pub fn map_shape(&self) -> Option<[usize; 2]> {
        let (axes, output @ Operand { shape, .. }) = (self.op.rules().bias_axes()?, self.output());
        let (rows, channels) = shape.split_at(shape.len() - axes);
        output.is_dense().then(|| [rows, channels].map(|lengths| lengths.iter().product()))
    }

    fn check_map(&self, map: &Fused) -> Result<(), String> {
        let shape @ [_, channels] = self.map_shape().ok_or("no map can follow it")?;
        let result = &self.output().view;
        let fits = |view: &View, may_repeat: bool| {
            let is_result = (view.storage, view.offset) == (result.storage, result.offset);
            let repeats = may_repeat && !is_result && matches!(view.strides[..], [0, 0 | 1]);
            (repeats || view.strides == [channels, 1]) && (!is_result || view.dtype == result.dtype)
        };
        let is_readable = |instr: &Instr| !matches!(instr, Instr::Load(view) if !fits(view, true));
        let is_alike = (&map.kind, &map.shape[..]) == (&FusionKind::Map, &shape[..])
            && map.values.iter().all(|value| is_readable(&value.instr))
            && map.stores.iter().all(|store| fits(&store.view, false));
        ensure!(is_alike, "the map is unlike the output");
        Ok(())
    }
}

/// Kernels find an axis by its position in this form. The op has passed its shape rule.
fn is_canonical(op: &Op, types: &Signature<'_>) -> bool {
    match op {
        Op::Dot(dot) => types.result.rank().checked_sub(2).map(Dot::matmul).as_ref() == Some(dot),
        Op::CheckIndex(_) => types.operands[0].rank() == 1,
        _ => op.rules().canonical(types).is_none_or(|Canonical { op: canonical, shapes }| {
            let own = types.operands.iter().chain([&types.result]).map(|ty| ty.shape());
            canonical == *op && own.eq(shapes)
        }),
    }
}
