//! Mistakes give errors that name their cause, and lose nothing.

use hetr::ndarray::arr1;
use hetr::optim::{Optimizer, Sgd};
use hetr::{
    DType, Devices, Error, Feed, Graph, Init, InputError, Launcher, Reference, Tensor, Transformer,
    Window,
};

use crate::common::*;

#[test]
fn the_first_mistake_comes_back_with_its_file_and_line() {
    let g = Graph::new();
    let (x, y) = (g.input::<f32>("x", g.axis("n", 3)), g.input::<f32>("y", g.axis("n", 4)));
    let (sum, line) = (x + y, line!());
    let later = sum.softmax(g.axis("absent", 1)).dot(x).mean(sum.axes());
    let message = format!(
        "add at tests/it/errors.rs:{line}: axis \"n\" has length 3 in f32[n=3] but 4 in f32[n=4]"
    );
    assert_eq!(
        Transformer::new()
            .computation([later, Sgd::new(0.1).minimize(later)])
            .unwrap_err()
            .to_string(),
        message
    );
}

#[test]
fn each_kind_of_mistake_is_named() {
    type Mistake = for<'g> fn(&'g Graph, Tensor<'g>, [hetr::Axis<'g>; 2]) -> Tensor<'g>;
    let mistakes: &[(Mistake, &str)] = &[
        (|_, x, _| x + x.cast(DType::F64), "f32 and f64 do not mix"),
        (|_, x, _| x.cast(DType::I32) * 0.5, "0.5 is not a value of i32"),
        (|_, x, _| x.cast(DType::I64).exp(), "not defined on i64"),
        (|_, x, _| x.select(x, x), "condition must be bool"),
        (|_, x, _| Sgd::new(0.1).minimize(x.sum(x.axes())), "no variable to update"),
        (|g, _, axes| g.variable::<i32>("w", axes, Init::Xavier), "random values are f32 or f64"),
        (|_, x, [a, b]| x.sum(a).dot(x.sum(b)), "f32[b=3] and f32[a=2] share no axis"),
        (|_, x, [_, b]| x.squared_error(x.rename(b, b.renamed("c"))), "that the other lacks"),
        (|_, x, [a, b]| x.sum(a).huber_error(x.sum(b), 1.0), "that the other lacks"),
        (|_, x, [a, b]| x.sum(a).binary_cross_entropy(x.sum(b)), "that the other lacks"),
        (|g, _, _| g.iota(g.open_axis("n")).slice(g.open_axis("n"), 1..), "the range needs an end"),
        (
            |g, _, axes| {
                Sgd::new(0.1)
                    .scale_rate("v", 0.1)
                    .minimize(g.variable::<f32>("w", axes, Init::Zeros).sum(axes))
            },
            "\"v\"",
        ),
        (|_, x, _| x.dropout(1.5), "a rate from 0 to 1"),
        (|_, x, _| x.freeze(), "\"x\" is not a variable"),
        (|_, x, _| x.with_update(x), "it needs an update"),
        (|g, x, _| x.argmax(g.axis("c", 2)), "has no axis \"c\""),
        (|_, x, [a, _]| x.max_pool(&Window::new(a, 3)), "a window of 3 with stride 3"),
        (|_, x, [a, _]| x.max_pool(&Window::new(a, 1).stride(0)), "cannot be zero"),
        (|_, x, [a, _]| x.max_pool(&Window::new(a, 1).padding(usize::MAX)), "at most"),
        (|_, x, [a, _]| x.upsample([a, a], 2), "axis \"a\" appears twice"),
        (|_, x, [a, _]| x.upsample_linear(a, 0), "the factor cannot be 0"),
        (|_, x, [a, _]| x.gt(0).upsample_linear(a, 2), "not defined on bool"),
        (|_, x, [a, _]| x.top_k(a, usize::MAX).0, "axis \"a\" has length 2"),
        (
            |g, x, [a, b]| {
                let filter = g.zeros::<f32>([a, b, g.axis("c", 2)]);
                x.convolve_transposed(filter, &Window::new(a, 2).stride(3).padding(3), b)
            },
            "the padding leaves nothing",
        ),
        (
            |g, x, [a, b]| {
                let filter = g.zeros::<f32>([a, g.axis("b", 1), g.axis("c", 2)]);
                x.convolve(filter, &Window::new(a, 2), b)
            },
            "c=2 does not divide into 3 groups",
        ),
        (|_, x, [a, b]| x.convolve(x, &Window::new(a, 2), b), "needs one axis besides"),
        (|g, x, _| g.variable_from("random.state", -x) + g.uniform::<f32>([]), "is taken"),
        (
            |g, x, _| g.on(Devices::cpu(0..2).shares([3, 1]).mesh([("x", 2)]), || -x),
            "`mesh` before",
        ),
        (|_, x, _| x & x, "not defined on f32"),
        (|g, x, _| x.sum(g.axis("c", 2)), "f32[a=2, b=3] has no axis \"c\""),
        (|g, x, _| x.dot(g.iota(g.axis("b", 4)).cast(DType::F32)), "axis \"b\" has length 3"),
        (|_, x, [a, b]| x.rename(b, a), "axis \"a\" appears twice"),
        (|g, x, [_, b]| x.rename(b, g.axis("c", 4)), "differ in length"),
        (|_, x, [a, _]| x.reshape(a), "6 elements cannot become 2"),
        (|_, x, [a, _]| x.broadcast(a), "axis \"b\" of f32[a=2, b=3] is not among"),
        (|_, x, [a, _]| x.slice(a, 1..3), "1..3 is beyond length 2"),
        (|g, _, [a, _]| g.concat([], a), "nothing to join"),
        (|_, x, [a, b]| x.gather(a, x.sum(a)).sum(b), "indices must be integers"),
        (|_, x, [_, b]| x.cross_entropy(x.cast(DType::I64), b), "is not among"),
        (|_, x, [a, b]| x.attention(x, x.sum(b), a, b), "need one axis besides"),
        (|_, x, _| x.gradient(x), "the loss must be one float"),
        (|_, x, _| x.assign(x), "only a variable can be assigned to"),
        (|g, x, _| g.variable_from("w", x).assign(x) + 1.0, "an update has no value"),
        (|g, _, axes| g.input::<f32>("x", axes), "the name \"x\" is taken"),
        (
            |g, _, _| g.variable::<f32>("w", g.open_axis("o"), Init::Zeros),
            "cannot have an open axis",
        ),
        (|g, _, [a, _]| g.constant(&arr1(&[1, 2, 3]), a), "the array is i32[3]"),
        (|g, x, [a, b]| x.broadcast([a, b, g.axis("c", usize::MAX)]), "at most"),
        (|g, x, _| g.on(Devices::cpu([1, 1]), || -x), "cpu:1 is listed twice"),
        (|g, x, _| g.on(Devices::cpu([]), || -x), "the list of devices is empty"),
        (|g, x, _| g.on(Devices::cpu(0..2).parallel("bach"), || -x), "no axis \"bach\""),
        (|g, x, _| g.on(Devices::cpu(0..3).mesh([("x", 2)]), || -x), "does not fit 3 devices"),
        (|g, x, [a, _]| g.micro_batches(a, [], || -x), "1 to 4096 micro-batches"),
        (
            |g, x, axes| {
                let w = g.variable::<f32>("w", axes, Init::Zeros);
                g.group([w.assign(x), w.assign(-x)])
            },
            "assigns to \"w\" twice",
        ),
    ];
    for (mistake, part) in mistakes {
        let g = Graph::new();
        let axes = [g.axis("a", 2), g.axis("b", 3)];
        let output = mistake(&g, g.input::<f32>("x", axes), axes);
        assert_fails_with(Transformer::new().computation([output]), &[part, "tests/it/errors.rs:"]);
    }
    let (g, other) = (Graph::new(), Graph::new());
    assert_fails_with(
        Transformer::new().computation([g.scalar(1) + other.scalar(1)]),
        &["of another graph"],
    );
    assert_fails_with(Transformer::new().computation([]), &["no outputs"]);
}

