//! The graphs of `hetr devices --test`. Each is as small as it can be and still reach a tuned path,
//! with lengths that leave a part of a tile over.

use std::cell::RefCell;

use hetr_graph::op::{Activation, Band, PagedAttention};
use hetr_graph::random::uniform_f32;
use hetr_graph::{Array, BlockFormat, Scalar};

use crate::nn::{Cache, Convolution, Linear};
use crate::optim::{AdamW, Optimizer};
use crate::{Axis, DType, Feed, Graph, Precision, Tensor, Window};

pub struct Case {
    pub name: &'static str,
    pub build: for<'g> fn(&Inputs<'g>) -> Vec<Tensor<'g>>,
    pub variation: Variation,
    /// The largest error in f32.
    pub limit: f64,
    /// Whether to try f32, and bf16.
    precisions: [bool; 2],
}

/// What is special about the calls of a case.
#[derive(Clone, Copy, PartialEq)]
pub enum Variation {
    None,
    /// Each gives other results.
    Stateful,
    /// They do, and several devices make them.
    Shared,
}

impl Case {
    const fn new(name: &'static str, build: for<'g> fn(&Inputs<'g>) -> Vec<Tensor<'g>>) -> Self {
        Self { name, build, variation: Variation::None, limit: 1e-4, precisions: [true, false] }
    }

    const fn both(self) -> Self {
        Self { precisions: [true, true], ..self }
    }

    const fn bf16(self) -> Self {
        Self { precisions: [false, true], ..self }
    }

    const fn varying(self, variation: Variation) -> Self {
        Self { variation, ..self }
    }

    /// For results that are rounded to 16 bits.
    const fn rounded(self) -> Self {
        Self { limit: 1e-2, ..self }
    }

    pub fn precisions(&self) -> impl Iterator<Item = Precision> {
        let all = [Precision::F32, Precision::Bf16].into_iter().zip(self.precisions);
        all.filter_map(|(precision, is_tried)| is_tried.then_some(precision))
    }
}

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    Case::new("elementwise", elementwise),
    Case::new("casts, integers and random draws", integers).varying(Variation::Stateful),
    Case::new("reductions", reductions),
    Case::new("norms and softmax", norms),
    Case::new("cross-entropy of 50,257 classes", cross_entropy),
    Case::new("gather, scatter and sort", indexed),
    Case::new("matmul and gradients", |x| dense(x, [200, 320, 264])).both(),
    Case::new("matmul with epilogues", epilogues).both(),
    Case::new("matmul, batched and in f64", batched),
    Case::new("matmul of unaligned lengths", unaligned).bf16(),
    Case::new("matmul in f16", |x| vec![halves(x)]).rounded(),
    Case::new("matmul on narrow weights", |x| narrow_weights(x, 40)),
    Case::new("matmul of bytes", bytes),
    Case::new("matrix-vector", |x| narrow_weights(x, 1)).both(),
    Case::new("matrix-vector, 7 rows", |x| narrow_weights(x, 7)),
    Case::new("matrix-vector on blocks", |x| quantized(x, 2)),
    Case::new("matmul on blocks", |x| quantized(x, 70)),
    Case::new("experts, one token", |x| experts(x, 1)),
    Case::new("experts, 70 tokens", |x| experts(x, 70)),
    Case::new("convolution 3x3 and gradients", |x| convolution(x, [32, 40, 1], |axes| Window::new(axes, 3).padding(1))).both(),
    Case::new("convolution 1x1, strided", |x| convolution(x, [64, 128, 1], |axes| Window::new(axes, 1).stride(2))).both(),
    Case::new("convolution 7x7 of 3 channels", |x| convolution(x, [3, 32, 1], |axes| Window::new(axes, 7).stride(2).padding(3))).both(),
    Case::new("convolution, depthwise and uneven", |x| convolution(x, [32, 32, 32], |axes| Window::new(axes, 3).stride(2).uneven_padding(0, 1))).both(),
    Case::new("pooling and gradients", pooling),
    Case::new("attention, causal", |x| attention(x, [300, 300, 64], Mask::Causal)).both(),
    Case::new("attention in a window", |x| attention(x, [130, 130, 32], Mask::Window)).both(),
    Case::new("attention, padded, heads of 128", |x| attention(x, [90, 150, 128], Mask::Padding)).both(),
    Case::new("attention with dropout", |x| attention(x, [70, 70, 40], Mask::Dropout)).both().varying(Variation::Stateful),
    Case::new("attention over a cache", |x| cached(x, 1, DType::F32)).varying(Variation::Stateful),
    Case::new("attention over a cache of f16, 20 queries", |x| cached(x, 20, DType::F16)).rounded().varying(Variation::Stateful),
    Case::new("attention over pages, one token", |x| paged(x, 1)),
    Case::new("attention over pages, 20 tokens", |x| paged(x, 20)),
    Case::new("optimizer step", training).varying(Variation::Stateful),
    Case::new("collectives", training).varying(Variation::Shared),
];

