//! What happens with NVIDIA's libraries missing, oddly named or mismatched. A process loads them
//! once, so each test runs itself again in a process of its own.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use hetr::ndarray::array;
use hetr::optim::{Optimizer, Sgd};
use hetr::{Devices, Graph, Init, Transformer};

use crate::common::*;

const VERSIONED: [&str; 3] = ["libcuda.so.1", "libnvrtc.so.13", "libcublas.so.13"];

fn emulator() -> PathBuf {
    let folder = std::env::var_os("HETR_TEST_EMULATOR").expect("scripts/test-cuda sets it");
    Path::new(&folder).join("emulator.so")
}

/// A folder in which the emulator has these names. It lacks every symbol that hetr never calls.
fn libraries(names: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        std::os::unix::fs::symlink(emulator(), folder.path().join(name)).unwrap();
    }
    folder
}

/// What `work` prints to stderr in a process with this library path and these variables. Each test
/// passes one `work` only.
fn in_own_process(path: &Path, variables: &[(&str, &str)], work: fn()) -> String {
    if std::env::var_os("HETR_TEST_IS_CHILD").is_some() {
        work();
        std::process::exit(0);
    }
    let known = String::from_utf8_lossy(&std::fs::read("/etc/ld.so.cache").unwrap_or_default())
        .into_owned();
    let has_cuda = ["libcuda.so", "libnvrtc.so"].iter().any(|name| known.contains(name));
    assert!(!has_cuda, "needs a system without CUDA, whose libraries cannot be hidden");
    let variables = [("HETR_TEST_IS_CHILD", "1")].iter().chain(variables).copied();
    let [_, printed] = rerun(Command::new("env").envs(variables).env("LD_LIBRARY_PATH", path));
    printed
}

/// Prints what a product on the GPU gives. The CPU must work before and after it.
fn try_gpu() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (a, b, c) = (g.axis("a", 2), g.axis("b", 2), g.axis("c", 2));
    let (x, y) =
        (variable(&g, "x", &[a, b], [1., 2., 3., 4.]), constant(&g, &[b, c], [1f32, 0., 1., 1.]));
    assert_eq!(evaluate(&hetr, [x.dot(y)]), [[3., 2., 7., 4.]]);
    let product = g.on(gpu(0), || -x.dot(y));
    match hetr.computation([product]).unwrap().run([]) {
        Ok(results) => eprintln!("gives {:?}", values(&results, product)),
        Err(error) => eprintln!("{error}"),
    }
    assert_eq!(evaluate(&hetr, [x + 1]), [[2., 3., 4., 5.]]);
}

#[track_caller]
fn assert_gpu_says(folder: &Path, variables: &[(&str, &str)], parts: &[&str]) {
    assert_fails_with(Err::<(), _>(in_own_process(folder, variables, try_gpu)), parts);
}

const WORKS: &[&str] = &["gives [-3.0, -2.0, -7.0, -4.0]"];