#[test]
fn an_unknown_device_is_named() {
    assert_fails_with("cpu:0,tpu:1".parse::<Devices>(), &["unknown device \"tpu:1\""]);
    assert_fails_with("cpu:-1".parse::<Devices>(), &["unknown device \"cpu:-1\""]);
    assert_eq!(" CPU:0, cpu10 ,".parse::<Devices>(), Ok(Devices::cpu([0, 10])));
}

on_both_launchers!(a_refused_call_changes_no_variable_on_any_device);
fn a_refused_call_changes_no_variable_on_any_device(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (batch, class) = (g.open_axis("batch"), g.axis("class", 3));
    let (x, y) = (g.input::<f32>("x", batch), g.input::<i64>("y", batch));
    // cpu:3 checks no index, and could write at once.
    let calls = g.on(Devices::cpu([3]), || g.variable::<i32>("calls", [], Init::Zeros));
    let count = g.following(calls, || calls.assign(calls + 1));
    let (w, loss) = g.on(Devices::cpu(0..3).parallel(batch), || {
        let w = variable(&g, "w", &[class], [1.0, 2.0, 3.0]);
        (w, (x * w).cross_entropy(y + 1, class).mean(batch))
    });
    let step = hetr.computation([count, loss, Sgd::new(0.1).minimize(loss)]).unwrap();
    let (xs, ys) = (counting(&[4]), arr1(&[0i64, 1, -1, 0]));
    step.run([x.feed(&xs), y.feed(&ys)]).unwrap();
    let before = evaluate(&hetr, [w, calls]);

    assert_fails_with(step.run([x.feed(&xs)]), &["input \"y\" was not fed; it is i64[batch=?]"]);
    assert_fails_with(
        step.run([x.feed(&xs), y.feed(&arr1(&[0i64; 3]))]),
        &["\"y\" is i64[batch=4], but was given i64[3]"],
    );
    assert_fails_with(
        step.run([x.feed(&counting(&[2, 2])), y.feed(&ys)]),
        &["\"x\" is f32[batch=4], but was given f32[2, 2]"],
    );
    assert_fails_with(step.run([x.feed(&xs), y.feed(&xs)]), &["but was given f32[4]"]);
    assert_fails_with(
        step.run([x.feed(&xs), y.feed(&ys), Feed::new("z", &xs)]),
        &["no input \"z\""],
    );
    assert_fails_with(step.run([x.feed(&xs), y.feed(&ys), x.feed(&xs)]), &["\"x\" was fed twice"]);
    for (labels, index) in [([0, 0, 0, 2], "index 3"), ([-2, 0, 0, 0], "index -1")] {
        let refused = step.run([x.feed(&xs), y.feed(&arr1::<i64>(&labels))]);
        assert_fails_with(
            refused,
            &["cross_entropy at tests/it/errors.rs", index, "axis \"class\" of length 3"],
        );
    }
    assert_eq!(evaluate(&hetr, [w, calls]), before);
    step.run([x.feed(&xs), y.feed(&ys)]).unwrap();
    assert_eq!(evaluate(&hetr, [calls]), [[2.0]]);
}

