//! Variables, feeds and the life of a transformer.

use hetr::ndarray::{Array2, arr0, arr1, s};
use hetr::optim::{AdamW, Optimizer};
use hetr::{Devices, Error, Feed, Graph, Init, Launcher, Transformer};

use crate::common::*;

on_both_launchers!(computations_share_variables_even_when_a_later_one_needs_more_devices);
fn computations_share_variables_even_when_a_later_one_needs_more_devices(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let n = g.axis("n", 3);
    let w = g.on(Devices::cpu([1, 2]).parallel(n), || variable(&g, "w", &[n], [1.0, 2.0, 3.0]));
    let double = hetr.computation([g.following(w, || w.assign(w * 2))]).unwrap();
    double.run([]).unwrap();
    assert_eq!(hetr.transformers(), ["cpu1", "cpu2"]);

    let elsewhere =
        hetr.computation([g.on(Devices::cpu([0, 5]), || w.assign(w + w.sum(n)))]).unwrap();
    elsewhere.run([]).unwrap();
    double.run([]).unwrap();
    assert_eq!(hetr.get::<f32>(w).unwrap(), arr1(&[28.0, 32.0, 36.0]).into_dyn());
    assert_eq!(hetr.transformers(), ["cpu0", "cpu1", "cpu2", "cpu5"]);

    hetr.set(w, counting(&[6]).slice(s![..;-2])).unwrap();
    assert_eq!(evaluate(&hetr, [w]), [[5.0, 3.0, 1.0]]);
}

on_both_launchers!(views_of_any_stride_go_in);
fn views_of_any_stride_go_in(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (row, column) = (g.open_axis("row"), g.open_axis("column"));
    let x = g.input::<f32>("x", [row, column]);
    let y = g.on(
        Devices::cpu(0..4).mesh([("x", 2), ("y", 2)]).split(row, "x").split(column, "y"),
        || x + 1,
    );
    let (computation, whole) = (
        hetr.computation([y]).unwrap(),
        Array2::from_shape_fn((5, 6), |(i, j)| (10 * i + j) as f32),
    );
    let first_row = whole.row(0);
    for view in [
        whole.view(),
        whole.t(),
        whole.slice(s![..;-2, 1..;2]),
        whole.slice(s![..0, ..]),
        first_row.broadcast((3, 6)).unwrap(),
    ] {
        assert_eq!(
            computation.run([x.feed(view)]).unwrap().get::<f32>(y).unwrap(),
            (&view + 1.0).into_dyn()
        );
    }
}

on_both_launchers!(closing_twice_is_harmless_and_later_calls_say_so);
fn closing_twice_is_harmless_and_later_calls_say_so(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let computation = hetr.computation([g.on(Devices::cpu(0..2), || g.scalar(1) + 1)]).unwrap();
    computation.run([]).unwrap();
    hetr.close();
    hetr.close();
    assert_eq!(computation.run([]).unwrap_err(), Error::Closed);
}

#[test]
fn every_op_reads_the_values_from_before_the_call() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (row, column) = (g.axis("row", 2), g.axis("column", 2));
    let [a, b, c, d] = [("a", 1.0), ("b", 10.0), ("c", 100.0), ("d", 0.0)].map(|(name, scale)| {
        variable(&g, name, &[row, column], [1.0, 2.0, 3.0, 4.0].map(|x| x * scale))
    });
    let flipped = c.transpose([column, row]).reshape([row, column]) + c;
    let step = hetr
        .computation([a.assign(b), b.assign(a), c.assign(flipped), d.assign(flipped), c, a])
        .unwrap();
    let results = step.run([]).unwrap();
    assert_eq!(
        [values(&results, a), values(&results, c)],
        [[1., 2., 3., 4.], [100., 200., 300., 400.]]
    );
    let summed = [200., 500., 500., 800.];
    assert_eq!(
        evaluate(&hetr, [a, b, c, d]),
        [[10., 20., 30., 40.], [1., 2., 3., 4.], summed, summed]
    );
}

#[test]
fn reading_a_variable_before_its_first_use_changes_neither_its_value_nor_its_home() {
    let g = Graph::with_seed(9);
    let n = g.axis("n", 6);
    let (w, set) = g.on(Devices::cpu(1..3).parallel(n), || {
        (g.variable::<f32>("w", n, Init::Normal(1.0)), g.variable::<i32>("set", n, Init::Zeros))
    });
    let hetr = Transformer::new();
    let early = hetr.get::<f32>(w).unwrap();
    hetr.set(set, &array(&[6], 1..)).unwrap();
    assert_eq!(hetr.get::<i32>(set).unwrap(), array(&[6], 1..));
    assert_eq!(
        evaluate(&hetr, [w, set]),
        [early.iter().map(|&x| x.into()).collect(), vec![1., 2., 3., 4., 5., 6.]]
    );
    assert_eq!(hetr.transformers(), ["cpu1", "cpu2"]);
}

