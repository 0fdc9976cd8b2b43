//! Loops, against the same rounds written out as nodes.

use hetr::{Builder, Device};

use super::*;

const ROUNDS: usize = 5;

/// One round from `h` and `row` to `next` and `out`, with `#` in the names that are its own.
const CELL: &str = "a# = MatMul row# w.weight; b# = MatMul h# r.weight; s# = Add a# b#;
    next# = Tanh s#; out# = Mul next# row#";

fn start(rounds: &str) -> Onnx {
    let model = Onnx::new(21).input("x", F32, &format!("{rounds} batch 3"));
    model.input("first", F32, "batch 3").weight("w.weight", &[3, 3]).weight("r.weight", &[3, 3])
}

fn finish(model: Onnx) -> Onnx {
    model.nodes("y = Mul all last").output("y", F32, "? batch 3")
}

fn written_out(order: impl Iterator<Item = usize>, cell: impl Fn(usize) -> String) -> Onnx {
    let (mut model, mut h, mut outs) = (start("5").ints("front", &[0]), "first".to_owned(), vec![]);
    for at in order {
        let lines = format!("h# = Identity {h}; row# = Gather x {at}; {}", cell(at));
        let lines = (lines + "; o# = Unsqueeze out# front").replace('#', &at.to_string());
        model = model.initializer(ints(&at.to_string(), &[], &[at as i64])).nodes(&lines);
        h = format!("next{at}");
        outs.push(format!("o{at}"));
    }
    let model = model.node(&format!("all = Concat {}", outs.join(" ")), &[int("axis", 0)]);
    finish(model.nodes(&format!("last = Identity {h}")))
}

fn scan(rounds: &str, direction: i64) -> Onnx {
    let body = Onnx::new(21).input("h", F32, "").input("row", F32, "");
    let body = body.nodes(&CELL.replace('#', "")).output("next", F32, "").output("out", F32, "");
    let settings = [int("num_scan_inputs", 1), list("scan_input_directions", &[direction])];
    let attributes = [&settings[..], &[subgraph("body", body)]].concat();
    finish(start(rounds).node("last all = Scan first x", &attributes))
}

/// A loop whose `round` makes `on`, `next` and `out` from `i`, `h` and `row`.
fn looping(count: &str, round: impl FnOnce(Onnx) -> Onnx) -> Onnx {
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("h", F32, "");
    let body = round(body.nodes("row = Gather x i")).output("on", BOOL, "");
    let body = body.output("next", F32, "").output("out", F32, "");
    let model = start("5").initializer(header("yes", BOOL, &[]).bytes(9, [1]));
    let model =
        [2, 5, 6].iter().fold(model, |it, n| it.initializer(ints(&format!("n{n}"), &[], &[*n])));
    finish(model.node(&format!("last all = Loop {count} yes first"), &[subgraph("body", body)]))
}

fn plain_round(body: Onnx) -> Onnx {
    body.nodes(&CELL.replace('#', "")).nodes("on = Identity go")
}

/// The output and the gradients of its squares by both inputs and both weights.
fn with_gradients(settings: Builder, model: &Onnx, batch: usize) -> Vec<Vec<f64>> {
    let (g, hetr) = (Graph::new(), settings.build().unwrap());
    let (model, _folder) = import(&g, model);
    let y = model.outputs()[0].1;
    let loss = (y * y).sum(y.axes());
    let by =
        ["x", "first", "w.weight", "r.weight"].map(|name| loss.gradient(g.tensor(name).unwrap()));
    let (x, first) = (pixels(&[ROUNDS, batch, 3]), pixels(&[batch, 3]));
    let all = [&[y], &by[..]].concat();
    let step = hetr.computation(all.clone()).unwrap();
    let results = step.run([Feed::new("x", &x), Feed::new("first", &first)]).unwrap();
    all.iter().map(|&tensor| values(&results, tensor)).collect()
}

