//! What the ops mean: the reference interpreter and the CPU both give values worked out by hand or
//! taken from PyTorch.

use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{DType, Feed, Graph, Init, Reference, Tensor, Window};

use crate::common::*;

const X: [f32; 6] = [0.5, -1.0, 2.0, 1.5, 0.25, -0.75];

#[track_caller]
fn check(tensor: Tensor, axes: &str, expected: &[f64]) {
    assert_eq!(tensor.axes().iter().map(|axis| axis.name()).collect::<Vec<_>>().join(" "), axes);
    assert_close(&values(&Reference::new().run([tensor], []).unwrap(), tensor), expected);
    assert_close(&evaluate(&one_device(), [tensor])[0], expected);
}

#[test]
fn elementwise_results_take_the_order_of_the_superset_or_of_the_left() {
    let g = Graph::new();
    let (a, b) = (g.axis("a", 2), g.axis("b", 3));
    let (ab, ba) = (constant(&g, &[a, b], 0..), constant(&g, &[b, a], (0..).map(|i| 10 * i)));
    let (rows, columns) = (constant(&g, &[a], [100, 200]), constant(&g, &[b], [1, 2, 3]));
    check(ab + ba, "a b", &[0., 21., 42., 13., 34., 55.]);
    check(rows + ba, "b a", &[100., 210., 120., 230., 140., 250.]);
    check(columns * rows, "b a", &[100., 200., 200., 400., 300., 600.]);
    check(ab.gt(columns.cast(DType::I32)), "a b", &[0., 0., 0., 1., 1., 1.]);
    check((ab.le(1) | ab.eq(4)) & !ab.lt(1), "a b", &[0., 1., 0., 0., 1., 0.]);
    check((ab.le(1) & true | false) ^ true, "a b", &[0., 0., 1., 1., 1., 1.]);
    check(rows.ge(200).select(ab, -1), "a b", &[-1., -1., -1., 3., 4., 5.]);
}

#[test]
fn integers_truncate_wrap_and_never_trap() {
    let g = Graph::new();
    let n = g.axis("n", 4);
    let (a, b) = (constant(&g, &[n], [7, -7, i32::MIN, 5]), constant(&g, &[n], [2, 2, -1, 0]));
    check((a / b).eq(constant(&g, &[n], [3, -3, i32::MIN, 0])), "n", &[1.0; 4]);
    check(a % b, "n", &[1., -1., 0., 0.]);
    check((g.scalar(i64::MAX) + 1).lt(0), "", &[1.0]);
    check((g.scalar((1i64 << 53) + 1) * 3 % 10).cast(DType::F32), "", &[9.0]);
    check(constant(&g, &[n], [1.9, -1.9, f64::NAN, 0.0]).cast(DType::I64), "n", &[1., -1., 0., 0.]);
}

#[test]
fn reductions_have_identities_and_keep_nan() {
    let g = Graph::new();
    let (a, b, none) = (g.axis("a", 2), g.axis("b", 3), g.axis("none", 0));
    let (x, empty) = (constant(&g, &[a, b], X), constant(&g, &[none], X));
    check(x.sum(a), "b", &[2.0, -0.75, 1.25]);
    check(x.max(b), "a", &[2.0, 1.5]);
    check(x.min([b, a]), "", &[-1.0]);
    check(x.mean(b), "a", &[0.5, 1.0 / 3.0]);
    check(x.sqrt().max(a), "b", &[1.5f64.sqrt(), f64::NAN, f64::NAN]);
    check(empty.sum(none), "", &[0.0]);
    check(empty.max(none), "", &[f64::NEG_INFINITY]);
}

