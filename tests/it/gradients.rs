//! Every gradient rule against central finite differences of the reference interpreter.

use hetr::{Axis, DType, Graph, Reference, Tensor, Window};

use crate::common::*;

struct Operands<'g> {
    g: &'g Graph,
    a: Axis<'g>,
    b: Axis<'g>,
    c: Axis<'g>,
    /// `[a, b, c]`
    x: Tensor<'g>,
    /// `[c, a, b]`
    y: Tensor<'g>,
    /// `[b, c]`
    z: Tensor<'g>,
}

/// Checks the gradients of a weighted sum of `f`, and then the gradients of a function of those.
#[track_caller]
fn check(f: for<'g> fn(&Operands<'g>) -> Tensor<'g>) {
    const STEP: f64 = 1e-6;
    let (g, hetr) = (Graph::new(), one_device());
    let (a, b, c) = (g.axis("a", 2), g.axis("b", 3), g.axis("c", 4));
    let inputs = [
        g.input::<f64>("x", [a, b, c]),
        g.input::<f64>("y", [c, a, b]),
        g.input::<f64>("z", [b, c]),
    ];
    let point = [1, 2, 3].map(|seed| noise(&shape(&inputs[seed - 1].axes()), seed as u64));
    let weighted =
        |t| (t * g.constant(&noise(&shape(&Tensor::axes(t)), 9), t.axes())).sum(t.axes());
    let first = weighted(f(&Operands { g: &g, a, b, c, x: inputs[0], y: inputs[1], z: inputs[2] }));
    let second = inputs
        .map(|input| weighted(first.gradient(input).sin()))
        .into_iter()
        .reduce(|a, b| a + b)
        .unwrap();

    for (loss, may_be_flat) in [(first, false), (second, true)] {
        let gradients = inputs.map(|input| loss.gradient(input));
        let feeds = || inputs.iter().zip(&point).map(|(input, array)| input.feed(array));
        let compiled = hetr.computation(gradients).and_then(|computation| computation.run(feeds()));
        let all = [compiled.unwrap(), Reference::new().run(gradients, feeds()).unwrap()];
        let mut is_flat = true;
        for (operand, gradient) in gradients.into_iter().enumerate() {
            let moved = |element: usize, by: f64| {
                let mut point = point.clone();
                point[operand].as_slice_mut().unwrap()[element] += by;
                values(
                    &Reference::new()
                        .run(
                            [loss],
                            inputs.iter().zip(&point).map(|(input, array)| input.feed(array)),
                        )
                        .unwrap(),
                    loss,
                )[0]
            };
            let slopes: Vec<_> = (0..point[operand].len())
                .map(|at| (moved(at, STEP) - moved(at, -STEP)) / (2.0 * STEP))
                .collect();
            for actual in all.iter().map(|results| values(results, gradient)) {
                // A finite difference has an absolute error too.
                assert!(
                    is_close_above(&actual, &slopes, 1e-5, 1e-3),
                    "{actual:?} is not {slopes:?}"
                );
            }
            is_flat &= slopes.iter().all(|&slope| slope == 0.0);
        }
        assert!(may_be_flat || !is_flat, "the check is empty");
    }
}

fn sliding<'g>(o: &Operands<'g>) -> Window<'g> {
    let rows = Window::new(o.b, 3).stride(2).padding(1);
    rows.and(Window::new(o.c, 2).stride(1).dilation(2).uneven_padding(0, 1))
}

/// `y` as a filter for [`sliding`] with this many channels in each group.
fn filter<'g>(o: &Operands<'g>, channels: usize) -> Tensor<'g> {
    let rest = [o.g.axis("a", channels), o.g.axis("out", 4 / channels)];
    o.y.reshape([sliding(o).axes(), rest.into()].concat())
}

macro_rules! checks {
    ($($name:ident: $f:expr;)*) => {$(
        #[test]
        fn $name() {
            check($f);
        }
    )*};
}

