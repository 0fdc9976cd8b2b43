//! Restores blocks to floats.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetr_graph::blocks::BlockLayout;
use hetr_graph::program::{BadIndex, Call, View};
use hetr_graph::{BlockFormat, Op};

use crate::cpu::kernel::{Context, Prepared, Target};
use crate::cpu::simd::{Single, Specialised, Vector, inlined};
use crate::problem::views;

const BLOCKS_PER_TASK: usize = 256;

type Restore = fn(&BlockLayout, &[u8], &mut [f32]);

pub fn dequantize(call: &Call, target: Target) -> Box<dyn Prepared> {
    let Op::Dequantize(op) = &call.op else { unreachable!("{} has no blocks", call.op) };
    let ([blocks], out, layout) = (views(call), call.output(), op.format.layout());
    let Vectorised { four, eight } = target.instructions.specialise();
    let restore = match op.format {
        BlockFormat::Q4_F => four,
        BlockFormat::Q8_F => eight,
        // These serve the lookup of tokens, which is too little work to be worth vectors.
        _ => restore,
    };
    let count = out.shape.iter().product::<usize>() / layout.elements;
    Box::new(Dequantize { layout, restore, blocks, out: out.view.clone(), count })
}

fn restore(layout: &BlockLayout, blocks: &[u8], out: &mut [f32]) {
    for (block, out) in blocks.chunks(layout.bytes).zip(out.chunks_mut(layout.elements)) {
        layout.dequantize(block, out);
    }
}

/// For the formats in which whole weights are restored in each call.
struct Vectorised {
    four: Restore,
    eight: Restore,
}

impl Specialised for Vectorised {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self {
            four: |_, blocks, out| {
                each::<S, 20>(
                    blocks,
                    out,
                    inlined!(|bytes: &[u8], quants: &mut [i8; 32]| {
                        for at in 0..16 {
                            quants[at] = (bytes[at] & 15) as i8 - 8;
                            quants[at + 16] = (bytes[at] >> 4) as i8 - 8;
                        }
                    }),
                );
            },
            eight: |_, blocks, out| {
                each::<S, 36>(
                    blocks,
                    out,
                    inlined!(|bytes: &[u8], quants: &mut [i8; 32]| {
                        quants.copy_from_slice(bytemuck::cast_slice(bytes));
                    }),
                );
            },
        }
    }
}

/// For blocks of an f32 factor, and then the bytes that `decode` reads.
#[inline(always)]
fn each<S: Single, const BYTES: usize>(
    blocks: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8], &mut [i8; 32]),
) {
    S::enable(inlined!(|| {
        for (block, out) in blocks.as_chunks::<BYTES>().0.iter().zip(out.as_chunks_mut::<32>().0) {
            let (factor, mut quants) =
                (f32::from_le_bytes([block[0], block[1], block[2], block[3]]), [0; 32]);
            decode(&block[4..], &mut quants);
            for at in 0..32 {
                out[at] = factor * f32::from(quants[at]);
            }
        }
    }));
}

struct Dequantize {
    layout: BlockLayout,
    restore: Restore,
    blocks: View,
    out: View,
    count: usize,
}

impl Prepared for Dequantize {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let &Self { ref layout, count, .. } = self;
        context.share(count.div_ceil(BLOCKS_PER_TASK), count * layout.elements, |_, tasks| {
            let (blocks, out) =
                (context.address::<u8>(&self.blocks), context.address::<f32>(&self.out));
            for first in tasks.map(|task| task * BLOCKS_PER_TASK) {
                let len = BLOCKS_PER_TASK.min(count - first);
                // SAFETY: the views were checked and are dense, and only this task has these blocks.
                let (blocks, out) = unsafe {
                    (
                        from_raw_parts(blocks.add(first * layout.bytes), len * layout.bytes),
                        from_raw_parts_mut(out.add(first * layout.elements), len * layout.elements),
                    )
                };
                (self.restore)(layout, blocks, out);
            }
        });
        Ok(())
    }
}
