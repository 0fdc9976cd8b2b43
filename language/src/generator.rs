//! A model on its devices, and the loop that continues prompts.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use hetr_runtime::internal::errors;
use hetr_runtime::{
    Computation, DeviceCost, Error, Feed, Graph, GraphError, Plan, Result, Results, Tensor,
    Transformer,
};
use ndarray::{Array1, Array2};

use super::decoding::Decoding;
use super::family::{HEAD_WEIGHT, Step};
use super::folder::CONFIG;
use super::penalties::Sequence;
use super::text::Cursor;
use super::{LanguageModel, Sampling};

/// The most tokens of a prompt in one call.
const CHUNK: usize = 128;
/// Chunks are padded to a multiple of this, so that few lengths are ever compiled.
const PADDING: usize = 8;
const POSITION: &str = "position";
/// Tensors that files hold although they are no weights, or are those of a tied table.
const SPARE: [&str; 4] = ["attn.bias", "attn.masked_bias", "rotary_emb.inv_freq", HEAD_WEIGHT];

/// A [`LanguageModel`] whose weights and caches are on their devices.
pub struct Generator {
    model: LanguageModel,
    graph: Graph,
    /// The logits after one token of each row.
    next: Computation,
    /// How unlikely each of the `targets` is.
    losses: Computation,
    /// The length of the longest call so far.
    longest: usize,
    /// That of the longest call that may fit the memory budget.
    chunk: usize,
    _hetr: Transformer,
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
    /// The model ended the text, with an end token or one of its stop strings.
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
    text: String,
    end: Option<End>,
}

