//! The bodies of the OpenAI API, for the server and for Python.

mod body;
mod fields;

use std::time::SystemTime;

use hetr_comm::channel::random;
use hetr_runtime::Result;
use serde_json::{Value, json};

use self::fields::Fields;
use crate::request::Prompt;
use crate::{Candidate, End, Engine, Logprobs, Reply, Stream, ToolCall};

/// What the API has for the logarithm of zero, which JSON cannot hold.
const LEAST_LOGPROB: f32 = -9999.0;

/// Which kind of body a request has.
#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completion,
}

#[derive(Default)]
struct Choice {
    /// What has not been sent.
    reply: Reply,
    has_started: bool,
    /// The characters before its next token.
    offset: usize,
}

/// One request, while it is answered.
pub struct Exchange {
    /// Each of its items goes to [`push`](Self::push), and its end too.
    pub stream: Stream,
    /// Whether the answer is a series of chunks, or one body.
    pub is_streamed: bool,
    includes_usage: bool,
    endpoint: Endpoint,
    /// What every body starts with.
    head: Value,
    choices: Vec<Choice>,
    choices_per_prompt: usize,
    completion_tokens: usize,
    cached_tokens: usize,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Exchange {
    /// Checks a body and queues it. Answers give the model this `name`.
    pub fn start(engine: &Engine, name: &str, endpoint: Endpoint, body: Value) -> Result<Self> {
        let (mut body, model) = (Fields::of("", body)?, engine.model());
        let is_streamed = body.take("stream")?.unwrap_or(false);
        let options = body.object("stream_options")?;
        let includes_usage =
            options.map(|mut options| options.take("include_usage")).transpose()?;
        let (request, echoes) = match endpoint {
            Endpoint::Chat => (body::chat(&mut body, model)?, false),
            Endpoint::Completion => body::completion(&mut body, model)?,
        };
        body.finish()?;
        let (stream, mut choices) = (engine.stream(&request)?, Vec::new());
        for prompt in &request.prompts {
            let text = match prompt {
                Prompt::Chat(_) => String::new(),
                Prompt::Text(text) => text.clone(),
                Prompt::Tokens(tokens) => model.tokenizer.text_of(tokens, false)?,
            };
            let (offset, text) = (text.chars().count(), if echoes { text } else { String::new() });
            let reply = Reply { text, ..Reply::default() };
            let choice = |_| Choice { reply: reply.clone(), has_started: false, offset };
            choices.extend((0..request.replies).map(choice));
        }
        let (prefix, object) = match (endpoint, is_streamed) {
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Completion, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", hex::encode(random::<12>()));
        Ok(Self {
            stream,
            is_streamed,
            includes_usage: includes_usage.flatten().unwrap_or(false),
            endpoint,
            head: json!({ "id": id, "object": object, "created": now(), "model": name }),
            choices,
            choices_per_prompt: request.replies,
            completion_tokens: 0,
            cached_tokens: 0,
        })
    }

    /// Takes the next piece, or `None` after the last, and returns any body that is then due.
    pub fn push(&mut self, piece: Option<Reply>) -> Option<Value> {
        let Some(piece) = piece else {
            let unsent = 0..if self.is_streamed { 0 } else { self.choices.len() };
            let choices = unsent.map(|index| self.choice(index)).collect();
            return (!self.is_streamed || self.includes_usage)
                .then(|| self.body(choices, self.usage()));
        };
        self.completion_tokens += piece.tokens.len();
        if piece.end.is_some() && piece.index.is_multiple_of(self.choices_per_prompt) {
            self.cached_tokens += piece.cached_tokens;
        }
        let (index, is_blank) = (piece.index, piece.text.is_empty() && piece.end.is_none());
        self.choices[index].reply.push(piece);
        (self.is_streamed && !(is_blank && self.choices[index].has_started)).then(|| {
            let choice = self.choice(index);
            self.body(vec![choice], Value::Null)
        })
    }

    fn body(&self, choices: Vec<Value>, usage: Value) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        if !self.is_streamed || self.includes_usage {
            body["usage"] = usage;
        }
        body
    }

    fn usage(&self) -> Value {
        let prompt_tokens = self.stream.prompt_tokens();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
        })
    }

    /// Takes what has not been sent of a choice.
    fn choice(&mut self, index: usize) -> Value {
        let choice = &mut self.choices[index];
        let Reply { text, logprobs, tool_calls, end, .. } = std::mem::take(&mut choice.reply);
        let is_first = !std::mem::replace(&mut choice.has_started, true);
        let reason = end.map(|end| match end {
            End::MaxTokens | End::Context => "length",
            _ if tool_calls.is_empty() => "stop",
            _ => "tool_calls",
        });
        let logprobs = Some(logprobs).filter(|all| !all.is_empty());
        if self.endpoint == Endpoint::Completion {
            let logprobs = logprobs.map(|all| completion_logprobs(&all, &mut choice.offset));
            return json!({ "index": index, "text": text, "logprobs": logprobs, "finish_reason": reason });
        }
        let mut message = if is_first { json!({ "role": "assistant" }) } else { json!({}) };
        if is_first || !text.is_empty() {
            message["content"] = json!((tool_calls.is_empty() || !text.is_empty()).then_some(text));
        }
        if !tool_calls.is_empty() {
            let call = |(at, call)| tool_call(call, self.is_streamed.then_some(at));
            message["tool_calls"] = tool_calls.iter().enumerate().map(call).collect();
        }
        if !self.is_streamed {
            message["refusal"] = Value::Null;
        }
        let logprobs = logprobs.map(|all| chat_logprobs(&all));
        let key = if self.is_streamed { "delta" } else { "message" };
        json!({ "index": index, key: message, "logprobs": logprobs, "finish_reason": reason })
    }
}

fn tool_call(ToolCall { id, name, arguments }: &ToolCall, index: Option<usize>) -> Value {
    let function = json!({ "name": name, "arguments": arguments.to_string() });
    let mut call = json!({ "id": id, "type": "function", "function": function });
    index.into_iter().for_each(|index| call["index"] = index.into());
    call
}

fn text_and_logprob(candidate: &Candidate) -> (String, f32) {
    (String::from_utf8_lossy(&candidate.bytes).into(), candidate.logprob.max(LEAST_LOGPROB))
}

fn chat_logprobs(all: &[Logprobs]) -> Value {
    let entry = |candidate: &Candidate| {
        let (token, logprob) = text_and_logprob(candidate);
        json!({ "token": token, "logprob": logprob, "bytes": candidate.bytes })
    };
    let position = |Logprobs { chosen, top }: &Logprobs| {
        let mut position = entry(chosen);
        position["top_logprobs"] = top.iter().map(entry).collect();
        position
    };
    json!({ "content": Value::from_iter(all.iter().map(position)), "refusal": null })
}

fn completion_logprobs(all: &[Logprobs], offset: &mut usize) -> Value {
    let (tokens, logprobs): (Vec<_>, Vec<_>) =
        all.iter().map(|own| text_and_logprob(&own.chosen)).unzip();
    let offsets = all.iter().map(|own| {
        // A character counts with the token that has its first byte.
        let characters = own.chosen.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        std::mem::replace(offset, *offset + characters)
    });
    let top = |own: &Logprobs| {
        Value::from_iter(own.top.iter().chain([&own.chosen]).map(text_and_logprob))
    };
    json!({
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": Value::from_iter(all.iter().map(top)),
        "text_offset": Value::from_iter(offsets),
    })
}
