//! Small inputs on which other distributed systems have given wrong answers without a word.

use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{DType, Devices, Graph, Init, Launcher, Tensor};

use crate::common::*;

fn from(first: i32) -> impl Iterator<Item = f32> {
    (first..).map(|i| i as f32)
}

fn kinds(hetr: &hetr::Transformer, output: Tensor) -> Vec<&'static str> {
    hetr.computation([output])
        .unwrap()
        .plan()
        .unwrap()
        .transfers()
        .iter()
        .map(|transfer| transfer.kind)
        .collect()
}

on_both_launchers!(a_mean_weighs_uneven_and_empty_shards_by_their_size);
fn a_mean_weighs_uneven_and_empty_shards_by_their_size(launcher: Launcher) {
    for (rows, expected) in [(5, 4.5), (1, 0.5)] {
        let g = Graph::new();
        let axes = [g.axis("row", rows), g.axis("column", 2)];
        let (x, mean) = g.on(Devices::cpu(0..2).parallel("row"), || {
            let x = variable(&g, "x", &axes, from(0));
            (x, x.mean(axes))
        });
        let [mean, gradient] = evaluate(&transformer(launcher), [mean, mean.gradient(x)]);
        assert_eq!(mean, [expected]);
        assert_close(&gradient, &vec![0.5 / rows as f64; 2 * rows]);
    }
}

on_both_launchers!(a_masked_loss_divides_by_all_valid_tokens);
fn a_masked_loss_divides_by_all_valid_tokens(launcher: Launcher) {
    for in_turns in [false, true] {
        let (g, hetr) = (Graph::new(), transformer(launcher));
        let token = g.axis("token", 9);
        let losses = variable(&g, "losses", &[token], [4., 9., 9., 1., 1., 1., 9., 9., 9.]);
        let valid = constant(&g, &[token], [1, 0, 0, 1, 1, 1, 0, 0, 0]).ne(0);
        let masked = || valid.select(losses, 0).sum(token) / valid.cast(DType::F32).sum(token);
        let loss = if in_turns {
            g.micro_batches(token, [1; 3], masked)
        } else {
            g.on(Devices::cpu(0..3).parallel(token), masked)
        };
        let [loss, gradient] = evaluate(&hetr, [loss, loss.gradient(losses)]);
        assert_eq!(
            (loss, gradient),
            (vec![1.75], vec![0.25, 0., 0., 0.25, 0.25, 0.25, 0., 0., 0.])
        );
    }
}

on_both_launchers!(a_constant_is_added_to_a_sum_once);
fn a_constant_is_added_to_a_sum_once(launcher: Launcher) {
    let g = Graph::new();
    let n = g.axis("n", 6);
    let total =
        g.on(Devices::cpu(0..3).parallel(n), || variable(&g, "x", &[n], from(1)).sum(n) + 100);
    assert_eq!(evaluate(&transformer(launcher), [total]), [[121.0]]);

    let (row, inner, column) = (g.axis("row", 1), g.axis("inner", 4), g.axis("column", 2));
    let (bias, y, loss) = g.on(Devices::cpu(0..2).parallel(inner), || {
        let [a, b] = [("a", [row, inner]), ("b", [inner, column])]
            .map(|(name, axes)| g.variable::<f32>(name, axes, Init::Constant(1.0)));
        let bias = variable(&g, "bias", &[column], [10.0, 20.0]);
        let y = a.dot(b) + bias;
        (bias, y, y.sum([row, column]))
    });
    assert_eq!(
        evaluate(&transformer(launcher), [y, loss.gradient(bias)]),
        [[14.0, 24.0], [1.0, 1.0]]
    );
}

on_both_launchers!(concatenation_on_a_two_dimensional_mesh_doubles_nothing);
fn concatenation_on_a_two_dimensional_mesh_doubles_nothing(launcher: Launcher) {
    let g = Graph::new();
    let joined = g.on(Devices::cpu(0..4).mesh([("x", 2), ("y", 2)]).split("n", "x"), || {
        let (short, long) = (g.axis("n", 2), g.axis("n", 4));
        g.concat([variable(&g, "a", &[short], from(1)), variable(&g, "b", &[long], from(3))], short)
    });
    assert_eq!(evaluate(&transformer(launcher), [joined]), [[1., 2., 3., 4., 5., 6.]]);
}

