//! Keeping the special tokens that are typed in a message from being read as such.
//!
//! Before the template is rendered, each gets a mark after its first character. The tokenizer takes
//! the marks out when it has found the template's own special tokens.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use hetr_runtime::{Error, Result};
use serde_json::Value;

use super::text::Tokenizer;

/// A noncharacter, with which each escape starts.
pub const MARK: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const TYPED_MARK: &str = "\u{fdd0}\u{fdd2}";
/// Special tokens have these around their names.
const BRACKETS: [char; 6] = ['<', '>', '[', ']', '|', '｜'];
/// What each stands for, in the order in which to replace them.
pub const ESCAPES: [(&str, &str); 2] = [(BREAK, ""), (TYPED_MARK, MARK)];

pub fn unescape(text: &str) -> Cow<'_, str> {
    match text.contains(MARK) {
        true => {
            ESCAPES.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)).into()
        }
        false => text.into(),
    }
}

pub struct Escaper(AhoCorasick);

impl Escaper {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let special = tokenizer.special_tokens().into_iter().map(|(_, text)| text);
        AhoCorasick::new(special.filter(|text| !text.is_empty())).map(Self).map_err(Error::data)
    }

    /// What `render` makes of values that it passes through the function that it is given.
    ///
    /// A template may also put a special token together from a message's parts. That shows when
    /// marking every bracket leaves fewer of them, and then that rendering counts.
    pub fn render(
        &self,
        render: impl Fn(&dyn Fn(&Value) -> Value) -> Result<String, String>,
    ) -> Result<String, String> {
        let has_brackets = Cell::new(false);
        let usual = render(&|value| {
            escaped(value, &|text| {
                has_brackets.set(has_brackets.get() || text.contains(BRACKETS));
                let starts = self.0.find_overlapping_iter(text).map(|found| found.start());
                let starts = BTreeSet::from_iter(starts);
                marked(text, |at, _| starts.contains(&at))
            })
        })?;
        if !has_brackets.get() {
            return Ok(usual);
        }
        let all = |text: &str| marked(text, |_, letter| BRACKETS.contains(&letter));
        let wary = render(&|value| escaped(value, &all))?;
        let count = |text: &String| self.0.find_overlapping_iter(text).count();
        Ok(if count(&wary) < count(&usual) { wary } else { usual })
    }
}

/// With a mark after each character that `is_marked`, by its place or itself.
fn marked(text: &str, is_marked: impl Fn(usize, char) -> bool) -> String {
    let mut all = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        all.push(letter);
        all.extend(is_marked(at, letter).then_some(BREAK));
    }
    all
}

/// With every text and key in it marked.
fn escaped(value: &Value, mark: &dyn Fn(&str) -> String) -> Value {
    let escape = |text: &String| mark(&text.replace(MARK, TYPED_MARK));
    match value {
        Value::String(text) => escape(text).into(),
        Value::Array(items) => items.iter().map(|item| escaped(item, mark)).collect(),
        Value::Object(all) => {
            all.iter().map(|(key, item)| (escape(key), escaped(item, mark))).collect()
        }
        other => other.clone(),
    }
}
