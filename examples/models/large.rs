//! Three models in which one example is too much for a device, or its weights are. They have no
//! hints, and make their own data.

use hetr::data::Arrays;
use hetr::ndarray::{Array2, Array4};
use hetr::nn::{Attention, BatchNorm, Convolution, Embedding, Experts, Linear, RmsNorm};
use hetr::{Graph, Tensor, Window};

/// A loss, and one batch to lower it on.
pub struct Task<'g> {
    pub loss: Tensor<'g>,
    pub batch: Arrays,
}

/// A U-Net of three levels that finds discs in one noisy image of `size` by `size`.
pub fn unet<'g>(g: &'g Graph, size: usize) -> Task<'g> {
    let (batch, space) = (g.axis("batch", 1), [g.axis("height", size), g.axis("width", size)]);
    let [grey, class] = [g.axis("channel", 1), g.axis("class", 1)];
    let image = g.input::<f32>("image", [batch, space[0], space[1], grey]);
    let mask = g.input::<f32>("mask", [batch, space[0], space[1], class]);
    let window = |x: Tensor<'g>, size| Window::new(&x.axes()[1..3], size);
    let block = |name: &str, x, channels| {
        let channel = g.axis("channel", channels);
        let layer = |x: Tensor<'g>, name| {
            g.scope(name, || {
                let convolution =
                    Convolution::new("conv", &window(x, 3).padding(1), x.axes()[3], channel);
                BatchNorm::new("norm", channel).apply(convolution.no_bias().apply(x)).relu()
            })
        };
        g.scope(name, || ["first", "second"].into_iter().fold(x, layer))
    };

    let (mut x, mut skips) = (image, Vec::new());
    for channels in [16, 32] {
        x = block(&format!("down{channels}"), x, channels);
        skips.push((x, channels));
        x = x.max_pool(&window(x, 2).stride(2));
    }
    x = block("bottom", x, 64);
    for (skip, channels) in skips.into_iter().rev() {
        let larger = x.upsample(&x.axes()[1..3], 2);
        x = block(&format!("up{channels}"), g.concat([skip, larger], skip.axes()[3]), channels);
    }
    let error = Linear::new("out", x.axes()[3], class).apply(x).sigmoid() - mask;

    let is_disc =
        |y: usize, x: usize| (y % 64).abs_diff(32).pow(2) + (x % 48).abs_diff(24).pow(2) < 400;
    let discs = Array4::from_shape_fn((1, size, size, 1), |(_, y, x, _)| f32::from(is_disc(y, x)));
    let noisy = Array4::from_shape_fn(discs.dim(), |(_, y, x, _)| {
        discs[[0, y, x, 0]] + ((y * y + 7 * x * y + x) % 17) as f32 / 8.0
    });
    Task {
        loss: (error * error).mean(error.axes()),
        batch: Arrays::new().with("image", &noisy).with("mask", &discs),
    }
}

/// The sizes of a transformer. With `experts`, each MLP is a mixture that chooses two of so many.
#[derive(Clone, Copy)]
pub struct Decoder {
    pub sequences: usize,
    pub tokens: usize,
    pub width: usize,
    pub heads: usize,
    pub experts: Option<usize>,
}

/// A transformer of two layers that predicts the next byte of a repeating text.
pub fn decoder(g: &Graph, sizes: Decoder) -> Task<'_> {
    const TEXT: &[u8] = b"One hint splits the axis, and every device keeps only its own part. ";
    let (batch, position) = (g.axis("batch", sizes.sequences), g.axis("position", sizes.tokens));
    let (width, hidden) = (g.axis("width", sizes.width), g.axis("hidden", 4 * sizes.width));
    let [byte, next] = ["byte", "next"].map(|name| g.axis(name, 128));
    let [tokens, targets] =
        ["tokens", "targets"].map(|name| g.input::<i64>(name, [batch, position]));
    let norm = |name, x| RmsNorm::new(name, width).apply(x);

    let (mut x, mut balance) = (Embedding::new("bytes", byte, width).apply(tokens), Vec::new());
    for layer in 0..2 {
        x = g.scope(&format!("block{layer}"), || {
            let attention = Attention::new("attention", position, width, sizes.heads).causal();
            let x = x + attention.apply(norm("first", x));
            x + match sizes.experts.map(|count| g.axis("expert", count)) {
                Some(expert) => {
                    let (mixed, own) = Experts::new("mlp", expert, width, hidden, 2)
                        .apply_with_balance(norm("second", x));
                    balance.push(own);
                    mixed
                }
                None => Linear::new("down", hidden, width)
                    .apply(Linear::new("up", width, hidden).apply(norm("second", x)).gelu()),
            }
        });
    }
    let logits = Linear::new("out", width, next).apply(norm("last", x));
    let loss = logits.cross_entropy(targets, next).mean([batch, position]);

    let text = |shift: usize| {
        Array2::from_shape_fn((sizes.sequences, sizes.tokens), |(row, at)| {
            i64::from(TEXT[(11 * row + at + shift) % TEXT.len()])
        })
    };
    Task {
        loss: balance.into_iter().fold(loss, |loss, own| loss + own * 0.01),
        batch: Arrays::new().with("tokens", &text(0)).with("targets", &text(1)),
    }
}
