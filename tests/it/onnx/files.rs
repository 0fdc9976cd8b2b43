//! Data files, and files that are not what they should be.

use std::fs;

use super::*;

const LFS: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n";

/// `y = x · w`, with `w` after eight other bytes of this file.
pub fn with_data(location: &str) -> Onnx {
    let model =
        Onnx::new(21).input("x", F32, "1 2").initializer(external("w", &[2, 3], location, 8));
    model.nodes("y = MatMul x w").output("y", F32, "1 3")
}

pub fn data(first: f32) -> Vec<u8> {
    [9.0, 9.0, first, 2.0, 3.0, 4.0, 5.0, 6.0].iter().flat_map(|x| x.to_le_bytes()).collect()
}

fn product(import: Import) -> hetr::Result<Vec<f64>> {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let y = import.into_graph(&g)?.outputs()[0].1;
    Ok(values(&hetr.computation([y])?.run([Feed::new("x", &literal![[1f32, 10.0]])])?, y))
}

#[test]
#[cfg(unix)]
fn data_stays_inside_the_folder_unless_allowed_and_a_cache_of_links_works() {
    use std::os::unix::fs::symlink;
    let root = tempdir().unwrap();
    let [inner, blobs, snapshot] =
        ["inner", "blobs", "snapshot"].map(|name| root.path().join(name));
    [&inner, &blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(blobs.join("7f"), data(1.0)).unwrap();
    symlink("../blobs/7f", inner.join("link")).unwrap();
    for location in ["../blobs/7f", blobs.join("7f").to_str().unwrap(), "link"] {
        let import = Import::new(with_data(location).save(&inner));
        assert_fails_with(
            product(import.clone()),
            &["\"w\"", location, "outside the model's folder"],
        );
        assert_close(&product(import.allow_outside_data()).unwrap(), &[41.0, 52.0, 63.0]);
    }
    symlink(with_data("w.bin").save(&blobs), snapshot.join("model.onnx")).unwrap();
    symlink("../blobs/7f", snapshot.join("w.bin")).unwrap();
    assert_close(&product(Import::new(snapshot.join("model.onnx"))).unwrap(), &[41.0, 52.0, 63.0]);
}

#[test]
#[cfg(unix)]
fn links_may_lead_to_the_blobs_of_a_hugging_face_cache_and_nowhere_else() {
    let root = tempdir().unwrap();
    let place = |name: &str| {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        _ = fs::remove_file(&path);
        path
    };
    let link = |name: &str, target: &str| {
        let up = "../".repeat(name.matches('/').count());
        std::os::unix::fs::symlink(up + target, place(name)).unwrap();
    };
    let load = |folder: &str| product(Import::new(root.path().join(folder).join("model.onnx")));
    let refused = |folder| assert_fails_with(load(folder), &["outside the model's folder"]);
    let snapshot = "hub/models--a--b/snapshots/1/onnx";
    let [model, weights] = ["model.onnx", "w.bin"].map(|name| format!("{snapshot}/{name}"));
    fs::write(place("hub/blobs/aa/aa01"), with_data("w.bin").to_bytes()).unwrap();
    for file in ["hub/blobs/bb/bb02", "hub/models--a--b/blobs/3", "hub/token", "other/blobs/secret"]
    {
        fs::write(place(file), data(1.0)).unwrap();
    }
    link("hub/models--a--b/blobs/1", "hub/blobs/aa/aa01");
    link("hub/models--a--b/blobs/2", "hub/blobs/bb/bb02");
    link(&model, "hub/models--a--b/blobs/1");
    link("project/model.onnx", &model);
    link("project/w.bin", &weights);
    for blob in ["hub/models--a--b/blobs/2", "hub/models--a--b/blobs/3"] {
        link(&weights, blob);
        assert_close(&load(snapshot).unwrap(), &[41.0, 52.0, 63.0]);
        assert_close(&load("project").unwrap(), &[41.0, 52.0, 63.0]);
    }

    // What an archive could hold: a cache's layout around links to other files.
    link("hub/models--a--b/blobs/4", "other/blobs/secret");
    for target in ["hub/token", "other/blobs/secret", "hub/models--a--b/blobs/4"] {
        link(&weights, target);
        refused(snapshot);
    }
    let fake = "archive/models--a--b/snapshots/1";
    fs::write(place(&format!("{fake}/model.onnx")), with_data("w.bin").to_bytes()).unwrap();
    link("archive/blobs", "other/blobs");
    for target in ["archive/blobs/secret", "hub/blobs/bb/bb02"] {
        link(&format!("{fake}/w.bin"), target);
        refused(fake);
    }
    // A link to a model does not open up the other files beside that model.
    fs::write(place("hub/plain.onnx"), with_data("w.bin").to_bytes()).unwrap();
    link("project/model.onnx", "hub/plain.onnx");
    link("project/w.bin", "hub/token");
    refused("project");
    fs::write(place("hub/blobs/aa/aa01"), with_data("../../../blobs/3").to_bytes()).unwrap();
    refused(snapshot);
}

on_both_launchers!(the_driver_sends_what_a_device_cannot_read);
/// The driver keeps the file that it has opened. To a server, a file that has been removed or
/// replaced since then is like one that its host lacks, or another of the same name.
fn the_driver_sends_what_a_device_cannot_read(launcher: Launcher) {
    let (g, folder) = (Graph::new(), tempdir().unwrap());
    let file = folder.path().join("w.bin");
    fs::write(&file, data(1.0)).unwrap();
    let import = Import::new(with_data("w.bin").save(&folder));
    let y =
        g.on(Devices::cpu(0..2).parallel("w.1"), || import.into_graph(&g)).unwrap().outputs()[0].1;
    let check = || {
        let hetr = transformer(launcher);
        let results = hetr.computation([y]).unwrap().run([Feed::new("x", &literal![[1f32, 10.0]])]);
        assert_close(&values(&results.unwrap(), y), &[41.0, 52.0, 63.0]);
    };
    check();
    fs::remove_file(&file).unwrap();
    check();
    fs::write(&file, data(-1.0)).unwrap();
    fs::File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    check();
}

#[test]
fn a_bad_file_is_refused_by_name_and_adds_nothing_to_the_graph() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("short"), &data(1.0)[..20]).unwrap();
    fs::write(folder.path().join("pointer"), LFS).unwrap();
    let start = || Onnx::new(21).input("x", F32, "2").output("y", F32, "2");
    let adding = |tensor| start().initializer(tensor).nodes("y = Add x w").to_bytes();
    let recursive = start().function("F", &[node("y = local:F x", &[])]).nodes("y = local:F x");
    let doubling =
        (0..30).fold(start().function("F0", &[node("y = Neg x", &[])]), |model, level| {
            let calls = ["t = local:F# x", "y = local:F# t"]
                .map(|line| node(&line.replace('#', &level.to_string()), &[]));
            model.function(&format!("F{}", level + 1), &calls)
        });
    let unsupported =
        with_data("missing").nodes("a = StringSplit x; b = StringSplit x; c = com.example:Fused x");
    let cases: [(Vec<u8>, &[&str]); 18] = [
        (Vec::new(), &["empty"]),
        (LFS.into(), &["Git LFS"]),
        (cnn().to_bytes()[..700].into(), &["truncated"]),
        (vec![0x3a, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f], &["truncated"]),
        (with_data("missing").to_bytes(), &["\"w\"", "\"missing\"", "os error"]),
        (with_data("short").to_bytes(), &["\"short\"", "20 bytes of 32"]),
        (with_data("pointer").to_bytes(), &["\"pointer\"", "Git LFS"]),
        (with_data(".").to_bytes(), &["not a regular file"]),
        (unsupported.to_bytes(), &["StringSplit (2 nodes", "com.example.Fused (node \"node_c\")"]),
        (adding(floats("w", &[1 << 20, 1 << 20], &[1.0])), &["\"w\"", "4398046511104 bytes"]),
        (adding(header("w", F32, &[1 << 40, 1 << 40])), &["\"w\"", "at most"]),
        (adding(header("w", 8, &[2])), &["\"w\"", "strings"]),
        (start().nodes("a = Add x y; y = Neg a").to_bytes(), &["cycle", "node_a"]),
        (recursive.to_bytes(), &["node_y", "cyclic"]),
        (doubling.nodes("y = local:F30 x").to_bytes(), &["at most 262144 nodes"]),
        (start().nodes("y = Add x z").to_bytes(), &["\"z\"", "nothing makes it"]),
        (start().nodes("y  = Split x").output("", F32, "").to_bytes(), &["has no name"]),
        (Onnx::new(6).nodes("y = Add x x").to_bytes(), &["opset 6", "7 to"]),
    ];
    for (bytes, parts) in cases {
        let (g, path) = (Graph::new(), folder.path().join("bad.onnx"));
        fs::write(&path, bytes).unwrap();
        assert_fails_with(Import::new(path).into_graph(&g), &[parts, &["bad.onnx"]].concat());
        assert_eq!(g.to_string(), Graph::new().to_string());
    }
}

#[test]
fn an_endless_loop_is_refused() {
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("a", F32, "");
    let body = body.output("go", BOOL, "").output("a", F32, "");
    let model = Onnx::new(21).scalar("x", 1.0).node("y = Loop - - x", &[subgraph("body", body)]);
    assert_fails_with(run(&model.output("y", F32, ""), []), &["node_y", "has no end"]);

    // Here the condition is worked out anew in each round.
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("a", F32, "");
    let body = body.nodes("on = Equal i i; b = Neg a").output("on", BOOL, "").output("b", F32, "");
    let model =
        Onnx::new(21).input("x", F32, "batch").initializer(header("yes", BOOL, &[]).bytes(9, [1]));
    let model = model.node("y = Loop - yes x", &[subgraph("body", body)]).output("y", F32, "");
    assert_fails_with(
        run(&model, [Feed::new("x", &arr1(&[1f32]))]),
        &["node_y", "1048576", "model.onnx"],
    );
}
