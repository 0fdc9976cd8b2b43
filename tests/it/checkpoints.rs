//! Saving and loading variables.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use hetr::data::Arrays;
use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{Devices, Error, Graph, Init, Launcher, Tensor, Transformer, bf16};
use serde_json::Value;
use tempfile::TempDir;

use crate::array_files::fixture;
use crate::common::*;
use crate::gpt::{Size, TOKENS, gpt};

/// A folder that lasts as long as the first value, and the path of a file in it.
fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    (folder, path)
}

/// Gives these variables their homes and their values there.
fn settle<const N: usize>(hetr: &Transformer, variables: [Tensor; N]) {
    hetr.computation(variables).unwrap().run([]).unwrap();
}

/// `w` of f32[5, 3], and `b` of i64[3], whose first values count from `from`.
fn pair(g: &Graph, devices: Devices, from: i64) -> [Tensor<'_>; 2] {
    let (row, column) = (g.axis("row", 5), g.axis("column", 3));
    g.on(devices, || {
        let w = variable(g, "w", &[row, column], (from..).map(|i| i as f32));
        [w, g.variable_from("b", constant(g, &[column], from..))]
    })
}

fn pair_from(from: i64) -> Arrays {
    let w = array(&[5, 3], (from..).map(|i| i as f32));
    Arrays::new().with("w", &w).with("b", &array(&[3], from..))
}

fn held(hetr: &Transformer, [w, b]: [Tensor; 2]) -> Arrays {
    Arrays::new().with("w", &hetr.get::<f32>(w).unwrap()).with("b", &hetr.get::<i64>(b).unwrap())
}

fn by_rows() -> Devices {
    Devices::cpu(0..2).parallel("row")
}

on_both_launchers!(every_placement_writes_the_same_file_and_reads_it);
fn every_placement_writes_the_same_file_and_reads_it(launcher: Launcher) {
    let ((_folder, path), mut files) = (scratch(), Vec::new());
    let grid = || Devices::cpu(0..4).mesh([("x", 2), ("y", 2)]);
    let g = Graph::new();
    Transformer::new().save(pair(&g, Devices::cpu([0]), 1), &path).unwrap();
    assert_eq!(Arrays::read(&path), Ok(pair_from(1)));
    for devices in [
        Devices::cpu([1]),
        by_rows().shares([1, 4]),
        Devices::cpu(0..4).parallel("column"),
        grid().split("row", "x").split("column", "y"),
        grid().split("column", "x"),
        grid().split("row", "y").split("row", "x"),
    ] {
        let (g, hetr) = (Graph::new(), transformer(launcher));
        let variables = pair(&g, devices, 100);
        let read = hetr.computation(variables).unwrap();
        hetr.load(variables, &path).unwrap();
        assert_eq!(held(&hetr, variables), pair_from(1));
        assert_eq!(values(&read.run([]).unwrap(), variables[1]), [1.0, 2.0, 3.0]);
        files.push(fs::read(&path).unwrap());
        hetr.save(variables, &path).unwrap();
    }
    let last = fs::read(&path).unwrap();
    assert!(files.iter().all(|file| *file == last));
}

on_both_launchers!(training_goes_on_under_any_other_strategy);
fn training_goes_on_under_any_other_strategy(launcher: Launcher) {
    let (g, (_folder, path)) = (Graph::new(), scratch());
    let model = gpt(&g, Size { layers: 2, width: 12, heads: 4, context: 5 });
    let loss = model.loss();
    let noisy = loss * (g.uniform::<f32>([]) + 0.5);
    let outputs = [noisy, AdamW::new(0.01).epsilon(1e-4).minimize(noisy)];
    let [x, y] = [1, 2].map(|seed| noise(&[7, 5], seed).mapv(|x| (x.abs() * TOKENS as f64) as i64));
    let step = |step: &hetr::Computation| {
        values(&step.run([model.tokens.feed(&x), model.targets.feed(&y)]).unwrap(), noisy)[0]
    };

    let ways = [(3, "fsdp"), (2, "pipeline"), (4, "zero1,tensor=2"), (3, "tensor"), (2, "data")];
    let broken = Vec::from_iter(ways.map(|(count, way)| {
        let hetr = builder(launcher).devices(Devices::cpu(0..count)).split(way.parse().unwrap());
        let hetr = hetr.build().unwrap();
        let computation = hetr.computation(outputs).unwrap();
        // The last loads before its variables have homes.
        if way != "data" {
            computation.plan_for(&[("batch", 7)]).unwrap();
        }
        if path.exists() {
            hetr.load(g.variables(), &path).unwrap();
        }
        let loss = step(&computation);
        hetr.save(g.variables(), &path).unwrap();
        loss
    }));
    let one = Transformer::new();
    let unbroken = one.computation(outputs).unwrap();
    assert_close(&broken, &ways.map(|_| step(&unbroken)));
}

