//! Scaled dot-product attention.

mod band;
mod gradient;
mod paged;
mod positioned;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::band::Band;
pub use self::gradient::AttentionGrad;
pub use self::paged::PagedAttention;
pub use self::positioned::AttentionAt;
use super::{Applied, Composite, Dot, Factors, Real, Rules, Signature, Softmax, ensure};
use crate::{Compare, DType, Dim, Elementwise, Kind, Op, Reduction, Type, Unary, Val, autodiff};

/// The four axes that follow the batch axes, up to two on each tensor.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Batch(usize),
    Query,
    Key,
    HeadDim,
    Value,
}

use Role::{HeadDim, Key, Query, Value};

const Q: [Role; 2] = [Query, HeadDim];
const K: [Role; 2] = [Key, HeadDim];
const V: [Role; 2] = [Key, Value];
const OUT: [Role; 2] = [Query, Value];
const SCORES: [Role; 2] = [Query, Key];
const PER_QUERY: [Role; 1] = [Query];

/// Contracts the role that `a` and `b` share.
fn matmul<'e>(a: (Val<'e>, [Role; 2]), b: (Val<'e>, [Role; 2]), result: [Role; 2]) -> Val<'e> {
    let batch = a.0.ty().rank() - 2;
    let roles = |last: [Role; 2]| (0..batch).map(Role::Batch).chain(last).collect::<Vec<_>>();
    let mut ty = a.0.ty();
    for (operand, last) in [a, b] {
        for (dim, role) in operand.ty().dims[batch..].iter().zip(last) {
            if let Some(axis) = result.iter().position(|&wanted| wanted == role) {
                ty.dims[batch + axis] = *dim;
            }
        }
    }
    a.0.apply(Dot::new(&roles(a.1), &roles(b.1), &roles(result)), &[b.0], ty)
}

/// The scores of the keys up to `last`, which is shaped like them, and no weight for the others.
fn up_to<'e>(scores: Val<'e>, last: Val<'e>) -> Val<'e> {
    let visible = scores.positions(scores.rank() - 1).compare(Compare::Le, last);
    visible.select(scores, scores.fill(f64::NEG_INFINITY))
}

/// `dropout(softmax(scale * q·kᵀ + bias))·v`, for `q[.., query, head_dim]`, `k[.., key, head_dim]`
/// and `v[.., key, value]`, giving `[.., query, value]`. Any [`Extras`] follow those three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// The factor on the scores.
    pub scale: Real,
    /// Whether query `i` sees only keys `0..=i`.
    pub causal: bool,
    /// What else its position hides from a query. One that is left no key gets zeros.
    #[serde(default)]
    pub band: Band,
    /// The rate at which weights are dropped, below one.
    #[serde(default)]
    pub dropout: Real,
    /// Whether this is the second result, `[.., query]`: the logarithm of the softmax's divisor.
    /// With it, the gradient can work on any tile of the scores alone.
    #[serde(skip)]
    pub log_sum_exp: bool,
}

/// The optional operands of [`Attention`], in order.
#[derive(Clone, Debug, Default)]
pub struct Extras<T> {
    /// `[.., query, key]`, in the accumulator's dtype and usually a broadcast. A query whose scores
    /// are all minus infinity gets zeros.
    pub bias: Option<T>,
    /// With dropout, two i64 `[.., query]`: the random key, and the counter of the first weight.
    /// Those of the other weights follow it.
    pub draws: Option<[T; 2]>,
}

impl Attention {
    /// Without dropout.
    pub fn new(scale: f64, causal: bool) -> Self {
        Self {
            scale: Real(scale),
            causal,
            band: Band::default(),
            dropout: Real(0.0),
            log_sum_exp: false,
        }
    }

    /// The same, with a band that may be causal.
    pub fn within(scale: f64, band: Band) -> Self {
        let causal = band.after == Some(0);
        Self {
            band: Band { after: band.after.filter(|_| !causal), ..band },
            ..Self::new(scale, causal)
        }
    }

    /// The same op with another `band`.
    pub fn with_band(self, band: Band) -> Self {
        let Self { causal, band, .. } = Self::within(self.scale.0, band);
        Self { causal, band, ..self }
    }

    /// All that a query's position hides.
    pub fn visible(&self) -> Band {
        if self.causal { self.band.and(Band::CAUSAL) } else { self.band }
    }

    /// The same op with its band in the bias, and its operands, whose extras start at `first_extra`.
    fn without_band<'e>(
        &self,
        operands: &[Val<'e>],
        first_extra: usize,
    ) -> Option<(Self, Vec<Val<'e>>)> {
        if self.band.is_full() {
            return None;
        }
        let ((leading, extras), [q, k]) =
            (operands.split_at(first_extra), [operands[0], operands[1]]);
        let (Extras { bias, draws }, mut scores) =
            (self.extras(extras), q.ty().with_dtype(q.dtype().widened()));
        scores.dims[q.rank() - 1] = k.dims()[q.rank() - 2];
        let extras =
            [self.band.as_bias(q, bias, &scores)].into_iter().chain(draws.into_iter().flatten());
        Some((
            Self { band: Band::default(), ..*self },
            leading.iter().copied().chain(extras).collect(),
        ))
    }

