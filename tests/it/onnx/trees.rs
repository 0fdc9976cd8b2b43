//! Tree models. `scripts/onnx/extensions.py` compares the rest of `ai.onnx.ml` with ONNX Runtime.

use hetr::Builder;

use super::*;

/// Stumps of a feature, a threshold, and the values at or below it and above it.
fn stumps(all: &[(i64, f32, [f32; 2])]) -> Onnx {
    let each = |name, node: &dyn Fn(i64, i64) -> Vec<i64>| {
        list(name, &Vec::from_iter((0..).zip(all).flat_map(|(tree, it)| node(tree, it.0))))
    };
    let modes = all.iter().flat_map(|_| ["BRANCH_LEQ", "LEAF", "LEAF"]);
    let attributes = [
        int("n_targets", 1),
        each("nodes_treeids", &|tree, _| vec![tree; 3]),
        each("nodes_nodeids", &|_, _| vec![0, 1, 2]),
        each("nodes_featureids", &|_, feature| vec![feature, 0, 0]),
        each("nodes_truenodeids", &|_, _| vec![1, 0, 0]),
        each("nodes_falsenodeids", &|_, _| vec![2, 0, 0]),
        each("target_treeids", &|tree, _| vec![tree; 2]),
        each("target_nodeids", &|_, _| vec![1, 2]),
        each("target_ids", &|_, _| vec![0, 0]),
        numbers("nodes_values", all.iter().flat_map(|it| [it.1, 0.0, 0.0])),
        numbers("target_weights", all.iter().flat_map(|it| it.2)),
        message().bytes(1, "nodes_modes").each(9, modes).int(20, 8),
    ];
    let model = Onnx::new(21).input("x", F32, "batch 2");
    model.node("y = ai.onnx.ml:TreeEnsembleRegressor x", &attributes).output("y", F32, "batch 1")
}

#[test]
fn two_stumps_add_up() {
    let model = stumps(&[(0, 0.5, [1.0, 2.0]), (1, 0.5, [10.0, 20.0])]);
    let x = literal![[0f32, 0.0], [0.0, 1.0], [1.0, 1.0], [0.5, f32::NAN]];
    assert_eq!(run(&model, [Feed::new("x", &x)]).unwrap(), [11.0, 21.0, 22.0, 21.0]);
}

pub fn assert_trees_add_up(settings: Builder) {
    let all = Vec::from_iter((0..45).map(|at| (at % 2, at as f32 / 22.0 - 1.0, [at as f32, -1.0])));
    let (g, hetr, x) = (Graph::new(), settings.build().unwrap(), pixels(&[203, 2]));
    let (model, _folder) = import(&g, &stumps(&all));
    let y = model.outputs()[0].1;
    let sum = |row: usize| {
        let leaves = all.iter().map(|it| it.2[usize::from(x[[row, it.0 as usize]] > it.1)]);
        leaves.map(f64::from).sum::<f64>()
    };
    let results = hetr.computation([y]).unwrap().run([Feed::new("x", &x)]).unwrap();
    assert_eq!(values(&results, y), Vec::from_iter((0..203).map(sum)));
    assert_eq!(
        values(&Reference::new().run([y], [Feed::new("x", &x)]).unwrap(), y),
        values(&results, y)
    );
}

on_both_launchers!(trees_take_any_share_of_the_rows);
fn trees_take_any_share_of_the_rows(launcher: Launcher) {
    assert_trees_add_up(data_parallel(launcher));
}

#[test]
fn named_classes_are_positions_and_the_items_of_a_sequence_are_outputs() {
    let classes = header("classes", 8, &[2]).each(6, ["cat", "dog"]);
    let model = Onnx::new(21).input("x", F32, "batch 2").initializer(classes);
    let model = model.node("best = ArgMax x", &[int("axis", 1)]).nodes(
        "label = ai.onnx.ml:ArrayFeatureExtractor classes best; other = Neg x;
         both = SequenceConstruct x other",
    );
    let model = model.output("label", 8, "batch").output("both", F32, "");
    let x = literal![[0f32, 1.0], [3.0, 2.0]];
    assert_eq!(run(&model, [Feed::new("x", &x)]).unwrap(), [1.0, 0.0]);
    let g = Graph::new();
    let (model, _folder) = import(&g, &model);
    assert!(model.outputs().iter().map(|output| &output.0).eq(["label", "x", "other"]));
}