#[test]
fn merged_and_measured_open_axes_are_worked_out_for_each_of_many_lengths() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (batch, pair) = (g.open_axis("batch"), g.axis("pair", 2));
    let x = g.input::<f32>("x", [batch, pair]);
    let (mean, length) = g.on(Devices::cpu(0..2).parallel(batch), || {
        let flat = g.concat([x, x + 2], batch).flatten([batch, pair], "flat");
        (flat.mean(flat.axes()), g.length(flat.axes()[0]))
    });
    let computation = hetr.computation([mean, length]).unwrap();
    assert_fails_with(computation.plan(), &["axis \"batch\" is open", "plan_for"]);
    // More lengths than plans are kept.
    for rows in (1..50).chain(1..4) {
        let results = computation.run([Feed::new("x", &counting(&[rows, 2]))]).unwrap();
        assert_eq!(
            (results.scalar(mean), results.scalar(length)),
            (Ok(rows as f32 + 0.5), Ok(4 * rows as i64))
        );
    }
}

#[test]
fn threads_may_share_a_computation() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let count = g.on(Devices::cpu(0..2), || g.variable::<i64>("count", [], Init::Zeros));
    let step = hetr.computation([count.assign(count + 1)]).unwrap();
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| (0..25).for_each(|_| drop(step.run([]).unwrap())))))
    });
    assert_eq!(hetr.get::<i64>(count).unwrap(), arr0(100).into_dyn());
}

#[test]
fn open_lengths_come_from_any_fed_input_under_any_name() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let n = g.open_axis("n");
    let x = g.input::<f32>("x", n.renamed("m"));
    let below = g.iota(n).lt(g.iota(x.axes()[0]));
    let results = hetr.computation([below]).unwrap().run([x.feed(&counting(&[2]))]).unwrap();
    assert_eq!(values(&results, below), [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn optimizers_on_one_graph_share_the_state_of_the_variables_that_they_share() {
    let trained = |rates: [f64; 2], with_rival: bool| {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let [w, rival] = ["w", "rival"].map(|name| variable(&g, name, &[], [1.0]));
        let step = |rate, w: hetr::Tensor| {
            hetr.computation([AdamW::new(rate).weight_decay(0.0).minimize(w * w)]).unwrap()
        };
        let (steps, other) = (rates.map(|rate| step(rate, w)), step(0.3, rival));
        let between = Some(&other).filter(|_| with_rival);
        [Some(&steps[0]), between, Some(&steps[1])]
            .into_iter()
            .flatten()
            .for_each(|computation| drop(computation.run([]).unwrap()));
        evaluate(&hetr, [w]).concat()
    };
    // By hand: the gradients are 2 and 1, so the second step is 0.2 * (0.28 / 0.19) / sqrt(0.004996
    // / 0.001999).
    let expected = 0.5 - 0.2 * (0.28 / 0.19) / f64::sqrt(0.004996 / 0.001999);
    assert_close(&trained([0.5, 0.2], false), &[expected]);
    assert_close(&trained([0.5, 0.2], true), &[expected]);
}

#[test]
fn naming_an_op_that_changes_nothing_leaves_its_operand_its_name() {
    let g = Graph::new();
    let a = (g.scalar(1f32) + 1).named("a");
    let b = a.cast(a.dtype()).named("b");
    assert_eq!([a.name(), b.name()], ["a", "b"]);
}

#[test]
fn a_profile_counts_the_work_of_each_device_and_results_that_are_kept_stay_as_they_were() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (batch, from, to) = (g.axis("batch", 6), g.axis("from", 4), g.axis("to", 5));
    let x = g.input::<f32>("x", [batch, from]);
    let sums = g.on(Devices::cpu(0..2).shares([2, 1]).parallel(batch), || {
        x.dot(g.variable::<f32>("w", [from, to], Init::Constant(1.0))).sum(batch)
    });
    let (computation, fed) = (hetr.computation([sums]).unwrap(), counting(&[6, 4]));
    let profile = computation.profile([x.feed(&fed)], 3).unwrap();
    let flops = |kind: &str| -> Vec<_> {
        let kernels = profile.kernels.iter().filter(|time| time.kernel.starts_with(kind));
        kernels.map(|time| (time.device.id(), time.count, time.flops)).collect()
    };
    assert_eq!(flops("matmul"), [(0, 1, 2 * 4 * 4 * 5), (1, 1, 2 * 2 * 4 * 5)]);
    assert_eq!(flops("all-reduce"), [(0, 1, 0), (1, 1, 0)]);

    let kept = computation.run([x.feed(&fed)]).unwrap();
    for factor in [2.0, 3.0] {
        assert_eq!(
            values(&computation.run([x.feed(&(&fed * factor))]).unwrap(), sums),
            [276.0 * f64::from(factor); 5]
        );
    }
    assert_eq!(values(&kept, sums), [276.0; 5]);
}
