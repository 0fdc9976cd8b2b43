//! Changes to the logits that depend on the tokens so far. They apply whether or not tokens are drawn.

use std::collections::BTreeSet;

/// A prompt and its continuation so far.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// How many of the tokens are the prompt.
    pub prompt: usize,
    /// How many there may be in the end.
    pub limit: usize,
}

/// In the order in which Transformers applies them.
#[derive(Clone, Debug)]
pub struct Penalties {
    /// Each is added to the token that would complete its sequence.
    pub biases: Vec<(Vec<u32>, f32)>,
    pub repetition: f32,
    /// Taken from each token of the continuation once, and for each time that it is there.
    pub presence: f32,
    pub frequency: f32,
    pub no_repeat_ngram_size: usize,
    /// It counts the prompt, and gives way to `min_new_tokens`.
    pub min_length: usize,
    pub min_new_tokens: Option<usize>,
    /// What must follow a prompt of one token.
    pub forced_first: Vec<u32>,
    /// What must come at the limit.
    pub forced_last: Vec<u32>,
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
}

impl Default for Penalties {
    /// Changes nothing.
    fn default() -> Self {
        Self {
            biases: Vec::new(),
            repetition: 1.0,
            presence: 0.0,
            frequency: 0.0,
            no_repeat_ngram_size: 0,
            min_length: 0,
            min_new_tokens: None,
            forced_first: Vec::new(),
            forced_last: Vec::new(),
            suppressed: Vec::new(),
            suppressed_first: Vec::new(),
        }
    }
}

/// Tokens that the model lacks are passed over.
fn change<'a>(
    logits: &mut [f32],
    tokens: impl IntoIterator<Item = &'a u32>,
    to: impl Fn(f32) -> f32,
) {
    for &token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = to(*logit);
        }
    }
}

fn forbid<'a>(logits: &mut [f32], tokens: impl IntoIterator<Item = &'a u32>) {
    change(logits, tokens, |_| f32::NEG_INFINITY);
}

impl Penalties {
    pub fn apply(&self, logits: &mut [f32], sequence: Sequence<'_>, ends: &[u32]) {
        let (Sequence { tokens, prompt, limit }, len) = (sequence, sequence.tokens.len());
        // The last token of `ngram`, if the others have just come.
        let completing = |ngram: &[u32]| {
            ngram.split_last().filter(|(_, start)| tokens.ends_with(start)).map(|(&last, _)| last)
        };
        for (ngram, bias) in &self.biases {
            change(logits, &completing(ngram), |logit| logit + bias);
        }
        if self.repetition != 1.0 {
            change(logits, BTreeSet::from_iter(tokens), |logit| {
                if logit < 0.0 { logit * self.repetition } else { logit / self.repetition }
            });
        }
        if (self.presence, self.frequency) != (0.0, 0.0) {
            change(logits, BTreeSet::from_iter(&tokens[prompt..]), |logit| logit - self.presence);
            change(logits, &tokens[prompt..], |logit| logit - self.frequency);
        }
        if self.no_repeat_ngram_size > 0 {
            tokens
                .windows(self.no_repeat_ngram_size)
                .for_each(|ngram| forbid(logits, &completing(ngram)));
        }
        if len < self.min_new_tokens.map_or(self.min_length, |new| prompt.saturating_add(new)) {
            forbid(logits, ends);
        }
        for (forced, is_due) in
            [(&self.forced_first, len == 1), (&self.forced_last, len + 1 == limit)]
        {
            if is_due && !forced.is_empty() {
                logits.fill(f32::NEG_INFINITY);
                change(logits, forced, |_| 0.0);
            }
        }
        forbid(logits, &self.suppressed);
        if len == prompt + usize::from(prompt == 1 && !self.forced_first.is_empty()) {
            forbid(logits, &self.suppressed_first);
        }
    }
}
