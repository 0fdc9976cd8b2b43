//! Attention over a cache.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Attention, Band, K, OUT, PER_QUERY, Q, SCORES, V, flops, log_sum_exp, matmul, up_to};
use crate::op::{Applied, Composite, Factors, Real, Rules, Signature, Softmax, ensure};
use crate::{DType, Dim, Op, Type, Val, autodiff};

/// `(q, k, v, positions[.., query])`: [`Attention`] in which each query sees the keys up to its
/// position. The keys beyond cost nothing, so they can be the empty part of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionAt {
    /// The factor on the scores.
    pub scale: Real,
    /// Whether this is the second result, as in [`Attention`].
    #[serde(skip)]
    pub log_sum_exp: bool,
}

impl AttentionAt {
    /// The op that sees all keys.
    pub fn unmasked(self) -> Attention {
        Attention { log_sum_exp: self.log_sum_exp, ..Attention::new(self.scale.0, false) }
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
        let operands = types.operands[..3].to_vec();
        let mut factors = self.unmasked().factors(&Signature { operands, ..*types });
        factors.operands.push(factors.result[..types.operands[3].rank()].to_vec());
        factors
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let (mut factors, result) = (self.factors(types), self.unmasked().result_roles());
        Attention::add_sequences(&mut factors, &[&Q, &K, &V, &PER_QUERY], result);
        factors.exchanged.merged = factors.exchanged.crossing;
        factors
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        Some(autodiff::through_decomposition(applied, operand, self))
    }

    fn indices(&self, types: &Signature<'_>) -> Option<(usize, Dim)> {
        Some((3, types.operands[1].dims[types.operands[0].rank() - 2]))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        if self.log_sum_exp { 0 } else { flops(types, Band::default()) }
    }

    fn results(&self) -> Vec<Op> {
        [false, true].map(|log_sum_exp| Self { log_sum_exp, ..*self }.into()).into()
    }

    fn multiplicands(&self) -> usize {
        3
    }
}

impl Composite for AttentionAt {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let scores = matmul((operands[0], Q), (operands[1], K), SCORES) * self.scale.0;
        let key = scores.rank() - 1;
        let scores = up_to(scores, operands[3].spread(&[key], scores));
        if self.log_sum_exp {
            return log_sum_exp(scores);
        }
        let weights = Softmax::of(scores, key);
        matmul((weights, SCORES), (operands[2], V), OUT)
    }
}

impl fmt::Display for AttentionAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = if self.log_sum_exp { "log_sum_exp of " } else { "" };
        write!(f, "{result}attention_at scale {:?}", self.scale.0)
    }
}
