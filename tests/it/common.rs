use std::process::Command;

use hetr::ndarray::{ArrayD, ArrayViewD, IxDyn};
use hetr::{
    Axis, Builder, DType, Device, Element, Feed, Graph, Launcher, Reference, Results, Tensor,
    Transformer,
};

/// Makes two tests of a function, one per launcher. Both may be ignored for a reason.
macro_rules! on_both_launchers {
    ($name:ident) => {
        mod $name {
            #[test]
            fn threads() {
                super::$name(hetr::Launcher::Threads);
            }

            #[test]
            #[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
            fn mpi() {
                super::$name(hetr::Launcher::Mpi);
            }
        }
    };
    ($name:ident, ignore = $what:literal) => {
        mod $name {
            #[test]
            #[ignore = $what]
            fn threads() {
                super::$name(hetr::Launcher::Threads);
            }

            #[test]
            #[ignore = $what]
            fn mpi() {
                super::$name(hetr::Launcher::Mpi);
            }
        }
    };
}

/// Has `wrapper`, such as `env`, run the current test in a process of its own, where it must pass.
/// Returns what that wrote to stdout and to stderr.
pub fn rerun(wrapper: &mut Command) -> [String; 2] {
    let test = std::thread::current().name().unwrap().to_owned();
    let arguments = ["--exact", &test, "--include-ignored", "--nocapture"];
    let output = wrapper.arg(std::env::current_exe().unwrap()).args(arguments).output().unwrap();
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success() && out.contains("running 1 test"), "{out}{err}");
    [out, err]
}

/// How many GPUs tests are to use.
pub fn gpus() -> u32 {
    let count = std::env::var("HETR_TEST_WGPU").or_else(|_| std::env::var("HETR_TEST_GPUS"));
    count.map_or(0, |count| count.parse().unwrap())
}

/// One of those, or else of CUDA.
pub fn gpu(id: u32) -> Device {
    if std::env::var_os("HETR_TEST_WGPU").is_some() { Device::wgpu(id) } else { Device::gpu(id) }
}

/// One device for the tests of ops: `gpu:0` if tests are to use GPUs, and otherwise `cpu:0`.
pub fn one_device() -> Transformer {
    let device = if gpus() > 0 { gpu(0) } else { Device::cpu(0) };
    Transformer::builder().default_device(device).build().unwrap()
}

pub fn builder(launcher: Launcher) -> Builder {
    Transformer::builder().launcher(launcher).server(env!("CARGO_BIN_EXE_hetr"))
}

/// Settings that split the batch over `cpu:0` and `cpu:1`, whether or not that pays.
pub fn data_parallel(launcher: Launcher) -> Builder {
    builder(launcher).devices(hetr::Devices::cpu(0..2)).split("data".parse().unwrap())
}

pub fn transformer(launcher: Launcher) -> Transformer {
    builder(launcher).build().unwrap()
}

pub fn shape(axes: &[Axis]) -> Vec<usize> {
    axes.iter().map(|axis| axis.len().unwrap()).collect()
}

pub fn array<T>(shape: &[usize], values: impl IntoIterator<Item = T>) -> ArrayD<T> {
    ArrayD::from_shape_vec(IxDyn(shape), values.into_iter().take(shape.iter().product()).collect())
        .unwrap()
}

/// 0, 1, 2 and so on, in row-major order.
pub fn counting(shape: &[usize]) -> ArrayD<f32> {
    array(shape, (0..).map(|i| i as f32))
}

/// Distinct values in -1..1.
pub fn noise(shape: &[usize], seed: u64) -> ArrayD<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    array(shape, std::iter::repeat_with(|| 2.0 * random.f64() - 1.0))
}

pub fn constant<'g, T: Element>(
    g: &'g Graph,
    axes: &[Axis<'g>],
    values: impl IntoIterator<Item = T>,
) -> Tensor<'g> {
    g.constant(&array(&shape(axes), values), axes)
}

/// A variable, so that it lives on devices and has to be transferred, unlike a constant.
pub fn variable<'g>(
    g: &'g Graph,
    name: &str,
    axes: &[Axis<'g>],
    values: impl IntoIterator<Item = f32>,
) -> Tensor<'g> {
    g.variable_from(name, constant(g, axes, values))
}

