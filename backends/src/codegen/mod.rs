//! What the back ends that generate source for GPUs share. Nothing here knows a language, but for
//! arithmetic on integers that reads the same in C++ and in WGSL.

pub mod blocks;
pub mod footprint;
pub mod index;
pub mod nest;
pub mod rewrite;
pub mod scratch;
pub mod windows;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::Builder;

use hetr_graph::DType::{self, BF16, F16, F32, I8};

/// The threads of a block, where the work does not ask for another number.
pub const THREADS: usize = 256;

/// The dtypes that a matmul of f32 reads as they are.
#[rustfmt::skip]
pub const MULTIPLICANDS: &[&[DType]] = &[
    &[F16, F16], &[BF16, BF16],
    &[F32, F16], &[F32, BF16], &[F32, I8], &[F16, F32], &[BF16, F32], &[I8, F32],
];

/// Compilers recurse deeply. Left to itself NVRTC lifts the stack limit of the whole process, which
/// helps only the main thread.
const STACK_BYTES: usize = 64 << 20;

/// Has threads of their own `compile` each of `sources`.
pub fn on_all_cores<S: Sync, R: Send>(sources: &[S], compile: impl Fn(&S) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let work = || -> Vec<_> {
        let tasks = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        tasks.map_while(|task| Some((task, compile(sources.get(task)?)))).collect()
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut done = std::thread::scope(|scope| {
        let spawn = |_| Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).ok();
        let workers: Vec<_> = (0..cores.min(sources.len())).filter_map(spawn).collect();
        Vec::from_iter(
            workers.into_iter().flat_map(|worker| worker.join().expect("it does not panic")),
        )
    });
    // All of it, if no thread could be started.
    done.extend(work());
    done.sort_by_key(|(task, _)| *task);
    done.into_iter().map(|(_, compiled)| compiled).collect()
}
