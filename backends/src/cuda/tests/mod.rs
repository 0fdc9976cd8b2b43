//! With `HETR_TEST_GPUS` set, the CPU's kernel tests run on `gpu:0` too, through [`outcome`]. The
//! tests here are of what only a GPU has. `scripts/test-cuda` runs them all.

#[cfg(target_os = "linux")]
mod emulator;
mod kernels;
mod real_libraries;
mod route;

use hetr_graph::Device;
use hetr_graph::program::{BadIndex, Program};

use super::Gpu;
use crate::client::Open;
use crate::cpu::tests::view;
use crate::{Client, Settings};

fn device(id: u32) -> Device {
    Device::gpu(id)
}

fn gpu() -> Open<Gpu> {
    Gpu::open(&device(0), Settings::default(), None).unwrap()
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

/// The arena after `program` on `gpu:0`.
pub fn outcome(seed: u64, program: &Program, arena: &[u8]) -> Option<Vec<u8>> {
    thread_local!(static GPU: std::cell::RefCell<Open<Gpu>> = gpu().into());
    std::env::var_os("HETR_TEST_GPUS")?;
    let program = crate::cpu::tests::for_gpus(seed, program, arena, &super::capabilities())?;
    Some(GPU.with_borrow_mut(|gpu| run(gpu, &program, arena).0))
}
