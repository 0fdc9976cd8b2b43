//! One prompt while it is continued: from logits to the next piece of its reply.

use std::sync::Arc;

use hetr_runtime::Result;

use super::decoding::Decoding;
use super::grammar::Guide;
use super::penalties::Sequence;
use super::reply::{Candidate, End, Logprobs, Reply};
use super::text::{Cursor, Tokenizer, Transcript};
use super::tools::CallReader;

pub struct Row {
    /// Its place among the rows of its request, on which its draws depend.
    index: usize,
    pub tokens: Vec<u32>,
    prompt: usize,
    /// How many tokens were asked for in all, and how many the context allows of those.
    asked: usize,
    pub limit: usize,
    cached: usize,
    decoding: Arc<Decoding>,
    cursor: Cursor,
    transcript: Transcript,
    /// How many of the likeliest tokens to report at each position.
    pub logprobs: Option<usize>,
    pub guide: Option<Guide>,
    pub calls: Option<CallReader>,
}

impl Row {
    pub fn new(
        index: usize,
        tokens: Vec<u32>,
        decoding: Arc<Decoding>,
        context: usize,
    ) -> Result<Self> {
        let asked = decoding.limit(tokens.len())?;
        Ok(Self {
            index,
            prompt: tokens.len(),
            asked,
            limit: asked.min(context),
            cached: 0,
            decoding,
            cursor: Cursor::after(&tokens),
            transcript: Transcript::default(),
            tokens,
            logprobs: None,
            guide: None,
            calls: None,
        })
    }

    /// Its text is a message of its own, and does not continue the prompt's.
    pub fn start_message(&mut self) {
        self.cursor = Cursor::apart_from(&self.tokens);
    }

    pub fn is_at_start(&self) -> bool {
        self.tokens.len() == self.prompt
    }

    /// The whole reply, if no token was asked for.
    pub fn blank_reply(&self) -> Option<Reply> {
        let reply = Reply { index: self.index, end: Some(End::MaxTokens), ..Reply::default() };
        (self.limit == self.prompt).then_some(reply)
    }

    pub fn note_cached(&mut self, tokens: usize) {
        self.cached += if self.is_at_start() { tokens } else { 0 };
    }

    pub fn forget_cached(&mut self) {
        self.cached = if self.is_at_start() { 0 } else { self.cached };
    }

    /// Adds the token that these `logits` give, and returns it with any text that is then certain.
    pub fn extend(&mut self, logits: &[f32], tokenizer: &Tokenizer) -> Result<Reply> {
        let decoding = &*self.decoding;
        let sequence = Sequence { tokens: &self.tokens, prompt: self.prompt, limit: self.asked };
        let mask = self.guide.as_mut().map_or(Ok(None), Guide::mask)?;
        let token = decoding.choose(logits.into(), sequence, self.index, mask.as_ref())?;
        self.tokens.push(token);
        let is_end = decoding.ends.contains(&token);
        let is_complete = is_end
            || self.guide.as_mut().map_or(Ok(false), |guide| guide.consume(token))?
            || tokenizer.completes_any(&self.tokens, &decoding.last_strings)?;
        let mut end = match self.tokens.len() {
            _ if is_complete => Some(End::Text),
            len if len == self.asked => Some(End::MaxTokens),
            len => (len == self.limit).then_some(End::Context),
        };

        let marker = self.guide.as_ref().and_then(|guide| guide.marker(token));
        let new =
            self.cursor.advance(tokenizer, &self.tokens, end.is_some() || marker.is_some())?;
        let new = new + marker.unwrap_or_default();
        // A stop string would only break a call.
        let is_in_call = self.calls.is_some() && self.guide.as_ref().is_some_and(Guide::is_active);
        let stops = if is_in_call { &[][..] } else { &decoding.stop_strings };
        if self.transcript.push(&new, stops).is_break() {
            end = Some(End::Text);
        }
        let text = self.transcript.release(stops, end.is_some());
        let (text, tool_calls) = match &mut self.calls {
            Some(calls) => calls.read(text, end.is_some()),
            None => (text.into(), Vec::new()),
        };
        if let Some((guide, calls)) = self.guide.as_mut().zip(self.calls.as_ref())
            && let Some(call) = calls.begun()
        {
            guide.start_at(&[call, self.transcript.held()].concat());
        }
        let logprobs = self.logprobs.filter(|_| !is_end);
        Ok(Reply {
            index: self.index,
            text,
            tokens: vec![token],
            logprobs: Vec::from_iter(logprobs.map(|top| report(logits, token, top, tokenizer))),
            tool_calls,
            end,
            cached_tokens: self.cached,
        })
    }
}

fn report(logits: &[f32], chosen: u32, count: usize, tokenizer: &Tokenizer) -> Logprobs {
    let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
    let candidate = |token: u32| Candidate {
        token,
        bytes: tokenizer.bytes(token),
        logprob: logits[token as usize] - greatest - sum.ln() as f32,
    };
    let mut top = Vec::<u32>::new();
    for (token, &logit) in (0..).zip(logits) {
        if top.len() < count || top.last().is_some_and(|&last| logit > logits[last as usize]) {
            top.insert(top.partition_point(|&own| logits[own as usize] >= logit), token);
            top.truncate(count);
        }
    }
    Logprobs { chosen: candidate(chosen), top: top.into_iter().map(candidate).collect() }
}
