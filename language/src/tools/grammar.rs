//! The grammar of calls, in Lark's syntax.

use hetr_runtime::Result;
use serde_json::json;

use super::{ARGS, CALL_ID, CALLS, CLOSE, Format, OPEN, PYTHON, TYPED, Tool, quoted, xml};
use crate::schema::{SPACE, json_rule};

/// Whose arguments must fit their schema. Those of others are any object.
#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    OfAll,
    OfStrict,
}

/// The rule `calls`, for calls of these tools.
pub fn call_rules(
    format: Format,
    tools: &[&Tool],
    enforced: Arguments,
    are_many: bool,
) -> Result<String> {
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
            (Format::Xml, Some(schema)) => xml::parameters(schema, tool.is_strict, &mut rules)?,
            (Format::Xml, None) => xml::ANY_PARAMETERS.into(),
            (_, Some(schema)) => json_rule(schema, tool.is_strict),
            (_, None) => json_rule(&json!({ "type": "object" }), true),
        };
        rules.extend([format!("call_{at}: {call}"), format!("arguments_{at}: {arguments}")]);
    }
    rules.push(xml::TEXT_RULE.into());
    Ok(rules.join("\n"))
}
