//! Checking a request and making rows of it. This runs on the caller's thread, so a long prompt or a
//! large schema holds up no one else.

use std::sync::Arc;

use hetr_runtime::Result;
use hetr_runtime::internal::errors;
use serde_json::{Value, json};

use super::escape::Escaper;
use super::grammar::{Grammars, Guide};
use super::request::{Message, Prompt, Request, ToolChoice};
use super::row::Row;
use super::schema::{check_depth, json_rule};
use super::tools::{Arguments, CallReader, Format, Tool, call_rules};
use super::{LanguageModel, Sampling};

const MAX_REPLIES: usize = 128;
const MAX_MESSAGES: usize = 8192;
const MAX_TOOLS: usize = 128;
/// Of a schema, and of all tools together.
const MAX_SCHEMA_BYTES: usize = 256 << 10;
pub const MAX_TOP_LOGPROBS: usize = 20;
/// Of all tokens of all replies together.
const MAX_LOGPROBS: usize = 1 << 18;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
/// A prompt's bytes for each token of the context, which bounds the time to tokenise it. Real text
/// has about four.
const MAX_BYTES_PER_TOKEN: usize = 32;

pub fn refuse<T>(field: &str, problem: impl ToString) -> Result<T> {
    Err(errors::request(field.into(), problem.to_string()))
}

fn check_limit(field: &str, count: usize, most: usize, what: &str) -> Result<()> {
    if count <= most {
        Ok(())
    } else {
        refuse(field, format!("{count} {what} are over the limit of {most}"))
    }
}

pub struct Intake {
    pub model: LanguageModel,
    escaper: Escaper,
    grammars: Grammars,
    tool_format: Option<Format>,
}

impl Intake {
    pub fn new(model: LanguageModel) -> Result<Self> {
        let source = model.chat_template.as_ref().and_then(|template| template.source(true).ok());
        let tool_format = source.and_then(|source| Format::of_template(source));
        let grammars = Grammars::new(&model, tool_format.map_or(&[], Format::markers))?;
        Ok(Self { escaper: Escaper::new(&model.tokenizer)?, grammars, tool_format, model })
    }

    /// One for each reply, and the tokens of all prompts.
    pub fn rows(&self, request: &Request) -> Result<(Vec<Row>, usize)> {
        self.check(request)?;
        let Self { model, .. } = self;
        let max_tokens = request.sampling.max_tokens.or(Some(usize::MAX));
        let decoding =
            Arc::new(model.decoding(&Sampling { max_tokens, ..request.sampling.clone() })?);
        let offered =
            if request.tool_choice == ToolChoice::None { &[][..] } else { &request.tools };
        let tools: Arc<[Tool]> = offered.iter().enumerate().map(tool).collect::<Result<_>>()?;
        let format = self.tool_format.filter(|_| !tools.is_empty());
        if format.is_none() && !tools.is_empty() {
            return refuse(
                "tools",
                "this model's chat template has no tool calls in a known format",
            );
        }
        let prompts = request.prompts.iter().map(|prompt| self.tokens(prompt, offered, request));
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let guide = self.guide(request, format, &tools)?;
        let mut rows = Vec::new();
        for (prompt, tokens) in request.prompts.iter().zip(&prompts) {
            for _ in 0..request.replies {
                let mut row =
                    Row::new(rows.len(), tokens.clone(), decoding.clone(), model.context)?;
                if matches!(prompt, Prompt::Chat(_)) {
                    row.start_message();
                }
                (row.logprobs, row.guide) = (request.logprobs, guide.as_ref().map(Guide::fork));
                row.calls = format.map(|format| CallReader::new(format, tools.clone()));
                rows.push(row);
            }
        }
        let tokens: usize = rows.iter().map(|row| row.limit - row.tokens.len()).sum();
        let logprobs = request.logprobs.map_or(0, |top| tokens * (top + 1));
        check_limit("max_tokens", logprobs, MAX_LOGPROBS, "log-probabilities")?;
        Ok((rows, prompts.iter().map(Vec::len).sum()))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let Request { sampling, tools, schema, .. } = request;
        let replies = request.replies.saturating_mul(request.prompts.len());
        if replies == 0 {
            return refuse("n", "ask for at least one reply");
        }
        check_limit("n", replies, MAX_REPLIES, "replies")?;
        check_limit("top_logprobs", request.logprobs.unwrap_or(0), MAX_TOP_LOGPROBS, "tokens")?;
        check_limit("stop", sampling.stop_strings.len(), MAX_STOPS, "strings")?;
        let longest = sampling.stop_strings.iter().map(String::len).max().unwrap_or(0);
        check_limit("stop", longest, MAX_STOP_BYTES, "bytes")?;
        check_limit("tools", tools.len(), MAX_TOOLS, "tools")?;
        let bytes = |values: &[Value]| values.iter().map(|value| value.to_string().len()).sum();
        check_limit("tools", bytes(tools), MAX_SCHEMA_BYTES, "bytes")?;
        check_limit("response_format", bytes(schema.as_slice()), MAX_SCHEMA_BYTES, "bytes")?;
        if schema.as_ref().is_some_and(|schema| !schema.is_object()) {
            return refuse("response_format", "a schema must be an object");
        }
        schema.iter().try_for_each(|schema| check_depth(schema, "response_format"))?;
        self.check_known("logit_bias", sampling.biases.iter().map(|&(token, _)| token))
    }

