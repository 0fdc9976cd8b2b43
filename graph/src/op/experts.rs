//! A mixture of experts, each of which is a gated MLP.

use std::f64::consts::FRAC_1_SQRT_2;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::quantized::check_blocks;
use super::{Applied, Canonical, Composite, Factors, Op, Rules, Signature, Unary};
use super::{ensure, with_one_batch_axis};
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

/// `(x[token.., width], choices[token.., choice], shares[token.., choice], gate, up, down)` to the
/// shape of `x`: the sum of `share * down(activation(gate(x)) * up(x))` over a token's choices.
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
    /// The number of all experts, of which it may have only some. It only guides costs.
    #[serde(default)]
    pub among: Option<usize>,
}

impl Experts {
    /// Whether an operand of it or of its gradient is a weight. The others have a row for each token.
    pub fn is_weight(operand: usize) -> bool {
        (3..6).contains(&operand)
    }

    /// For a result that is like the operand at `result`. The experts are factor 0.
    fn factors_of(types: &Signature<'_>, result: usize) -> Factors {
        let axes = |operand: usize| match Self::is_weight(operand) {
            true => vec![Some(0), None, None],
            false => (1..types.operands[0].rank()).map(Some).chain([None]).collect(),
        };
        let mut factors = Factors::new((0..types.operands.len()).map(axes).collect(), axes(result));
        factors.exchanged.crossing = Some(0);
        factors
    }

    /// `op` with one axis of tokens.
    fn canonical_of(op: Op, types: &Signature<'_>, result: usize) -> Option<Canonical> {
        let shape = |at: usize| match types.operands[at] {
            weight if Self::is_weight(at) => weight.shape(),
            rows => with_one_batch_axis(rows, rows.rank() - 1),
        };
        Some(Canonical {
            op,
            shapes: (0..types.operands.len()).chain([result]).map(shape).collect(),
        })
    }
}

impl Rules for Experts {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x, choices, shares, gate, up, down] = types.exactly()?;
        let last = x.rank().saturating_sub(1);
        let has_ranks = [x, choices, shares, types.result].iter().all(|ty| ty.rank() == last + 1)
            && [gate, up, down].iter().all(|ty| ty.rank() == 3);
        ensure!(has_ranks, "the ranks do not fit");
        let (width, hidden) = (x.dims[last], gate.dims[1]);
        let pairs = [
            (choices.dims[last], shares.dims[last]),
            (hidden, up.dims[1]),
            (width, down.dims[1]),
            (width, types.result.dims[last]),
        ];
        ensure!(pairs.iter().all(|(a, b)| a.len == b.len), "the lengths do not fit");
        let weights = [(gate, width), (up, width), (down, hidden)];
        for ((weight, input), format) in weights.into_iter().zip(self.formats) {
            let is_float = weight.dtype.widened() == x.dtype;
            match format {
                Some(format) => check_blocks(format, weight, &x.with_len(last, input.len))?,
                None => {
                    ensure!(is_float && weight.dims[2].len == input.len, "a weight does not fit")
                }
            }
        }
        let is_float = [DType::F32, DType::F64].contains(&x.dtype);
        ensure!(choices.dtype == DType::I64 && is_float, "it takes f32 or f64, and i64");
        types.same_dtype(&[x, shares])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Self::factors_of(types, 0)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        if self.formats != [None; 3] {
            return Some(autodiff::through_decomposition(applied, operand, self));
        }
        let widened = applied.operands.iter().map(|x| x.cast(x.dtype().widened()));
        let all = Vec::from_iter(widened.chain([applied.grad]));
        let grad =
            all[0].apply(ExpertsGrad { forward: *self, operand }, &all[1..], all[operand].ty());
        Some(grad.cast(applied.operands[operand].dtype()))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[0], ..*self }.into())
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        Self::canonical_of((*self).into(), types, 0)
    }

    /// Each expert is taken to be chosen equally often.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        let (x, gate) = (types.operands[0], types.operands[3].shape());
        let choices = types.operands[1].dims[x.rank() - 1].len;
        let all = [x.elements(), choices, gate[1]]
            .iter()
            .fold(6, |flops: u64, &len| flops.saturating_mul(len as u64));
        all / self.among.unwrap_or(gate[0]).max(1) as u64 * gate[0] as u64
    }

    fn share_read(&self, types: &Signature<'_>, operand: usize) -> f64 {
        let (choices, experts) = (types.operands[1].elements(), types.operands[3].dims[0].len);
        if operand < 3 { 1.0 } else { (choices as f64 / experts as f64).min(1.0) }
    }
}

impl Composite for Experts {
    /// Every expert computes every token, and those that were not chosen get no share.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let [x, choices, shares] = [0, 1, 2].map(|at| {
            let (rows, last) = (operands[at], result.rank() - 1);
            let tokens = rows.emitter.dim(rows.shape()[..last].iter().product());
            rows.reshape_to(&[tokens, rows.dims()[last]])
        });
        let project = |x: Val<'e>, axes: &[u8], at: usize| {
            let (x, weight) = match (self.formats[at], operands[3 + at]) {
                (Some(format), weight) => (x.rounded_by_groups(), weight.dequantized(format)),
                (None, weight) => (x, weight.cast(x.dtype())),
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

/// The operands of [`Experts`] on floats of one dtype, and the gradient of its result, to the
/// gradients of those operands. It computes the hidden units again, since how many a device would
/// have to keep is not known ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExpertsGrad {
    /// The op that is differentiated.
    pub forward: Experts,
    /// The operand whose gradient this result is.
    pub operand: usize,
}

impl ExpertsGrad {
    /// The operands that have one, in the order of the results.
    pub const OPERANDS: [usize; 5] = [0, 2, 3, 4, 5];
}

impl Rules for ExpertsGrad {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x, choices, shares, gate, up, down, grad] = types.exactly()?;
        let operands = vec![x, choices, shares, gate, up, down];
        self.forward.check(&Signature { operands, result: grad })?;
        let is_known = Self::OPERANDS.contains(&self.operand) && self.forward.formats == [None; 3];
        let fits = is_known && types.operands[self.operand].shape() == types.result.shape();
        ensure!(fits, "the result is unlike its operand");
        types.same_dtype(&[x, gate, up, down])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Experts::factors_of(types, self.operand)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        let forward = Experts { start: self.forward.start + starts[0], ..self.forward };
        Some(Self { forward, ..*self }.into())
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        Experts::canonical_of((*self).into(), types, self.operand)
    }

    // The five gradients together take eight matmuls, where the forward op takes three.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        self.forward.flops(types) / 15 * 8
    }

    fn results(&self) -> Vec<Op> {
        Self::OPERANDS.map(|operand| Self { operand, ..*self }.into()).into()
    }
}

impl Composite for ExpertsGrad {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let applied = Applied { operands: &operands[..6], result: operands[6], grad: operands[6] };
        autodiff::through_decomposition(&applied, self.operand, &self.forward)
    }
}

impl fmt::Display for ExpertsGrad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = ["x", "choices", "shares", "gate", "up", "down"].get(self.operand);
        write!(f, "gradient_{} of {}", name.unwrap_or(&"?"), self.forward)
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
        let formats = weights.map(|(_, format)| format);
        let among = weights[0].0.axes().first().and_then(|expert| expert.len());
        let op = Experts { activation, formats, start: 0, among };
        let operands = [[self, choices, shares], weights.map(|(weight, _)| weight)].concat();
        self.graph()
            .build("experts", |builder| builder.op(op, &operands, self.dtype(), &self.axes()))
    }
}
