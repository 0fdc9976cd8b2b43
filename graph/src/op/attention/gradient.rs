//! The gradient of attention.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Attention, K, OUT, PER_QUERY, Q, Role, SCORES, V, flops, matmul};
use crate::op::{Applied, Composite, Factors, Rules, Signature, Softmax, ensure};
use crate::{Op, Type, Val, autodiff};

const LEADING: [&[Role]; 6] = [&Q, &K, &V, &OUT, &OUT, &PER_QUERY];

/// `(q, k, v, gradient of the result, result, log-sum-exp, extras..)` to the gradients of the first
/// three. The forward op's two results only save a kernel work, and the definition ignores them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionGrad {
    /// The op that is differentiated.
    pub forward: Attention,
    /// The result: 0 for `q`, 1 for `k`, 2 for `v`.
    pub operand: usize,
}

impl Rules for AttentionGrad {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        self.forward.check_roles(types, &LEADING, LEADING[self.operand])?;
        let accumulator = types.result.dtype.widened();
        ensure!(types.operands[5].dtype == accumulator, "the log-sum-exp must be {accumulator}");
        types.same_dtype(&types.operands[3..5])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.forward.factors_of(types, &LEADING, LEADING[self.operand])
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        (!matches!(operand, 4 | 5)).then(|| autodiff::through_decomposition(applied, operand, self))
    }

    // The three gradients together take five matmuls, where the forward op takes two.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        flops(types) / 6 * 5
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
        let weights = forward.weights([q, k], extras);
        if self.operand == 2 {
            return matmul((forward.dropped(weights, extras), SCORES), (grad, OUT), V);
        }
        let weights_grad = forward.dropped(matmul((grad, OUT), (v, V), SCORES), extras);
        let key = weights.rank() - 1;
        let scores_grad = Softmax::backward(weights, weights_grad, key) * forward.scale.0;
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
