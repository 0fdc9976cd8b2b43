//! With `HETR_TEST_GPUS` set, the CPU's kernel tests run on `gpu:0` too, through [`outcome`]. The
//! tests here are of what only a GPU has. `scripts/test-cuda` runs them all.

#[cfg(target_os = "linux")]
mod emulator;
mod kernels;
mod real_libraries;
mod route;

use hetr_graph::program::{BadIndex, Program, Storage, View};
use hetr_graph::{DType, Device};

use super::Gpu;
use crate::client::Open;
use crate::{Client, Settings};

fn device(id: u32) -> Device {
    Device::gpu(id)
}

fn gpu() -> Open<Gpu> {
    Gpu::open(&device(0), Settings::default(), None).unwrap()
}

fn view(offset: usize, dtype: DType, strides: &[usize]) -> View {
    View { storage: Storage::Arena, offset, dtype, strides: strides.to_vec() }
}

/// The results of a program with one input and no communication. They must be the same whether it
/// is launched, captured or replayed.
fn run(gpu: &mut Open<Gpu>, program: &Program, input: &[u8]) -> (Vec<u8>, Option<BadIndex>) {
    gpu.load(0, program).unwrap();
    let [first, later @ ..] = [(); 3].map(|()| crate::cpu::tests::run(gpu, 0, input));
    assert!(later.iter().all(|again| *again == first), "the bits do not repeat: {program:?}");
    assert!(!gpu.programs[&0].a_capture_has_failed(), "it is not replayed: {program:?}");
    first
}

/// The arena after `program` on `gpu:0`, if tests are to use GPUs and they have such kernels. To
/// save time, `HETR_TEST_EVERY=N` leaves only every Nth of the later seeds.
pub fn outcome(seed: u64, program: &Program, arena: &[u8]) -> Option<Vec<u8>> {
    thread_local!(static GPU: std::cell::RefCell<Open<Gpu>> = gpu().into());
    std::env::var_os("HETR_TEST_GPUS")?;
    let every = std::env::var("HETR_TEST_EVERY").map_or(1, |every| every.parse().unwrap());
    let is_claimed = crate::check::program(program, &super::capabilities()).is_ok();
    let whole = Vec::from([0..arena.len(); 1]);
    let program = Program { inputs: whole.clone(), results: whole, ..program.clone() };
    (is_claimed && (seed < 10 || seed.is_multiple_of(every)))
        .then(|| GPU.with_borrow_mut(|gpu| run(gpu, &program, arena).0))
}
