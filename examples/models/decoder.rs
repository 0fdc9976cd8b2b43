//! A model whose one sequence or whose experts are too much for a device. It has no hints, and makes
//! its own data.

use hetr::Graph;
use hetr::data::Arrays;
use hetr::ndarray::Array2;
use hetr::nn::{Attention, Embedding, Experts, Linear, RmsNorm};

use crate::task::Task;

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