on_both_launchers!(a_global_norm_counts_each_gradient_once);
fn a_global_norm_counts_each_gradient_once(launcher: Launcher) {
    let sharded = || Devices::cpu(0..2).parallel("n");
    for places in [[sharded(), sharded()], [Devices::cpu([0]), Devices::cpu([1])]] {
        let g = Graph::new();
        let (n, one) = (g.axis("n", 2), g.axis("one", 1));
        let gradients = [(n, &[3.0, 4.0][..]), (one, &[12.0])].into_iter().zip(places).map(
            |((axis, slope), place)| {
                g.on(place, || {
                    let w = g.variable::<f32>(&axis.name(), axis, Init::Zeros);
                    (
                        w,
                        (w * constant(&g, &[axis], slope.iter().map(|&x| x as f32)))
                            .sum(axis)
                            .gradient(w),
                    )
                })
            },
        );
        let gradients: Vec<_> = gradients.collect();
        let squares = gradients
            .iter()
            .map(|&(w, gradient)| g.following(w, || (gradient * gradient).sum(w.axes())));
        let norm = squares.reduce(|a, b| a + b).unwrap().sqrt();
        let clipped = [0, 1]
            .map(|i| g.following(gradients[i].0, || gradients[i].1 * (6.5 / norm).minimum(1)));
        let results = evaluate(&transformer(launcher), [norm, clipped[0], clipped[1]]);
        assert_eq!(results, [vec![13.0], vec![1.5, 2.0], vec![6.0]]);
    }
}

on_both_launchers!(a_weight_tied_across_stages_gets_both_gradients);
fn a_weight_tied_across_stages_gets_both_gradients(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let w = variable(&g, "w", &[], [2.0]);
    let seen = [0, 1].map(|stage| g.on(Devices::cpu([stage]), || w * 1));
    let loss = g.on(Devices::cpu([1]), || g.on(Devices::cpu([0]), || w * 3) * w);
    let gradient = loss.gradient(w);
    let step = hetr.computation([gradient, Sgd::new(0.1).momentum(0.9).minimize(loss)]).unwrap();
    assert_eq!(values(&step.run([]).unwrap(), gradient), [12.0]);
    assert_close(&evaluate(&hetr, seen).concat(), &[0.8, 0.8]);
    // The weight and its one velocity.
    assert_eq!(
        step.plan().unwrap().devices().iter().map(|cost| cost.variable_bytes).collect::<Vec<_>>(),
        [8, 0]
    );
}

on_both_launchers!(dropout_and_initialisation_do_not_depend_on_the_split);
fn dropout_and_initialisation_do_not_depend_on_the_split(launcher: Launcher) {
    let draws = |devices: Devices, micro_batches: usize| {
        let (g, hetr) = (Graph::with_seed(5), transformer(launcher));
        let axes = [g.axis("row", 6), g.axis("column", 32)];
        let outputs = g.on(devices, || {
            g.micro_batches("row", vec![1; micro_batches], || {
                let ones = g.variable::<f32>("ones", axes, Init::Constant(1.0));
                let dropped = g.recompute(|| g.uniform::<f32>(axes).ge(0.5).select(ones * 2, 0));
                [
                    dropped,
                    dropped.sum(axes).gradient(ones),
                    g.variable::<f32>("w", axes, Init::Normal(1.0)),
                ]
            })
        });
        let step = hetr.computation(outputs).unwrap();
        [(); 2]
            .map(|()| step.run([]).unwrap())
            .map(|results| outputs.map(|output| values(&results, output)))
    };
    let expected = draws(Devices::cpu([0]), 1);
    let [[mask, gradient, _], [next_mask, ..]] = &expected;
    assert_eq!(mask, gradient);
    assert!(mask[..96] != mask[96..] && mask != next_mask);
    assert!((70..122).contains(&mask.iter().filter(|&&kept| kept == 2.0).count()));
    assert_eq!(draws(Devices::cpu(0..2).parallel("row"), 1), expected);
    assert_eq!(draws(Devices::cpu(0..3).parallel("column"), 1), expected);
    assert_eq!(draws(Devices::cpu([0]), 2), expected);
}

on_both_launchers!(empty_shards_take_part_in_max_gather_and_all_to_all);
fn empty_shards_take_part_in_max_gather_and_all_to_all(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let axes = [g.axis("row", 2), g.axis("column", 3)];
    let (w, max) = g.on(Devices::cpu(0..4).parallel("row"), || {
        let w = g.variable::<f32>("w", axes, Init::Zeros);
        (w, w.max(axes))
    });
    let loaded = array(&[2, 3], from(-6));
    hetr.set(w, &loaded).unwrap();
    let (gathered, by_columns) = (w + 0, g.on(Devices::cpu(0..4).parallel("column"), || w + 0));
    assert_eq!(
        (kinds(&hetr, gathered), kinds(&hetr, by_columns)),
        (vec!["gather"], vec!["all-to-all"])
    );
    let original = vec![-6., -5., -4., -3., -2., -1.];
    assert_eq!(
        evaluate(&hetr, [max, gathered, by_columns]),
        [vec![-1.0], original.clone(), original]
    );
    assert_eq!(hetr.get::<f32>(w).unwrap(), loaded);
    let held: Vec<_> = hetr
        .computation([w])
        .unwrap()
        .plan()
        .unwrap()
        .devices()
        .iter()
        .map(|cost| cost.variable_bytes)
        .collect();
    assert_eq!(held, [12, 12, 0, 0]);
}