#[test]
fn contractions_and_shape_ops_go_by_name() {
    let g = Graph::new();
    let (a, b, c) = (g.axis("a", 2), g.axis("b", 3), g.axis("c", 2));
    let (x, y) = (constant(&g, &[a, b], 1..), constant(&g, &[c, b], [1, 0, -1, 2, 2, 0]));
    check(x.dot(y), "a c", &[-2., 6., -2., 18.]);
    check(x.contract(y.rename(c, a), b), "a", &[-2., 18.]);
    check(x.transpose([b, a]), "b a", &[1., 4., 2., 5., 3., 6.]);
    check(x.reshape([b, a]), "b a", &[1., 2., 3., 4., 5., 6.]);
    check(x.flatten([b, a], "flat"), "flat", &[1., 4., 2., 5., 3., 6.]);
    check(x.slice(b, 1..3).pad(a, 1, 0), "a b", &[0., 0., 2., 3., 5., 6.]);
    check(x.slice(b, 1..).slice(a, ..=0), "a b", &[2., 3.]);
    check(x.gather(b, g.scalar(2i64)), "a", &[3., 6.]);
    check(
        g.concat([x, x.transpose([b, a]).slice(b, 0..1)], b),
        "a b",
        &[1., 2., 3., 1., 4., 5., 6., 4.],
    );
    check(x.gather(b, constant(&g, &[c], [2, 0])), "a c", &[3., 1., 6., 4.]);
    check(x.gather(b, constant(&g, &[a], [2, 0])), "a", &[3., 4.]);
    check(
        x.scatter_add(b, constant(&g, &[c], [1, 1]), constant(&g, &[c], [10, 20])),
        "a b",
        &[1., 32., 3., 4., 35., 6.],
    );
    check(
        x.scatter(b, constant(&g, &[c], [1, 1]), constant(&g, &[c], [10, 20])),
        "a b",
        &[1., 20., 3., 4., 20., 6.],
    );
    check(g.iota(b) * g.length(a), "b", &[0., 2., 4.]);
}

#[test]
fn composites_give_pytorchs_values() {
    let g = Graph::new();
    let (a, b) = (g.axis("a", 2), g.axis("b", 3));
    let x = constant(&g, &[a, b], X);
    check(x.gelu(), "a b", &[0.345714, -0.158808, 1.954598, 1.399572, 0.149675, -0.170039]);
    check(x.softmax(b), "a b", &[0.17529, 0.039113, 0.785597, 0.71844, 0.205837, 0.075723]);
    check(
        (x + 1000).softmax(b),
        "a b",
        &[0.17529, 0.039113, 0.785597, 0.71844, 0.205837, 0.075723],
    );
    check(
        x.layer_norm(b, 1e-5),
        "a b",
        &[0.0, -1.224741, 1.224741, 1.267493, -0.090535, -1.176958],
    );
    check(x.cross_entropy(constant(&g, &[a], [2, 1]), b), "a", &[0.241311, 1.580673]);
    check(
        x.attention(x.sin(), x * x, a, b),
        "a b",
        &[0.429586, 0.915819, 3.691336, 1.819891, 0.264114, 1.30175],
    );
    check(
        x.causal_attention(x.sin(), x * x, a, b),
        "a b",
        &[0.25, 1.0, 4.0, 1.819891, 0.264114, 1.30175],
    );
    check(
        x.attention_at(constant(&g, &[a], [1i64, 0]), x.sin(), x * x, a, b),
        "a b",
        &[0.429586, 0.915819, 3.691336, 0.25, 1.0, 4.0],
    );
}

#[test]
fn sorting_is_stable_and_puts_nan_above_all() {
    let g = Graph::new();
    let (n, nan, infinity) = (g.axis("n", 7), f64::NAN, f64::INFINITY);
    let x = constant(&g, &[n], [1.0, nan, -infinity, 1.0, infinity, nan, -2.0]);
    for x in [x, x.cast(DType::F32), x.cast(DType::BF16)] {
        check(x.sort(n).0, "n", &[-infinity, -2.0, 1.0, 1.0, infinity, nan, nan]);
        check(x.sort(n).1, "n", &[2., 6., 0., 3., 4., 1., 5.]);
        check(x.top_k(n, 4).1, "n", &[1., 5., 4., 0.]);
        check(x.top_k(n, 3).1, "n", &[1., 5., 4.]);
        check(x.top_k(n, 0).0, "n", &[]);
    }
    check(x.gt(0).sort_descending(n).1, "n", &[0., 3., 4., 1., 2., 5., 6.]);
    check(g.zeros::<u8>(n).top_k(n, 2).1, "n", &[0., 1.]);
    let _ = x.top_k(n, 8);
    assert_fails_with(g.check(), &["top_k", "k is 8, but axis \"n\" has length 7"]);
}