on_both_launchers!(an_index_is_checked_against_the_whole_of_a_split_table);
fn an_index_is_checked_against_the_whole_of_a_split_table(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (entry, pick) = (g.axis("entry", 4), g.axis("pick", 2));
    let indices = g.input::<i32>("indices", pick);
    let rows = g.on(Devices::cpu(0..2).parallel(entry), || {
        variable(&g, "table", &[entry], [5., 6., 7., 8.]).gather(entry, indices)
    });
    let (computation, good, bad) =
        (hetr.computation([rows]).unwrap(), arr1(&[3, 0]), arr1(&[1, 4]));
    let refused = computation.run([indices.feed(&bad)]);
    assert!(
        matches!(refused, Err(Error::Input(InputError::Index { index: 4, len: 4, .. }))),
        "{refused:?}"
    );
    assert_eq!(refused.err(), Reference::new().run([rows], [indices.feed(&bad)]).err());
    assert_eq!(values(&computation.run([indices.feed(&good)]).unwrap(), rows), [8.0, 5.0]);
}

#[test]
fn results_and_variables_refuse_the_wrong_type() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let w = variable(&g, "w", &[g.axis("n", 2)], [1.0, 2.0]);
    let results = hetr.computation([w]).unwrap().run([]).unwrap();
    assert_fails_with(results.get::<f64>(w), &["\"w\" is f32, not f64"]);
    assert_fails_with(results.scalar::<f32>(w), &["not a scalar"]);
    assert_fails_with(results.get::<f32>(-w), &["not a value that the call returned"]);
    assert_fails_with(hetr.get::<f32>(-w), &["not a variable"]);
    assert_fails_with(hetr.set(w, &counting(&[3])), &["\"w\" is f32[n=2], but was given f32[3]"]);
    let other = Graph::new();
    assert_fails_with(
        hetr.computation([other.variable::<i32>("w", [], Init::Zeros)]),
        &["\"w\" is i32[] here", "f32[2]"],
    );
    assert_eq!(evaluate(&hetr, [w]), [[1.0, 2.0]]);
}

#[test]
fn more_memory_than_there_is_is_an_error_and_the_transformer_goes_on() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (w, vast) = (variable(&g, "w", &[], [1.0]), g.axis("vast", 1 << 42));
    let computation =
        hetr.computation([g.variable::<f64>("vast", vast, Init::Zeros).sum(vast)]).unwrap();
    assert_fails_with(computation.run([]), &["cpu:0", "out of memory"]);
    assert_eq!(evaluate(&hetr, [w]), [[1.0]]);
}

#[test]
fn a_tensor_of_another_graph_is_not_taken_for_its_like() {
    let (graphs, hetr) = ([Graph::new(), Graph::new()], Transformer::new());
    let [own, other] =
        [0, 1].map(|i| graphs[i].variable::<f32>("w", graphs[i].axis("n", 2 + i), Init::Zeros));
    let computation = hetr.computation([own]).unwrap();
    assert_fails_with(computation.run([]).unwrap().get::<f32>(other), &["not a value that"]);
    assert_eq!(computation.plan().unwrap().assignment(other), None);
    assert_fails_with(hetr.get::<f32>(other), &["f32[n=3]", "f32[2]"]);
    assert_fails_with(hetr.computation([own.sum(other.axes())]), &["of another graph"]);
}

#[test]
fn a_later_mistake_or_refused_plan_takes_nothing_away() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let w = variable(&g, "w", &[], [1.0]);
    let step = hetr.computation([w.assign(w * 2)]).unwrap();
    step.run([]).unwrap();
    assert_fails_with(hetr.computation([g.on(Devices::cpu(0..1025), || -w)]), &["at most 1024"]);
    assert_fails_with(hetr.computation([w.sum(g.axis("typo", 2))]), &["typo"]);
    step.run([]).unwrap();
    assert_eq!(hetr.get::<f32>(w).unwrap(), array(&[], [4.0]));
    assert_fails_with(Transformer::builder().devices(Devices::cpu([0, 0])).build(), &["twice"]);
    let split = Devices::cpu(0..2).parallel("n");
    assert_fails_with(Transformer::builder().devices(split).build(), &["plain list"]);
}
