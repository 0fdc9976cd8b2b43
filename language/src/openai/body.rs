//! Reading the body of a request.

use std::collections::BTreeMap;

use hetr_comm::channel::random;
use hetr_runtime::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::intake::MAX_TOP_LOGPROBS;
use crate::request::Prompt;
use crate::{LanguageModel, Message, Request, Sampling, ToolChoice};

/// They do not change a reply.
const IGNORED: [&str; 11] = [
    "cache_prompt",
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];
const USUAL_COMPLETION_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of tokens, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    Lists(Vec<Vec<u32>>),
}

/// The fields that both endpoints have.
fn common(body: &mut Fields, prompts: Vec<Prompt>, model: &LanguageModel) -> Result<Request> {
    body.rest.retain(|name, _| !IGNORED.contains(&&**name));
    let stop_strings = match body.take("stop")? {
        Some(Stop::One(text)) => vec![text],
        Some(Stop::Many(texts)) => texts,
        None => Vec::new(),
    };
    let mut biases = Vec::new();
    for (token, bias) in body.take::<BTreeMap<String, f64>>("logit_bias")?.unwrap_or_default() {
        match token.parse() {
            Ok(token) if bias.abs() <= 100.0 => biases.push((token, bias)),
            _ => return body.refuse("logit_bias", "it maps token ids to numbers from -100 to 100"),
        }
    }
    let repetition_penalty = body.take("repetition_penalty")?;
    if repetition_penalty.is_some_and(|penalty| penalty <= 0.0) {
        return body.refuse("repetition_penalty", "it must be above 0");
    }
    // The API samples unless it is told not to.
    let ignores_generation_config = body.take("ignore_generation_config")?.unwrap_or(false);
    let is_greedy = ignores_generation_config || model.generation.temperature == 0.0;
    let usual_temperature = is_greedy.then_some(1.0);
    let seed = body.take::<i128>("seed")?.map(|seed| seed as u64);
    let sampling = Sampling {
        max_tokens: body.take("max_tokens")?,
        temperature: body.number("temperature", 0.0, 2.0)?.or(usual_temperature),
        top_k: body.take::<i64>("top_k")?.map(|count| count.try_into().unwrap_or(0)),
        top_p: body.number("top_p", 0.0, 1.0)?.map(|share| share.max(f64::MIN_POSITIVE)),
        min_p: body.number("min_p", 0.0, 1.0)?,
        repetition_penalty,
        presence_penalty: body.number("presence_penalty", -2.0, 2.0)?,
        frequency_penalty: body.number("frequency_penalty", -2.0, 2.0)?,
        stop_strings: stop_strings.into_iter().filter(|text| !text.is_empty()).collect(),
        biases,
        ignores_end_tokens: body.take("ignore_eos")?.unwrap_or(false),
        ignores_generation_config,
        seed: seed.unwrap_or_else(|| u64::from_le_bytes(random())),
    };
    let schema = body.object("response_format")?.map(schema).transpose()?.flatten();
    Ok(Request { sampling, schema, replies: body.take("n")?.unwrap_or(1), ..Request::new(prompts) })
}

fn schema(mut format: Fields) -> Result<Option<Value>> {
    let schema = match &*format.need::<String>("type")? {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => Some(format.need_object("json_schema")?.need("schema")?),
        _ => return format.refuse("type", "it must be text, json_object or json_schema"),
    };
    format.finish().map(|()| schema)
}

