//! What a model answers.

use serde_json::Value;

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

/// A reply to a [`Request`](crate::Request), or the next piece of one.
///
/// ```
/// use hetr::language::{Candidate, End, Logprobs, Reply, Request, Sampling};
///
/// # let name = "../tests/it/fixtures/language/llama";
/// # let engine = hetr::language::LanguageModel::open(name)?.engine(hetr::Transformer::builder())?;
/// let mut reply = Reply::default();
/// for piece in engine.stream(&Request::text("a").sampling(Sampling::new(4)).logprobs(2))? {
///     reply.push(piece?);
/// }
/// assert_eq!((reply.tokens.len(), reply.end), (4, Some(End::MaxTokens)));
/// for Logprobs { chosen: Candidate { token, .. }, top, .. } in &reply.logprobs {
///     assert_eq!(*token, top[0].token);
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// Which of the request's replies it is.
    pub index: usize,
    /// The text, without special tokens and tool calls.
    pub text: String,
    /// The tokens, with any that ends the text. Their text may come in a later piece.
    pub tokens: Vec<u32>,
    /// If they were asked for, those of each token but one that ends the text.
    pub logprobs: Vec<Logprobs>,
    /// They come with the last piece.
    pub tool_calls: Vec<ToolCall>,
    /// Why there is no more, in the last piece.
    pub end: Option<End>,
    /// How many tokens of the prompt were already in the cache.
    pub cached_tokens: usize,
}

impl Reply {
    /// Adds the next piece.
    pub fn push(&mut self, piece: Self) {
        self.text += &piece.text;
        self.tokens.extend(piece.tokens);
        self.logprobs.extend(piece.logprobs);
        self.tool_calls.extend(piece.tool_calls);
        (self.index, self.end, self.cached_tokens) = (piece.index, piece.end, piece.cached_tokens);
    }
}

/// What the model thought of one position, before any penalty, schema or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token of the reply.
    pub chosen: Candidate,
    /// The likeliest tokens, in order.
    pub top: Vec<Candidate>,
}

/// A token that could stand at some position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// Its id.
    pub token: u32,
    /// Its text, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// A function that the model wants to have called.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What the message with the result refers to.
    pub id: String,
    /// The function's name.
    pub name: String,
    /// An object.
    pub arguments: Value,
}
