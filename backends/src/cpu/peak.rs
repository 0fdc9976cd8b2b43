//! The limits of this host: how fast it multiplies and adds, and how fast it reads memory.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use super::memory::Block;
use super::simd::{InstructionSet, Single, Specialised, Vector, inlined};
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

/// Measures `threads` threads, in about a second.
pub fn measure() -> Result<Peak, Error> {
    let threads = super::cores();
    let Loops { lanes, multiply_add, read } = InstructionSet::best().specialise();
    let flops = best_rate(threads, |_| multiply_add()) * (2 * lanes * CHAINS * ROUNDS) as f64;

    let mut block = Block::zeroed(STREAM_BYTES)?;
    let numbers: &mut [f32] = bytemuck::cast_slice_mut(block.bytes_mut());
    // Pages that were never written would all be one page.
    numbers.fill(1.0);
    let share = numbers.len() / threads;
    let rate = best_rate(threads, |number| read(&numbers[number * share..][..share]));
    Ok(Peak { flops, bandwidth: rate * (share * size_of::<f32>()) as f64 })
}