/// The elements of a result of any dtype, in row-major order.
pub fn values(results: &Results, tensor: Tensor) -> Vec<f64> {
    fn widen<T: Copy>(view: hetr::Result<ArrayViewD<T>>, to: fn(T) -> f64) -> Vec<f64> {
        view.unwrap().iter().copied().map(to).collect()
    }
    match tensor.dtype() {
        DType::Bool => widen(results.get::<bool>(tensor), f64::from),
        DType::I32 => widen(results.get::<i32>(tensor), f64::from),
        DType::I64 => widen(results.get::<i64>(tensor), |int| int as f64),
        DType::I8 => widen(results.get::<i8>(tensor), f64::from),
        DType::I16 => widen(results.get::<i16>(tensor), f64::from),
        DType::U8 => widen(results.get::<u8>(tensor), f64::from),
        DType::U16 => widen(results.get::<u16>(tensor), f64::from),
        DType::U32 => widen(results.get::<u32>(tensor), f64::from),
        DType::F16 => widen(results.get::<hetr::f16>(tensor), f64::from),
        DType::BF16 => widen(results.get::<hetr::bf16>(tensor), f64::from),
        DType::U64 => widen(results.get::<u64>(tensor), |int| int as f64),
        DType::F32 => widen(results.get::<f32>(tensor), f64::from),
        DType::F64 => widen(results.get::<f64>(tensor), f64::from),
        other => unreachable!("{other}"),
    }
}

/// Runs a graph without inputs once.
pub fn evaluate<const N: usize>(hetr: &Transformer, outputs: [Tensor; N]) -> [Vec<f64>; N] {
    let results = hetr.computation(outputs).unwrap().run([]).unwrap();
    outputs.map(|output| values(&results, output))
}

/// Whether each element is within `tolerance`, relative to the largest expected one.
pub fn is_close(actual: &[f64], expected: &[f64], tolerance: f64) -> bool {
    is_close_above(actual, expected, tolerance, 0.0)
}

/// The same, for values that may be all that is left when terms of the size `floor` cancel.
pub fn is_close_above(actual: &[f64], expected: &[f64], tolerance: f64, floor: f64) -> bool {
    let scale =
        expected.iter().filter(|x| x.is_finite()).fold(floor, |scale: f64, x| scale.max(x.abs()));
    let agree = |(a, e): (&f64, &f64)| {
        a == e || (a - e).abs() <= tolerance * scale || a.is_nan() && e.is_nan()
    };
    actual.len() == expected.len() && actual.iter().zip(expected).all(agree)
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64]) {
    assert!(is_close(actual, expected, 1e-5), "{actual:?} is not {expected:?}");
}

/// Runs `values` and `updates` for some steps, and compares each step with the reference
/// interpreter.
#[track_caller]
pub fn assert_same_as_reference<'a>(
    hetr: &Transformer,
    outputs: &[Tensor],
    updates: &[Tensor],
    steps: usize,
    feeds: impl Fn() -> Vec<Feed<'a>>,
) {
    let all = [outputs, updates].concat();
    let (computation, mut reference) = (hetr.computation(all.clone()).unwrap(), Reference::new());
    for _ in 0..steps {
        let (actual, expected) =
            (computation.run(feeds()).unwrap(), reference.run(all.clone(), feeds()).unwrap());
        for &output in outputs {
            assert_close(&values(&actual, output), &values(&expected, output));
        }
    }
}

#[track_caller]
pub fn assert_fails_with<T: std::fmt::Debug, E: std::fmt::Display>(
    result: Result<T, E>,
    parts: &[&str],
) {
    let message = match result {
        Ok(value) => panic!("expected an error with {parts:?}, got {value:?}"),
        Err(error) => error.to_string(),
    };
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

/// How many damaged files a test of a reader tries. `HETR_MUTATIONS=100000` runs more.
pub fn mutations() -> usize {
    std::env::var("HETR_MUTATIONS").map_or(300, |count| count.parse().unwrap())
}

/// `bytes` with a few changes, many of which bring in one of `telling`.
pub fn mutated(bytes: &[u8], telling: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let (at, byte) = (random.usize(..bytes.len()), *random.choice(telling).unwrap());
        match random.u8(..10) {
            0..3 => bytes[at] ^= 1 << random.u8(..8),
            3 => bytes.insert(at, byte),
            4 => _ = bytes.remove(at),
            _ => bytes[at] = byte,
        }
    }
    bytes
}
