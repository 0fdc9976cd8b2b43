//! Scaled dot-product attention and its gradient.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Dot, Factors, Real, Rules, Signature, Softmax, ensure};
use crate::{Compare, DType, Dim, Kind, Op, Type, Val, autodiff};

/// The four axes that follow the batch axes, two on each tensor.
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

/// The softmax of each query's scores, over the keys up to `last`, which is shaped like them.
fn softmax_up_to<'e>(scores: Val<'e>, last: Option<Val<'e>>) -> Val<'e> {
    let key = scores.ty().rank() - 1;
    let masked = |last| {
        let visible = scores.positions(key).compare(Compare::Le, last);
        visible.select(scores, scores.fill(f64::NEG_INFINITY))
    };
    Softmax::of(last.map_or(scores, masked), key)
}

/// `softmax(scale * q·kᵀ)·v`, for `q[.., query, head_dim]`, `k[.., key, head_dim]` and
/// `v[.., key, value]`, giving `[.., query, value]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// The factor on the scores.
    pub scale: Real,
    /// Whether query `i` sees only keys `0..=i`.
    pub causal: bool,
}

impl Attention {
    fn weights<'e>(&self, q: Val<'e>, k: Val<'e>) -> Val<'e> {
        let scores = matmul((q, Q), (k, K), SCORES) * self.scale.0;
        let query = scores.ty().rank() - 2;
        softmax_up_to(scores, self.causal.then(|| scores.positions(query)))
    }

    /// Checks tensors that have these roles.
    fn check_roles(&self, types: &Signature<'_>, roles: &[[Role; 2]]) -> Result<(), String> {
        let tensors: Vec<&Type> = types.operands.iter().copied().chain([types.result]).collect();
        let rank = types.result.rank();
        ensure!(tensors.len() == roles.len(), "it takes {} operands", roles.len() - 1);
        ensure!(rank >= 2 && tensors.iter().all(|ty| ty.rank() == rank), "the ranks do not fit");
        let axes =
            tensors.iter().zip(roles).flat_map(|(ty, last)| last.iter().zip(&ty.dims[rank - 2..]));
        let agree = |(role, dim): (&Role, &Dim)| {
            axes.clone().all(|(other_role, other)| role != other_role || dim.agrees(*other))
        };
        ensure!(axes.clone().all(agree), "the lengths do not fit");
        ensure!(self.scale.0.is_finite(), "the scale is {}", self.scale.0);
        types.same_dtype(&types.operands)?;
        types.of_kind(&[Kind::Float])
    }

    /// The softmax needs whole keys and head dimension, and the causal mask needs each query's
    /// position.
    fn factors_of(&self, rank: usize, operands: &[[Role; 2]], result: [Role; 2]) -> Factors {
        let factor = |role| match role {
            Role::Batch(axis) => Some(axis),
            Query if !self.causal => Some(rank - 2),
            Value => Some(rank - 1),
            Query | Key | HeadDim => None,
        };
        let axes =
            |last: &[Role; 2]| (0..rank - 2).map(Role::Batch).chain(*last).map(factor).collect();
        Factors::new(operands.iter().map(axes).collect(), axes(&result))
    }
}

/// The work of one matmul with `q` and one with `v`, counting the masked half too.
fn flops(types: &Signature<'_>) -> u64 {
    let (q, v) = (types.operands[0].shape(), types.operands[2].shape());
    let last = q.len() - 1;
    let scores = q[..last].iter().product::<usize>() as u64;
    scores.saturating_mul(v[last - 1] as u64).saturating_mul(2 * (q[last] + v[last]) as u64)
}

impl Rules for Attention {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        self.check_roles(types, &[Q, K, V, OUT])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.factors_of(types.result.rank(), &[Q, K, V], OUT)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let &[q, k, v] = applied.operands else { return None };
        let op = AttentionGrad { forward: *self, operand };
        Some(q.apply(op, &[k, v, applied.grad], applied.operands[operand].ty()))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        flops(types)
    }

    fn accumulates(&self) -> bool {
        true
    }
}

impl Composite for Attention {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        matmul((self.weights(operands[0], operands[1]), SCORES), (operands[2], V), OUT)
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mask = if self.causal { " causal" } else { "" };
        write!(f, "attention{mask} scale {:?}", self.scale.0)
    }
}

/// `(q, k, v, positions[.., query])`: [`Attention`] in which each query sees the keys up to its
/// position. The keys beyond cost nothing, so they can be the empty part of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionAt {
    /// The factor on the scores.
    pub scale: Real,
}

impl AttentionAt {
    /// The op that sees all keys.
    pub fn unmasked(self) -> Attention {
        Attention { scale: self.scale, causal: false }
    }
}

impl Rules for AttentionAt {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [q, k, v, positions] = types.exactly()?;
        ensure!(positions.dtype == DType::I64, "positions must be i64, not {}", positions.dtype);
        ensure!(positions.rank() + 1 == q.rank(), "each query needs one position");
        self.unmasked().check(&Signature { operands: vec![q, k, v], result: types.result })
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.unmasked().factors(types);
        factors.operands.push(factors.result[..types.result.rank() - 1].to_vec());
        factors
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((3, types.operands[1].dims[types.result.rank() - 2]))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        flops(types)
    }

    fn accumulates(&self) -> bool {
        true
    }
}

impl Composite for AttentionAt {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let scores = matmul((operands[0], Q), (operands[1], K), SCORES) * self.scale.0;
        let last = operands[3].spread(&[result.rank() - 1], scores);
        matmul((softmax_up_to(scores, Some(last)), SCORES), (operands[2], V), OUT)
    }
}

impl fmt::Display for AttentionAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention_at scale {:?}", self.scale.0)
    }
}

/// `(q, k, v, gradient of the result)` to the gradients of the three.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionGrad {
    /// The op that is differentiated.
    pub forward: Attention,
    /// The result: 0 for `q`, 1 for `k`, 2 for `v`.
    pub operand: usize,
}

impl Rules for AttentionGrad {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        self.forward.check_roles(types, &[Q, K, V, OUT, [Q, K, V][self.operand]])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.forward.factors_of(types.result.rank(), &[Q, K, V, OUT], [Q, K, V][self.operand])
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    // The three gradients together take five matmuls, where the forward op takes two.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        flops(types) / 6 * 5
    }

    fn results(&self) -> Vec<Op> {
        (0..3).map(|operand| Self { operand, ..*self }.into()).collect()
    }

    fn accumulates(&self) -> bool {
        true
    }
}

impl Composite for AttentionGrad {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let (q, k, v, grad) = (operands[0], operands[1], operands[2], operands[3]);
        let weights = self.forward.weights(q, k);
        if self.operand == 2 {
            return matmul((weights, SCORES), (grad, OUT), V);
        }
        let weights_grad = matmul((grad, OUT), (v, V), SCORES);
        let key = weights.ty().rank() - 1;
        let scores_grad = Softmax::backward(weights, weights_grad, key) * self.forward.scale.0;
        match self.operand {
            0 => matmul((scores_grad, SCORES), (k, K), Q),
            _ => matmul((scores_grad, SCORES), (q, Q), K),
        }
    }
}

impl fmt::Display for AttentionGrad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gradient_{} of {}", ["q", "k", "v"][self.operand], self.forward)
    }
}
