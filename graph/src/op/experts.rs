//! A mixture of experts, each of which is a gated MLP.

use std::f64::consts::FRAC_1_SQRT_2;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::quantized::check_blocks;
use super::{Applied, Composite, Factors, Op, Rules, Signature, Unary, ensure};
use crate::{BlockFormat, DType, Reduction, Tensor, Type, Val, autodiff, contract};

/// The function between the matmuls of an MLP, by the names that Transformers gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Activation {
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Gelu,
    Relu,
    #[serde(alias = "swish")]
    Silu,
}

impl Activation {
    /// Its value for each element of `x`.
    pub fn apply(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            Self::GeluNew => x.gelu(),
            Self::Gelu => x.exact_gelu(),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
        }
    }

    fn of(self, x: Val<'_>) -> Val<'_> {
        match self {
            Self::GeluNew => x.unary(Unary::Gelu),
            Self::Gelu => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0),
            Self::Relu => x.max(0.0),
            Self::Silu => x * x.sigmoid(),
        }
    }
}

/// `(x[token, width], choices[token, choice], shares[token, choice], gate, up, down)` to
/// `[token, width]`: the sum of `share * down(activation(gate(x)) * up(x))` over a token's choices.
///
/// The weights are `[expert, output, input]`, in floats or in blocks. A choice of an expert that is
/// not there adds nothing, which is what lets a device hold only some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    /// What gates.
    pub activation: Activation,
    /// That of each weight that is multiplied as by [`QuantizedMatmul`](super::QuantizedMatmul).
    pub formats: [Option<BlockFormat>; 3],
    /// The number of the first expert.
    pub start: usize,
}

impl Rules for Experts {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x, choices, shares, gate, up, down] = types.exactly()?;
        let has_ranks = [x, choices, shares, types.result].iter().all(|ty| ty.rank() == 2)
            && [gate, up, down].iter().all(|ty| ty.rank() == 3);
        ensure!(has_ranks, "the ranks do not fit");
        let (width, hidden) = (x.dims[1], gate.dims[1]);
        let pairs = [
            (choices.dims[1], shares.dims[1]),
            (hidden, up.dims[1]),
            (width, down.dims[1]),
            (width, types.result.dims[1]),
        ];
        ensure!(pairs.iter().all(|(a, b)| a.len == b.len), "the lengths do not fit");
        let weights = [(gate, width), (up, width), (down, hidden)];
        for ((weight, input), format) in weights.into_iter().zip(self.formats) {
            let is_float = [DType::F32, DType::F16, DType::BF16].contains(&weight.dtype);
            match format {
                Some(format) => check_blocks(format, weight, &x.with_len(1, input.len))?,
                None => {
                    ensure!(is_float && weight.dims[2].len == input.len, "a weight does not fit")
                }
            }
        }
        ensure!(choices.dtype == DType::I64 && x.dtype == DType::F32, "it takes f32 and i64");
        types.same_dtype(&[x, shares])
    }

    fn factors(&self, _: &Signature<'_>) -> Factors {
        let (by_token, by_expert) = (vec![Some(0), None], vec![Some(1), None, None]);
        Factors::new([vec![by_token.clone(); 3], vec![by_expert; 3]].concat(), by_token)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[1], ..*self }.into())
    }

    /// A shard counts as if it had all that are chosen, as far as it has experts.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        let [x, choices, gate] = [0, 1, 3].map(|at| types.operands[at].shape());
        let lengths = [x[0], choices[1].min(gate[0]), x[1], gate[1]];
        lengths.iter().fold(6, |flops: u64, &len| flops.saturating_mul(len as u64))
    }

    fn share_read(&self, types: &Signature<'_>, operand: usize) -> f64 {
        let (choices, experts) = (types.operands[1].elements(), types.operands[3].dims[0].len);
        if operand < 3 { 1.0 } else { (choices as f64 / experts as f64).min(1.0) }
    }
}

impl Composite for Experts {
    /// Every expert computes every token, and those that were not chosen get no share.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let (x, choices, shares) = (operands[0], operands[1], operands[2]);
        let project = |x: Val<'e>, axes: &[u8], at: usize| {
            let (x, weight) = match (self.formats[at], operands[3 + at]) {
                (Some(format), weight) => (x.rounded_by_groups(), weight.dequantized(format)),
                (None, weight) => (x, weight.cast(DType::F32)),
            };
            contract([(x, axes), (weight, b"eoi")], b"teo")
        };
        let hidden = self.activation.of(project(x, b"ti", 0)) * project(x, b"ti", 1);
        let numbers = x.emitter.iota(operands[3].dims()[0]) + self.start;
        let is_chosen = choices.unsqueeze(2).eq(numbers);
        let shares = shares.unsqueeze(2).masked(is_chosen).reduce(Reduction::Sum, &[1]);
        let all = project(hidden, b"tei", 2) * shares.unsqueeze(2);
        let chosen = all.masked(is_chosen.reduce(Reduction::Max, &[1]).unsqueeze(2));
        chosen.reduce(Reduction::Sum, &[1]).reshape_to(&result.dims)
    }
}

impl fmt::Display for Experts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "experts from {}", self.start)
    }
}

impl Tensor<'_> {
    /// [`Experts`], on operands whose axes are in its order.
    #[doc(hidden)]
    #[track_caller]
    pub fn experts(
        self,
        [choices, shares]: [Self; 2],
        weights: [(Self, Option<BlockFormat>); 3],
        activation: Activation,
    ) -> Self {
        let op = Experts { activation, formats: weights.map(|(_, format)| format), start: 0 };
        let operands = [[self, choices, shares], weights.map(|(weight, _)| weight)].concat();
        self.graph().build("experts", |builder| builder.op(op, &operands, DType::F32, &self.axes()))
    }
}
