//! What an architecture gives a generator.

use std::fmt::Debug;
use std::io;

use hetr_runtime::{Axis, DType, Tensor};
use hetr_train::internal::WeightsExt;
use hetr_train::nn::{Embedding, Linear, Weights};
use serde::Deserialize;

pub const HEAD_WEIGHT: &str = "lm_head.weight";

/// The new tokens of one call.
pub struct Step<'g> {
    /// Both are i64, with a batch axis and the axis `along`.
    pub tokens: Tensor<'g>,
    pub positions: Tensor<'g>,
    pub along: Axis<'g>,
    /// The positions that each cache must hold.
    pub context: usize,
    pub weights: Weights,
}

/// Turns vectors into the logits of the next token, along a last axis.
pub type Head<'g> = Box<dyn Fn(Tensor<'g>) -> Tensor<'g> + 'g>;

pub trait Family: Debug + Send + Sync {
    /// What the names of its tensors may start with.
    fn prefix(&self) -> &'static str;

    fn max_context(&self) -> usize;

    /// How many tokens it knows.
    fn vocabulary(&self) -> usize;

    /// The last vector of each token, and the head.
    fn build<'g>(&self, step: &Step<'g>) -> (Tensor<'g>, Head<'g>);
}

impl<'g> Step<'g> {
    /// The vectors of the tokens from the table called `name`, and a head that may be tied to it.
    pub fn embed(
        &self,
        name: &str,
        [token, width]: [Axis<'g>; 2],
        is_tied: bool,
    ) -> (Tensor<'g>, Head<'g>) {
        // As in Transformers, a tied weight may be saved under either name, and a file with two
        // that differ unties them.
        let (table_weight, weights) = (format!("{name}.weight"), self.weights.clone());
        let is_tied = is_tied && !weights.differ([HEAD_WEIGHT, &table_weight]);
        let weights = if is_tied { weights.or_from(&table_weight, HEAD_WEIGHT) } else { weights };
        let table = Embedding::new(name, token, width).weights(&weights);
        let own =
            Linear::new("lm_head", width, token).no_bias().outputs_first().weights(&self.weights);
        (
            table.apply(self.tokens).cast(DType::F32),
            Box::new(move |x| if is_tied { table.scores(x) } else { own.apply(x) }),
        )
    }
}

/// By the names that Transformers gives them.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Gelu,
    Relu,
    #[serde(alias = "swish")]
    Silu,
}

impl Activation {
    pub fn apply(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            Self::GeluNew => x.gelu(),
            Self::Gelu => x.exact_gelu(),
            Self::Relu => x.relu(),
            Self::Silu => x.silu(),
        }
    }
}

/// `whole / parts`, for the keys that bear these names.
pub fn divide((name, whole): (&str, usize), (other, parts): (&str, usize)) -> io::Result<usize> {
    match whole % parts {
        0 => Ok(whole / parts),
        _ => Err(io::Error::other(format!("{name} = {whole} is no multiple of {other} = {parts}"))),
    }
}