    fn check_known(&self, field: &str, mut tokens: impl Iterator<Item = u32>) -> Result<()> {
        let known = self.model.description.vocabulary;
        match tokens.find(|&token| token as usize >= known) {
            Some(token) => {
                refuse(field, format!("there is no token {token}; the model has {known}"))
            }
            None => Ok(()),
        }
    }

    fn tokens(&self, prompt: &Prompt, tools: &[Value], request: &Request) -> Result<Vec<u32>> {
        let Self { model, .. } = self;
        let too_long = || errors::prompt_too_long(model.context);
        let most = MAX_BYTES_PER_TOKEN * model.context;
        let tokens = match prompt {
            Prompt::Chat(messages) => match self.render(messages, tools, request)? {
                text if text.len() > most => return Err(too_long()),
                text => model.tokenizer.encode_rendered(&text)?,
            },
            Prompt::Text(text) if text.len() > most => return Err(too_long()),
            Prompt::Text(text) => model.tokenizer.encode(text)?,
            Prompt::Tokens(tokens) => {
                self.check_known("prompt", tokens.iter().copied()).map(|()| tokens.clone())?
            }
        };
        if tokens.len() < model.context { model.checked(tokens) } else { Err(too_long()) }
    }

    fn render(&self, messages: &[Message], tools: &[Value], request: &Request) -> Result<String> {
        let Some(template) = &self.model.chat_template else {
            return refuse(
                "messages",
                "this model has no chat template, so it can only continue a prompt",
            );
        };
        if messages.is_empty() {
            return refuse("messages", "there must be at least one");
        }
        check_limit("messages", messages.len(), MAX_MESSAGES, "messages")?;
        let render = |escape: &dyn Fn(&Value) -> Value| {
            let messages = Vec::from_iter(messages.iter().map(|Message(message)| escape(message)));
            let variables = request.variables.iter().map(|(name, own)| (name.clone(), escape(own)));
            template.render(
                &messages,
                &Vec::from_iter(tools.iter().map(escape)),
                &variables.collect(),
            )
        };
        self.escaper
            .render(render)
            .or_else(|problem| refuse("messages", format!("the chat template fails: {problem}")))
    }

    fn guide(
        &self,
        request: &Request,
        format: Option<Format>,
        tools: &[Tool],
    ) -> Result<Option<Guide>> {
        let answer = request.schema.as_ref().map(|schema| json_rule(schema, true));
        let alone = |rule| self.grammars.guide(format!("start: {rule}"), "response_format", false);
        let (mut tools, mut are_many) = (Vec::from_iter(tools), request.parallel_tool_calls);
        if let ToolChoice::Named(name) = &request.tool_choice {
            tools.retain(|tool| tool.name == *name);
            are_many = false;
        }
        let is_forced = !matches!(request.tool_choice, ToolChoice::Auto | ToolChoice::None);
        if is_forced && tools.is_empty() {
            return refuse("tool_choice", "it asks for a tool that is not among the tools");
        }
        let guide = answer.as_ref().map(alone).transpose()?;
        let Some(format) = format else { return Ok(guide) };
        let start = match answer.filter(|_| !is_forced) {
            Some(answer) => format!("start: calls | answer\nanswer: {answer}"),
            None => "start: calls".into(),
        };
        let compile = |enforced| {
            let grammar = format!("{start}\n{}", call_rules(format, &tools, enforced, are_many)?);
            self.grammars.guide(grammar, "tools", !is_forced && guide.is_none())
        };
        // A schema fixes the order of arguments, which may cost a model that chose the call an
        // optional one. And a tool that is not strict may have a schema that cannot be enforced.
        let whole = is_forced.then(|| compile(Arguments::OfAll).ok()).flatten();
        whole.map_or_else(|| compile(Arguments::OfStrict), Ok).map(Some)
    }
}

fn tool((at, tool): (usize, &Value)) -> Result<Tool> {
    let (function, field) = (&tool["function"], |key| format!("tools[{at}].function.{key}"));
    let is_name = |name: &&str| {
        (1..=128).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c))
    };
    let Some(name) = function["name"].as_str().filter(is_name) else {
        return refuse(&field("name"), "write 1 to 128 letters, digits or any of _-.:");
    };
    let mut parameters = match &function["parameters"] {
        Value::Null => json!({ "additionalProperties": false }),
        schema @ Value::Object(_) => schema.clone(),
        _ => return refuse(&field("parameters"), "a schema must be an object"),
    };
    check_depth(&parameters, &field("parameters"))?;
    parameters["type"] = "object".into();
    Ok(Tool { name: name.into(), parameters, is_strict: function["strict"] == true })
}
