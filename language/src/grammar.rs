//! Keeping a reply within a grammar, by ruling out tokens. `llguidance` does the parsing.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use hetr_runtime::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::LanguageModel;
use super::schema::unenforceable;

/// The compiler recurses through a schema. This has room for the deepest that is allowed.
const STACK_BYTES: usize = 256 << 20;
/// What the parser may have open at once. An optional property takes four.
const MAX_ITEMS: usize = 20_000;
/// A model may never end a number, so after this many digits it has to.
const MAX_DIGITS: usize = 32;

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
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        (limits.max_items_in_row, limits.step_max_items) = (MAX_ITEMS, 25 * MAX_ITEMS);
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
        Ok(Guide {
            matcher,
            state,
            field,
            digits: 0,
            tokens: self.factory.tok_env().clone(),
            markers: self.markers.clone(),
        })
    }
}

/// Without the lines that quote the grammar, since the user did not write that.
fn refusal(field: &str, problem: impl ToString) -> Error {
    let problem = problem
        .to_string()
        .replace("NoExtensionBias", "nothing fits it")
        .replace("<non-verbose/>", "");
    let cause = problem.rsplit("failed to compile JSON schema: ").next().unwrap_or_default();
    let is_quote = |line: &&str| {
        line.trim_start().trim_start_matches(char::is_numeric).trim_start().starts_with(['|', '^'])
    };
    let lines = cause.lines().filter(|line| !is_quote(line)).map(str::trim);
    unenforceable(field, format!("{:.300}", Vec::from_iter(lines).join(" ")))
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
    /// How many the text ends with.
    digits: usize,
    tokens: TokEnv,
    markers: Arc<HashMap<u32, String>>,
}

impl Guide {
    /// For another reply, with limits of its own.
    pub fn fork(&self) -> Self {
        let (tokens, markers) = (self.tokens.clone(), self.markers.clone());
        Self { matcher: self.matcher.deep_clone(), tokens, markers, ..*self }
    }

    /// The text of a token that decoding leaves out, but the grammar knows.
    pub fn marker(&self, token: u32) -> Option<&str> {
        self.markers.get(&token).map(String::as_str)
    }

    pub fn is_active(&self) -> bool {
        self.state == State::Active
    }

    /// The tokens that may come next, unless all may.
    pub fn mask(&mut self) -> Result<Option<SimpleVob>> {
        if !self.is_active() {
            return Ok(None);
        }
        let mask =
            self.matcher.compute_mask_or_eos().map_err(|error| refusal(self.field, error))?;
        let trie = self.tokens.tok_trie();
        // Where a letter may follow, the digits are in a string.
        if self.digits < MAX_DIGITS || trie.token_id(b"x").is_some_and(|x| mask.is_allowed(x)) {
            return Ok(Some(mask));
        }
        let mut others = mask.clone();
        let is_digit = |&token: &u32| trie.token(token).first().is_some_and(u8::is_ascii_digit);
        mask.iter().filter(is_digit).for_each(|token| others.disallow_token(token));
        Ok(Some(if others.num_set() > 0 { others } else { mask }))
    }

    /// Returns whether nothing can follow the token.
    pub fn consume(&mut self, token: u32) -> Result<bool> {
        if !self.is_active() {
            return Ok(false);
        }
        self.matcher.consume_token(token).map_err(|error| refusal(self.field, error))?;
        let count = |digits, byte: &u8| if byte.is_ascii_digit() { digits + 1 } else { 0 };
        self.digits = self.tokens.tok_trie().token(token).iter().fold(self.digits, count);
        Ok(self.matcher.is_stopped())
    }

    /// If it waits, applies the grammar from the start of `text`, which the model has just written.
    pub fn start_at(&mut self, text: &str) {
        if self.state == State::Waiting {
            let fits = self.matcher.consume_tokens(&self.tokens.tokenize(text)).is_ok();
            self.state = if fits { State::Active } else { State::GivenUp };
        }
    }
}
