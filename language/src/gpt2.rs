//! GPT-2: learnt positions, layer norm, and one matmul for queries, keys and values.

use std::io;

use hetr_runtime::{Axis, DType, Tensor};
use hetr_train::nn::{Cache, Embedding, LayerNorm, Linear};
use serde_json::json;

use super::family::{Activation, Family, Head, Step, divide};
use super::keys::Keys;

#[derive(Debug)]
pub struct Gpt2 {
    tokens: usize,
    context: usize,
    layers: usize,
    heads: usize,
    head_dim: usize,
    hidden: usize,
    epsilon: f64,
    activation: Activation,
    is_tied: bool,
}

impl Gpt2 {
    pub fn new(keys: &mut Keys) -> io::Result<Self> {
        keys.only("scale_attn_weights", json!(true))?;
        keys.only("scale_attn_by_inverse_layer_idx", json!(false))?;
        keys.only("add_cross_attention", json!(false))?;
        keys.rename([
            ("hidden_size", "n_embd"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
            ("max_position_embeddings", "n_positions"),
        ]);
        let (width, heads) = (keys.size("n_embd", None)?, keys.size("n_head", None)?);
        Ok(Self {
            tokens: keys.size("vocab_size", None)?,
            context: keys.size("n_positions", 1024)?,
            layers: keys.layers("n_layer")?,
            heads,
            head_dim: divide(("n_embd", width), ("n_head", heads))?,
            hidden: keys.size("n_inner", 4 * width)?,
            epsilon: keys.positive("layer_norm_epsilon", 1e-5)?,
            activation: keys.take("activation_function")?.unwrap_or(Activation::GeluNew),
            is_tied: keys.take("tie_word_embeddings")?.unwrap_or(true),
        })
    }
}

impl Family for Gpt2 {
    fn prefix(&self) -> &'static str {
        "transformer."
    }

    fn max_context(&self) -> usize {
        self.context
    }

    fn vocabulary(&self) -> usize {
        self.tokens
    }

    fn build<'g>(&self, step: &Step<'g>) -> (Tensor<'g>, Head<'g>) {
        let (g, weights) = (step.tokens.graph(), &step.weights);
        let (head, head_dim) = (g.axis("head", self.heads), g.axis("depth", self.head_dim));
        let (width, hidden) =
            (g.axis("width", self.heads * self.head_dim), g.axis("hidden", self.hidden));
        let norm =
            |name, x| LayerNorm::new(name, width).epsilon(self.epsilon).weights(weights).apply(x);
        let linear = |name, from: &[Axis<'g>], to: &[Axis<'g>], x| {
            Linear::new(name, from, to).weights(weights).apply(x)
        };

        let attention = |x: Tensor<'g>| {
            let role = g.axis("role", 3);
            let all = linear("c_attn", &[width], &[role, head, head_dim], x);
            let axes = [step.tokens.axes(), vec![head, head_dim]].concat();
            let qkv = [0, 1, 2].map(|at| all.slice(role, at..at + 1).reshape(&axes[..]));
            let mixed =
                Cache::new("cache", step.along, head_dim, step.context).attend(qkv, step.positions);
            linear("c_proj", &[head, head_dim], &[width], mixed)
        };
        let mlp = |x| {
            let up = self.activation.apply(linear("c_fc", &[width], &[hidden], x));
            linear("c_proj", &[hidden], &[width], up)
        };

        let (mut x, logits) =
            step.embed("wte", [g.axis("token", self.tokens), width], self.is_tied);
        x = x + Embedding::new("wpe", g.axis("place", self.context), width)
            .weights(weights)
            .apply(step.positions)
            .cast(DType::F32);
        for layer in 0..self.layers {
            g.scope(&format!("h.{layer}"), || {
                let normal = norm("ln_1", x);
                x = x + g.scope("attn", || attention(normal));
                let normal = norm("ln_2", x);
                x = x + g.scope("mlp", || mlp(normal));
            });
        }
        (norm("ln_f", x), logits)
    }
}
