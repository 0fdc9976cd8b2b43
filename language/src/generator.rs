//! The loop that continues prompts.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use hetr_runtime::{DeviceCost, Error, Plan, Result};
use ndarray::Array2;

use super::decoding::Decoding;
use super::engine::{CHUNK, Engine, Token};
use super::penalties::Sequence;
use super::text::{Cursor, Tokenizer, Transcript};
use super::{LanguageModel, Sampling};

/// A [`LanguageModel`] whose weights and caches are on their devices.
pub struct Generator {
    pub(super) engine: Engine,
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

/// Why a continuation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The model ended the text, with an end token or a stop string.
    Text,
    /// It has as many tokens as were asked for.
    MaxTokens,
    /// The context is full.
    Context,
    /// The reader had enough.
    Stopped,
}

/// One prompt while it is continued.
struct Row {
    number: usize,
    tokens: Vec<u32>,
    prompt: usize,
    /// How many tokens it may grow to.
    limit: usize,
    /// How many of the tokens the cache holds.
    cached: usize,
    cursor: Cursor,
    transcript: Transcript,
    end: Option<End>,
}

type Reader<'a> = &'a mut dyn FnMut(usize, &str) -> ControlFlow<()>;

impl Row {
    /// Adds the token that these `logits` give, and passes on any text that is then certain.
    fn extend(
        &mut self,
        logits: &[f32],
        (decoding, tokenizer, context): (&Decoding, &Tokenizer, usize),
        read: Reader<'_>,
    ) -> Result<()> {
        let sequence = Sequence { tokens: &self.tokens, prompt: self.prompt, limit: self.limit };
        let token = decoding.choose(logits.into(), sequence, self.number)?;
        self.cached = self.tokens.len();
        self.tokens.push(token);
        self.end = match self.tokens.len() {
            _ if decoding.ends.contains(&token) => Some(End::Text),
            _ if tokenizer.completes_any(&self.tokens, &decoding.last_strings)? => Some(End::Text),
            len if len == self.limit => Some(End::MaxTokens),
            len => (len == context).then_some(End::Context),
        };
        let new = self.cursor.advance(tokenizer, &self.tokens, self.end.is_some())?;
        if self.transcript.push(&new, &decoding.stop_strings).is_break() {
            self.end = Some(End::Text);
        }
        let text = self.transcript.release(&decoding.stop_strings, self.end.is_some());
        if !text.is_empty() && read(self.number, text).is_break() {
            self.end.get_or_insert(End::Stopped);
        }
        Ok(())
    }
}

impl Generator {
    /// The plan of one step of decoding.
    pub fn plan(&self) -> Result<Plan> {
        self.engine.plan()
    }

    /// The costs of the longest call so far, whose peaks are what the devices may hold.
    pub fn devices(&self) -> Result<Vec<DeviceCost>> {
        Ok(self.engine.largest_plan()?.devices())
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
        let model = &self.engine.model;
        let decoding = &model.decoding(sampling)?;
        let row = |(number, prompt): (usize, &str)| {
            let tokens = model.tokens(prompt)?;
            model.check_prompt(tokens.len())?;
            let (prompt, limit) = (tokens.len(), decoding.limit(tokens.len())?);
            let (cursor, transcript) = (Cursor::after(&tokens), Transcript::default());
            let end = (limit == prompt).then_some(End::MaxTokens);
            Ok(Row { number, tokens, prompt, limit, cached: 0, cursor, transcript, end })
        };
        let mut rows: Vec<_> =
            prompts.iter().map(AsRef::as_ref).enumerate().map(row).collect::<Result<_>>()?;
        let mut generation = Generation::default();
        let mut batch = Vec::from_iter((0..model.batch).map(|_| None::<&mut Row>));
        let mut waiting = rows.iter_mut().filter(|row| row.end.is_none());
        loop {
            for (sequence, row) in batch.iter_mut().enumerate() {
                if row.as_ref().is_none_or(|row| row.end.is_some()) {
                    self.engine.release(sequence);
                    *row = waiting.next();
                }
            }
            if batch.iter().all(Option::is_none) {
                break;
            }
            let has_prompt = batch.iter().flatten().any(|row| row.cached == 0);
            let since = Instant::now();
            self.advance(&mut batch, has_prompt, decoding, &mut read)?;
            *if has_prompt { &mut generation.prompt_time } else { &mut generation.decode_time } +=
                since.elapsed();
        }
        let continuation = |Row { tokens, prompt, transcript, end, .. }| {
            Some(Continuation { text: transcript.text, tokens: tokens[prompt..].into(), end: end? })
        };
        Ok(Generation {
            continuations: rows.into_iter().filter_map(continuation).collect(),
            ..generation
        })
    }

    /// Adds a token to each row of a batch, or only to those that have their `prompts` to read.
    fn advance(
        &mut self,
        batch: &mut [Option<&mut Row>],
        prompts: bool,
        decoding: &Decoding,
        read: Reader<'_>,
    ) -> Result<()> {
        let LanguageModel { description, tokenizer, context, .. } = &self.engine.model;
        let rows = batch.iter().enumerate().filter_map(|(at, row)| Some((at, row.as_ref()?)));
        let mut rows = Vec::from_iter(rows.filter(|(_, row)| !prompts || row.cached == 0));
        // A short prompt need not wait for a long one.
        rows.sort_by_key(|(_, row)| (row.tokens.len() - row.cached) / CHUNK);
        let unread = rows.into_iter().flat_map(|(sequence, Row { tokens, cached, .. })| {
            // Keys that were turned at other rates are of no more use.
            let is_long = description.is_long(tokens.len());
            let first = if is_long == description.is_long(*cached) { *cached } else { 0 };
            (first..tokens.len()).map(move |position| {
                let (id, wants_logits) = (tokens[position], position + 1 == tokens.len());
                Token { id, sequence, position, is_long, wants_logits }
            })
        });
        let (unread, tokenizer, context) = (Vec::from_iter(unread), tokenizer.clone(), *context);
        self.engine.read(&unread, |token, logits| {
            let row = batch[token.sequence].as_mut().expect("the token is of a row");
            row.extend(logits, (decoding, &tokenizer, context), read)
        })
    }

    /// Reads one sequence, and calls `take` with the position and the logits of each token.
    fn score(&mut self, tokens: &[u32], mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        let is_long = self.engine.model.description.is_long(tokens.len());
        (0..self.engine.model.batch).for_each(|sequence| self.engine.release(sequence));
        let token =
            |(position, &id)| Token { id, sequence: 0, position, is_long, wants_logits: true };
        self.engine.read(&Vec::from_iter(tokens.iter().enumerate().map(token)), |token, logits| {
            take(token.position, logits);
            Ok(())
        })
    }

    /// The logits after each token of a sequence that fits the context, as `[position, token]`.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Array2<f32>> {
        let LanguageModel { description, context, .. } = &self.engine.model;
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
        let (tokens, context) = (self.engine.model.raw_tokens(text)?, self.engine.model.context);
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
            .field("model", &self.engine.model.config)
            .finish_non_exhaustive()
    }
}
