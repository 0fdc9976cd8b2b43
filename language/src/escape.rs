//! Keeping the special tokens that are typed in a message from being read as such.
//!
//! Before the template is rendered, each gets a mark after its first character. The tokenizer takes
//! the marks out when it has found the template's own special tokens.

use std::borrow::Cow;
use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use hetr_runtime::{Error, Result};
use serde_json::Value;

use super::text::Tokenizer;

/// A noncharacter, with which each escape starts.
pub const MARK: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const TYPED_MARK: &str = "\u{fdd0}\u{fdd2}";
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

    fn text(&self, text: &str) -> String {
        let text = text.replace(MARK, TYPED_MARK);
        let starts =
            BTreeSet::from_iter(self.0.find_overlapping_iter(&text).map(|found| found.start()));
        let mut escaped = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            escaped.push(letter);
            escaped.extend(starts.contains(&at).then_some(BREAK));
        }
        escaped
    }

    /// With every text and key in it escaped.
    pub fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(all) => {
                all.iter().map(|(key, item)| (self.text(key), self.value(item))).collect()
            }
            other => other.clone(),
        }
    }
}