on_both_launchers!(awkward_micro_batches_and_a_skip_edge_change_nothing);
fn awkward_micro_batches_and_a_skip_edge_change_nothing(launcher: Launcher) {
    for sizes in [&[3, 2, 2][..], &[1], &[1; 9]] {
        let g = Graph::new();
        let (batch, width, next) = (g.axis("batch", 7), g.axis("width", 4), g.axis("next", 4));
        let x = g.input::<f64>("x", [batch, width]);
        let layer = |stage: u32, x| {
            let w = g.variable::<f64>(&format!("w{stage}"), [width, next], Init::Xavier);
            Tensor::dot(x, w).tanh().rename(next, width)
        };
        let loss = g.micro_batches(batch, sizes.iter().copied(), || {
            let first = g.on(Devices::cpu([0]), || layer(0, x));
            let second = g.on(Devices::cpu([1]), || layer(1, first));
            g.on(Devices::cpu([2]), || (layer(2, second) * first).mean([batch, width]))
        });
        let outputs: Vec<_> =
            loss.parameters().into_iter().map(|w| loss.gradient(w)).chain([loss]).collect();
        let fed = noise(&[7, 4], 3);
        assert_same_as_reference(
            &transformer(launcher),
            &outputs,
            &[AdamW::new(0.1).minimize(loss)],
            3,
            || vec![x.feed(&fed)],
        );
    }
}

#[test]
fn a_whole_batch_statistic_is_a_reported_barrier_and_not_another_answer() {
    let (g, hetr) = (Graph::new(), hetr::Transformer::new());
    let batch = g.axis("batch", 6);
    let x = g.input::<f64>("x", batch);
    let (w, loss) = g.micro_batches(batch, [1; 3], || {
        let w = g.variable::<f64>("w", [], Init::Constant(0.7));
        let y = (x * w).exp();
        (w, (y - y.sum(batch).named("total") / 6).tanh().mean(batch))
    });
    let (outputs, fed) = ([loss, loss.gradient(w)], noise(&[6], 0));
    let plan = hetr.computation(outputs).unwrap().plan().unwrap().to_string();
    assert!(
        plan.contains("barrier: all micro-batches wait for total at tests/it/cases.rs"),
        "{plan}"
    );
    assert_same_as_reference(&hetr, &outputs, &[], 1, || vec![x.feed(&fed)]);
}

/// A slice or a reshape has no factor on some axes, and sharding must not pick one of those.
#[test]
fn sharded_gradients_pass_through_slices_and_reshapes_once() {
    let g = Graph::new();
    let (batch, one, n) = (g.axis("batch", 2), g.axis("one", 1), g.axis("n", 2));
    let devices = Devices::cpu(0..2).parallel(batch).shard(hetr::Shard::Gradients);
    let (v, w, loss) = g.on(devices, || {
        let (v, w) = (variable(&g, "v", &[n], from(1)), variable(&g, "w", &[n], from(1)));
        let x = constant(&g, &[batch], [3f32, 4.0]);
        (
            v,
            w,
            x.contract(v.reshape([one, n]), []).sum([batch, one, n])
                + x.contract(w.pad(n, 1, 0), []).sum([batch, n]),
        )
    });
    assert_eq!(
        evaluate(&hetr::Transformer::new(), [loss.gradient(v), loss.gradient(w)]),
        [[7.0; 2]; 2]
    );
}

#[test]
fn a_kept_maximum_finds_its_operand_although_that_would_be_recomputed_with_other_rounding() {
    let g = Graph::new();
    let (a, b, c, one) = (g.axis("a", 5), g.axis("b", 6), g.axis("c", 6), g.axis("one", 1));
    let x = g.variable::<f64>("x", [a, b, c], Init::Uniform(1.0));
    for reduces in [false, true] {
        // As a result, `y` is stored in the order of its axes. Its copy follows the scatter's.
        let (y, extreme) = g.recompute(|| {
            let y = x.scatter(c, constant(&g, &[], [0i64]), x.sum(c)).tanh();
            let sums = y.sum([a, c]) - y.cos().sum([a, c]);
            (y, if reduces { sums.reshape([b, one]).max(one) } else { sums.abs().minimum(sums) })
        });
        let loss = extreme.sin().sum(b);
        let outputs = [loss, y, loss.gradient(x)];
        assert_same_as_reference(&hetr::Transformer::new(), &outputs, &[], 1, Vec::new);
    }
}

#[test]
fn a_tile_of_attention_serves_one_reader_in_bf16_and_another_in_f32() {
    // The first device's own tile is all of the causal result, and a part of the other.
    let g = Graph::new();
    let (position, depth) = (g.axis("position", 2), g.axis("depth", 2));
    let both = g.on(Devices::cpu(0..2).parallel(position), || {
        let v = variable(&g, "v", &[position, depth], from(1)).cast(DType::BF16);
        let q = v * 0.0;
        [q.causal_attention(q, v, position, depth), q.attention(q, v, position, depth)]
    });
    assert_eq!(evaluate(&hetr::Transformer::new(), both), [[1., 2., 2., 3.], [2., 3., 2., 3.]]);
}