/// The request, and whether its prompts are to be echoed.
pub fn completion(body: &mut Fields, model: &LanguageModel) -> Result<(Request, bool)> {
    let prompts = match body.need("prompt")? {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Texts(texts) if texts.is_empty() => return body.refuse("prompt", "it is empty"),
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
        Prompts::Lists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    let mut request = common(body, prompts, model)?;
    request.sampling.max_tokens.get_or_insert(USUAL_COMPLETION_TOKENS);
    request.logprobs = body.take("logprobs")?;
    if request.logprobs > Some(MAX_TOP_LOGPROBS) {
        return body.refuse("logprobs", format!("it must be at most {MAX_TOP_LOGPROBS}"));
    }
    if body.take::<usize>("best_of")?.is_some_and(|count| count > request.replies) {
        return body.refuse("best_of", "more than n is not supported");
    }
    body.only("suffix", json!(""))?;
    match body.take("echo")?.unwrap_or(false) {
        true if request.logprobs.is_some() => {
            body.refuse("echo", "it is not supported with logprobs")
        }
        echoes => Ok((request, echoes)),
    }
}

pub fn chat(body: &mut Fields, model: &LanguageModel) -> Result<Request> {
    let (messages, tools) = (body.need("messages")?, body.take("tools")?.unwrap_or_default());
    let prompt = Prompt::Chat(body.each("messages", messages, message)?);
    let mut request = common(body, vec![prompt], model)?;
    let max_tokens = body.take("max_completion_tokens")?;
    request.sampling.max_tokens = max_tokens.or(request.sampling.max_tokens);
    request.logprobs = match (body.take("logprobs")?, body.take("top_logprobs")?) {
        (Some(true), top) => Some(top.unwrap_or(0)),
        (_, Some(1..)) => return body.refuse("top_logprobs", "it needs logprobs to be true"),
        _ => None,
    };
    body.only("modalities", json!(["text"]))?;
    Ok(Request {
        tools: body.each("tools", tools, tool)?,
        tool_choice: tool_choice(body)?,
        parallel_tool_calls: body.take("parallel_tool_calls")?.unwrap_or(true),
        variables: body.take("chat_template_kwargs")?.unwrap_or_default(),
        ..request
    })
}

/// As it was written, since templates show it to the model so.
fn tool(mut tool: Fields) -> Result<Value> {
    let whole = tool.rest.clone().into();
    tool.only("type", json!("function"))?;
    tool.need_object("function").map(|_| whole)
}

fn tool_choice(body: &mut Fields) -> Result<ToolChoice> {
    let choice = body.take("tool_choice")?.unwrap_or(json!("auto"));
    Ok(match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => return body.refuse("tool_choice", "it must be auto, none, required or one function"),
    })
}

/// In the form that templates take. Fields of their own, such as `name`, are passed on.
fn message(mut message: Fields) -> Result<Message> {
    let role = match &*message.need::<String>("role")? {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        _ => {
            return message.refuse("role", "it must be system, developer, user, assistant or tool");
        }
    };
    let content = match message.take("content")? {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => message.each("content", parts, text_part)?.join("\n"),
        None if role == "assistant" => String::new(),
        _ => return message.refuse("content", "it must be a string or a list of text parts"),
    };
    message.only("audio", Value::Null)?;
    message.only("function_call", Value::Null)?;
    let calls = message.take("tool_calls")?.unwrap_or_default();
    let calls = message.each("tool_calls", calls, tool_call)?;
    let calls = (!calls.is_empty()).then(|| ("tool_calls", calls.into()));
    let known = [("role", Value::from(role)), ("content", content.into())].into_iter().chain(calls);
    Ok(Message(known.map(|(name, value)| (name.into(), value)).chain(message.rest).collect()))
}

fn text_part(mut part: Fields) -> Result<String> {
    match &*part.need::<String>("type")? {
        kind @ ("text" | "refusal") => part.need(kind),
        _ => part.refuse("type", "only text is supported"),
    }
}

/// The API has the arguments as a text, and templates as an object.
fn tool_call(mut call: Fields) -> Result<Value> {
    call.only("type", json!("function"))?;
    let mut function = call.need_object("function")?;
    let name: String = function.need("name")?;
    let arguments = match function.take("arguments")?.filter(|arguments| arguments != "") {
        Some(Value::String(text)) => serde_json::from_str(&text)
            .or_else(|error| function.refuse("arguments", format!("it is not JSON: {error}")))?,
        other => other.unwrap_or(json!({})),
    };
    let id: String = call.take("id")?.unwrap_or_default();
    Ok(
        json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }),
    )
}
