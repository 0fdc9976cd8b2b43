//! Tool calls, in the formats that the families write them in.

mod grammar;
mod parse;
mod xml;

use std::sync::Arc;

use serde_json::Value;

pub use self::grammar::{Arguments, call_rules};
use super::reply::ToolCall;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Qwen, Granite 4 and Hermes: `<tool_call>{"name": N, "arguments": A}</tool_call>`.
    Tagged,
    /// Qwen3-Coder: `<tool_call><function=N><parameter=K>V</parameter></function></tool_call>`.
    Xml,
    /// Mistral and Granite 3: one of these markers, then `[{"name": N, "arguments": A}]`.
    Listed(&'static [&'static str]),
    /// Later Mistral: `[TOOL_CALLS]N[ARGS]A`, with or without `[CALL_ID]I` after the name.
    Named,
    /// Llama 3: a whole reply of `{"name": N, "parameters": A}`.
    Bare,
}

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const CALLS: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";
const GRANITE: &str = "<|tool_call|>";
const PYTHON: &str = "<|python_tag|>";
const TYPED: &str = "{\"type\": \"function\"";

impl Format {
    /// The one that a chat template asks for, or writes earlier calls in.
    pub fn of_template(source: &str) -> Option<Self> {
        let formats = [
            ("<parameter=", Self::Xml),
            (ARGS, Self::Named),
            (CALLS, Self::Listed(&[CALLS])),
            // Granite 3.1 mostly spells the marker out, and so without the bars.
            (GRANITE, Self::Listed(&[GRANITE, OPEN])),
            (OPEN, Self::Tagged),
            ("\"parameters\": ", Self::Bare),
        ];
        let found = formats.into_iter().find(|(sign, _)| source.contains(sign));
        found.map(|(_, format)| format).filter(|_| source.contains("tools"))
    }

    /// The texts in it that may be special tokens.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Xml => &[OPEN, CLOSE],
            Self::Listed(markers) => markers,
            Self::Named => &[CALLS, CALL_ID, ARGS],
            Self::Bare => &[PYTHON],
        }
    }

    /// The texts with which a call may start.
    fn openings(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Xml | Self::Named => &self.markers()[..1],
            Self::Listed(markers) => markers,
            Self::Bare => &[PYTHON, "{\"name\"", TYPED],
        }
    }
}

/// A function that a request offers.
#[derive(Debug)]
pub struct Tool {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    pub is_strict: bool,
}

/// As a literal of a grammar.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Tells the text of a reply from its calls, as it comes.
#[derive(Clone)]
pub struct CallReader {
    format: Format,
    tools: Arc<[Tool]>,
    /// What is, or may become, a call, with the white space before it.
    held: String,
    /// Where in that the first call starts.
    start: Option<usize>,
    has_text: bool,
}

impl CallReader {
    pub fn new(format: Format, tools: Arc<[Tool]>) -> Self {
        Self { format, tools, held: String::new(), start: None, has_text: false }
    }

    /// The text since a call began.
    pub fn begun(&self) -> Option<&str> {
        Some(&self.held[self.start?..])
    }

    /// Takes more of the reply, and returns what is certain to be text. The calls come when it
    /// `is_whole`, and if they are cut short or malformed they are text too.
    pub fn read(&mut self, new: &str, is_whole: bool) -> (String, Vec<ToolCall>) {
        self.held += new;
        let mut end = 0;
        if self.start.is_none() {
            let first = self.held.len() - self.held.trim_start().len();
            let may_start =
                |&at: &usize| self.format != Format::Bare || !self.has_text && at == first;
            let places = self.held.char_indices().map(|(at, _)| at).filter(may_start);
            let any = |test: fn(&str, &str) -> bool| {
                let openings = self.format.openings();
                places.clone().find(|&at| openings.iter().any(|own| test(&self.held[at..], own)))
            };
            let (start, partial) =
                (any(|rest, own| rest.starts_with(own)), any(|rest, own| own.starts_with(rest)));
            end = self.held[..start.or(partial).unwrap_or(self.held.len())].trim_end().len();
            self.start = start.map(|start| start - end);
        }
        let mut text = String::from_iter(self.held.drain(..end));
        self.has_text |= !text.is_empty();
        if !is_whole {
            return (text, Vec::new());
        }
        let calls = self.begun().and_then(|calls| parse::calls(self.format, &self.tools, calls));
        if calls.is_none() {
            text += &self.held;
        }
        (text, calls.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Reads a reply one character at a time.
    fn read(format: Format, reply: &str) -> (String, Vec<Value>) {
        let parameters = json!({ "properties": { "city": { "type": "string" } } });
        let tool = Tool { name: "f".into(), parameters, is_strict: false };
        let mut reader = CallReader::new(format, [tool].into());
        let start =
            String::from_iter(reply.chars().map(|new| reader.read(&new.to_string(), false).0));
        let (rest, calls) = reader.read("", true);
        (start + &rest, calls.into_iter().map(|call| call.arguments).collect())
    }

    #[test]
    fn calls_are_told_from_text_and_no_text_is_lost() {
        let call =
            r#"<tool_call> {"name": "f", "arguments": {"city": "</tool_call>"}} </tool_call>"#;
        let arguments = json!({ "city": "</tool_call>" });
        let two = format!("é <tool\n\n{call}\n{call}");
        assert_eq!(read(Format::Tagged, &two), ("é <tool".into(), vec![arguments; 2]));
        let xml = "<tool_call>\n<function=f>\n<parameter=city>\n 12\n</parameter>\n<parameter=n>\n12\n\
                   </parameter>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>";
        assert_eq!(read(Format::Xml, xml).1, [json!({ "city": " 12", "n": 12, "on": true })]);
        for (format, text) in [
            (Format::Tagged, &call[..40]),
            (Format::Tagged, &call.replace("\"f\"", "\"g\"")),
            (Format::Tagged, " a <tool_ \n"),
            (Format::Bare, r#"So {"name": "f", "parameters": {}}"#),
            (Format::Bare, r#" {"name": "Ada", "age": 36}"#),
        ] {
            assert_eq!(read(format, text), (text.into(), vec![]));
        }
    }
}
