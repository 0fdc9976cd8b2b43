//! Continuing a list of prompts on the caller's thread, and scoring texts.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hetr_runtime::{DeviceCost, Error, Plan, Result};
use ndarray::Array2;

use super::cache::Text;
use super::reply::{End, Reply};
use super::row::Row;
use super::runner::{Runner, Token};
use super::scheduler::Scheduler;
use super::{LanguageModel, Sampling};

/// A [`LanguageModel`] whose weights and caches are on their devices.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use hetr::language::{Continuation, End, Generation, LanguageModel, Sampling};
///
/// let name = "openai-community/gpt2";
/// # let name = "../tests/it/fixtures/language/llama";
/// let model = LanguageModel::open(name)?;
/// let mut generator = model.start(hetr::Transformer::builder())?;
/// let Generation { continuations, .. } = generator.generate(&["a"], &Sampling::new(4))?;
/// let Continuation { tokens, end, .. } = &continuations[0];
/// assert_eq!((tokens.len(), *end), (4, End::MaxTokens));
///
/// // The first of them has the greatest logit.
/// let logits = generator.logits(&model.tokens("a")?)?;
/// assert!(logits.iter().all(|&logit| logit <= logits[[0, tokens[0] as usize]]));
///
/// generator.stream(&["a", "b"], &Sampling::new(4), |prompt, text| {
///     println!("{prompt}: {text:?}");
///     ControlFlow::Continue(())
/// })?;
/// assert!(generator.perplexity("The cat sat on the mat.")? > 1.0);
/// println!("{}\n{} bytes", generator.plan()?, generator.devices()?[0].peak_bytes);
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Generator {
    pub(super) runner: Runner,
}

/// What came of some prompts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// One for each prompt.
    pub continuations: Vec<Continuation>,
    /// The time spent on the prompts, which gives the first token of each.
    pub prompt_time: Duration,
    /// The time spent on all later tokens.
    pub decode_time: Duration,
}

/// What came of one prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Continuation {
    /// The new text, without special tokens.
    pub text: String,
    /// The new tokens, with any that ends the text.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub end: End,
}

impl Generator {
    /// The plan of one step of decoding.
    pub fn plan(&self) -> Result<Plan> {
        self.runner.plan()
    }

    /// The costs of the longest call so far, whose peaks are what the devices may hold.
    pub fn devices(&self) -> Result<Vec<DeviceCost>> {
        Ok(self.runner.largest_plan()?.devices())
    }

    /// Continues each prompt. When one of a batch ends, the next takes its place.
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<str>],
        sampling: &Sampling,
    ) -> Result<Generation> {
        self.stream(prompts, sampling, |_, _| ControlFlow::Continue(()))
    }

    /// The same, and gives `read` the number of a prompt and each piece of its text as it comes.
    /// Breaking ends that prompt's continuation.
    pub fn stream(
        &mut self,
        prompts: &[impl AsRef<str>],
        sampling: &Sampling,
        mut read: impl FnMut(usize, &str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let model = self.runner.model.clone();
        let decoding = Arc::new(model.decoding(sampling)?);
        let (mut scheduler, mut replies) = (Scheduler::new(&mut self.runner), Vec::new());
        for (number, prompt) in prompts.iter().enumerate() {
            let tokens = model.tokens(prompt.as_ref())?;
            model.check_prompt(tokens.len())?;
            let row = Row::new(number, tokens, decoding.clone(), model.context)?;
            replies.push(row.blank_reply().unwrap_or_else(|| {
                scheduler.add(row, number);
                Reply::default()
            }));
        }
        let (mut generation, mut failure) = (Generation::default(), Ok(()));
        while !scheduler.is_idle() {
            let (has_prompt, since) = (scheduler.has_prompt(), Instant::now());
            scheduler.step(|&mut number, piece| {
                let Ok(piece) = piece.map_err(|error| failure = Err(error)) else {
                    return ControlFlow::Break(());
                };
                let has_enough = !piece.text.is_empty() && read(number, &piece.text).is_break();
                replies[number].push(piece);
                if has_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            failure.clone()?;
            *if has_prompt { &mut generation.prompt_time } else { &mut generation.decode_time } +=
                since.elapsed();
        }
        let continuation = |Reply { text, tokens, end, .. }| Continuation {
            text,
            tokens,
            end: end.unwrap_or(End::Stopped),
        };
        Ok(Generation {
            continuations: replies.into_iter().map(continuation).collect(),
            ..generation
        })
    }

    /// Reads one sequence that fits the context, and calls `take` with the position and the logits
    /// of each token.
    fn score(&mut self, tokens: &[u32], mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        let (runner, mut positions) = (&mut self.runner, 0..);
        let (is_long, mut cache) =
            (runner.model.description.is_long(tokens.len()), runner.model.new_cache());
        let token =
            |(position, &id)| Token { id, sequence: 0, position, is_long, wants_logits: true };
        let (all, len) = (tokens.iter().enumerate().map(token), runner.chunk_for(tokens.len()));
        for chunk in Vec::from_iter(all).chunks(len) {
            let text = Text { sequence: 0, tokens, is_long };
            let room = chunk.iter().try_for_each(|token| cache.append(text, token.position));
            room.expect("the cache holds a context");
            let batch = runner.submit(chunk, len, &cache)?;
            runner.collect(batch, |logits| take(positions.next().unwrap_or_default(), logits))?;
        }
        Ok(())
    }

    /// The logits after each token of a sequence that fits the context, as `[position, token]`.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Array2<f32>> {
        let LanguageModel { description, context, .. } = &self.runner.model;
        let known = description.vocabulary;
        if tokens.len() > *context || tokens.iter().any(|&token| token as usize >= known) {
            return Err(Error::Data(format!(
                "logits takes up to {context} tokens, each below {known}"
            )));
        }
        let mut all = Vec::new();
        self.score(tokens, |_, logits| all.extend_from_slice(logits))?;
        Ok(Array2::from_shape_vec((tokens.len(), known), all).expect("each token has its logits"))
    }

    /// How surprised the model is by a text that fits the context: e to the mean loss of its tokens
    /// after the first. The text is never put into a chat template.
    pub fn perplexity(&mut self, text: &str) -> Result<f64> {
        let (tokens, context) = (self.runner.model.raw_tokens(text)?, self.runner.model.context);
        if !(2..=context).contains(&tokens.len()) {
            return Err(Error::Data(format!(
                "perplexity takes from 2 to {context} tokens, not {}",
                tokens.len()
            )));
        }
        let mut total = 0.0;
        self.score(&tokens, |position, logits| {
            let Some(&next) = tokens.get(position + 1) else { return };
            let top = logits.iter().copied().fold(f32::MIN, f32::max);
            let sum: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
            total += sum.ln() - f64::from(logits[next as usize] - top);
        })?;
        Ok((total / (tokens.len() - 1) as f64).exp())
    }
}

impl LanguageModel {
    /// Refuses a prompt of `len` tokens that leaves no room for another.
    pub(crate) fn check_prompt(&self, len: usize) -> Result<()> {
        let (context, most) = (self.context, self.max_context());
        if len < context {
            return Ok(());
        }
        let hint =
            if context < most { format!("; the model allows {most}") } else { String::new() };
        Err(Error::Data(format!(
            "a prompt of {len} tokens leaves no room in the context of {context}{hint}"
        )))
    }
}

impl std::fmt::Debug for Generator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generator")
            .field("model", &self.runner.model.config)
            .finish_non_exhaustive()
    }
}
