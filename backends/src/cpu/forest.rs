//! Decision trees. Several walks go on side by side and without branches, so that none waits for a load
//! or a wrong guess. A block of rows meets one tree after another, which then stays in cache.
#![allow(unsafe_code)]

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::AddAssign;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetr_graph::program::{BadIndex, Call, View};
use hetr_graph::{DType, Op};

use super::kernel::{Context, Prepared, Target};
use crate::problem::views;

/// The walks that go on side by side.
const WALKS: usize = 8;
/// The bytes of the rows of a task.
const BLOCK_BYTES: usize = 64 << 10;

struct Forest<T> {
    depth: usize,
    inputs: [View; 5],
    shapes: [Vec<usize>; 5],
    sums: View,
    block: usize,
    element: PhantomData<T>,
}

pub fn prepare(call: &Call, target: Target) -> Box<dyn Prepared> {
    match call.output().view.dtype {
        DType::F32 => Box::new(Forest::<f32>::new(call, target)),
        _ => Box::new(Forest::<f64>::new(call, target)),
    }
}

/// None of the tables is empty, but `roots` may be.
struct Tables<'a, T> {
    roots: &'a [u32],
    links: &'a [[u32; 5]],
    thresholds: &'a [T],
    leaves: &'a [T],
}

impl<T: Copy + Default + PartialOrd + AddAssign> Forest<T> {
    fn new(call: &Call, target: Target) -> Self {
        let Op::Forest(op) = &call.op else { unreachable!("{} is no forest", call.op) };
        let (shapes, sums): ([_; 5], _) =
            (from_fn(|at| call.inputs[at].shape.clone()), call.output().view.clone());
        let share = shapes[0][0].div_ceil(target.threads).next_multiple_of(WALKS);
        let block = (BLOCK_BYTES / size_of::<T>() / shapes[0][1])
            .next_multiple_of(WALKS)
            .min(share)
            .max(WALKS);
        Self { depth: op.depth, inputs: views(call), shapes, sums, block, element: PhantomData }
    }

    /// The leaves that walks reach from these nodes, each with its row of features.
    #[inline(always)]
    fn walk(
        &self,
        tables: &Tables<T>,
        mut nodes: [u32; WALKS],
        rows: [&[T]; WALKS],
    ) -> [usize; WALKS] {
        let (last_node, last_feature, leaves) =
            (tables.links.len() - 1, self.shapes[0][1] - 1, self.shapes[4][0]);
        for _ in 0..self.depth {
            let mut highest = 0;
            for (node, row) in nodes.iter_mut().zip(rows) {
                let at = (*node as usize).min(last_node);
                // SAFETY: both tables have all nodes, and each row has all features.
                let (links, threshold, x) = unsafe {
                    let links = tables.links.get_unchecked(at);
                    (
                        links,
                        *tables.thresholds.get_unchecked(at),
                        *row.get_unchecked((links[4] as usize).min(last_feature)),
                    )
                };
                *node = links[usize::from(x <= threshold) + 2 * usize::from(x >= threshold)];
                highest = highest.max(*node);
            }
            if (highest as usize) < leaves {
                break;
            }
        }
        nodes.map(|node| (node as usize).min(leaves - 1))
    }

    /// Each row gets its trees in order, whichever walks go together.
    fn sum(&self, tables: &Tables<T>, x: &[T], sums: &mut [T]) {
        let (features, width, &[groups, trees]) =
            (self.shapes[0][1], self.shapes[4][1], &self.shapes[1][..])
        else {
            return;
        };
        let (rows, row) = (x.len() / features, |at: usize| &x[at * features..][..features]);
        sums.fill(T::default());
        let mut add = |row: usize, group: usize, leaf: usize| match width {
            1 => sums[row * groups + group] += tables.leaves[leaf],
            _ => {
                let own = sums[(row * groups + group) * width..][..width].iter_mut();
                own.zip(&tables.leaves[leaf * width..]).for_each(|(sum, value)| *sum += *value)
            }
        };
        let together = rows / WALKS * WALKS;
        for (tree, &root) in tables.roots.iter().enumerate() {
            for first in (0..together).step_by(WALKS) {
                let leaves = self.walk(tables, [root; WALKS], from_fn(|at| row(first + at)));
                (0..WALKS).for_each(|at| add(first + at, tree / trees, leaves[at]));
            }
        }
        for own in together..rows {
            for (part, roots) in tables.roots.chunks(WALKS).enumerate() {
                let leaves = self.walk(
                    tables,
                    from_fn(|at| roots[at.min(roots.len() - 1)]),
                    [row(own); WALKS],
                );
                (0..roots.len()).for_each(|at| add(own, (part * WALKS + at) / trees, leaves[at]));
            }
        }
    }
}

impl<T: Copy + Default + PartialOrd + AddAssign + Send + Sync> Prepared for Forest<T> {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (Self { inputs, shapes, block, .. }, len) =
            (self, |at: usize| self.shapes[at].iter().product::<usize>());
        let (rows, features, results) = (shapes[0][0], shapes[0][1], shapes[1][0] * shapes[4][1]);
        context.share(
            rows.div_ceil(*block),
            (rows * len(1)).saturating_mul(4 * self.depth),
            |_, tasks| {
                // SAFETY: the views were checked and are dense, and only this task writes its rows.
                unsafe {
                    let tables = Tables {
                        roots: from_raw_parts(context.address(&inputs[1]), len(1)),
                        links: from_raw_parts(context.address(&inputs[2]), len(3)),
                        thresholds: from_raw_parts(context.address(&inputs[3]), len(3)),
                        leaves: from_raw_parts(context.address(&inputs[4]), len(4)),
                    };
                    for first in tasks.map(|task| task * block) {
                        let count = (rows - first).min(*block);
                        let x = from_raw_parts(
                            context.address::<T>(&inputs[0]).add(first * features),
                            count * features,
                        );
                        self.sum(
                            &tables,
                            x,
                            from_raw_parts_mut(
                                context.address::<T>(&self.sums).add(first * results),
                                count * results,
                            ),
                        );
                    }
                }
            },
        );
        Ok(())
    }
}
