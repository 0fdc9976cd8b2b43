//! With `HETR_TEST_WGPU` set, the CPU's kernel tests run on `wgpu:0` too, through [`outcome`]. The
//! tests here are of what only this back end has. `scripts/test-wgpu` runs them all.

mod device;
mod numbers;
mod translation;

use std::cell::RefCell;

use hetr_graph::Device;
use hetr_graph::program::{BadIndex, Program};

use super::Gpu;
use super::render::Target;
use crate::client::Open;
use crate::cpu::tests::view;
use crate::{Client, Settings};

fn gpu() -> Open<Gpu> {
    let mut gpu = Gpu::open(&Device::wgpu(0), Settings::default()).unwrap();
    gpu.backend.tile = Some([2, 2]);
    gpu
}

/// Makes it an adapter with few features, and with limits that small tensors exceed.
fn weaken(gpu: &mut Open<Gpu>, page_bytes: usize) {
    let Gpu { context, room, tile, .. } = &mut gpu.backend;
    context.target =
        Target { page_bytes, max_groups: 64, subgroup: 1, has_f16: false, ..context.target };
    (*room, *tile) = (None, Some([2, 1]));
}

/// The results of a program with one input and no communication. They must be the same whether its
/// commands are recorded in the call or ahead of it.
fn run(gpu: &mut Open<Gpu>, program: &Program, input: &[u8]) -> (Vec<u8>, Option<BadIndex>) {
    translation::check(program, gpu.backend.context.target);
    gpu.load(0, program).unwrap_or_else(|error| panic!("{error}: {program:?}"));
    let [first, later @ ..] = [(); 3].map(|()| crate::cpu::tests::run(gpu, 0, input));
    assert!(later.iter().all(|again| *again == first), "the bits do not repeat: {program:?}");
    first
}

/// The arena after `program` on `wgpu:0`, which for odd seeds is weakened.
pub fn outcome(seed: u64, program: &Program, arena: &[u8]) -> Option<Vec<u8>> {
    thread_local!(static GPUS: RefCell<[Open<Gpu>; 2]> = [gpu(), gpu()].into());
    std::env::var_os("HETR_TEST_WGPU")?;
    let program = crate::cpu::tests::for_gpus(seed, program, arena, &super::capabilities())?;
    GPUS.with_borrow_mut(|gpus| {
        weaken(&mut gpus[1], (arena.len() / 3).max(4096).next_power_of_two());
        Some(run(&mut gpus[seed as usize % 2], &program, arena).0)
    })
}
