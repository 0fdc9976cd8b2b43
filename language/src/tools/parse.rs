//! Reading whole calls.

use hetr_comm::channel::random;
use serde_json::{Map, Value};

use super::{ARGS, CALL_ID, CALLS, CLOSE, Format, OPEN, PYTHON, Tool, xml};
use crate::reply::ToolCall;

/// The text that is still to be read. White space before a part is passed over.
struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn skip(&mut self, expected: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(expected)?;
        Some(())
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(end)?;
        Some(before)
    }

    fn json(&mut self) -> Option<Value> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next()?.ok()?;
        self.0 = &self.0[values.byte_offset()..];
        Some(value)
    }

    /// A name and its arguments in XML.
    fn function(&mut self, tools: &[Tool]) -> Option<(String, Value)> {
        self.skip("<function=")?;
        let (name, mut arguments) = (self.until(">")?, Map::new());
        let tool = tools.iter().find(|tool| tool.name == name)?;
        while self.skip("<parameter=").is_some() {
            let (key, text) = (self.until(">")?, self.until("</parameter>")?);
            let text = text.strip_prefix('\n').unwrap_or(text);
            let text = text.strip_suffix('\n').unwrap_or(text);
            arguments.insert(key.into(), xml::value(text, &tool.parameters, key));
        }
        self.skip("</function>").map(|()| (name.into(), arguments.into()))
    }
}

fn of_object(call: &Value) -> Option<(String, Value)> {
    let arguments = call.get("arguments").or(call.get("parameters"))?;
    Some((call["name"].as_str()?.into(), arguments.clone()))
}

/// The calls that `text` consists of, unless it has more, or one is not of a known tool.
pub fn calls(format: Format, tools: &[Tool], text: &str) -> Option<Vec<ToolCall>> {
    let (mut rest, mut calls) = (Rest(text), Vec::new());
    while !rest.0.trim().is_empty() {
        match format {
            Format::Tagged | Format::Xml => {
                rest.skip(OPEN)?;
                let is_xml = format == Format::Xml;
                calls.push(if is_xml { rest.function(tools) } else { of_object(&rest.json()?) }?);
                rest.skip(CLOSE);
            }
            Format::Listed(markers) => {
                markers.iter().find_map(|marker| rest.skip(marker))?;
                calls.extend(
                    rest.json()?.as_array()?.iter().map(of_object).collect::<Option<Vec<_>>>()?,
                );
            }
            Format::Named => {
                rest.skip(CALLS)?;
                let name = rest.until(ARGS)?.split(CALL_ID).next()?;
                calls.push((name.into(), rest.json()?));
            }
            Format::Bare => {
                rest.skip(PYTHON);
                calls.push(of_object(&rest.json()?)?);
            }
        }
    }
    let checked = |(name, arguments): (String, Value)| {
        let is_known = arguments.is_object() && tools.iter().any(|tool| tool.name == name);
        // Mistral's templates take back no other ids than nine letters or digits.
        let id = random::<9>().map(|byte| char::from(b'a' + byte % 26)).iter().collect();
        is_known.then_some(ToolCall { id, name, arguments })
    };
    calls.into_iter().map(checked).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