/// Loops of every kind, each with what it should equal.
fn pairs() -> Vec<(Onnx, Onnx)> {
    let cell = |_| CELL.to_owned();
    let branch = |name, line| subgraph(name, Onnx::new(21).nodes(line).output("z", F32, ""));
    // The root is NaN in rounds that do not take it.
    let branches = [
        branch("then_branch", "p = Abs row; z = Sqrt p"),
        branch("else_branch", "t = MatMul h r.weight; z = MatMul t w.weight"),
    ];
    let choosing = |body: Onnx| {
        let body = body.nodes("is_early = Less i n2").node("next = If is_early", &branches);
        body.nodes("out = Add next h; on = Identity go")
    };
    let chosen = |at| {
        let early = "p# = Abs row#; next# = Sqrt p#";
        let late = "t# = MatMul h# r.weight; next# = MatMul t# w.weight";
        format!("{}; out# = Add next# h#", if at < 2 { early } else { late })
    };
    let inner = Onnx::new(21).input("j", I64, "").input("more", BOOL, "").input("u", F32, "");
    let inner = inner.nodes("m = MatMul u r.weight; v = Add m row").output("more", BOOL, "");
    let inner = [subgraph("body", inner.output("v", F32, ""))];
    let nested = |body: Onnx| {
        body.node("next = Loop n2 - h", &inner)
            .nodes("out = MatMul next w.weight; on = Identity go")
    };
    let twice = |_| {
        "m# = MatMul h# r.weight; v# = Add m# row#; n# = MatMul v# r.weight; next# = Add n# row#;
         out# = MatMul next# w.weight"
            .to_owned()
    };
    let three_times = |body: Onnx| body.nodes(&CELL.replace('#', "")).nodes("on = Less i n2");
    vec![
        (scan("5", 0), written_out(0..ROUNDS, cell)),
        (scan("5", 1), written_out((0..ROUNDS).rev(), cell)),
        (looping("n5", plain_round), written_out(0..ROUNDS, cell)),
        (looping("-", three_times), written_out(0..3, cell)),
        (looping("n5", choosing), written_out(0..ROUNDS, chosen)),
        (looping("n5", nested), written_out(0..ROUNDS, twice)),
    ]
}

pub fn assert_loops_are_right(settings: impl Fn() -> Builder, batch: usize) {
    for (at, (model, plain)) in pairs().iter().enumerate() {
        let expected = with_gradients(Transformer::builder(), plain, batch);
        for (actual, expected) in with_gradients(settings(), model, batch).iter().zip(&expected) {
            assert!(is_close(actual, expected, 1e-4), "{at}: {actual:?} is not {expected:?}");
        }
    }
}

on_both_launchers!(loops_and_their_gradients_equal_their_rounds_under_any_split);
fn loops_and_their_gradients_equal_their_rounds_under_any_split(launcher: Launcher) {
    let three = || builder(launcher).devices(Devices::cpu(0..3));
    assert_loops_are_right(|| three().split("data".parse().unwrap()), 2);
    if launcher == Launcher::Threads {
        // A large batch runs in lanes.
        assert_loops_are_right(|| builder(launcher).default_device(Device::cpu(0)), 37);
        for split in ["data", "tensor", "fsdp", "pipeline"] {
            assert_loops_are_right(|| three().split(split.parse().unwrap()), 7);
        }
    }
}

#[test]
fn the_plan_of_a_training_step_does_not_grow_with_the_length_and_moves_only_sums() {
    let lstm = Onnx::new(21).input("x", F32, "time batch 3");
    let lstm = lstm.weight("w.weight", &[2, 16, 3]).weight("r.weight", &[2, 16, 4]);
    let settings = [int("hidden_size", 4), text("direction", "bidirectional")];
    let lstm = lstm.node("y = LSTM x w.weight r.weight", &settings).output("y", F32, "");
    for model in [scan("time", 0), lstm] {
        let g = Graph::new();
        let (model, _folder) = g.on(Devices::cpu(0..2).parallel("batch"), || import(&g, &model));
        let y = model.outputs()[0].1;
        let hetr = Transformer::new();
        let step = hetr.computation([Sgd::new(0.1).minimize(y.sum(y.axes()))]).unwrap();
        let [short, long] =
            [100, 1_000_000].map(|time| step.plan_for(&[("time", time), ("batch", 4)]).unwrap());
        assert_eq!(short.to_text().lines().count(), long.to_text().lines().count());
        assert!(
            long.transfers().iter().all(|transfer| transfer.kind == "all-reduce"),
            "{}",
            long.to_text()
        );
    }
}