    /// Tells the last operands apart.
    pub fn extras<T: Clone>(&self, operands: &[T]) -> Extras<T> {
        let (bias, draws) = match operands.split_last_chunk().filter(|_| self.dropout.0 != 0.0) {
            Some((bias, draws)) => (bias, Some(draws.clone())),
            None => (operands, None),
        };
        Extras { bias: bias.first().cloned(), draws }
    }

    fn scores<'e>(&self, [q, k]: [Val<'e>; 2], extras: &Extras<Val<'e>>) -> Val<'e> {
        let scores = matmul((q, Q), (k, K), SCORES) * self.scale.0;
        let scores = extras.bias.map_or(scores, |bias| scores + bias);
        let scores = self.band.hide(scores);
        if self.causal { up_to(scores, scores.positions(scores.rank() - 2)) } else { scores }
    }

    /// Before dropout.
    fn weights<'e>(&self, operands: [Val<'e>; 2], extras: &Extras<Val<'e>>) -> Val<'e> {
        let scores = self.scores(operands, extras);
        let key = scores.rank() - 1;
        if extras.bias.is_none() && self.band.is_full() {
            return Softmax::of(scores, key);
        }
        let sees = scores.reduce(Reduction::Max, &[key]).ne(f64::NEG_INFINITY);
        let sees = sees.spread(&[key], scores);
        Softmax::of(scores.masked(sees), key).masked(sees)
    }

    /// Dropout on `x`, which is shaped like the scores.
    fn dropped<'e>(&self, x: Val<'e>, extras: &Extras<Val<'e>>) -> Val<'e> {
        let Some(draws) = extras.draws else { return x };
        let (axis, Real(rate)) = (x.rank() - 1, self.dropout);
        let [key, first] = draws.map(|operand| operand.spread(&[axis], x));
        let counter = first + x.positions(axis);
        let draw = key.apply(Elementwise::Random, &[counter], x.ty().with_dtype(DType::F32));
        (x * (1.0 / (1.0 - rate))).masked(draw.ge(rate))
    }

    /// The roles of the operands, of which there are `count`: those of `leading`, then the extras.
    fn roles(&self, leading: &[&'static [Role]], count: usize) -> Vec<&'static [Role]> {
        let draws = if self.dropout.0 == 0.0 { 0 } else { 2 };
        let bias = (count > leading.len() + draws).then_some(&SCORES[..]);
        leading.iter().copied().chain(bias).chain(vec![&PER_QUERY[..]; draws]).collect()
    }

    fn result_roles(&self) -> &'static [Role] {
        if self.log_sum_exp { &PER_QUERY } else { &OUT }
    }

    /// Checks tensors that have these roles, and the dtypes of the extras.
    fn check_roles(
        &self,
        types: &Signature<'_>,
        leading: &[&'static [Role]],
        result: &'static [Role],
    ) -> Result<(), String> {
        let mut roles = self.roles(leading, types.operands.len());
        ensure!(types.operands.len() == roles.len(), "it takes {} operands", roles.len());
        roles.push(result);
        let tensors = || types.operands.iter().copied().chain([types.result]).zip(&roles);
        let batch = types.result.rank().saturating_sub(result.len());
        ensure!(
            tensors().all(|(ty, last)| ty.rank() == batch + last.len()),
            "the ranks do not fit"
        );
        let axes = || tensors().flat_map(|(ty, last)| last.iter().zip(&ty.dims[batch..]));
        let agree = |(role, dim): (&Role, &Dim)| {
            axes().all(|(other_role, other)| role != other_role || dim.agrees(*other))
        };
        ensure!(axes().all(agree), "the lengths do not fit");
        ensure!(self.scale.0.is_finite(), "the scale is {}", self.scale.0);
        ensure!(self.band.is_valid(), "the band is too wide");
        ensure!((0.0..1.0).contains(&self.dropout.0), "the dropout is {}", self.dropout.0);
        let Extras { bias, draws } = self.extras(&types.operands[leading.len()..]);
        let accumulator = types.result.dtype.widened();
        ensure!(bias.is_none_or(|ty| ty.dtype == accumulator), "the bias must be {accumulator}");
        ensure!(draws.iter().flatten().all(|ty| ty.dtype == DType::I64), "draws are made from i64");
        types.same_dtype(&types.operands[..3])?;
        types.of_kind(&[Kind::Float])
    }

    /// The softmax needs whole keys and head dimension, and a band needs each query's
    /// position.
    fn factors_of(
        &self,
        types: &Signature<'_>,
        leading: &[&'static [Role]],
        result: &[Role],
    ) -> Factors {
        let batch = types.result.rank() - result.len();
        let factor = |role| match role {
            Role::Batch(axis) => Some(axis),
            Query if self.visible().is_full() => Some(batch),
            Value if !self.log_sum_exp => Some(batch + 1),
            Query | Key | HeadDim | Value => None,
        };
        let axes = |last: &[Role]| {
            (0..batch).map(Role::Batch).chain(last.iter().copied()).map(factor).collect()
        };
        let operands = self.roles(leading, types.operands.len());
        Factors::new(operands.into_iter().map(axes).collect(), axes(result))
    }

    /// Adds the queries and the keys to `factors`, for operands and a result with these roles. The
    /// keys of a bias stay whole.
    fn add_sequences(factors: &mut Factors, operands: &[&[Role]], result: &[Role]) {
        let batch = factors.result.len() - result.len();
        for role in [Query, Key] {
            let first = |roles: &[Role]| roles.first() == Some(&role);
            let axes = (0..operands.len()).filter(|&at| first(operands[at])).map(|at| (at, batch));
            if role == Key || factors.operands[0][batch].is_none() {
                let added = factors.add(first(result).then_some(batch), &Vec::from_iter(axes), &[]);
                factors.exchanged.crossing = Some(added);
            }
        }
    }
}

/// `lse`, the log-sum-exp of each query, as what to take from its `scores`. It is zero for a query
/// that sees no key.
fn shift<'e>(lse: Val<'e>, scores: Val<'e>) -> Val<'e> {
    lse.masked(lse.ne(f64::NEG_INFINITY)).spread(&[scores.rank() - 1], scores)
}

/// The logarithm of the sum of the powers of each query's `scores`.
fn log_sum_exp(scores: Val<'_>) -> Val<'_> {
    let key = [scores.rank() - 1];
    let most = scores.reduce(Reduction::Max, &key);
    let powers = (scores - shift(most, scores)).unary(Unary::Exp);
    most.masked(most.ne(f64::NEG_INFINITY)) + powers.reduce(Reduction::Sum, &key).unary(Unary::Log)
}

/// The work of one matmul with `q` and one with `v`, for the scores within `band`.
fn flops(types: &Signature<'_>, band: Band) -> u64 {
    let (q, v) = (types.operands[0].shape(), types.operands[2].shape());
    let last = q.len() - 1;
    let heads = q[..last - 1].iter().product::<usize>() as u64;
    heads
        .saturating_mul(band.scores(q[last - 1], v[last - 1]))
        .saturating_mul(2 * (q[last] + v[last]) as u64)
}

impl Rules for Attention {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        self.check_roles(types, &[&Q, &K, &V], self.result_roles())
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.factors_of(types, &[&Q, &K, &V], self.result_roles())
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let (mut factors, roles) =
            (self.factors(types), self.roles(&[&Q, &K, &V], types.operands.len()));
        Self::add_sequences(&mut factors, &roles, self.result_roles());
        factors.exchanged.merged = factors.exchanged.crossing;
        factors
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        if operand > 2 || self.log_sum_exp {
            return Some(autodiff::through_decomposition(applied, operand, self));
        }
        let (&Applied { operands, result, grad }, emitter) = (applied, applied.grad.emitter);
        let per_query = result.ty_with(&result.dims()[..result.rank() - 1]);
        let log_sum_exp = emitter.apply(Self { log_sum_exp: true, ..*self }, operands, per_query);
        // A model in bf16 keeps only the rounded result.
        let stored =
            operands[0].before_widening().map(Val::dtype).filter(|&own| own == DType::BF16);
        let result = stored.map_or(result, |dtype| result.cast(dtype).cast(result.dtype()));
        let all = [&operands[..3], &[grad, result, log_sum_exp], &operands[3..]].concat();
        let op = AttentionGrad { forward: *self, operand, is_block: false };
        Some(emitter.apply(op, &all, operands[operand].ty()))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        if self.log_sum_exp { 0 } else { flops(types, self.visible()) }
    }

    fn results(&self) -> Vec<Op> {
        [false, true].map(|log_sum_exp| Self { log_sum_exp, ..*self }.into()).into()
    }

    fn multiplicands(&self) -> usize {
        3
    }

    fn plainer<'e>(&self, operands: &[Val<'e>]) -> Option<(Op, Vec<Val<'e>>)> {
        self.without_band(operands, 3).map(|(op, operands)| (op.into(), operands))
    }
}

impl Composite for Attention {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let (pair, extras) = ([operands[0], operands[1]], &self.extras(&operands[3..]));
        if !self.log_sum_exp {
            let weights = self.dropped(self.weights(pair, extras), extras);
            return matmul((weights, SCORES), (operands[2], V), OUT);
        }
        log_sum_exp(self.scores(pair, extras))
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = if self.log_sum_exp { "log_sum_exp of " } else { "" };
        let mask = if self.causal { " causal" } else { "" };
        write!(f, "{result}attention{mask}{} scale {:?}", self.band, self.scale.0)?;
        if self.dropout.0 == 0.0 { Ok(()) } else { write!(f, " dropout {:?}", self.dropout.0) }
    }
}
