//! Results whose size depends on the data.

use hetr::Builder;

use super::*;

fn detector() -> Onnx {
    let model = Onnx::new(17).input("boxes", F32, "1 box 4").input("logits", F32, "1 1 box");
    let model = model.ints("most", &[1000]).scalar("overlap", 0.5);
    let model = model
        .initializer(ints("2", &[], &[2]))
        .nodes("scores = Sigmoid logits; picks = NonMaxSuppression boxes scores most overlap");
    let model = model.node("kept = Gather picks 2", &[int("axis", 1)]);
    model.node("y = Gather boxes kept", &[int("axis", 1)]).output("y", F32, "1 ? 4")
}

#[test]
fn a_detector_keeps_the_better_of_two_boxes_that_overlap() {
    let boxes = literal![[[0f32, 0.0, 2.0, 2.0], [0.0, 0.0, 2.0, 2.2], [5.0, 5.0, 6.0, 6.0]]];
    let logits = literal![[[3f32, 2.0, 1.0]]];
    let kept = run(&detector(), [Feed::new("boxes", &boxes), Feed::new("logits", &logits)]);
    assert_close(&kept.unwrap(), &[0.0, 0.0, 2.0, 2.0, 5.0, 5.0, 6.0, 6.0]);
}

/// Squares of side 1 on a line overlap by more than half if they are less than a third apart.
pub fn assert_boxes_are_filtered(settings: Builder) {
    let (g, hetr) = (Graph::new(), settings.build().unwrap());
    let (model, _folder) = import(&g, &detector());
    let y = model.outputs()[0].1;
    let step = hetr.computation([y]).unwrap();
    for count in [90, 1, 0, 41] {
        let lefts = noise(&[count], 3).mapv(|x| (x * 40.0).round() as f32 / 8.0);
        let logits = pixels(&[1, 1, count]);
        let corners = |at: usize| [0.0, lefts[at], 1.0, lefts[at] + 1.0];
        let (mut order, mut kept) = (Vec::from_iter(0..count), Vec::<usize>::new());
        order.sort_by(|&a, &b| logits[[0, 0, b]].total_cmp(&logits[[0, 0, a]]));
        for at in order {
            if kept.iter().all(|&other| (lefts[at] - lefts[other]).abs() > 0.3) {
                kept.push(at);
            }
        }
        let boxes = array(&[1, count, 4], (0..count).flat_map(corners));
        let results = step.run([Feed::new("boxes", &boxes), Feed::new("logits", &logits)]).unwrap();
        let expected = Vec::from_iter(kept.into_iter().flat_map(corners).map(f64::from));
        assert_eq!(values(&results, y), expected);
    }
}

on_both_launchers!(each_call_keeps_as_many_boxes_as_its_data_has);
fn each_call_keeps_as_many_boxes_as_its_data_has(launcher: Launcher) {
    assert_boxes_are_filtered(builder(launcher));
    assert_boxes_are_filtered(data_parallel(launcher));
}

#[test]
fn one_size_may_depend_on_another() {
    let model = Onnx::new(21).input("x", F32, "batch").scalar("zero", 0.0).nodes(
        "is_kept = Greater x zero; kept = Compress x is_kept; values a b counts = Unique kept;
         many = CastLike counts x; products = Mul values many; mean = ReduceMean products;
         is_large = Greater products mean; y = Compress products is_large",
    );
    let (model, x) = (model.output("y", F32, "?"), arr1(&[3f32, -1.0, 2.0, 3.0, 7.0, 1.0, 0.0]));
    assert_close(&run(&model, [Feed::new("x", &x)]).unwrap(), &[6.0, 7.0]);
}

#[test]
fn a_value_ahead_of_an_unsupported_op_can_be_asked_for() {
    let model = detector().nodes("a = com.example:Draw y; b = StringSplit a").output("b", F32, "");
    let (g, folder) = (Graph::new(), tempdir().unwrap());
    let import = Import::new(model.save(&folder));
    assert_fails_with(import.clone().into_graph(&g), &["com.example.Draw", "StringSplit"]);
    assert_fails_with(import.clone().results(["a"]).into_graph(&g), &["com.example.Draw"]);
    let scores = import.results(["scores"]).into_graph(&g).unwrap().outputs()[0].1;
    let hetr = Transformer::new();
    let step = hetr.computation([scores]).unwrap();
    let results = step.run([Feed::new("logits", &literal![[[0f32, 3f32.ln()]]])]).unwrap();
    assert_close(&values(&results, scores), &[0.5, 0.75]);
}
