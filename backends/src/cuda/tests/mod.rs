//! With `HETR_TEST_GPUS` set, the CPU's kernel tests run on `gpu:0` too, through [`outcome`]. The
//! tests here are of what only a GPU has. `scripts/test-cuda` runs them all.

#[cfg(target_os = "linux")]
mod emulator;
mod kernels;
mod route;

use hetr_graph::program::{BadIndex, Program, Storage, View};
use hetr_graph::{DType, Device};

use super::Gpu;
use super::cache::{self, Cache};
use super::compiler::Compiler;
use crate::client::Open;
use crate::{Client, Settings};

fn device(id: u32) -> Device {
    Device::gpu(id)
}

fn gpu() -> Open<Gpu> {
    Gpu::open(&device(0), Settings::default()).unwrap()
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

#[test]
#[ignore = "needs NVRTC and the kernels that the emulator ran: see scripts/test-cuda"]
fn real_nvrtc_compiles_every_cached_kernel_for_sm_80_and_sm_90() {
    assert!(!super::library::is_emulator(super::library::nvrtc::load().unwrap()));
    let cached = Cache::of_user();
    let sources: Vec<_> = cached.files().filter_map(|path| Some(cache::read(&path)?.0)).collect();
    // Modules share most of their kernels, and small ones are slow to compile for their size.
    let functions = sources.iter().flat_map(|source| super::render::functions_in(source));
    let functions: std::collections::BTreeSet<_> = functions.collect();
    assert!(functions.len() > 100, "only {} kernels are in {:?}", functions.len(), cached.folder);
    let modules = super::render::modules(&functions.iter().collect::<Vec<_>>());
    let texts: Vec<_> = modules.iter().map(|module| module.text.as_str()).collect();
    let checked = Cache { folder: cached.folder.map(|folder| folder.join("nvrtc")) };
    for architecture in [80, 90] {
        let images = Compiler::new(architecture, i32::MAX).unwrap().images(&texts, &checked);
        assert!(images.unwrap().iter().all(|image| image.starts_with(b"\x7fELF")));
        println!("NVRTC compiled {} kernels for sm_{architecture}", functions.len());
    }
    // What a GPU that is newer than the toolkit gets.
    let ptx = Compiler::new(9990, i32::MAX).unwrap().compile(texts[0]).unwrap();
    assert!(String::from_utf8_lossy(&ptx).contains(".entry hetr_0") && ptx.ends_with(&[0]));
}
