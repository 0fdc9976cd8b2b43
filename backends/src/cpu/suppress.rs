//! Non-maximum suppression. Only boxes that have a score are sorted, a batch of the best at a time, and
//! each meets only the picks so far.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetr_graph::program::{BadIndex, Call, View};

use super::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::problem::views;

struct Suppress {
    /// The images, the classes, the boxes and the picks.
    lengths: [usize; 4],
    inputs: [View; 3],
    picks: View,
    candidates: Part,
    /// Each of the four coordinates of all picks, so that a loop over them vectorises.
    picked: Part,
    space: Space,
}

pub fn prepare(call: &Call, _: Target) -> Box<dyn Prepared> {
    let (scores, picks) = (&call.inputs[1].shape, call.output());
    let (lengths, mut space) =
        ([scores[0], scores[1], scores[2], picks.shape[2]], Space::default());
    let (candidates, picked) =
        (space.take::<(f32, usize)>(lengths[2]), space.take::<[f32; 4]>(lengths[3]));
    Box::new(Suppress {
        lengths,
        inputs: views(call),
        picks: picks.view.clone(),
        candidates,
        picked,
        space,
    })
}

fn overlaps([top, left, bottom, right]: [f32; 4], other: [f32; 4], most: f32) -> bool {
    let height = (bottom.min(other[2]) - top.max(other[0])).max(0.0);
    let shared = height * (right.min(other[3]) - left.max(other[1])).max(0.0);
    let areas = (bottom - top) * (right - left) + (other[2] - other[0]) * (other[3] - other[1]);
    shared / (areas - shared) > most
}

/// Fills `picks` for one class. `picked` has room for the coordinates of as many.
fn pick(
    boxes: &[[f32; 4]],
    mut candidates: &mut [(f32, usize)],
    overlap: f32,
    picked: &mut [f32],
    picks: &mut [i64],
) {
    let (room, mut count) = (picks.len(), 0);
    let order = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    let mut batch = room.saturating_mul(2);
    while count < room && !candidates.is_empty() {
        if batch < candidates.len() {
            candidates.select_nth_unstable_by(batch, order);
        }
        let best;
        (best, candidates) = candidates.split_at_mut(batch.min(candidates.len()));
        best.sort_unstable_by(order);
        for &mut (_, at) in best {
            let [top, left, bottom, right] =
                [0, 1, 2, 3].map(|side| &picked[side * room..][..count]);
            let meets = |found, pick: usize| {
                found
                    | overlaps(
                        boxes[at],
                        [top[pick], left[pick], bottom[pick], right[pick]],
                        overlap,
                    )
            };
            if count < room
                && !(0..count)
                    .step_by(32)
                    .any(|first| (first..count.min(first + 32)).fold(false, meets))
            {
                (0..4).for_each(|side| picked[side * room + count] = boxes[at][side]);
                (picks[count], count) = (at as i64, count + 1);
            }
        }
        batch = batch.saturating_mul(4);
    }
    picks[count..].fill(-1);
}

impl Prepared for Suppress {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.space.bytes }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let ([images, classes, count, room], [boxes, scores, overlap]) =
            (self.lengths, &self.inputs);
        context.share(images * classes, images * classes * count * 4, |scratch, tasks| {
            for task in tasks {
                // SAFETY: the views were checked and are dense, and only this task writes its picks.
                // The scratch is this thread's and has these parts, in which any bytes make numbers.
                unsafe {
                    let boxes = from_raw_parts(
                        context.address::<[f32; 4]>(boxes).add(task / classes * count),
                        count,
                    );
                    let scores =
                        from_raw_parts(context.address::<f32>(scores).add(task * count), count);
                    let (candidates, mut found) =
                        (from_raw_parts_mut(self.candidates.within(scratch), count), 0);
                    for (at, &score) in
                        scores.iter().enumerate().filter(|(_, score)| **score > f32::NEG_INFINITY)
                    {
                        // The sum makes both zeros sort alike.
                        (candidates[found], found) = ((score + 0.0, at), found + 1);
                    }
                    let picked = from_raw_parts_mut(self.picked.within(scratch), 4 * room);
                    let picks = from_raw_parts_mut(
                        context.address::<i64>(&self.picks).add(task * room),
                        room,
                    );
                    pick(boxes, &mut candidates[..found], *context.address(overlap), picked, picks);
                }
            }
        });
        Ok(())
    }
}
