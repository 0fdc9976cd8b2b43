//! What a caller asks of a continuation.

/// How to continue a prompt. What is not set here is as the model's `generation_config.json` says.
/// If that says nothing, the likeliest token is taken each time, up to 128 of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) max_tokens: Option<usize>,
    pub(super) temperature: Option<f64>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f64>,
    pub(super) repetition_penalty: Option<f64>,
    pub(super) ignores_generation_config: bool,
    pub(super) seed: u64,
}

impl Sampling {
    /// Goes on until the model ends the text or there are `max_tokens`.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..Self::default() }
    }

    /// Zero takes the likeliest token. Above it, tokens are drawn from the softmax of the logits
    /// over this.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Draws only among this many of the likeliest tokens, or among all if it is zero.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Draws only among the fewest tokens that have this much probability together.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// Above 1, the tokens of the prompt and of the continuation so far become less likely.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Takes nothing from `generation_config.json` but the tokens that start and end a text.
    pub fn ignore_generation_config(self) -> Self {
        Self { ignores_generation_config: true, ..self }
    }

    /// Each draw depends on this, the prompt's place among the prompts and the token's position.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}
