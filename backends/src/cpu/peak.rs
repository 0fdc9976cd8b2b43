//! The limits of this host: how fast it multiplies and adds, and how fast it reads memory.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use hetr_graph::DType;

use super::kernel::Target;
use super::matmul::Tile;
use super::matrix::Matrix;
use super::memory::Block;
use super::packed::Multiplier;
use super::simd::{InstructionSet, Single, Specialised, Vector, Word, inlined};
use crate::Error;

/// Independent sums, enough to hide the latency of a multiply-add on any processor.
const CHAINS: usize = 12;
const ROUNDS: usize = 1 << 20;
/// What all threads read together: more than any cache holds.
const STREAM_BYTES: usize = 1 << 30;
/// Memory is read in this many places at once, which keeps the prefetchers busy.
const STREAMS: usize = 4;
/// How long each figure is tried for. The best try counts.
const TIME_BUDGET: Duration = Duration::from_millis(400);

/// What some threads can do at best, together.
#[derive(Clone, Copy, Debug)]
pub struct Peak {
    /// f32 operations per second.
    pub flops: f64,
    /// Those of a tile of bf16 and of one of bytes, whose operands stay in the first-level cache.
    pub low_precision: [f64; 2],
    /// Bytes read from main memory per second.
    pub bandwidth: f64,
}

struct Loops {
    lanes: usize,
    multiply_add: fn() -> f32,
    read: fn(&[f32]) -> f32,
}

impl Specialised for Loops {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self { lanes: S::LANES, multiply_add: multiply_add::<S>, read: read::<S> }
    }
}

fn multiply_add<S: Single>() -> f32 {
    S::enable(inlined!(|| {
        let (factor, term) = (S::splat(black_box(0.5)), S::splat(black_box(1.0)));
        let mut sums: [S; CHAINS] =
            std::array::from_fn(inlined!(|at| S::splat(black_box(at as f32))));
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, term);
            }
        }
        sums.into_iter().fold(S::zero(), inlined!(|all: S, sum| all.add(sum))).fold(S::add)
    }))
}

fn read<S: Single>(numbers: &[f32]) -> f32 {
    S::enable(inlined!(|| {
        let (mut sums, part) = ([S::zero(); STREAMS], numbers.len() / STREAMS);
        for at in (0..part / S::LANES).map(|vector| vector * S::LANES) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the vector lies within this stream's part of the slice.
                *sum =
                    sum.add(unsafe { S::load(numbers.as_ptr().add(stream * part + at), S::LANES) });
            }
        }
        sums.into_iter().fold(S::zero(), inlined!(|all: S, sum| all.add(sum))).fold(S::add)
    }))
}

/// The sum over `threads`, which all run `work` at once, of their best number of runs per second.
fn best_rate(threads: usize, work: impl Fn(usize) -> f32 + Sync) -> f64 {
    let (since, work) = (Instant::now(), &work);
    let best = move |number| {
        let mut best = Duration::MAX;
        while best == Duration::MAX || since.elapsed() < TIME_BUDGET {
            let start = Instant::now();
            black_box(work(number));
            best = best.min(start.elapsed());
        }
        1.0 / best.as_secs_f64()
    };
    thread::scope(|scope| {
        let runs: Vec<_> = (0..threads).map(|number| scope.spawn(move || best(number))).collect();
        runs.into_iter().map(|run| run.join().expect("the loops do not panic")).sum()
    })
}

/// The operations per second of tiles of `dtype`.
fn tile_rate(dtype: DType, target: Target) -> f64 {
    const DEPTH: usize = 128;
    const TILES: usize = 1 << 10;
    let multiplier = Multiplier::new(dtype, target);
    let Multiplier { rows, width, dtypes: [left, _], .. } = multiplier;
    let rate = best_rate(target.threads, |_| {
        #[repr(align(64))]
        struct Words([Word; DEPTH * 64]);
        let (operands, mut sums) = (Words([0.0; _]), Words([0.0; _]));
        let words = |row_stride| Matrix::row_major(operands.0.as_ptr().cast_mut(), row_stride);
        let (out, lhs, rhs) =
            (Matrix::row_major(sums.0.as_mut_ptr(), width), words(DEPTH + 16), words(width));
        let tile = Tile {
            out,
            lhs,
            rhs,
            columns: width,
            depth: DEPTH,
            addend: None,
            ahead: (lhs.start, 0),
        };
        let started = multiplier.start();
        // SAFETY: the arrays hold any tile of this depth.
        (0..TILES).for_each(|_| unsafe { started.compute(&tile, rows) });
        sums.0[0]
    });
    rate * (2 * TILES * rows * width * DEPTH * size_of::<Word>() / left.size()) as f64
}

/// Measures all cores, in about two seconds.
pub fn measure() -> Result<Peak, Error> {
    let threads = super::cores();
    let target = Target::new(InstructionSet::chosen()?, threads);
    let Loops { lanes, multiply_add, read } = target.instructions.specialise();
    let low_precision = [DType::BF16, DType::I8].map(|dtype| tile_rate(dtype, target));
    let flops = best_rate(threads, |_| multiply_add()) * (2 * lanes * CHAINS * ROUNDS) as f64;

    let mut block = Block::zeroed(STREAM_BYTES)?;
    let numbers: &mut [f32] = bytemuck::cast_slice_mut(block.bytes_mut());
    // Pages that were never written would all be one page.
    numbers.fill(1.0);
    let share = numbers.len() / threads;
    let rate = best_rate(threads, |number| read(&numbers[number * share..][..share]));
    Ok(Peak { flops, low_precision, bandwidth: rate * (share * size_of::<f32>()) as f64 })
}