checks! {
    neg_abs: |o| -o.x + o.y.abs();
    sign_floor: |o| o.x.sign() * (o.y * 3).floor() * o.z;
    sqrt_log: |o| (o.x + 2).sqrt() + (o.y + 2).log();
    exp_sin_cos: |o| o.x.exp() + o.y.sin() + o.z.cos();
    tanh_sigmoid: |o| (o.x * 2).tanh() + (o.y * 3).sigmoid();
    gelu: |o| (o.x * 3).gelu();
    relu: |o| o.x.relu();
    add_sub_mul: |o| (o.x + o.y) * (o.z - o.x);
    div: |o| o.x / (o.z + 2);
    rem: |o| (o.x * 7) % (o.z + 2);
    pow: |o| (o.x + 2).pow(o.y) + o.z.pow(2);
    maximum_minimum: |o| o.x.maximum(o.y) + o.z.minimum(o.x);
    select: |o| (o.x.lt(o.z) | o.y.ge(0.5)).select(o.y, o.x * o.z);
    integer_cast: |o| (o.x * 3).cast(DType::I32).cast(DType::F64) * o.y;
    sum_mean: |o| o.x.sum([o.c, o.a]) * o.y.mean(o.a);
    max_min: |o| o.x.max([o.a, o.c]) * o.y.min(o.b);
    dot: |o| o.x.dot(o.z) * o.y.dot(o.x) + o.x.sum(o.b).contract(o.z.sum(o.c), []);
    contract: |o| o.x.contract(o.y, o.c).contract(o.z, o.b);
    broadcast_transpose: |o| o.z.broadcast([o.c, o.a, o.b]) * o.x.transpose([o.b, o.c, o.a]);
    reshape: |o| o.x.reshape([o.c, o.b, o.a]) * o.y;
    flatten: |o| o.y.flatten([o.b, o.c], "d").unflatten(o.g.axis("d", 12), [o.c, o.b]).sin();
    slice_concat_pad: |o| o.g.concat([o.x.slice(o.b, 1..3), o.y, o.x.pad(o.b, 2, 1)], o.b);
    gather: |o| o.x.gather(o.b, constant(o.g, &[o.g.axis("d", 2), o.c], [2, 0, 0, 1, 2, 2, 1, 0]));
    scatter_add: |o| o.z.scatter_add(o.b, constant(o.g, &[o.a], [1, 1]), o.y.sum(o.b)).sin();
    scatter: |o| o.z.scatter(o.b, constant(o.g, &[o.a], [1, 1]), o.y.sum(o.b)).sin();
    attention_at: |o| o.x.attention_at(constant(o.g, &[o.b], [2i64, 0, 1]), o.x, o.y, o.b, o.c);
    softmax: |o| (o.x * 2).softmax(o.b) + o.y.softmax(o.b);
    layer_norm: |o| o.x.layer_norm(o.c, 1e-5) + o.y.layer_norm(o.c, 0.1);
    cross_entropy: |o| o.y.cross_entropy(constant(o.g, &[o.a, o.b], [3, 0, 1, 1, 2, 3]), o.c);
    attention: |o| o.x.attention(o.y.slice(o.b, 0..2), o.z.slice(o.b, 1..3), o.b, o.c);
    causal_attention: |o| o.x.causal_attention(o.x, o.y, o.b, o.c);
    near_zero: |o| o.x.exp_m1() + (o.y * 0.5).log_1p() * (o.z * 3).round();
    erf_atan: |o| (o.x * 2).erf() + (o.y * 3).atan();
    activations: |o| o.x.leaky_relu(0.1) + o.y.elu(0.7) + o.z.silu() + o.x.clamp(-0.3, 0.4);
    smooth_activations: |o| (o.x * 3).exact_gelu() + (o.y * 3).softplus();
    rms_norm_log_softmax: |o| o.x.rms_norm(o.c, 0.1) + o.y.log_softmax(o.b);
    losses: |o| o.x.huber_error(o.z, 0.5) + o.y.squared_error(o.z);
    masked_loss: |o| o.x.binary_cross_entropy(o.z.abs()).masked_mean(o.y.gt(0), [o.a, o.c]);
    cumulative_sum: |o| o.x.cumulative_sum(o.b) * o.y.cumulative_sum(o.c);
    max_pool: |o| o.x.max_pool(&Window::new([o.b, o.c], 2)).sin();
    padded_pool: |o| o.x.max_pool(&sliding(o)) * o.y.average_pool(&sliding(o));
    convolution: |o| o.x.convolve(filter(o, 2), &sliding(o), o.a);
    grouped_convolution: |o| o.x.convolve(filter(o, 1), &sliding(o), o.a);
}

/// Rounding to f32 is too coarse for finite differences, and the slope is known.
#[test]
fn a_float_cast_passes_the_gradient_and_detach_stops_it() {
    let g = Graph::new();
    let x = variable(&g, "x", &[], [3.0]);
    let loss = x.cast(DType::F64) * x.detach().cast(DType::F64) * 5;
    assert_eq!(evaluate(&one_device(), [loss.gradient(x)]), [[15.0]]);
}

#[test]
fn ties_and_zeros_have_the_documented_slopes() {
    let g = Graph::new();
    let n = g.axis("n", 3);
    let x = variable(&g, "x", &[n], [0.0, 2.0, 2.0]);
    let losses = [x.max(n), x.relu().sum(n), x.pow(2).sum(n), x.pow(0).sum(n)];
    let slopes = evaluate(&one_device(), losses.map(|loss| loss.gradient(x)));
    assert_eq!(slopes, [[0.0, 0.5, 0.5], [0.0, 1.0, 1.0], [0.0, 4.0, 4.0], [0.0; 3]]);
}