/// A graph, and the arrays of its inputs.
pub struct Inputs<'g> {
    g: &'g Graph,
    arrays: RefCell<Vec<(String, Array)>>,
}

impl<'g> Inputs<'g> {
    pub fn new(g: &'g Graph) -> Self {
        Self { g, arrays: RefCell::default() }
    }

    pub fn with_feeds<R>(&self, work: impl FnOnce(Vec<Feed<'_>>) -> R) -> R {
        work(self.arrays.borrow().iter().map(|(name, array)| Feed::of_array(name, array)).collect())
    }

    fn axes<const N: usize>(&self, axes: [(&str, usize); N]) -> [Axis<'g>; N] {
        axes.map(|(name, len)| self.g.axis(name, len))
    }

    /// An f32 input between -1 and 1.
    fn random(&self, axes: &[Axis<'g>]) -> Tensor<'g> {
        let (key, mut counters) = (self.arrays.borrow().len() as i64, 0..);
        let draw = |_: &[usize]| {
            Scalar::Float(2.0 * f64::from(uniform_f32(key, counters.next().unwrap_or(0))) - 1.0)
        };
        let (name, shape) =
            (format!("input{key}"), axes.iter().filter_map(|axis| axis.len()).collect());
        self.arrays.borrow_mut().push((name.clone(), Array::from_fn(DType::F32, shape, draw)));
        self.g.input::<f32>(&name, axes)
    }

    /// Integers below `bound`.
    fn indices(&self, axes: &[Axis<'g>], bound: usize) -> Tensor<'g> {
        (self.random(axes).abs() * (bound as f64 - 0.5)).cast(DType::I64)
    }

    /// `y`, and the gradients of a random sum of its elements.
    fn with_gradients(&self, y: Tensor<'g>, targets: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        let loss = (y * self.random(&y.axes())).sum(y.axes());
        targets.iter().map(|&target| loss.gradient(target)).chain([y]).collect()
    }
}

fn elementwise<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [m, n] = x.axes([("m", 130), ("n", 260)]);
    let [a, b, row] = [&[m, n][..], &[n, m], &[n]].map(|axes| x.random(axes));
    let positive = a.abs() + 0.1;
    vec![
        (a * 3.0).gelu() + a.exact_gelu() + b.silu() * row,
        a.exp()
            + positive.log()
            + positive.sqrt()
            + positive.pow(b)
            + a.tanh()
            + (a * 9.0).sin() * b.cos(),
        a.gt(b).select(a.relu(), b.sigmoid()) / positive,
    ]
}

fn integers<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [n] = x.axes([("n", 5000)]);
    let (a, whole) = (x.random(&[n]), x.indices(&[n], 1 << 20));
    let rounded = [DType::BF16, DType::F16]
        .map(|dtype| (a.cast(dtype).cast(DType::F32) * 16384.0).cast(DType::I32));
    let draws = (x.g.uniform::<f32>([n]) * 16_777_216.0).cast(DType::I64);
    [&rounded[..], &[whole * whole / 7 - x.g.iota(n), whole.cast(DType::U8), draws, whole.sum(n)]]
        .concat()
}

fn reductions<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [m, n] = x.axes([("m", 1500), ("n", 132)]);
    let a = x.random(&[m, n]);
    vec![
        a.sum(m),
        a.max(n),
        (a * a).mean([m, n]),
        a.argmax(m),
        a.cast(DType::BF16).cast(DType::F32).min(m),
    ]
}

fn norms<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [many, short, few, long] =
        x.axes([("many", 1030), ("short", 96), ("few", 6), ("long", 4100)]);
    let each = |axes @ [_, along]: [Axis<'g>; 2]| {
        let (a, gain) = (x.random(&axes), x.random(&[along]));
        let y =
            a.layer_norm(along, 1e-5) * gain + a.rms_norm(along, 1e-5) + a.softmax(along) * 100.0;
        x.with_gradients(y, &[a, gain])
    };
    [each([many, short]), each([few, long])].concat()
}

fn cross_entropy<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [row, class] = x.axes([("row", 5), ("class", 50_257)]);
    let logits = x.random(&[row, class]);
    x.with_gradients((logits * 8.0).cross_entropy(x.indices(&[row], 50_257), class), &[logits])
}

