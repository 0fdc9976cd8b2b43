//! The emulator proves something only if it refuses what a GPU refuses.
#![allow(unsafe_code)]

use hetr_graph::DType;
use hetr_graph::op::Real;

use super::gpu;
use crate::Error;
use crate::cuda::library::blas::{self, Blas};
use crate::cuda::library::{driver, is_emulator};
use crate::cuda::render::{Gemm, Matrices};
use crate::cuda::{Gpu, probe};

/// On a real GPU these faults would end the context.
fn emulated() -> Gpu {
    assert!(is_emulator(driver::load().unwrap()));
    gpu().backend
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, name: &str) {
    let error = result.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(error.contains(name), "{error:?} is not {name}");
}

/// Runs `body` on 64 integers that `x` points `offset` bytes into.
fn launch(body: &str, grid: [usize; 2], offset: u64) -> Result<Vec<i32>, Error> {
    let gpu = emulated();
    let _entered = gpu.context.enter()?;
    let source = format!("extern \"C\" __global__ void __launch_bounds__(64) f(int* x) {{{body}}}");
    let module = gpu.context.module(&gpu.compiler.compile(&source)?)?;
    let memory = gpu.context.allocate(256)?;
    gpu.compute.clear(&memory)?;
    // SAFETY: the function takes one pointer, and its module outlives the wait.
    unsafe { gpu.compute.launch(module.function("f")?, grid, &[memory.address() + offset]) }?;
    Ok(gpu.compute.read(&memory)?.as_chunks().0.iter().map(|x| i32::from_ne_bytes(*x)).collect())
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn barriers_and_shuffles_work_and_a_missing_barrier_shows() {
    let mirror = |barrier| {
        let body = format!(
            "__shared__ int s[64]; int t = threadIdx.x; s[t] = __shfl_xor_sync(~0u, t + 2, 1); \
             {barrier} x[t] = s[63 - t];"
        );
        launch(&body, [1, 64], 0).unwrap()
    };
    let expected: Vec<_> = (0..64).map(|thread| ((63 - thread) ^ 1) + 2).collect();
    assert_eq!(mirror("__syncthreads();"), expected);
    assert_ne!(mirror(""), expected);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn bad_launches_and_bad_kernels_are_refused() {
    let cases = [
        ("", [0, 64], 0, "INVALID_VALUE"),
        ("", [1 << 31, 64], 0, "INVALID_VALUE"),
        ("", [1, 65], 0, "INVALID_VALUE"),
        ("", [1, 64], 256, "ILLEGAL_ADDRESS"),
        ("x[0] = x[64];", [1, 1], 0, "ILLEGAL_ADDRESS"),
        ("x[-1] = 0;", [1, 1], 0, "ILLEGAL_ADDRESS"),
        ("x[0] = 1;", [1, 1], 2, "LAUNCH_FAILED"),
        ("__shared__ int s[8]; s[threadIdx.x] = 0;", [1, 9], 0, "LAUNCH_FAILED"),
        ("if (threadIdx.x) __syncthreads();", [1, 64], 0, "LAUNCH_TIMEOUT"),
        ("if (threadIdx.x) __shfl_xor_sync(~0u, 0, 1);", [1, 32], 0, "LAUNCH_TIMEOUT"),
        (
            "unsigned r[4]; if (threadIdx.x) load_squares<false>(r, x);",
            [1, 32],
            0,
            "LAUNCH_TIMEOUT",
        ),
        ("unsigned r[4]; load_squares<false>(r, x + 1);", [1, 32], 0, "LAUNCH_FAILED"),
        ("nonsense;", [1, 1], 0, "nonsense"),
    ];
    for (body, grid, offset, name) in cases {
        assert_refused(launch(body, grid, offset), name);
    }
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn the_host_cannot_touch_device_memory_and_sees_a_copy_only_after_a_wait() {
    let gpu = emulated();
    assert_refused(gpu.context.allocate(8), "INVALID_CONTEXT");
    let _entered = gpu.context.enter().unwrap();
    let (memory, host) = (gpu.context.allocate(8).unwrap(), gpu.context.pinned(16).unwrap());
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the system and the emulator check each of these ranges.
    unsafe {
        let file = std::os::fd::AsRawFd::as_raw_fd(&writer);
        assert_eq!(libc::write(file, memory.address() as _, 1), -1);
        assert_refused(gpu.copies.upload(memory.address(), memory.address() as _, 8), "INVALID");
        assert_refused(gpu.copies.download(host.start(), memory.address(), 9), "INVALID");
        assert_refused(gpu.copies.download(host.start().add(9), memory.address(), 8), "INVALID");
        // Another test's wait may let the copy happen, so it has many chances to be late.
        let is_late = |_| {
            host.start().write_volatile(0);
            gpu.copies.download(host.start(), memory.address(), 8).unwrap();
            let before = host.start().read_volatile();
            gpu.copies.wait().unwrap();
            assert_eq!(host.start().read_volatile(), 0xff);
            before == 0
        };
        assert!((0..100).any(is_late));
    }
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn bad_leading_dimensions_and_alignments_are_refused() {
    let cases = [(2, 4, "INVALID_VALUE"), (4, 4, "ILLEGAL_ADDRESS"), (3, 8, "NOT_SUPPORTED")];
    for (leading, alignment, name) in cases {
        let gpu = emulated();
        let _entered = gpu.context.enter().unwrap();
        blas::version(gpu.driver.major).unwrap();
        let blas = Blas::new(gpu.context).unwrap();
        let [memory, workspace] = [40, 4096].map(|bytes| gpu.context.allocate(bytes).unwrap());
        let matrices = [leading, 3, 3, 3].map(|leading| Matrices {
            dtype: DType::F32,
            is_transposed: false,
            leading,
            step: 0,
            alignment,
        });
        let (scale, activation) = (Real(1.0), None);
        let gemm = Gemm {
            batch: 1,
            m: 3,
            n: 3,
            k: 3,
            matrices,
            scale,
            adds: false,
            has_bias: false,
            activation,
        };
        let run =
            |plan| blas.run(&plan, &[memory.address() + 4; 4], workspace.address(), &gpu.compute);
        assert_refused(blas.plan(&gemm, false).and_then(run).and(gpu.compute.wait()), name);
    }
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_copy_to_shared_memory_arrives_only_after_its_wait() {
    let copy = |wait| {
        let body = format!(
            "alignas(16) __shared__ int s[4]; x[1] = 7; copy_async(s, x, true); {wait} x[0] = s[1]; \
             wait_for_copies();"
        );
        launch(&body, [1, 1], 0).unwrap()[0]
    };
    assert_eq!([copy("wait_for_copies();"), copy("")], [7, -1]);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn it_is_never_reported_as_a_gpu() {
    assert_refused(probe(), "emulator");
}
