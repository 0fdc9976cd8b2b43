//! Keeping a reply within a grammar, by ruling out tokens. `llguidance` does the parsing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;

use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::LanguageModel;

/// What may stand between the parts of JSON. A model that is given no limit may never stop.
pub const SPACE: &str = r"\x20|\x0A[\x20\x09]{0,20}";

/// The compiler recurses through a schema and its references. This bounds how far, and its stack
/// has room for that.
const MAX_DEPTH: usize = 4096;
const STACK_BYTES: usize = 256 << 20;

/// Refuses a schema from this `field` of a request that might be too deep.
pub fn check_depth(schema: &Value, field: &str) -> Result<()> {
    fn nesting<'a>(value: &'a Value, targets: &mut HashSet<&'a str>) -> usize {
        targets.extend(value["$ref"].as_str());
        let fields = value.as_object().into_iter().flat_map(|all| all.values());
        let parts = value.as_array().into_iter().flatten().chain(fields);
        parts.map(|part| 1 + nesting(part, targets)).max().unwrap_or(0)
    }
    let mut targets = HashSet::new();
    let (depth, count) = (nesting(schema, &mut targets), targets.len());
    if depth * (count + 1) <= MAX_DEPTH {
        return Ok(());
    }
    let problem = format!(
        "its depth of {depth} times its {count} references is over the limit of {MAX_DEPTH}"
    );
    Err(refusal(field, problem))
}

/// The rule for JSON that fits `schema`. A keyword that cannot be enforced is refused if it
/// `is_strict`, and otherwise passed over.
pub fn json_rule(schema: &Value, is_strict: bool) -> String {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    let options =
        json!({ "whitespace_pattern": SPACE, "lenient": !is_strict, "coerce_one_of": !is_strict });
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::from(schema))
}

/// A model's vocabulary, ready for any grammar.
pub struct Grammars {
    factory: ParserFactory,
    /// The special tokens that are part of tool calls, and so count as their text.
    markers: Arc<HashMap<u32, String>>,
}

impl Grammars {
    pub fn new(model: &LanguageModel, markers: &[&str]) -> Result<Self> {
        let (tokenizer, count) = (&model.tokenizer, model.description.vocabulary as u32);
        let mut words = Vec::from_iter((0..count).map(|token| tokenizer.bytes(token)));
        let (shown, hidden): (Vec<_>, _) =
            tokenizer.special_tokens().into_iter().partition(|(_, text)| markers.contains(text));
        // One more that ends a text, for a model that has none.
        words.push(b"<end>".into());
        let known = model.generation.ends.iter().copied().filter(|&token| token < count);
        let ends = Vec::from_iter(known.chain([count]));
        for token in hidden.into_iter().map(|(token, _)| token).chain(ends.clone()) {
            if let Some(word) = words.get_mut(token as usize) {
                word.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let trie =
            TokTrie::from(&TokRxInfo::new(count + 1, ends[0]), &words).with_eos_tokens(&ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(Error::data)?;
        // Its logs and long errors quote the text.
        factory.quiet().limits_mut().verbose_errors = false;
        let markers = shown.into_iter().map(|(token, text)| (token, text.into()));
        Ok(Self { factory, markers: Arc::new(markers.collect()) })
    }

    /// For a grammar in Lark's syntax, from this `field` of a request. One that `waits` applies only
    /// once it is [started](Guide::start_at).
    pub fn guide(&self, grammar: String, field: &'static str, waits: bool) -> Result<Guide> {
        let compile =
            || Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar)));
        let matcher = thread::scope(|scope| {
            let thread =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(Error::data)?.join().map_err(|_| refusal(field, "it cannot be compiled"))
        })?;
        if let Some(problem) = matcher.get_error() {
            return Err(refusal(field, problem));
        }
        let state = if waits { State::Waiting } else { State::Active };
        Ok(Guide { matcher, state, field, markers: self.markers.clone() })
    }
}

/// Without the grammar's line that follows the cause, since the user did not write it.
fn refusal(field: &str, problem: impl ToString) -> Error {
    let problem = problem.to_string();
    let cause = problem.lines().next().unwrap_or_default();
    let cause = cause.rsplit("failed to compile JSON schema: ").next().unwrap_or(cause);
    errors::request(field.into(), format!("the schema cannot be enforced: {cause:.300}"))
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Active,
    /// The text that started it did not fit.
    GivenUp,
}

/// Where one reply is in its grammar.
pub struct Guide {
    matcher: Matcher,
    state: State,
    field: &'static str,
    markers: Arc<HashMap<u32, String>>,
}

impl Guide {
    /// For another reply, with limits of its own.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), markers: self.markers.clone(), ..*self }
    }

    /// The text of a token that decoding leaves out, but the grammar knows.
    pub fn marker(&self, token: u32) -> Option<&str> {
        self.markers.get(&token).map(String::as_str)
    }

    /// The tokens that may come next, unless all may.
    pub fn mask(&mut self) -> Result<Option<SimpleVob>> {
        let mask = (self.state == State::Active).then(|| self.matcher.compute_mask_or_eos());
        mask.transpose().map_err(|error| refusal(self.field, error))
    }

    /// Returns whether nothing can follow the token.
    pub fn consume(&mut self, token: u32) -> Result<bool> {
        if self.state != State::Active {
            return Ok(false);
        }
        self.matcher.consume_token(token).map_err(|error| refusal(self.field, error))?;
        Ok(self.matcher.is_stopped())
    }

    /// If it waits, applies the grammar from the start of `text`, which the model has just written.
    pub fn start_at(&mut self, text: &str) {
        if self.state == State::Waiting
            && let Ok(tokens) = self.matcher.tok_env()
        {
            let fits = self.matcher.consume_tokens(&tokens.tokenize(text)).is_ok();
            self.state = if fits { State::Active } else { State::GivenUp };
        }
    }
}