fn indexed<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [entry, pick, width] = x.axes([("entry", 70), ("pick", 300), ("width", 96)]);
    let (table, picks) = (x.random(&[entry, width]), x.indices(&[pick], 70));
    let mut outputs = x.with_gradients(table.gather(entry, picks), &[table]);
    outputs.extend([
        table.scatter(entry, picks, x.random(&[pick, width])),
        table.cumulative_sum(width),
    ]);
    outputs.extend(<[_; 2]>::from(table.top_k(width, 5)));
    outputs
}

fn dense<'g>(x: &Inputs<'g>, [m, k, n]: [usize; 3]) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", m), ("k", k), ("n", n)]);
    let (a, b) = (x.random(&[m, k]), x.random(&[k, n]));
    x.with_gradients(a.dot(b), &[a, b])
}

fn unaligned<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", 520), ("k", 512), ("n", 1025)]);
    vec![x.random(&[m, k]).dot(x.random(&[k, n]))]
}

fn halves<'g>(x: &Inputs<'g>) -> Tensor<'g> {
    let [m, k, n] = x.axes([("m", 136), ("k", 256), ("n", 200)]);
    x.random(&[m, k]).cast(DType::F16).dot(x.random(&[n, k]).cast(DType::F16))
}

fn epilogues<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", 136), ("k", 64), ("n", 200)]);
    let layer = || x.random(&[m, k]).dot(x.random(&[n, k]) * 0.3) + x.random(&[n]);
    // A product after each makes it a result that is rounded in bf16.
    let next = x.random(&[n, k]);
    [layer(), layer().gelu(), layer().relu(), layer() + x.random(&[m, n])]
        .map(|y| y.dot(next))
        .into()
}

fn batched<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [batch, m, k, n] = x.axes([("batch", 6), ("m", 33), ("k", 70), ("n", 40)]);
    let (a, b) = (x.random(&[batch, m, k]), x.random(&[batch, k, n]));
    vec![a.contract(b, k), a.cast(DType::F64).contract(b.cast(DType::F64), k)]
}

/// Weights of each dtype, in both orientations.
fn narrow_weights<'g>(x: &Inputs<'g>, rows: usize) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", rows), ("k", 400), ("n", 144)]);
    let (a, bias) = (x.random(&[m, k]), x.random(&[n]));
    let each = |dtype: DType| {
        [[n, k], [k, n]].map(|axes| {
            let name = format!("{dtype}.{}", axes[0].name());
            let drawn = ((x.g.uniform::<f32>(axes) - 0.5) * 128.0).cast(dtype);
            a.dot(x.g.variable_from(&name, drawn).cast(DType::F32)) + bias
        })
    };
    [DType::F32, DType::BF16, DType::F16, DType::I8].into_iter().flat_map(each).collect()
}

fn bytes<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", 70), ("k", 200), ("n", 90)]);
    let levels = |axes: [Axis<'g>; 2], dtype| x.indices(&axes, 256).cast(dtype).cast(DType::I32);
    Vec::from(
        [DType::U8, DType::I8].map(|dtype| levels([m, k], dtype).dot(levels([k, n], DType::I8))),
    )
}

/// Rows of `inputs` in blocks. Bytes below 48 make factors that are finite and small.
fn blocks<'g>(
    x: &Inputs<'g>,
    format: BlockFormat,
    outer: &[Axis<'g>],
    inputs: Axis<'g>,
) -> Tensor<'g> {
    let axes = format.axes_for(&[inputs]).expect("the inputs are whole blocks");
    let axes = [outer, &axes].concat();
    (x.indices(&axes, 48) + x.indices(&axes, 2) * 128).cast(DType::U8)
}

fn quantized<'g>(x: &Inputs<'g>, rows: usize) -> Vec<Tensor<'g>> {
    let [m, k, n] = x.axes([("m", rows), ("k", 256), ("n", 67)]);
    let a = x.random(&[m, k]);
    let each = |format| {
        let weights = blocks(x, format, &[n], k);
        [a.quantized_matmul(weights, format, &[k]), weights.dequantize(format, &[k])]
    };
    BlockFormat::ALL.into_iter().flat_map(each).collect()
}

fn experts<'g>(x: &Inputs<'g>, tokens: usize) -> Vec<Tensor<'g>> {
    let [token, choice, expert, width, hidden] =
        x.axes([("token", tokens), ("choice", 2), ("expert", 5), ("width", 64), ("hidden", 70)]);
    let [gate, up] = [BlockFormat::Q4_0, BlockFormat::Q5_1].map(|format| {
        let bytes = x.g.axis("byte", 2 * format.layout().bytes);
        (blocks(x, format, &[expert, hidden], width).reshape([expert, hidden, bytes]), Some(format))
    });
    let down = (x.random(&[expert, width, hidden]).cast(DType::BF16), None);
    let routes = [x.indices(&[token, choice], 5), x.random(&[token, choice])];
    vec![x.random(&[token, width]).experts(routes, [gate, up, down], Activation::Silu)]
}

