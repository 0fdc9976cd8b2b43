//! Non-maximum suppression, with which a detector drops boxes that show the same object.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Composite, Factors, Rounds, Rules, Signature, ensure};
use crate::{DType, Reduction, Round, Type, Val};

/// `(boxes[image, box, 4], scores[image, class, box], overlap)` to `[image, class, pick]`: for each
/// class, the positions of boxes by falling score, and then -1. A box is passed over if its score is
/// -inf or NaN, or if its intersection over union with an earlier pick exceeds `overlap`. Its numbers
/// are the two lesser coordinates and then the two greater. Of equal scores the first wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Suppress {}

impl Rules for Suppress {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let ([boxes, scores, overlap], result) = (types.exactly()?, types.result);
        ensure!(
            [boxes, scores, overlap, result].map(Type::rank) == [3, 3, 0, 3],
            "the ranks do not fit"
        );
        ensure!(
            boxes.shape()[1..] == [scores.dims[2].len, 4],
            "there is not one box for each score"
        );
        let takes_floats = [boxes, scores, overlap].iter().all(|ty| ty.dtype == DType::F32);
        ensure!(takes_floats && result.dtype == DType::I64, "it takes f32 and gives i64");
        Ok(())
    }

    fn factors(&self, _: &Signature<'_>) -> Factors {
        let classes = vec![Some(0), Some(1), None];
        Factors::new(vec![vec![Some(0), None, None], classes.clone(), Vec::new()], classes)
    }

    fn gradient<'e>(&self, _: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        None
    }

    /// That of its definition. A kernel looks only at the boxes that have a score.
    fn flops(&self, types: &Signature<'_>) -> u64 {
        (types.operands[1].elements() as u64).saturating_mul(types.result.dims[2].len as u64)
    }
}

impl Composite for Suppress {
    /// Each round picks the best box, and strikes out those that it overlaps.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let &[boxes, scores, overlap] = operands else { unreachable!("it was checked") };
        if scores.elements() == 0 {
            return scores.emitter.full(result, -1);
        }
        let (count, out) = (scores.len(2), f64::NEG_INFINITY);
        let coordinates = |boxes: Val<'e>| [0, 1, 2, 3].map(|at| boxes.at(boxes.rank() - 1, at));
        let area = |[top, left, bottom, right]: [Val<'e>; 4]| (bottom - top) * (right - left);
        let all = coordinates(boxes).map(|own| own.broadcast(&[0, 2], &scores.dims()));
        let step = |state: &[Val<'e>], _: &[Val<'e>]| {
            let (left, place) = (state[0], state[0].positions(2));
            let best = left.reduce(Reduction::Max, &[2]);
            let pick =
                left.eq(best.spread(&[2], left)).select(place, count).reduce(Reduction::Min, &[2]);
            let own = coordinates(boxes.gather(1, pick)).map(|own| own.spread(&[2], left));
            let side = |at: usize| (all[at + 2].min(own[at + 2]) - all[at].max(own[at])).max(0);
            let shared = side(0) * side(1);
            let is_out = (shared / (area(all) + area(own) - shared)).gt(overlap)
                | place.eq(pick.spread(&[2], left));
            Ok(Round {
                state: vec![is_out.select(left.fill(out), left)],
                outputs: vec![best.gt(out).select(pick, -1)],
            })
        };
        let first = scores.is_nan().select(scores.fill(out), scores);
        let picks =
            scores.emitter.repeat(Rounds::along(result.dims[2], false), &[first], &[], step);
        picks.expect("a round keeps its types").outputs[0].broadcast(&[2, 0, 1], &result.dims)
    }
}

impl fmt::Display for Suppress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("non_max_suppression")
    }
}