on_both_launchers!(a_weight_tied_across_stages_has_one_entry_and_one_state);
fn a_weight_tied_across_stages_has_one_entry_and_one_state(launcher: Launcher) {
    let (g, hetr, (_folder, path)) = (Graph::new(), transformer(launcher), scratch());
    let w = variable(&g, "w", &[], [2.0]);
    let loss = g.on(Devices::cpu([1]), || g.on(Devices::cpu([0]), || w * 3) * w);
    settle(&hetr, [Sgd::new(0.1).momentum(0.9).minimize(loss)]);
    hetr.save(g.variables().into_iter().chain([w]), &path).unwrap();
    let saved = Arrays::read(&path).unwrap();
    let all = saved.names().filter_map(|name| saved.get::<f32>(name).ok());
    assert_close(&Vec::from_iter(all.map(|value| value.sum().into())), &[0.8, 12.0]);
}

on_both_launchers!(empty_shards_load_and_save);
fn empty_shards_load_and_save(launcher: Launcher) {
    let (g, hetr, (_folder, path)) = (Graph::new(), transformer(launcher), scratch());
    let axes = [g.axis("row", 2), g.axis("column", 3)];
    let (w, nothing, max) = g.on(Devices::cpu(0..4).parallel("row"), || {
        let w = g.variable::<f32>("w", axes, Init::Zeros);
        (w, g.variable::<f32>("nothing", [axes[0], g.axis("none", 0)], Init::Zeros), w.max(axes))
    });
    let original = Arrays::new()
        .with("w", &array(&[2, 3], (-6..).map(|i| i as f32)))
        .with("nothing", &counting(&[2, 0]));
    original.write(&path).unwrap();
    let computation = hetr.computation([max, nothing]).unwrap();
    hetr.load([w, nothing], &path).unwrap();
    assert_eq!(values(&computation.run([]).unwrap(), max), [-1.0]);
    fs::remove_file(&path).unwrap();
    hetr.save([w, nothing], &path).unwrap();
    assert_eq!(Arrays::read(&path), Ok(original));
    hetr.load([w, nothing], &path).unwrap();
}

on_both_launchers!(values_are_saved_and_loaded_wherever_they_are);
fn values_are_saved_and_loaded_wherever_they_are(launcher: Launcher) {
    let (g, (_folder, path)) = (Graph::new(), scratch());
    let row = g.axis("row", 3);
    let names = ["resident", "placed", "placed.set", "unplaced", "unplaced.set"];
    let all = g.on(by_rows(), || names.map(|name| g.variable::<f32>(name, row, Init::Normal(1.0))));
    let prepare = |value: f32| {
        let hetr = transformer(launcher);
        settle(&hetr, [all[0]]);
        // A third device, so that the job has to be replaced.
        hetr.computation([g.on(Devices::cpu([2]), || all[1] + all[2])]).unwrap();
        for index in [0, 2, 4] {
            hetr.set(all[index], &array(&[3], [value, index as f32, 0.0])).unwrap();
        }
        hetr
    };
    let held = |hetr: &Transformer| {
        let add = |held: Arrays, &variable: &Tensor| {
            held.with(&variable.name(), &hetr.get::<f32>(variable).unwrap())
        };
        all.iter().fold(Arrays::new(), add)
    };
    let (first, second) = (prepare(1.0), prepare(2.0));
    first.save(all, &path).unwrap();
    assert_eq!(Arrays::read(&path), Ok(held(&prepare(1.0))));
    second.load(all, &path).unwrap();
    settle(&second, all);
    assert_eq!(held(&second), held(&first));
}

