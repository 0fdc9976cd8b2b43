//! The grammar of calls, in Lark's syntax.

use serde_json::{Value, json};

use super::{ARGS, CALL_ID, CALLS, CLOSE, Format, OPEN, PYTHON, TYPED, Tool, is_plain_text};
use crate::grammar::{SPACE, json_rule};

/// Whose arguments must fit their schema. Those of others are any object.
#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    OfAll,
    OfStrict,
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// The rule `calls`, for calls of these tools.
pub fn call_rules(format: Format, tools: &[&Tool], enforced: Arguments, are_many: bool) -> String {
    let repeated = |gap: &str, rule: &str| match are_many {
        true => format!("{rule} ({gap} {rule})*"),
        false => rule.into(),
    };
    let [open, close, calls, python] = [OPEN, CLOSE, CALLS, PYTHON].map(quoted);
    let all = match format {
        Format::Tagged | Format::Xml => repeated("WS?", &format!("{open} WS? call WS? {close}")),
        Format::Listed(markers) => {
            let markers = Vec::from_iter(markers.iter().map(|marker| quoted(marker))).join(" | ");
            format!(r#"({markers}) WS? "[" WS? {} WS? "]""#, repeated(r#""," WS?"#, "call"))
        }
        Format::Named => repeated("", &format!("{calls} call")),
        Format::Bare => format!("{python}? call"),
    };
    let names = Vec::from_iter((0..tools.len()).map(|at| format!("call_{at}"))).join(" | ");
    let mut rules =
        vec![format!("calls: {all}"), format!("call: {names}"), format!("WS: /{SPACE}/")];
    for (at, tool) in tools.iter().enumerate() {
        let is_enforced = tool.is_strict || enforced == Arguments::OfAll;
        let (name, schema) = (quoted(&tool.name), is_enforced.then_some(&tool.parameters));
        let field = |key: &str, value: &str| format!(r#"{} ":" WS? {value}"#, quoted(&quoted(key)));
        let object = |start: &str, key: &str| {
            let (name, arguments) =
                (field("name", &quoted(&name)), field(key, &format!("arguments_{at}")));
            format!(r#"{start} {name} "," WS? {arguments} WS? "}}""#)
        };
        let call = match format {
            Format::Tagged | Format::Listed(_) => object(r#""{" WS?"#, "arguments"),
            // Its start is all that tells it from text.
            Format::Bare => object(&format!(r#"("{{" | {} "," WS?)"#, quoted(TYPED)), "parameters"),
            Format::Named => {
                format!(
                    "{name} ({} /[a-zA-Z0-9]{{9}}/)? {} arguments_{at}",
                    quoted(CALL_ID),
                    quoted(ARGS)
                )
            }
            Format::Xml => format!(r#""<function=" {name} ">\n" arguments_{at} "</function>""#),
        };
        let arguments = match (format, schema) {
            (Format::Xml, Some(schema)) => xml_parameters(schema, tool.is_strict, &mut rules),
            (Format::Xml, None) => r#"("<parameter=" /[^<>\n]+/ ">\n" text)*"#.into(),
            (_, Some(schema)) => json_rule(schema, tool.is_strict),
            (_, None) => json_rule(&json!({ "type": "object" }), true),
        };
        rules.extend([format!("call_{at}: {call}"), format!("arguments_{at}: {arguments}")]);
    }
    rules.push(r"text[lazy]: /(.|\n)*<\/parameter>\n/".into());
    rules.join("\n")
}

/// The properties of `schema` in order. It adds the `rules` that they need.
fn xml_parameters(schema: &Value, is_strict: bool, rules: &mut Vec<String>) -> String {
    let mut parts = vec![r#""""#.to_owned()];
    for (key, own) in schema["properties"].as_object().into_iter().flatten() {
        let value = match own["enum"].as_array() {
            None if is_plain_text(own) => "text".into(),
            Some(texts) if is_plain_text(own) => {
                let texts = Vec::from_iter(texts.iter().filter_map(Value::as_str).map(quoted));
                format!(r#"({}) "\n</parameter>\n""#, texts.join(" | "))
            }
            _ => {
                // References start from the root.
                let shared = ["$defs", "definitions"].into_iter();
                let shared = shared.filter_map(|key| Some((key, schema.get(key)?.clone())));
                let whole = shared.chain([("allOf", json!([own]))]).collect();
                rules.push(format!("value_{}: {}", rules.len(), json_rule(&whole, is_strict)));
                format!(r#"value_{} "\n</parameter>\n""#, rules.len() - 1)
            }
        };
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(key)));
        let start = quoted(&format!("<parameter={key}>\n"));
        parts.push(format!("({start} {value}){}", if is_required { "" } else { "?" }));
    }
    parts.join(" ")
}