#[test]
fn open_axes_can_be_sorted_and_made_longer_also_after_json() {
    let g = Graph::new();
    let (n, channel) = (g.open_axis("n"), g.axis("channel", 1));
    let (x, window) = (g.input::<f32>("x", [n, channel]), Window::new(n, 2).stride(2));
    let filter =
        constant(&g, &[window.axes()[0], channel, channel.renamed("feature")], [1f32, -1.0]);
    let _ = x.sort(n).0.named("sorted");
    let _ = x.upsample(n, 2).named("repeated");
    let _ = x.upsample_linear(n, 2).named("smooth");
    let _ = x.convolve_transposed(filter, &window, channel).named("spread");
    let g = Graph::from_json(&g.to_json().unwrap()).unwrap();
    let outputs = ["sorted", "repeated", "smooth", "spread"].map(|name| g.tensor(name).unwrap());
    let (hetr, fed) = (one_device(), array(&[2, 1], [4f32, 0.0]));
    let results = hetr.computation(outputs).unwrap().run([Feed::new("x", &fed)]).unwrap();
    let expected: [&[f64]; 4] =
        [&[0., 4.], &[4., 4., 0., 0.], &[4., 3., 1., 0.], &[4., -4., 0., 0.]];
    assert_eq!(outputs.map(|output| values(&results, output)), expected);
}

#[test]
fn a_convolution_of_nothing_but_padding_has_gradients() {
    let g = Graph::new();
    let (n, channel) = (g.axis("n", 0), g.axis("channel", 1));
    let (x, window) = (g.zeros::<f32>([n, channel]), Window::new(n, 2).padding(1));
    let filter = constant(&g, &[window.axes()[0], channel, channel.renamed("feature")], [1f32, 2.]);
    let y = x.convolve(filter, &window, channel);
    let loss = y.sum(y.axes());
    check(loss.gradient(x), "n channel", &[]);
    check(loss.gradient(filter), "n channel feature", &[0., 0.]);
}

#[test]
fn five_steps_of_each_optimizer_give_pytorchs_weights() {
    let trained = |optimizer: &dyn Optimizer| {
        let (g, hetr) = (Graph::new(), one_device());
        let w = variable(&g, "w", &[g.axis("n", 6)], X);
        let step = hetr.computation([optimizer.minimize(w.sin().sum(w.axes()))]).unwrap();
        (0..5).for_each(|_| drop(step.run([]).unwrap()));
        evaluate(&hetr, [w]).concat()
    };
    assert_close(
        &trained(&Sgd::new(0.1).momentum(0.9)),
        &[-0.722043, -1.570136, 2.664141, 1.383326, -1.019427, -1.542849],
    );
    assert_close(
        &trained(&AdamW::new(0.1)),
        &[-0.002752, -1.474671, 2.490789, 1.014195, -0.250603, -1.236491],
    );
    assert_close(
        &trained(&AdamW::new(0.1).betas(0.5, 0.7).epsilon(0.01).weight_decay(0.3)),
        &[-0.039858, -1.302445, 2.184542, 0.831848, -0.252143, -1.097078],
    );
}

#[test]
fn random_draws_have_their_distributions_and_are_independent() {
    let g = Graph::with_seed(3);
    let axes = [g.axis("inputs", 200), g.axis("outputs", 400)];
    let xavier = g.variable::<f32>("xavier", axes, Init::Xavier);
    let normal = |name| g.variable::<f32>(name, axes, Init::Normal(2.0));
    let draws = [
        g.uniform::<f32>(axes),
        g.normal::<f64>(axes),
        xavier * 10,
        normal("a"),
        normal("b") * normal("c"),
    ];
    let moments = [(0.5, 1.0 / 12.0), (0.0, 1.0), (0.0, 1.0 / 3.0), (0.0, 4.0), (0.0, 16.0)];
    for (sample, (mean, variance)) in evaluate(&one_device(), draws).iter().zip(moments) {
        let average = |f: &dyn Fn(f64) -> f64| {
            sample.iter().map(|&x| f(x)).sum::<f64>() / sample.len() as f64
        };
        assert!((average(&|x| x) - mean).abs() < 0.02 * f64::sqrt(variance));
        assert!((average(&|x| (x - mean).powi(2)) / variance - 1.0).abs() < 0.04);
    }
}