#[test]
fn a_variable_is_initialised_for_saving_where_another_graph_placed_it() {
    let (placing, saving, hetr) = (Graph::new(), Graph::new(), Transformer::new());
    hetr.computation(pair(&placing, by_rows(), 1)).unwrap();
    let (_folder, path) = scratch();
    let misfit = saving.variable::<f32>("other", saving.axis("two", 2), Init::Zeros);
    hetr.save(pair(&saving, Devices::cpu([0]), 1), &path).unwrap();
    assert_eq!(Arrays::read(&path), Ok(pair_from(1)));

    let third = Graph::new();
    let w = third.variable::<f32>("w", third.axis("two", 2), Init::Zeros);
    assert_fails_with(hetr.save([w], &path), &["\"w\" is f32[2] here", "f32[5, 3]"]);
    assert_fails_with(hetr.load([w], &path), &["\"w\" is f32[2] here", "f32[5, 3]"]);
    assert_fails_with(hetr.save([misfit + 1], &path), &["is not a variable"]);
    assert_fails_with(hetr.save([misfit], path.with_extension("npz")), &["as safetensors"]);
    assert_fails_with(hetr.save([misfit], path.parent().unwrap()), &["not a regular file"]);
    assert_eq!(Arrays::read(&path), Ok(pair_from(1)));
}

on_both_launchers!(files_from_python_load_and_floats_convert);
fn files_from_python_load_and_floats_convert(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let axes = [g.axis("row", 2), g.axis("column", 3)];
    let (same, wider, narrower, mask, w) = g.on(by_rows(), || {
        (
            g.variable::<f32>("float32", axes, Init::Zeros),
            g.variable::<f64>("float16", axes, Init::Zeros),
            g.variable::<bf16>("float64", axes, Init::Zeros),
            g.variable::<bool>("bool", axes, Init::Zeros),
            g.variable::<f32>("w", [axes[0], axes[1], g.axis("depth", 4)], Init::Zeros),
        )
    });
    g.uniform::<f32>(axes);
    let counter = *g.variables().last().unwrap();
    assert!(counter.name().starts_with("random."));
    let (_folder, zeros) = scratch();
    settle(&hetr, [same, wider, narrower, mask, w]);
    hetr.save(g.variables(), &zeros).unwrap();

    for name in ["plain.safetensors", "compressed-fortran-big-endian.npz"] {
        hetr.load(g.variables(), &zeros).unwrap();
        hetr.load([same, wider, narrower, mask, counter], fixture(name)).unwrap();
        for value in evaluate(&hetr, [same, wider, narrower]) {
            assert_eq!(value, [0.0, 1.0, 2.0, 3.0, 100.0, -1.0]);
        }
        assert_eq!(evaluate(&hetr, [mask]), [[0.0, 1.0, 1.0, 1.0, 1.0, 1.0]]);
    }
    // Their other entries are of types that cannot be read.
    for name in ["with-f8.safetensors", "with-strings.npz"] {
        hetr.load([w], &zeros).unwrap();
        hetr.load([w], fixture(name)).unwrap();
        assert_eq!(hetr.get(w), Ok(counting(&[2, 3, 4])));
    }
}

#[test]
fn loading_nothing_or_from_an_empty_folder_is_refused() {
    let (g, hetr, (folder, _)) = (Graph::new(), Transformer::new(), scratch());
    let refusal = || hetr.load(g.variables(), folder.path()).unwrap_err().to_string();
    assert!(refusal().contains("no variables to load it into"), "{}", refusal());
    variable(&g, "w", &[], [5.0]);
    assert!(refusal().contains("a folder with no checkpoint"), "{}", refusal());
}

#[test]
fn a_file_of_another_model_is_refused_with_every_difference() {
    let (g, hetr, (folder, _)) = (Graph::new(), Transformer::new(), scratch());
    let variables = pair(&g, by_rows(), 1);
    let [fits, _] = ["fits", "bias"].map(|name| variable(&g, name, &[], [5.0]));
    settle(&hetr, variables);
    let other = Arrays::new()
        .with("fits", &counting(&[]))
        .with("w", &counting(&[3, 5]))
        .with("b", &array(&[3], 0i32..))
        .with("head.bias", &counting(&[]));
    for (name, unused) in [("other.safetensors", "f32[]"), ("other.npz", "an array")] {
        other.write(folder.path().join(name)).unwrap();
        let error = hetr.load(g.variables(), folder.path().join(name)).unwrap_err();
        let expected = format!(
            "{name} does not fit the variables:
  \"w\" is f32[5, 3], but the file has f32[3, 5]
  \"b\" is i64[3], but the file has i32[3]
  \"bias\" is f32[], but the file has nothing
  \"head.bias\" is no variable, but the file has {unused}"
        );
        assert!(error.to_string().ends_with(&expected), "{error}");
        assert!(matches!(error, Error::OtherModel { mismatches, .. } if mismatches.len() == 4));
        assert_eq!(
            (held(&hetr, variables), hetr.get(fits)),
            (pair_from(1), Ok(array(&[], [5f32])))
        );
    }
}