fn paged<'g>(x: &Inputs<'g>, tokens: usize) -> Vec<Tensor<'g>> {
    let [token, head, group, width, slot, sequence, page] = x.axes([
        ("token", tokens),
        ("head", 2),
        ("group", 2),
        ("width", 64),
        ("slot", 800),
        ("sequence", 2),
        ("page", 22),
    ]);
    let cache = [(); 2].map(|()| x.random(&[head, slot, width]).cast(DType::F16));
    let indices = [x.g.iota(token) + 600, x.g.iota(token) / 15, x.indices(&[sequence, page], 25)];
    let (q, indices) =
        (x.random(&[token, head, group, width]), indices.map(|own| own.cast(DType::I32)));
    let each = |(window, cap)| {
        q.paged_attention(PagedAttention::new(32, 0.7, window, cap), cache, indices)
    };
    [(None, None), (Some(100), Some(3.0))].map(each).into()
}

fn images<'g>(x: &Inputs<'g>, channels: usize) -> (Tensor<'g>, [Axis<'g>; 4]) {
    let axes = x.axes([("batch", 2), ("y", 18), ("x", 20), ("in", channels)]);
    (x.random(&axes), axes)
}

fn convolution<'g>(
    x: &Inputs<'g>,
    [inputs, outputs, groups]: [usize; 3],
    window: fn([Axis<'g>; 2]) -> Window<'g>,
) -> Vec<Tensor<'g>> {
    let (images, [_, height, width, channel]) = images(x, inputs);
    let layer =
        Convolution::new("layer", &window([height, width]), channel, x.g.axis("out", outputs));
    let y = layer.groups(groups).apply(images);
    x.with_gradients(y, &[&y.parameters()[..], &[images]].concat())
}

fn pooling<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let (images, [_, height, width, _]) = images(x, 40);
    let window = Window::new([height, width], 3).stride(2).padding(1);
    x.with_gradients(images.max_pool(&window) + images.average_pool(&window), &[images])
}

#[derive(PartialEq)]
enum Mask {
    Causal,
    Window,
    Padding,
    Dropout,
}

/// Two heads of queries share their keys and values.
fn attention<'g>(
    x: &Inputs<'g>,
    [queries, keys, head_dim]: [usize; 3],
    mask: Mask,
) -> Vec<Tensor<'g>> {
    let [query, key, head, width] =
        x.axes([("at", queries), ("at", keys), ("head", 2), ("width", head_dim)]);
    let [q, k, v] =
        [&[query, head, width][..], &[key, width], &[key, width]].map(|axes| x.random(axes));
    let visible = (mask == Mask::Padding).then(|| x.random(&[key]).gt(-0.5));
    let rate = if mask == Mask::Dropout { 0.25 } else { 0.0 };
    let band = match mask {
        Mask::Causal => Band::CAUSAL,
        Mask::Window => Band { before: Some(50), after: Some(3) },
        _ => Band::default(),
    };
    let y = (q * 6.0).masked_attention([k, v], [query, width], band, visible, rate);
    x.with_gradients(y, &[q, k, v])
}

fn cached<'g>(x: &Inputs<'g>, queries: usize, dtype: DType) -> Vec<Tensor<'g>> {
    let [old, new, head, group, width] =
        x.axes([("at", 700), ("at", queries), ("head", 2), ("group", 2), ("width", 64)]);
    let random = |axes: &[Axis<'g>]| x.random(axes).cast(dtype);
    let [k, v] = [(); 2].map(|()| random(&[head, old, width]));
    let positions = x.g.iota(new) + 600;
    let fresh = [
        random(&[new, head, group, width]),
        random(&[new, head, width]),
        random(&[new, head, width]),
    ];
    vec![
        (fresh[0] * 6.0).attention_at(positions, k, v, new, width),
        Cache::new("cache", new, width, 640).attend(fresh, positions),
    ]
}

fn training<'g>(x: &Inputs<'g>) -> Vec<Tensor<'g>> {
    let (batch, width) = (x.g.axis("batch", 24), x.g.axis("width", 48));
    let layer = |y, at| Linear::new(&format!("layer{at}"), width, width).apply(y).tanh() + y;
    let logits = (0..6).fold(x.random(&[batch, width]), layer);
    let loss = logits.cross_entropy(x.indices(&[batch], 48), width).mean(batch);
    vec![logits, AdamW::new(0.05).epsilon(0.01).minimize(loss)]
}
