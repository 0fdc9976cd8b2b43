//! What happens with NVIDIA's libraries missing, oddly named or mismatched. A process loads them
//! once, so each test runs itself again in a process of its own.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use hetr::nn::{Convolution, Linear};
use hetr::optim::{Optimizer, Sgd};
use hetr::{Builder, Devices, Graph, Transformer, Window};

use crate::common::*;

const VERSIONED: [&str; 8] = [
    "libcuda.so.1",
    "libnvrtc.so.13",
    "libcublasLt.so.13",
    "libnccl.so.2",
    "libcudnn.so.9",
    "libcudnn_graph.so.9",
    "libcudnn_ops.so.9",
    "libcudnn_cnn.so.9",
];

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
    // Without a home Python does not start, so none of this system's wheels is found.
    let usual = [("HETR_TEST_IS_CHILD", "1"), ("PYTHONHOME", "/nowhere")];
    let variables = usual.iter().chain(variables).copied();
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
fn libraries_are_found_in_the_wheels_that_python_has() {
    let (system, site) = (libraries(&VERSIONED[..1]), tempfile::tempdir().unwrap());
    let folder = site.path().join("nvidia/cu13/lib");
    std::fs::create_dir_all(&folder).unwrap();
    // A copy that knows its own name, as NVIDIA's do.
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    compiler.args(["-shared", "-Wl,--no-as-needed,-soname,libnvrtc.so.13", "-o"]);
    assert!(
        compiler.arg(folder.join("libnvrtc.so.13")).arg(emulator()).status().unwrap().success()
    );
    let variables = [("PYTHONHOME", ""), ("PYTHONPATH", site.path().to_str().unwrap())];
    assert_gpu_says(system.path(), &variables, WORKS);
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
    says(
        "HETR_EMULATOR_MEMORY",
        "1000",
        &["gpu:0: out of GPU memory: 1.", "KiB could not", "of 1000 B free"],
    );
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

/// Trains a convolution and a matmul on some GPUs, which must give the CPU's losses. The third step
/// is marked.
fn train_on(settings: Builder) -> hetr::Result<()> {
    let g = Graph::new();
    let axes @ [batch, y, x, channel] =
        [("batch", 10), ("y", 5), ("x", 4), ("channel", 3)].map(|(name, len)| g.axis(name, len));
    let (images, labels) = (g.input::<f32>("images", axes), g.input::<i64>("labels", batch));
    let (hidden, class) = (g.axis("hidden", 6), g.axis("class", 7));
    let features = Convolution::new("conv", &Window::new([y, x], 3).padding(1), channel, hidden)
        .apply(images)
        .tanh();
    let logits = Linear::new("out", &features.axes()[1..], class).apply(features);
    let loss = logits.cross_entropy(labels, class).mean(batch);
    let outputs = [loss, Sgd::new(0.3).minimize(loss)];
    let [placed, plain] = [settings.build()?, Transformer::new()];
    let steps = [placed.computation(outputs)?, plain.computation(outputs)?];
    let (data, classes) =
        (noise(&shape(&axes), 0).mapv(|x| x as f32), array(&[10], (0..7i64).cycle()));
    for marks in [["", ""], ["", ""], ["<", ">"]] {
        let feeds = || [images.feed(&data), labels.feed(&classes)];
        eprint!("{}", marks[0]);
        let actual = steps[0].run(feeds())?;
        eprint!("{}", marks[1]);
        assert_close(&values(&actual, loss), &values(&steps[1].run(feeds())?, loss));
    }
    Ok(())
}

fn on_gpus(count: u32) -> Builder {
    Transformer::builder().devices(Devices::gpu(0..count)).split("data".parse().unwrap())
}

/// On one GPU and then on two.
fn train() {
    for count in [1, 2] {
        train_on(on_gpus(count)).unwrap_or_else(|error| eprintln!("error: {error}"));
    }
}

/// What was queued in the marked steps.
fn warm_steps(names: &[&str]) -> [String; 2] {
    let printed = in_own_process(libraries(names).path(), &[("HETR_EMULATOR_TRACE", "1")], train);
    let steps = printed
        .split('<')
        .skip(1)
        .map(|rest| rest.split('>').next().unwrap().replace("emulator: ", ""));
    Vec::from_iter(steps).try_into().unwrap_or_else(|_| panic!("{printed}"))
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_warm_step_is_one_graph_and_gradients_go_through_nccl_or_else_from_gpu_to_gpu() {
    let [one, two] = warm_steps(&VERSIONED);
    // The images with the labels; the loss and whether an index was bad.
    assert_eq!(one, "upload\ngraph\ndownload\ndownload\n");
    assert!(two.contains("nccl") && !two.contains("peer copy") && !two.contains("cudnn"), "{two}");
    let [_, two] = warm_steps(&VERSIONED[..3]);
    assert!(two.contains("peer copy") && !two.contains("kernel"), "{two}");
    assert_eq!(two.matches("upload").count(), 2, "{two}");
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_library_that_is_absent_or_old_costs_one_line_and_changes_no_answer() {
    let warnings = |names, variables: &[_]| {
        let printed =
            in_own_process(libraries(names).path(), variables, train).replace(['<', '>'], "");
        let mut lines =
            Vec::from_iter(printed.lines().map(|line| line.replace("hetr: warning: ", "")));
        lines.sort();
        lines
    };
    let assert_slower = |lines: Vec<String>, causes: [&str; 3]| {
        assert_eq!(lines.len(), 3, "{lines:?}");
        for ((line, what), cause) in
            lines.iter().zip(["convolutions", "matmuls", "transfers between GPUs"]).zip(causes)
        {
            assert!(line.starts_with(&format!("{what} take a slower path: {cause}")), "{line}");
        }
    };
    assert_eq!(warnings(&VERSIONED[..], &[]), [""; 0]);
    assert_slower(
        warnings(&VERSIONED[..2], &[]),
        ["cannot find cuDNN", "cannot find cuBLASLt", "cannot find NCCL"],
    );
    let old = [
        ("HETR_EMULATOR_CUDNN", "8907"),
        ("HETR_EMULATOR_CUBLASLT", "111103"),
        ("HETR_EMULATOR_NCCL", "21403"),
    ];
    assert_slower(
        warnings(&VERSIONED, &old),
        ["cuDNN 8.9 is older", "cuBLASLt 11.11 is older", "NCCL 2.14 is older"],
    );
    // A part of cuDNN is missing, and NCCL fails as it joins or at its first message.
    for group in ["0", "1"] {
        assert_eq!(warnings(&VERSIONED[..7], &[("HETR_EMULATOR_NCCL_BREAKS", group)]).len(), 2);
    }
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn a_failure_of_nccl_ends_the_call_with_one_error() {
    let printed =
        in_own_process(libraries(&VERSIONED).path(), &[("HETR_EMULATOR_NCCL_BREAKS", "3")], train);
    assert_eq!(printed.matches("error: ").count(), 1, "{printed}");
    assert_fails_with(Err::<(), _>(printed), &["gpu:1", "NCCL failed: the emulator broke it"]);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn ranks_that_each_see_one_gpu_use_it() {
    if std::env::var_os("HETR_RANK").is_some() {
        return train_on(on_gpus(2)).unwrap();
    }
    // As `srun --gpus-per-task=1` starts them.
    let script = r#"CUDA_VISIBLE_DEVICES=$((3 - HETR_RANK)) exec "$@""#;
    let mut launch = Command::new(env!("CARGO_BIN_EXE_hetr"));
    let [_, printed] = rerun(launch.args(["launch", "-n", "2", "--", "sh", "-c", script, "sh"]));
    assert!(!printed.contains("warning"), "{printed}");
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn the_planner_keeps_within_the_memory_of_the_gpus() {
    let plan = || {
        let g = Graph::new();
        let (batch, a, b) = (g.axis("batch", 8), g.axis("a", 1 << 15), g.axis("b", 1 << 14));
        let loss =
            Linear::new("wide", a, b).apply(g.input::<f32>("x", [batch, a])).sin().sum([batch, b]);
        let hetr = Transformer::builder().devices(Devices::gpu(0..2)).build().unwrap();
        match hetr.computation([Sgd::new(0.1).minimize(loss)]).and_then(|step| step.plan()) {
            Ok(plan) => eprintln!(
                "{} GiB",
                plan.devices().iter().map(|cost| cost.peak_bytes >> 30).max().unwrap()
            ),
            Err(error) => eprintln!("{error}"),
        }
    };
    let folder = libraries(&VERSIONED);
    let says = |bytes| {
        let cache = tempfile::tempdir().unwrap();
        let cache = ("HETR_CACHE", cache.path().to_str().unwrap());
        in_own_process(
            folder.path(),
            &[("HETR_EMULATOR_MEMORY", bytes), ("HETR_EMULATOR_DRY", "1"), cache],
            plan,
        )
    };
    // The weights and their gradients are 4 GiB.
    assert_eq!(says("3000000000"), "2 GiB\n");
    assert_fails_with(Err::<(), _>(says("2000000000")), &["gpu:", "1.6 GiB"]);
}

/// What `hetr devices --test` prints, and whether it passes.
fn device_test(arguments: &[&str], variables: &[(&str, &str)]) -> (String, bool) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hetr"));
    let output = command
        .args(["devices", "--test"])
        .args(arguments)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        output.status.success(),
    )
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn the_device_test_passes_and_reaches_every_tuned_path() {
    let cache = Path::new(&std::env::var_os("HETR_CACHE").unwrap()).to_owned();
    let own = cache.join("device-test");
    let variables = [("HETR_CACHE", own.to_str().unwrap()), ("HETR_EMULATOR_TRACE", "1")];
    let (printed, passes) = device_test(&["--devices", "cpu:0,gpu:0"], &variables);
    let table =
        Vec::from_iter(printed.lines().filter(|line| !line.starts_with("emulator: "))).join("\n");
    assert!(passes && !table.contains("warning"), "{table}");

    let mut reached = printed;
    for file in own.join("cuda").read_dir().unwrap().map(Result::unwrap) {
        let bytes = std::fs::read(file.path()).unwrap();
        reached += String::from_utf8_lossy(&bytes).split_once("\nextern").unwrap().1;
        // For NVRTC to compile too.
        std::fs::create_dir_all(cache.join("cuda")).unwrap();
        std::fs::write(cache.join("cuda").join(file.file_name()), bytes).unwrap();
    }
    #[rustfmt::skip]
    let paths = [
        "emulator: cublasLt", "emulator: cudnn", "flash_forward<2", "flash_forward<1, 32, 128", "flash_by_queries<",
        "flash_by_keys<", "attend_once<", "merge_parts<", "attention_slopes(", "matvec_along<1", "matvec_along<7",
        "matvec_across<", "f32 rest", "#pragma unroll 8", "totals[4]", "return part1(", "merge_runs(", "winner",
    ];
    assert_eq!(Vec::from_iter(paths.iter().filter(|path| !reached.contains(**path))), [&""; 0]);
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn the_device_test_fails_on_a_wrong_result_and_on_an_absent_gpu() {
    let (printed, passes) =
        device_test(&["batched", "--devices", "cpu:0,gpu:0,gpu:9"], &[("HETR_EMULATOR_DRY", "1")]);
    let row = printed.lines().find(|line| line.starts_with("matmul, batched")).expect(&printed);
    let verdicts =
        Vec::from_iter(row.split(' ').filter(|word| ["ok", "WRONG", "FAILED"].contains(word)));
    assert_eq!((verdicts, passes), (vec!["ok", "WRONG", "FAILED"], false), "{printed}");
    assert!(
        printed.contains("there is no such GPU") && printed.contains("1 of 3 passed"),
        "{printed}"
    );
}

#[test]
#[ignore = "needs scripts/test-cuda"]
fn the_device_test_fails_on_a_gpu_that_cannot_be_used() {
    let folder = libraries(&VERSIONED[..1]);
    let variables =
        [("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("PYTHONHOME", "/nowhere")];
    let (printed, passes) = device_test(&["batched"], &variables);
    assert!(!passes && printed.contains("on gpu:0: gpu:0: cannot find NVRTC"), "{printed}");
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