impl Generator {
    pub(super) fn start(model: LanguageModel, hetr: Transformer) -> Result<Self> {
        let graph = Graph::new();
        let (batch, along) = (graph.axis("batch", model.batch), graph.open_axis(POSITION));
        let [tokens, positions, targets] =
            ["tokens", "positions", "targets"].map(|name| graph.input::<i64>(name, [batch, along]));
        let step = Step {
            tokens,
            positions,
            along,
            context: model.context,
            weights: model.weights.clone(),
        };
        let (vectors, head) = model.family.build(&step);
        let logits = head(vectors.gather(along, graph.input::<i64>("last", batch))).named("logits");
        // The user wrote the files and not the graph, so where the op was made is of no help.
        let misfit = |problem| errors::file(model.folder.join(CONFIG), problem);
        graph.check().map_err(|error| match error {
            GraphError::Op { problem, .. } => {
                misfit(format!("it does not fit the weights: {problem}"))
            }
            other => other.into(),
        })?;
        let losses = head(vectors).cross_entropy(targets, logits.axes()[1]).named("losses");
        let (next, losses) = (hetr.computation([logits])?, hetr.computation([losses])?);
        drop(head);

        let mut unused = model.weights.unused();
        unused.retain(|name| {
            !SPARE.iter().any(|spare| format!(".{name}").ends_with(&format!(".{spare}")))
        });
        if let [name, others @ ..] = &unused[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" and {} more", others.len())
            };
            return Err(misfit(format!(
                "it has no place for the tensor {name:?}{more} of the weights"
            )));
        }
        let mut generator =
            Self { model, graph, next, losses, longest: 1, chunk: CHUNK, _hetr: hetr };
        // The first plan decides the placement, so it is that of the call that is made most.
        generator.call(&[], 1)?;
        Ok(generator)
    }

    /// The plan of one step of decoding.
    pub fn plan(&self) -> Result<Plan> {
        self.next.plan_for(&[(POSITION, 1)])
    }

    /// The costs of the longest call so far, whose peaks are what the devices hold.
    pub fn devices(&self) -> Result<Vec<DeviceCost>> {
        Ok(self.next.plan_for(&[(POSITION, self.longest)])?.devices())
    }

    /// Continues each prompt, a batch at a time.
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
        let decoding = &self.model.decoding(sampling)?;
        let row = |(number, prompt): (usize, &str)| {
            let tokens = self.model.tokens(prompt)?;
            self.model.check_prompt(tokens.len())?;
            let limit = decoding.limit(tokens.len())?;
            let (cursor, end) =
                (Cursor::after(&tokens), (limit == tokens.len()).then_some(End::MaxTokens));
            Ok(Row {
                number,
                prompt: tokens.len(),
                limit,
                tokens,
                cached: 0,
                cursor,
                text: String::new(),
                end,
            })
        };
        let mut rows: Vec<_> =
            prompts.iter().map(AsRef::as_ref).enumerate().map(row).collect::<Result<_>>()?;
        let mut generation = Generation::default();
        for rows in rows.chunks_mut(self.model.batch) {
            while rows.iter().any(|row| row.end.is_none()) {
                let has_prompt =
                    rows.iter().any(|row| row.end.is_none() && row.cached < row.prompt);
                let since = Instant::now();
                self.advance(rows, decoding, &mut read)?;
                *if has_prompt {
                    &mut generation.prompt_time
                } else {
                    &mut generation.decode_time
                } += since.elapsed();
            }
        }
        let continuation = |Row { tokens, prompt, text, end, .. }| {
            Some(Continuation { text, tokens: tokens[prompt..].into(), end: end? })
        };
        Ok(Generation {
            continuations: rows.into_iter().filter_map(continuation).collect(),
            ..generation
        })
    }

    /// Makes one call, and adds a token to each row that the cache has caught up with.
    fn advance(
        &mut self,
        rows: &mut [Row],
        decoding: &Decoding,
        read: &mut dyn FnMut(usize, &str) -> ControlFlow<()>,
    ) -> Result<()> {
        let waiting = rows.iter().map(|row| match row.end {
            None => (row.cached, &row.tokens[row.cached..]),
            Some(_) => (0, &[][..]),
        });
        let waiting: Vec<_> = waiting.collect();
        let len = self.padded(waiting.iter().map(|(_, tokens)| tokens.len()).fold(1, usize::max));
        let outcome = self.call(&waiting, len);
        let Some(results) = self.within_budget(len, outcome)? else { return Ok(()) };
        let (logits, LanguageModel { tokenizer, context, .. }) =
            (results.get::<f32>(self.output("logits"))?, &self.model);
        for (row, logits) in rows.iter_mut().zip(logits.rows()).filter(|(row, _)| row.end.is_none())
        {
            row.cached = row.tokens.len().min(row.cached + len);
            if row.cached < row.tokens.len() {
                continue;
            }
            let sequence = Sequence { tokens: &row.tokens, prompt: row.prompt, limit: row.limit };
            let token = decoding.choose(logits.to_vec(), sequence, row.number)?;
            row.tokens.push(token);
            row.end = match row.tokens.len() {
                _ if decoding.ends.contains(&token) => Some(End::Text),
                _ if tokenizer.completes_any(&row.tokens, &decoding.stop_strings)? => {
                    Some(End::Text)
                }
                len if len == row.limit => Some(End::MaxTokens),
                len => (len == *context).then_some(End::Context),
            };
            let text = row.cursor.advance(tokenizer, &row.tokens, row.end.is_some())?;
            if !text.is_empty() && read(row.number, &text).is_break() {
                row.end.get_or_insert(End::Stopped);
            }
            row.text += &text;
        }
        Ok(())
    }

    /// How surprised the model is by a text that fits the context: e to the mean loss of its tokens
    /// after the first. The text is never put into a chat template.
    pub fn perplexity(&mut self, text: &str) -> Result<f64> {
        let (tokens, context) = (self.model.raw_tokens(text)?, self.model.context);
        if !(2..=context).contains(&tokens.len()) {
            return Err(Error::Data(format!(
                "perplexity takes from 2 to {context} tokens, not {}",
                tokens.len()
            )));
        }
        let (count, mut start, mut total) = (tokens.len() - 1, 0, 0.0);
        while start < count {
            let (rest, len) = (&tokens[start..count], self.padded(count - start));
            let [inputs, positions] = self.arrays(&[(start, rest)], len);
            let [targets, _] = self.arrays(&[(start, &tokens[start + 1..])], len);
            let feeds = [("tokens", &inputs), ("positions", &positions), ("targets", &targets)];
            let outcome = self.losses.run(feeds.map(|(name, array)| Feed::new(name, array)));
            let Some(results) = self.within_budget(len, outcome)? else { continue };
            start += len;
            let losses = results.get::<f32>(self.output("losses"))?;
            total +=
                losses.iter().take(len.min(rest.len())).map(|&loss| f64::from(loss)).sum::<f64>();
        }
        Ok((total / count as f64).exp())
    }

    /// The length of the call that takes `count` tokens, or as many as it can.
    fn padded(&self, count: usize) -> usize {
        if count == 1 { 1 } else { count.next_multiple_of(PADDING).min(self.chunk) }
    }

    /// The results of a call of `len` tokens, or none if it must be tried again with fewer.
    fn within_budget(&mut self, len: usize, outcome: Result<Results>) -> Result<Option<Results>> {
        if len > 1 && matches!(outcome, Err(Error::OverBudget { .. })) {
            self.chunk = len / 2;
            return Ok(None);
        }
        outcome.map(Some)
    }

    fn output(&self, name: &str) -> Tensor<'_> {
        self.graph.tensor(name).expect("it was named when the graph was built")
    }

    /// Feeds each row up to `len` tokens from a position on, and returns the logits after its last.
    fn call(&mut self, rows: &[(usize, &[u32])], len: usize) -> Result<Results> {
        let [tokens, positions] = self.arrays(rows, len);
        let last = |row: usize| {
            rows.get(row).map_or(0, |(_, tokens)| tokens.len().clamp(1, len) as i64 - 1)
        };
        let last = Array1::from_shape_fn(self.model.batch, last);
        let results = self.next.run([
            Feed::new("tokens", &tokens),
            Feed::new("positions", &positions),
            Feed::new("last", &last),
        ])?;
        self.longest = self.longest.max(len);
        Ok(results)
    }

    /// The tokens and their positions. Padding goes to the first free position, which no token sees
    /// until it has been written again.
    fn arrays(&self, rows: &[(usize, &[u32])], len: usize) -> [Array2<i64>; 2] {
        let (shape, row) =
            ((self.model.batch, len), |row: usize| rows.get(row).copied().unwrap_or_default());
        [
            Array2::from_shape_fn(shape, |(at, step)| {
                row(at).1.get(step).map_or(0, |&token| token.into())
            }),
            Array2::from_shape_fn(shape, |(at, step)| {
                (row(at).0 + step.min(row(at).1.len())) as i64
            }),
        ]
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
        f.debug_struct("Generator").field("folder", &self.model.folder).finish_non_exhaustive()
    }
}
