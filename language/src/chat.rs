//! Chat templates, rendered as `apply_chat_template` of Transformers renders them.

use std::path::{Path, PathBuf};

use hetr_io::read_text;
use hetr_runtime::Result;
use hetr_runtime::internal::errors;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde::Deserialize;
use serde_json::{Map, json};

use super::files::{CHAT_TEMPLATE, TOKENIZER_CONFIG, TOOL_TEMPLATE};
use super::text::Tokenizer;
use super::tojson::tojson;
use super::tokenizer_config::TokenizerConfig;

const MAX_BYTES: u64 = 1 << 20;
/// The steps that a template may take, and those for each message. Real ones take a hundredth.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;
/// A message by which to find where a template puts messages.
const PLACEHOLDER: &str = "\u{e000}";
/// Shorter text, such as a colon, may end a plain prompt by chance.
const TELLING_LEN: usize = 4;

#[derive(Debug)]
pub struct ChatTemplate {
    path: PathBuf,
    /// The template, or why there is none to use. A raw prompt needs none.
    source: Result<String, String>,
    /// Another for conversations with tools.
    for_tools: Option<String>,
    /// The special tokens by name.
    tokens: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl ChatTemplate {
    /// A file of its own prevails over the key in `tokenizer_config.json`.
    pub fn find(folder: &Path, config: &TokenizerConfig) -> Result<Option<Self>> {
        let file = folder.join(CHAT_TEMPLATE);
        let (source, for_tools, path) = match &config.chat_template {
            _ if file.exists() => {
                let read = |file: &Path| read_text(file, "a chat template", MAX_BYTES);
                let other = Some(folder.join(TOOL_TEMPLATE)).filter(|file| file.exists());
                (Ok(read(&file)?), other.as_deref().map(read).transpose()?, file)
            }
            Some(key) => {
                let source = key.as_str().map(String::from).or_else(|| named(key, "default"));
                let source = source.ok_or("none is called \"default\"".into());
                (source, named(key, "tool_use"), folder.join(TOKENIZER_CONFIG))
            }
            None => return Ok(None),
        };
        let tokens = config.named.iter().map(|(name, token)| (name.clone(), token.content.clone()));
        Ok(Self::new(path, source, for_tools, tokens.collect()))
    }

    /// None if the template is blank.
    pub fn new(
        path: PathBuf,
        source: Result<String, String>,
        for_tools: Option<String>,
        tokens: Vec<(String, String)>,
    ) -> Option<Self> {
        // Jinja reads any line break as "\n".
        let clean = |source: String| without_generation_tags(&source.replace("\r\n", "\n"));
        let (source, for_tools) = (source.map(clean), for_tools.map(clean));
        let is_blank = source.as_ref().is_ok_and(|source| source.trim().is_empty());
        (!is_blank).then_some(Self { path, source, for_tools, tokens })
    }

    pub fn source(&self, has_tools: bool) -> Result<&String, &String> {
        self.for_tools.as_ref().filter(|_| has_tools).map_or(self.source.as_ref(), Ok)
    }

    /// The text with which the model answers `prompt`, with all of its special tokens.
    pub fn apply(&self, prompt: &str, tokenizer: &Tokenizer) -> Result<String> {
        let start = self.tokens.iter().find(|(name, _)| name == "bos_token");
        let start = start.map_or("", |(_, token)| token);
        // A template may refuse the placeholder, or a system message, and still take the prompt.
        let samples = [&["user"][..], &["system", "user"]]
            .map(|roles| self.render_roles(roles, PLACEHOLDER).unwrap_or_default());
        if is_rendered(prompt, &samples, start, tokenizer) {
            let lacks_start =
                samples[0].starts_with(start) && !prompt.trim_start().starts_with(start);
            return Ok(format!("{}{prompt}", if lacks_start { start } else { "" }));
        }
        self.render_roles(&["user"], prompt).map_err(|problem| errors::file(self.path.clone(), format!(
                "the chat template fails: {problem}; to do without it, use --raw or LanguageModel::raw"
            )))
    }

    /// A conversation in which each of `roles` says `content`.
    fn render_roles(&self, roles: &[&str], content: &str) -> Result<String, String> {
        let messages = roles.iter().map(|role| json!({ "role": role, "content": content }));
        self.render(&Vec::from_iter(messages), &[], &Map::new())
    }

    /// A conversation up to where the model's answer starts. The `variables` are the template's own.
    pub fn render(
        &self,
        messages: &[serde_json::Value],
        tools: &[serde_json::Value],
        variables: &Map<String, serde_json::Value>,
    ) -> Result<String, String> {
        let defaults = [("add_generation_prompt", true.into()), ("documents", Value::from(()))];
        let tokens = self.tokens.iter().map(|(name, token)| (&**name, Value::from(&**token)));
        let given = variables.iter().map(|(name, value)| (&**name, Serde(value).into()));
        let conversation = [
            ("messages", Serde(messages).into()),
            ("tools", Serde((!tools.is_empty()).then_some(tools)).into()),
        ];
        let all =
            Value::from_pairs(defaults.into_iter().chain(given).chain(tokens).chain(conversation));
        let source = self.source(!tools.is_empty())?;
        let fuel = FUEL + FUEL_PER_MESSAGE * (messages.len() + tools.len()) as u64;
        environment(fuel).and_then(|jinja| jinja.render_str(source, all)).map_err(|error| {
            let cause = match (error.kind(), error.detail()) {
                (ErrorKind::OutOfFuel, _) => "it takes too many steps".into(),
                (kind, detail) => detail.map_or(kind.to_string(), String::from),
            };
            error.line().map_or(cause.clone(), |line| format!("{cause} (on its line {line})"))
        })
    }
}

/// One of several templates in a key.
fn named(key: &serde_json::Value, name: &str) -> Option<String> {
    let listed = Vec::<Named>::deserialize(key).unwrap_or_default().into_iter();
    let mut listed = listed.filter(|named| named.name == name).map(|named| named.template);
    key[name].as_str().map(String::from).or(listed.next())
}

fn environment(fuel: u64) -> Result<Environment<'static>, minijinja::Error> {
    let failure = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(fuel));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", tojson);
    // In Python, none is not.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|error| failure(error.to_string()))
    });
    Ok(jinja)
}

/// Transformers adds `{% generation %}` to Jinja, to mark what a model is trained to say.
fn without_generation_tags(source: &str) -> String {
    let replace = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => piece.replacen("generation", "with", 1),
            "endgeneration" => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(replace)).join("{%")
}

/// Whether `prompt` is in the form of the template that gave these `samples`. It is if it starts
/// with one of their special tokens, or has the text that they put around a message. A prompt that
/// only mentions a special token is not.
fn is_rendered(prompt: &str, samples: &[String; 2], start: &str, tokenizer: &Tokenizer) -> bool {
    let prompt = prompt.trim();
    let is_marker =
        |token: &str| token == start || samples.iter().any(|sample| sample.contains(token));
    if tokenizer
        .added_tokens()
        .into_iter()
        .any(|token| prompt.starts_with(token) && is_marker(token))
    {
        return true;
    }
    let Some((_, closing)) = samples[0].rsplit_once(PLACEHOLDER) else { return false };
    let closing = closing.trim();
    let mut openings = samples.iter().filter_map(|sample| {
        let (before, _) = sample.split_once(PLACEHOLDER)?;
        before.strip_prefix(start).unwrap_or(before).trim().lines().next()
    });
    closing.len() >= TELLING_LEN && prompt.ends_with(closing)
        || prompt.contains(closing) && openings.any(|opening| prompt.starts_with(opening))
}
