//! Running sums.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Factors, Rules, Signature};
use crate::{Kind, Scalar, Type, Val};

/// The sum of the elements up to and including each one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CumulativeSum {
    /// The axis.
    pub axis: usize,
    /// Whether it starts from the last element.
    pub reverse: bool,
}

impl Rules for CumulativeSum {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        types.same_shape_along(self.axis)?;
        types.of_kind(&[Kind::Int, Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, Some(self.axis))
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        Some(applied.grad.apply(
            Self { reverse: !self.reverse, ..*self },
            &[],
            applied.operands[0].ty(),
        ))
    }

    fn is_additive(&self) -> bool {
        true
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        types.result.elements() as u64
    }
}

impl Composite for CumulativeSum {
    /// Each round doubles how far the sums reach (Hillis and Steele).
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let len = result.dims[self.axis].len;
        let reaches = (0..usize::BITS).map(|round| 1 << round).take_while(|&reach| reach < len);
        reaches.fold(operands[0], |sums, reach| {
            let (kept, padding) =
                if self.reverse { (reach..len, [0, reach]) } else { (0..len - reach, [reach, 0]) };
            sums + sums.slice(self.axis, kept).pad(self.axis, padding, Scalar::Int(0))
        })
    }
}

impl fmt::Display for CumulativeSum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cumulative_sum[{}]{}", self.axis, if self.reverse { " reversed" } else { "" })
    }
}
