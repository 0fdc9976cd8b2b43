//! Models that are written again with their trained weights. `scripts/check_training.py` has ONNX
//! Runtime run them.

use std::fs;

use hetr::data::Arrays;
use hetr::f16;

use super::training::{assert_same, folder_with};
use super::*;
use crate::cli::Folder;

const TRAIN: &str = "train model.onnx --data data.npz --label y --optimizer sgd";

/// In `--train-mode` hetr runs a file as it is written, like any other runtime.
#[test]
fn a_written_model_computes_what_the_trained_module_does_in_evaluation() {
    let (classify, regress) = ("--loss cross-entropy --lr 0.1", "--loss mse --lr 0.1");
    for (name, recipe, mode) in [
        ("batch_norm_old", classify, "--train-mode"),
        ("shared_batch_norm_old", classify, "--train-mode"),
        ("instance_norm_old", regress, "--train-mode"),
        ("dropout_old", "--loss mse --lr 0", "--train-mode"),
        ("dropout_new", "--loss mse --lr 0", "--train-mode"),
        ("tied_new", classify, "--train-mode"),
        ("spectral_norm_new", classify, ""),
        // The newer exporter writes batch norms for evaluation, with a note that hetr follows.
        ("batch_norm_new", classify, ""),
        ("merged_new", classify, ""),
    ] {
        let folder = folder_with(name);
        folder.hetr(&format!("{TRAIN} {recipe} --steps 5 -o tuned.onnx")).unwrap();
        folder.hetr(&format!("run tuned.onnx --inputs data.npz -o out.npz {mode}")).unwrap();
        assert_same(&folder, "out.npz", "output", name);
    }
}

/// Trains nothing: it sets each weight, and returns the bytes of `tuned.onnx`.
fn written(model: &Onnx, set: impl Fn(&Transformer, &[Tensor])) -> Vec<u8> {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (model, folder) = g.scope("outer", || import(&g, model));
    set(&hetr, model.weights());
    model.write(&hetr, folder.path().join("tuned.onnx")).unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    fs::read(folder.path().join("tuned.onnx")).unwrap()
}

#[test]
fn every_byte_but_those_of_the_weights_stays() {
    let unknown = |message: Message| message.int(900, 7).float(901, 0.5).bytes(902, "kept");
    let model = |weight: Message, half: Message| {
        let model = Onnx::new(17).input("x", F32, "batch 2").metadata("author", "someone");
        let model = model.initializer(weight).initializer(half).ints("shape", &[-1, 2]);
        let model = model.with(1, unknown(node("a = Mul x weight", &[]))).with(903, message());
        let model = model.node("wide = Cast bias", &[unknown(int("to", F32))]);
        model.nodes("b = Add a wide; y = Reshape b shape").output("y", F32, "batch 2")
    };
    let [weight, bias] =
        [("weight", F32), ("bias", F16)].map(|(name, dtype)| unknown(header(name, dtype, &[2])));
    // The elements are in the lists for their types at first.
    let before =
        model(weight.clone().float(4, 1.0).float(4, 2.0), bias.clone().int(5, 0).int(5, 0));
    let actual = written(&before, |hetr, weights| {
        hetr.set(weights[0], &[3f32, 4.0]).unwrap();
        hetr.set(weights[1], &[f16::ONE, f16::NEG_ONE]).unwrap();
    });
    let elements = [3f32, 4.0].map(f32::to_le_bytes).concat();
    let after = model(weight.bytes(9, elements), bias.bytes(9, [0, 0x3c, 0, 0xbc]));
    assert_eq!(actual, after.to_bytes());
}

#[test]
fn copies_get_their_own_weights_and_dropout_in_a_function_is_switched_off() {
    let model = |dropout: &str| {
        let on = message().bytes(1, "value").bytes(5, header("", BOOL, &[]).int(5, 1)).int(20, 4);
        let body = [node("on = Constant", &[on]), node(dropout, &[])];
        let model = Onnx::new(17).function("Drop", &body).input("x", F32, "batch 2");
        model.nodes("a = Mul x a.weight; b = local:Drop a; c = Mul b b.weight; y = local:Drop c")
    };
    let copy = message().bytes(1, "a.weight").bytes(2, "b.weight").bytes(3, "Identity_0");
    let before = model("y = Dropout x - on").with(1, copy.bytes(4, "Identity"));
    let before = before.initializer(floats("a.weight", &[2], &[1.0, 1.0]));
    let actual = written(&before.output("y", F32, "batch 2"), |hetr, weights| {
        hetr.set(weights[1], &[3f32, 4.0]).unwrap();
    });
    let after = model("y = Dropout x -").initializer(floats("a.weight", &[2], &[1.0, 1.0]));
    let after = after.initializer(floats("b.weight", &[2], &[3.0, 4.0]));
    assert_eq!(actual, after.output("y", F32, "batch 2").to_bytes());
}

