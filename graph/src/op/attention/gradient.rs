//! The gradient of attention.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Attention, K, OUT, PER_QUERY, Q, Role, SCORES, V, flops, matmul, shift};
use crate::op::{Applied, Composite, Factors, Rules, Signature, Softmax, ensure};
use crate::{Op, Reduction, Type, Unary, Val, autodiff};

const LEADING: [&[Role]; 6] = [&Q, &K, &V, &OUT, &OUT, &PER_QUERY];

/// `(q, k, v, gradient of the result, result, log-sum-exp, extras..)` to the gradients of the first
/// three. Unless it is a block, the forward op's two results only save a kernel work, and the
/// definition ignores them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionGrad {
    /// The op that is differentiated.
    pub forward: Attention,
    /// The result: 0 for `q`, 1 for `k`, 2 for `v`.
    pub operand: usize,
    /// Whether the keys are only some of those that the forward op saw. It then gives what they add
    /// to each gradient.
    pub is_block: bool,
}

impl Rules for AttentionGrad {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        ensure!(self.operand < 3, "it has no operand {}", self.operand);
        self.forward.check_roles(types, &LEADING, LEADING[self.operand])?;
        let accumulator = types.result.dtype.widened();
        ensure!(types.operands[5].dtype == accumulator, "the log-sum-exp must be {accumulator}");
        types.same_dtype(&types.operands[3..5])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.forward.factors_of(types, &LEADING, LEADING[self.operand])
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        let (mut factors, roles) =
            (self.factors(types), self.forward.roles(&LEADING, types.operands.len()));
        Attention::add_sequences(&mut factors, &roles, LEADING[self.operand]);
        factors
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        (!matches!(operand, 4 | 5)).then(|| autodiff::through_decomposition(applied, operand, self))
    }

    // The three gradients together take five matmuls, where the forward op takes two.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        flops(types, self.forward.visible()) / 6 * 5
    }

    fn results(&self) -> Vec<Op> {
        (0..3).map(|operand| Self { operand, ..*self }.into()).collect()
    }

    fn multiplicands(&self) -> usize {
        5
    }

    fn plainer<'e>(&self, operands: &[Val<'e>]) -> Option<(Op, Vec<Val<'e>>)> {
        let (forward, operands) = self.forward.without_band(operands, LEADING.len())?;
        Some((Self { forward, ..*self }.into(), operands))
    }
}

impl Composite for AttentionGrad {
    fn decompose<'e>(&self, operands: &[Val<'e>], _: &Type) -> Val<'e> {
        let (q, k, v, grad) = (operands[0], operands[1], operands[2], operands[3]);
        let (forward, extras) = (&self.forward, &self.forward.extras(&operands[LEADING.len()..]));
        let weights = match self.is_block.then(|| forward.scores([q, k], extras)) {
            Some(scores) => (scores - shift(operands[5], scores)).unary(Unary::Exp),
            None => forward.weights([q, k], extras),
        };
        if self.operand == 2 {
            return matmul((forward.dropped(weights, extras), SCORES), (grad, OUT), V);
        }
        let weights_grad = forward.dropped(matmul((grad, OUT), (v, V), SCORES), extras);
        let key = weights.rank() - 1;
        let mean = || (grad * operands[4]).reduce(Reduction::Sum, &[key]).spread(&[key], weights);
        let scores_grad = match self.is_block {
            true => weights * (weights_grad - mean()),
            false => Softmax::backward(weights, weights_grad, key),
        } * forward.scale.0;
        match self.operand {
            0 => matmul((scores_grad, SCORES), (k, K), Q),
            _ => matmul((scores_grad, SCORES), (q, Q), K),
        }
    }
}

impl fmt::Display for AttentionGrad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let block = if self.is_block { "a block of " } else { "" };
        let name = ["q", "k", "v"].get(self.operand).unwrap_or(&"?");
        write!(f, "gradient_{name} of {block}{}", self.forward)
    }
}
