//! What a caller asks of a continuation.

/// How to continue a prompt. What is not set here is as the model's `generation_config.json` says.
/// If that says nothing, the likeliest token is taken each time, up to 128 of them.
///
/// ```
/// use hetr::language::{LanguageModel, Sampling};
///
/// let name = "openai-community/gpt2";
/// # let name = "../tests/it/fixtures/language/llama";
/// let model = LanguageModel::open(name)?;
/// let mut generator = model.start(hetr::Transformer::builder())?;
/// let sampling = Sampling::new(3).ignore_generation_config().ignore_eos().seed(1).stop("\n");
/// let sampling = sampling.temperature(0.8).top_k(40).top_p(0.95).min_p(0.05);
/// let sampling = sampling.repetition_penalty(1.1).presence_penalty(0.1).frequency_penalty(0.1);
///
/// // So great a bias decides every draw.
/// let sampling = sampling.logit_bias(model.tokens("!")?[0], 100.0);
/// assert_eq!(generator.generate(&["Hello"], &sampling)?.continuations[0].text, "!!!");
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) max_tokens: Option<usize>,
    pub(super) temperature: Option<f64>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f64>,
    pub(super) min_p: Option<f64>,
    pub(super) repetition_penalty: Option<f64>,
    pub(super) presence_penalty: Option<f64>,
    pub(super) frequency_penalty: Option<f64>,
    pub(super) stop_strings: Vec<String>,
    pub(super) biases: Vec<(u32, f64)>,
    pub(super) ignores_end_tokens: bool,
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
    pub fn temperature(&self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self.clone() }
    }

    /// Draws only among this many of the likeliest tokens, or among all if it is zero.
    pub fn top_k(&self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self.clone() }
    }

    /// Draws only among the fewest tokens that have this much probability together.
    pub fn top_p(&self, top_p: f64) -> Self {
        Self { top_p: Some(top_p), ..self.clone() }
    }

    /// Draws only among the tokens that have at least this share of the likeliest's probability.
    pub fn min_p(&self, min_p: f64) -> Self {
        Self { min_p: Some(min_p), ..self.clone() }
    }

    /// Above 1, the tokens of the prompt and of the continuation so far become less likely.
    pub fn repetition_penalty(&self, penalty: f64) -> Self {
        Self { repetition_penalty: Some(penalty), ..self.clone() }
    }

    /// Takes this from the logit of each token that the continuation has so far.
    pub fn presence_penalty(&self, penalty: f64) -> Self {
        Self { presence_penalty: Some(penalty), ..self.clone() }
    }

    /// The same for each time that it has the token.
    pub fn frequency_penalty(&self, penalty: f64) -> Self {
        Self { frequency_penalty: Some(penalty), ..self.clone() }
    }

    /// Ends the text just before `text` would appear in it. There may be several.
    pub fn stop(&self, text: &str) -> Self {
        Self { stop_strings: [&self.stop_strings[..], &[text.into()]].concat(), ..self.clone() }
    }

    /// Adds `bias` to the logit of a token. There may be several.
    pub fn logit_bias(&self, token: u32, bias: f64) -> Self {
        Self { biases: [&self.biases[..], &[(token, bias)]].concat(), ..self.clone() }
    }

    /// Goes on past the tokens that end a text.
    pub fn ignore_eos(&self) -> Self {
        Self { ignores_end_tokens: true, ..self.clone() }
    }

    /// Takes nothing from `generation_config.json` but the tokens that start and end a text.
    pub fn ignore_generation_config(&self) -> Self {
        Self { ignores_generation_config: true, ..self.clone() }
    }

    /// Each draw depends on this, the prompt's place among the prompts and the token's position.
    pub fn seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }
}