/// `y = x * weight + offset` for batches of 2, with both tensors in a data file. Only the first is
/// trained, and a step of `--lr 1` takes it to 6 and 8.
fn with_data_file() -> Folder {
    let folder = Folder::new();
    let offset =
        message().bytes(1, "value").bytes(5, external("", &[2], "model.data", 8)).int(20, 4);
    let model = Onnx::new(17).input("x", F32, "2 2").node("offset = Constant", &[offset]);
    let model = model.initializer(external("weight", &[2], "model.data", 0));
    model.nodes("a = Mul x weight; y = Add a offset").output("y", F32, "2 2").save(&folder.0);
    fs::write(folder.path("model.data"), [1f32, 2., 10., 20.].map(f32::to_le_bytes).concat())
        .unwrap();
    let data = |rows| {
        let targets = array(&[rows, 2], [16f32, 28.0].into_iter().cycle());
        Arrays::new().with("x", &ArrayD::<f32>::ones(&[rows, 2][..])).with("y", &targets)
    };
    folder.write("data.npz", data(2));
    folder.write("odd.npz", data(5));
    folder
}

#[test]
fn tensors_of_data_files_go_to_one_beside_the_new_model() {
    let ranks = format!("launch -n 2 -- {}", env!("CARGO_BIN_EXE_hetr"));
    for (starter, placement) in [("", ""), (&*ranks, "--split fsdp")] {
        let folder = with_data_file();
        fs::create_dir(folder.path("new")).unwrap();
        let recipe = "--loss mse --lr 1 --steps 1 --validate odd.npz -o new/tuned.onnx";
        let remarks = folder.remarks(&format!("{starter} {TRAIN} {recipe} {placement}"));
        assert!(remarks.contains("so validation leaves out 1 samples"), "{remarks}");
        fs::remove_file(folder.path("model.data")).unwrap();
        folder.hetr("run new/tuned.onnx --inputs data.npz -o out.npz").unwrap();
        assert_eq!(folder.read("out.npz", "y"), folder.read("data.npz", "y"));
        assert_eq!(fs::read_dir(folder.path("new")).unwrap().count(), 2);
        assert!(folder.path("new/tuned.onnx.data").is_file());
    }
}

#[test]
fn what_cannot_be_written_is_refused_and_leaves_all_files_as_they_were() {
    let folder = with_data_file();
    std::os::unix::fs::symlink("model.onnx", folder.path("link.onnx")).unwrap();
    std::os::unix::fs::symlink("model.data", folder.path("other.onnx.data")).unwrap();
    fs::write(folder.path("tuned.onnx"), "precious").unwrap();
    let contents = || {
        let files = fs::read_dir(&folder.0).unwrap().map(|file| file.unwrap().path());
        std::collections::BTreeMap::from_iter(
            files.map(|path| (path.clone(), fs::read(path).unwrap())),
        )
    };
    let before = contents();
    let train = |rest: &str| folder.hetr(&format!("{TRAIN} --loss mse --steps 1 {rest}"));
    for output in ["model.onnx", "link.onnx", "other.onnx"] {
        let refusal = train(&format!("--lr 1 -o {output}")).unwrap_err();
        assert!(refusal.contains("the model is read from this file"), "{refusal}");
        assert!(!refusal.contains("epoch"), "it comes before any training: {refusal}");
    }
    assert_fails_with(train("--lr 1 -o absent/tuned.onnx"), &["absent/tuned.onnx", "No such file"]);
    assert_fails_with(train("--lr 3e38 -o tuned.onnx"), &["\"weight\"", "no longer finite"]);
    let json =
        "train model.json --data data.npz --label y --loss mse --lr 1 --steps 1 -o tuned.onnx";
    assert_fails_with(folder.hetr(json), &["only an ONNX model"]);
    assert!(contents() == before);
}

#[test]
fn no_damaged_model_that_imports_makes_writing_panic() {
    let (folder, mut random, mut count) = (tempdir().unwrap(), fastrand::Rng::with_seed(0), 0);
    let [path, tuned] = ["model.onnx", "tuned.onnx"].map(|name| folder.path().join(name));
    for name in ["batch_norm_old", "dropout_old", "merged_new"] {
        let bytes = fs::read(format!("tests/it/fixtures/training/{name}.onnx")).unwrap();
        for _ in 0..mutations() / 3 {
            _ = fs::remove_file(&path);
            fs::write(&path, mutated(&bytes, &[0, 1, 2, 10, 18, 42, 58], &mut random)).unwrap();
            let g = Graph::new();
            let Ok(model) = Import::new(&path).into_graph(&g) else { continue };
            if model.write(&Transformer::new(), &tuned).is_ok() {
                let again = Graph::new();
                Import::new(&tuned).into_graph(&again).unwrap();
                count += 1;
            }
        }
    }
    assert!(count > 10, "{count}");
}