on_both_launchers!(a_damaged_file_changes_no_variable);
fn a_damaged_file_changes_no_variable(launcher: Launcher) {
    let (_folder, path) = scratch();
    Transformer::new().save(pair(&Graph::new(), by_rows(), 1), &path).unwrap();
    let good = fs::read(&path).unwrap();
    let header_len = u64::from_le_bytes(good[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&good[8..][..header_len]).unwrap();
    let mut crc = flate2::Crc::new();
    crc.update(&good[good.len() - 60..]);
    assert_eq!(header["__metadata__"]["crc32.w"], format!("{:08x}", crc.sum()));

    // `w` is read by its devices and `b` by the driver.
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let variables = pair(&g, Devices::cpu(0..2).parallel("column"), 100);
    settle(&hetr, [variables[0]]);
    let load = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        hetr.load(variables, &path)
    };
    let edited = |from: &str, to: &str| {
        let at = good.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
        load(&[&good[..at], to.as_bytes(), &good[at + from.len()..]].concat())
    };
    let flipped = |at: usize| load(&[&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat());
    assert_fails_with(flipped(good.len() - 1), &["model.safetensors", "\"w\" does not match"]);
    assert_fails_with(flipped(8 + header_len), &["\"b\" does not match its checksum"]);
    for (from, to) in
        [("[5,3]", "[3,5]"), ("F32", "I32"), ("hetr-", "help-"), ("header_", "hEader_")]
    {
        assert_fails_with(edited(from, to), &["header does not match its checksum"]);
    }
    assert_fails_with(edited(r#"version":"1"#, r#"version":"2"#), &["version 2", "only version 1"]);
    assert_fails_with(load(b"<html>"), &["HTML"]);
    for at in 0..good.len() {
        assert!(matches!(flipped(at), Err(Error::File { .. })), "byte {at}");
        assert_fails_with(load(&good[..at]), &[if at > 8 { "cut short" } else { "it is" }]);
    }
    assert_eq!(held(&hetr, variables), pair_from(100));
    load(&good).unwrap();
    assert_eq!(held(&hetr, variables), pair_from(1));
}

const FOLDER: &str = "HETR_TEST_FOLDER";

/// Runs this test again in a process of its own, behind `wrapper`, with a folder in [`FOLDER`].
fn run_alone(wrapper: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    rerun(Command::new("env").args(wrapper).env(FOLDER, folder.path()));
}

on_both_launchers!(a_relative_path_follows_the_working_folder);
fn a_relative_path_follows_the_working_folder(launcher: Launcher) {
    let Some(folder) = env::var_os(FOLDER) else {
        return run_alone(&[]);
    };
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let variables = pair(&g, by_rows(), 1);
    settle(&hetr, variables);
    env::set_current_dir(&folder).unwrap();
    hetr.save(variables, "saved").unwrap();
    assert_eq!(Arrays::read(Path::new(&folder).join("saved")), Ok(pair_from(1)));
    pair_from(7).write("other.safetensors").unwrap();
    hetr.load(variables, "other.safetensors").unwrap();
    assert_eq!(held(&hetr, variables), pair_from(7));
}

on_both_launchers!(a_full_disk_loses_nothing, ignore = "needs user namespaces");
fn a_full_disk_loses_nothing(launcher: Launcher) {
    let Some(folder) = env::var_os(FOLDER).map(PathBuf::from) else {
        let mount = r#"mount -t tmpfs -o size=384k tmpfs "$HETR_TEST_FOLDER" && exec "$0" "$@""#;
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount];
        return run_alone(&wrapper);
    };
    let (g, hetr, path) = (Graph::new(), transformer(launcher), folder.join("model.safetensors"));
    let w = g.on(by_rows(), || g.variable::<f32>("w", g.axis("row", 1 << 16), Init::Constant(1.0)));
    settle(&hetr, [w]);
    hetr.save([w], &path).unwrap();
    let (first, second) = (fs::read(&path).unwrap(), counting(&[1 << 16]));
    hetr.set(w, &second).unwrap();

    let full = ["model.safetensors: No space left"];
    assert_fails_with(hetr.save([w], &path), &[full[0], "on cpu:"]);
    assert_fails_with(Transformer::new().save([w], &path), &full);
    assert_fails_with(Arrays::new().with("w", &second).write(&path), &full);
    assert!(fs::read(&path).unwrap() == first && fs::read_dir(&folder).unwrap().count() == 1);

    fs::remove_file(&path).unwrap();
    hetr.save([w], &path).unwrap();
    assert_eq!(Arrays::read(&path), Ok(Arrays::new().with("w", &second)));
}