#[test]
#[ignore = "needs a system without CUDA"]
fn without_cuda_the_cpu_works_and_a_gpu_says_what_was_tried() {
    let parts = ["gpu:0: cannot find the NVIDIA driver", "libcuda.so, ", "libcuda.so.1 in LD_LIB"];
    assert_gpu_says(libraries(&[]).path(), &[], &parts);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn libraries_may_have_only_versioned_names_and_only_the_symbols_in_use() {
    assert_gpu_says(libraries(&VERSIONED).path(), &[], WORKS);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_library_that_is_missing_damaged_or_lacks_a_symbol_in_use_is_named() {
    let folder = libraries(&VERSIONED[..2]);
    assert_gpu_says(
        folder.path(),
        &[],
        &["cannot find cuBLAS", "libcublas.so.12", "nvidia-cublas"],
    );
    let folder = libraries(&VERSIONED[..1]);
    assert_gpu_says(folder.path(), &[], &["cannot find NVRTC", "libnvrtc.so.13"]);
    std::fs::write(folder.path().join("libnvrtc.so.13"), "half a download").unwrap();
    assert_gpu_says(folder.path(), &[], &["cannot find NVRTC", "libnvrtc.so.13: file too short"]);

    let mut library = std::fs::read(emulator()).unwrap();
    let at = library.windows(13).position(|name| name == b"cuGraphLaunch").unwrap();
    library[at] = b'_';
    let folder = libraries(&[]);
    std::fs::write(folder.path().join("libcuda.so.1"), library).unwrap();
    assert_gpu_says(folder.path(), &[], &["driver in libcuda.so.1 lacks cuGraphLaunch"]);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_toolkits_cublas_does_not_get_the_cublaslt_of_a_wheel() {
    let (wheel, toolkit) = (libraries(&VERSIONED[..2]), libraries(&[]));
    let build = |folder: &Path, name: &str, source: &str, needs: &[PathBuf]| {
        std::fs::write(folder.join("source.cpp"), source).unwrap();
        let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
        compiler.current_dir(folder).args(["-shared", "-fPIC", "source.cpp", "-o", name]);
        compiler.arg(format!("-Wl,--no-as-needed,-soname,{}.13", name.trim_end_matches(".13")));
        assert!(compiler.args(needs).status().unwrap().success());
    };
    build(wheel.path(), "libcublasLt.so.13", "int newer;", &[]);
    build(toolkit.path(), "libcublasLt.so", "int older;", &[]);
    let needs = [toolkit.path().join("libcublasLt.so"), emulator()];
    build(toolkit.path(), "libcublas.so", "extern int older; int* used = &older;", &needs);
    let path = std::env::join_paths([wheel.path(), toolkit.path()]).unwrap();
    assert_gpu_says(path.as_ref(), &[], WORKS);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn versions_that_do_not_fit_are_explained_and_a_new_gpu_gets_ptx() {
    let folder = libraries(&VERSIONED);
    let says = |name, value, parts| assert_gpu_says(folder.path(), &[(name, value)], parts);
    says("HETR_EMULATOR_DRIVER", "12080", &["from CUDA 13, but the driver supports only CUDA 12"]);
    says("HETR_EMULATOR_ARCHITECTURE", "61", &["no longer supports this GPU, which is sm_61"]);
    says("HETR_EMULATOR_ARCHITECTURE", "120", WORKS);
    says("HETR_EMULATOR_GPUS", "0", &["gpu:0: there is no such GPU: the driver finds none"]);
    says("HETR_EMULATOR_MEMORY", "1000000", &["gpu:0: out of GPU memory: 32.0 MiB"]);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_second_process_compiles_nothing() {
    let (folder, cache) = (libraries(&VERSIONED), tempfile::tempdir().unwrap());
    let (cache, no_compiler) = (("HETR_CACHE", cache.path().to_str().unwrap()), ("CXX", "false"));
    assert_gpu_says(folder.path(), &[cache, no_compiler], &["nvrtcCompileProgram failed"]);
    assert_gpu_says(folder.path(), &[cache], WORKS);
    assert_gpu_says(folder.path(), &[cache, no_compiler], WORKS);
}

/// Trains on one GPU and then on two, and marks the third step of each.
fn train() {
    for count in [1, 2] {
        let g = Graph::new();
        let (batch, n) = (g.axis("batch", 2), g.axis("n", 2));
        let x = g.input::<f32>("x", [batch, n]);
        let update = g.on(Devices::gpu(0..count).parallel(batch), || {
            let w = g.variable::<f32>("w", [n], Init::Uniform(1.0));
            Sgd::new(0.1).minimize(x.dot(w).sin().sum(batch))
        });
        let hetr = Transformer::new();
        let step = hetr.computation([update]).unwrap();
        for mark in ["", "", "<"] {
            eprint!("{mark}");
            step.run([x.feed(&array![[1f32, 2.], [3., 4.]])]).unwrap();
        }
        eprint!(">");
    }
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_warm_step_is_one_graph_and_gpus_copy_from_each_other() {
    let (folder, trace) = (libraries(&VERSIONED), [("HETR_EMULATOR_TRACE", "1")]);
    let printed = in_own_process(folder.path(), &trace, train);
    let printed = printed.replace("emulator: ", "");
    let steps = printed.split('<').skip(1).map(|rest| rest.split('>').next().unwrap());
    let [one, two] = steps.collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!(one, "upload\ngraph\n");
    let counts =
        ["upload", "download", "kernel", "peer copy"].map(|event| two.matches(event).count());
    assert_eq!(counts, [2, 0, 0, 4], "{two}");
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn steps_go_on_without_graphs_if_captures_are_disturbed() {
    let count_up = || {
        let (g, hetr) = (Graph::new(), one_device());
        let x = variable(&g, "x", &[], [0.0]);
        let step = hetr.computation([x.assign(x + 1)]).unwrap();
        (0..6).for_each(|_| _ = step.run([]).unwrap());
        assert_eq!(evaluate(&hetr, [x]), [[6.0]]);
    };
    let variables = [("HETR_EMULATOR_DISTURBED", "1"), ("HETR_EMULATOR_TRACE", "1")];
    let printed = in_own_process(libraries(&VERSIONED).path(), &variables, count_up);
    assert!(printed.contains("kernel") && !printed.contains("graph"), "{printed}");
}
