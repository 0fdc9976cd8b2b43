//! A small GPT on bytes. It has no hints: strategies and placement files place it.

use hetr::nn::{Attention, Embedding, LayerNorm, Linear};
use hetr::{Graph, Init, Tensor};

/// The sizes of a model.
#[derive(Clone, Copy)]
pub struct Size {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub context: usize,
}

/// The gpt workload: 3.3 million parameters.
pub const SMALL: Size = Size { layers: 4, width: 256, heads: 4, context: 128 };
pub const BATCH: usize = 8;
pub const TOKENS: usize = 256;
const INIT: Init = Init::Normal(0.02);

pub struct Gpt<'g> {
    /// `i64[batch, position]`
    pub tokens: Tensor<'g>,
    /// The token that follows each of `tokens`.
    pub targets: Tensor<'g>,
    /// `f32[batch, position, next]`
    pub logits: Tensor<'g>,
}

impl<'g> Gpt<'g> {
    /// The mean cross-entropy of the targets.
    pub fn loss(&self) -> Tensor<'g> {
        let (logits, next) = (self.logits, self.logits.axes()[2]);
        logits
            .graph()
            .scope("head", || logits.cross_entropy(self.targets, next).mean(self.targets.axes()))
    }
}

pub fn gpt(g: &Graph, size: Size) -> Gpt<'_> {
    with_vocabulary(g, size, TOKENS, false)
}

/// If it `is_tied`, the table of the tokens gives the logits too.
pub fn with_vocabulary(g: &Graph, size: Size, vocabulary: usize, is_tied: bool) -> Gpt<'_> {
    let (batch, position) = (g.open_axis("batch"), g.axis("position", size.context));
    let (token, next) = (g.axis("token", vocabulary), g.axis("next", vocabulary));
    let (width, hidden) = (g.axis("width", size.width), g.axis("hidden", 4 * size.width));
    let tokens = g.input::<i64>("tokens", [batch, position]);
    let targets = g.input::<i64>("targets", [batch, position]);
    let norm = |x| LayerNorm::new("norm", width).apply(x);
    let dense = |name, from, to| Linear::new(name, from, to).init(INIT);

    let table = Embedding::new("tokens", token, width).init(INIT);
    let mut x = g.scope("embed", || {
        table.apply(tokens) + g.variable::<f32>("positions", [position, width], INIT)
    });
    for layer in 0..size.layers {
        x = g.scope(&format!("block{layer}"), || {
            let attention =
                Attention::new("attention", position, width, size.heads).causal().init(INIT);
            let x = x + attention.apply(norm(x));
            g.scope("mlp", || {
                x + dense("down", hidden, width)
                    .apply(dense("up", width, hidden).apply(norm(x)).gelu())
            })
        });
    }
    let logits = g.scope("head", || match is_tied {
        true => table.scores(norm(x)),
        false => dense("out", width, next).no_bias().apply(norm(x)),
    });
    Gpt { tokens, targets, logits }
}
