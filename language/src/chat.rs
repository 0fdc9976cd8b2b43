//! Chat templates, rendered as `apply_chat_template` of Transformers renders them.

use std::path::{Path, PathBuf};

use hetr_io::read_text;
use hetr_runtime::Result;
use hetr_runtime::internal::errors;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Deserialize;

use super::files::{CHAT_TEMPLATE, TOKENIZER_CONFIG};
use super::text::Tokenizer;
use super::tojson::tojson;
use super::tokenizer_config::TokenizerConfig;

const MAX_BYTES: u64 = 1 << 20;
/// The steps that a template may take. Real ones take some thousands.
const FUEL: u64 = 1_000_000;
/// A message by which to find where a template puts messages.
const PLACEHOLDER: &str = "\u{e000}";
/// Shorter text, such as a colon, may end a plain prompt by chance.
const TELLING_LEN: usize = 4;

#[derive(Debug)]
pub struct ChatTemplate {
    path: PathBuf,
    /// The template, or why there is none to use. A raw prompt needs none.
    source: Result<String, String>,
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
        let (source, path) = match &config.chat_template {
            _ if file.exists() => (Ok(read_text(&file, "a chat template", MAX_BYTES)?), file),
            Some(key) => (default_of(key), folder.join(TOKENIZER_CONFIG)),
            None => return Ok(None),
        };
        let tokens = config.named.iter().map(|(name, token)| (name.clone(), token.content.clone()));
        Ok(Self::new(path, source, tokens.collect()))
    }

    /// None if the template is blank.
    pub fn new(
        path: PathBuf,
        source: Result<String, String>,
        tokens: Vec<(String, String)>,
    ) -> Option<Self> {
        // Jinja reads any line break as "\n".
        let source = source.map(|source| without_generation_tags(&source.replace("\r\n", "\n")));
        let is_blank = source.as_ref().is_ok_and(|source| source.trim().is_empty());
        (!is_blank).then_some(Self { path, source, tokens })
    }

    /// The text with which the model answers `prompt`, with all of its special tokens.
    pub fn apply(&self, prompt: &str, tokenizer: &Tokenizer) -> Result<String> {
        let start = self.tokens.iter().find(|(name, _)| name == "bos_token");
        let start = start.map_or("", |(_, token)| token);
        // A template may refuse the placeholder, or a system message, and still take the prompt.
        let samples = [&["user"][..], &["system", "user"]]
            .map(|roles| self.render(roles, PLACEHOLDER).unwrap_or_default());
        if is_rendered(prompt, &samples, start, tokenizer) {
            let lacks_start =
                samples[0].starts_with(start) && !prompt.trim_start().starts_with(start);
            return Ok(format!("{}{prompt}", if lacks_start { start } else { "" }));
        }
        self.render(&["user"], prompt).map_err(|problem| errors::file(self.path.clone(), format!(
                "the chat template fails: {problem}; to do without it, use --raw or LanguageModel::raw"
            )))
    }

    /// A conversation in which each of `roles` says `content`, up to where the model's answer starts.
    fn render(&self, roles: &[&str], content: &str) -> Result<String, String> {
        let messages = roles.iter().map(|&role| context! { role => role, content => content });
        let variables = [
            ("messages", Value::from(Vec::from_iter(messages))),
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ];
        let tokens = self.tokens.iter().map(|(name, token)| (&**name, Value::from(&**token)));
        let (source, variables) =
            (self.source.as_ref()?, Value::from_pairs(tokens.chain(variables)));
        environment().and_then(|jinja| jinja.render_str(source, variables)).map_err(|error| {
            let cause = match (error.kind(), error.detail()) {
                (ErrorKind::OutOfFuel, _) => "it takes too many steps".into(),
                (kind, detail) => detail.map_or(kind.to_string(), String::from),
            };
            error.line().map_or(cause.clone(), |line| format!("{cause} (on its line {line})"))
        })
    }
}

/// The key holds one template, or several with names.
fn default_of(key: &serde_json::Value) -> Result<String, String> {
    if let Some(source) = key.as_str().or(key["default"].as_str()) {
        return Ok(source.into());
    }
    let all = Vec::<Named>::deserialize(key).unwrap_or_default();
    let default = all.into_iter().find(|named| named.name == "default");
    default.map(|named| named.template).ok_or("none is called \"default\"".into())
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let failure = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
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