#[test]
fn the_data_may_end_a_loop() {
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("a", F32, "");
    let body = body.nodes("b = Add a step; on = Less b limit; out = Neg b").output("on", BOOL, "");
    let body = [subgraph("body", body.output("b", F32, "").output("out", F32, ""))];
    let model = Onnx::new(21).input("limit", F32, "").scalar("zero", 0.0).scalar("step", 2.0);
    let model = model.initializer(header("yes", BOOL, &[]).bytes(9, [1]));
    let model = model.node("last all = Loop - yes zero", &body).output("all", F32, "?");
    for rounds in [1, 3, 50_000] {
        let limit = arr0(2.0 * rounds as f32);
        let expected = Vec::from_iter((1..=rounds).map(|round| -2.0 * f64::from(round)));
        assert_eq!(run(&model, [Feed::new("limit", &limit)]).unwrap(), expected);
    }
}

#[test]
fn a_state_that_grows_and_a_list_that_is_appended_to_keep_every_round() {
    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("a", F32, "");
    let body = body.node("b = Concat a x", &[int("axis", 0)]).output("go", BOOL, "");
    let start = Onnx::new(21).input("x", F32, "2").initializer(ints("n", &[], &[3]));
    let growing =
        start.clone().node("y = Loop n - x", &[subgraph("body", body.output("b", F32, ""))]);
    let x = arr1(&[1f32, 2.0]);
    assert_close(
        &run(&growing.output("y", F32, "?"), [Feed::new("x", &x)]).unwrap(),
        &[1.0, 2.0].repeat(4),
    );

    let body = Onnx::new(21).input("i", I64, "").input("go", BOOL, "").input("a", F32, "");
    let body = body.input("list", F32, "").nodes("b = Add a x; longer = SequenceInsert list b");
    let body = body.output("go", BOOL, "").output("b", F32, "").output("longer", F32, "");
    let model = start.nodes("one = SequenceConstruct x");
    let model = model.node("last all = Loop n - x one", &[subgraph("body", body)]);
    let model = model.node("y = ConcatFromSequence all", &[int("axis", 0)]).output("y", F32, "?");
    assert_close(&run(&model, [Feed::new("x", &x)]).unwrap(), &[1., 2., 2., 4., 3., 6., 4., 8.]);
}

#[test]
fn an_index_out_of_range_in_a_late_round_is_named() {
    let (x, first) = (pixels(&[ROUNDS, 2, 3]), pixels(&[2, 3]));
    let feeds = [Feed::new("x", &x), Feed::new("first", &first)];
    assert_fails_with(run(&looping("n6", plain_round), feeds), &["index 5"]);
}

#[test]
fn what_pytorch_writes_for_unbind_and_an_empty_bag_means_what_it_does_there() {
    let model = Onnx::new(18).input("x", F32, "2 2").initializer(ints("1", &[], &[1]));
    let model = model.node("parts = SplitToSequence x 1", &[int("axis", 1), int("keepdims", 0)]);
    let model = model.nodes("part = SequenceAt parts 1; y = Add x part").output("y", F32, "");
    assert_eq!(run(&model, [Feed::new("x", &counting(&[2, 2]))]).unwrap(), [1.0, 4.0, 3.0, 6.0]);

    let model = Onnx::new(18).input("x", F32, "rows 2").ints("first", &[0]);
    let model = model.nodes("y = ReduceMean x first").output("y", F32, "");
    assert_eq!(run(&model, [Feed::new("x", &counting(&[0, 2]))]).unwrap(), [0.0, 0.0]);
}

#[test]
fn a_length_beyond_its_sequence_is_refused() {
    let model = Onnx::new(21).input("x", F32, "3 1 1").input("lengths", I64, "1");
    let model = model.weight("w", &[1, 1, 1]).nodes("y = RNN x w w - lengths").output("y", F32, "");
    let x = counting(&[3, 1, 1]);
    let with = |len: i64| run(&model, [Feed::new("x", &x), Feed::new("lengths", &arr1(&[len]))]);
    assert_eq!(with(3).unwrap().len(), 3);
    assert_fails_with(with(4), &["node_y", "4"]);
}
