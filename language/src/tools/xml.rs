//! Arguments in XML. A string stands there as it is, so only the schema tells it from other values.

use hetr_runtime::Result;
use serde_json::{Map, Value, json};

use super::quoted;
use crate::schema::{json_rule, unenforceable};

pub const TEXT_RULE: &str = r"text[lazy]: /(.|\n)*<\/parameter>\n/";
pub const ANY_PARAMETERS: &str = r#"("<parameter=" /[^<>\n]+/ ">\n" text)*"#;
/// The keywords for an object that are enforced, or say nothing of its values.
const OBJECT_KEYWORDS: [&str; 11] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "additionalProperties",
    "definitions",
    "description",
    "properties",
    "required",
    "title",
    "type",
];
/// Each property's rule has a copy of the definitions.
const MAX_COPIED_BYTES: usize = 4 << 20;

/// What `schema` refers to within `root`, or else itself.
fn resolved<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let pointer = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
    pointer.and_then(|pointer| root.pointer(pointer)).unwrap_or(schema)
}

fn is_plain_text(schema: &Value) -> bool {
    let limits = ["const", "format", "maxLength", "minLength", "pattern"];
    schema["type"] == "string" && limits.iter().all(|key| schema.get(key).is_none())
}

/// The rule for the properties of `root`, in order. It adds the `rules` that they need.
pub fn parameters(root: &Value, is_strict: bool, rules: &mut Vec<String>) -> Result<String> {
    let schema = resolved(root, root);
    let mut keys = [root, schema].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    let is_followed =
        |key: &str| key == "$ref" && schema.get(key).is_none() && root.get("properties").is_none();
    if let Some(key) =
        keys.find(|key| !OBJECT_KEYWORDS.contains(&key.as_str()) && !is_followed(key))
    {
        return Err(unenforceable(
            "tools",
            format!("this model's arguments are a plain list, with no {key:.100}"),
        ));
    }
    let shared = ["$defs", "definitions"].map(|key| Some((key, root.get(key)?.clone())));
    let shared = Value::from_iter(shared.into_iter().flatten());
    let properties = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
    if properties.len() * shared.to_string().len() > MAX_COPIED_BYTES {
        return Err(unenforceable("tools", "it has too many properties and definitions"));
    }
    let mut parts = vec![quoted("")];
    for (key, own) in properties {
        let value = match own["enum"].as_array() {
            None if is_plain_text(own) => "text".into(),
            Some(texts) if is_plain_text(own) => {
                let texts = Vec::from_iter(texts.iter().filter_map(Value::as_str).map(quoted));
                format!(r#"({}) "\n</parameter>\n""#, texts.join(" | "))
            }
            _ => {
                let mut whole = shared.clone();
                whole["allOf"] = json!([own]);
                rules.push(format!("value_{}: {}", rules.len(), json_rule(&whole, is_strict)));
                format!(r#"value_{} "\n</parameter>\n""#, rules.len() - 1)
            }
        };
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(key)));
        let start = quoted(&format!("<parameter={key}>\n"));
        parts.push(format!("({start} {value}){}", if is_required { "" } else { "?" }));
    }
    Ok(parts.join(" "))
}

/// The value that `text` stands for, as the property `key` of `root`.
pub fn value(text: &str, root: &Value, key: &str) -> Value {
    let schema = &resolved(root, root)["properties"][key];
    // The template writes these as Python does.
    let json = match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let cases = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    let types = Vec::from_iter(cases.chain([schema]).map(|case| &resolved(root, case)["type"]));
    let allows = |name: &str| {
        types
            .iter()
            .any(|&own| own == name || own.as_array().is_some_and(|all| all.contains(&json!(name))))
    };
    let fits = |value: &Value| match value {
        Value::Null => allows("null"),
        Value::Bool(_) => allows("boolean"),
        Value::Number(_) => allows("number") || allows("integer"),
        Value::String(_) => !is_plain_text(schema),
        Value::Array(_) => allows("array"),
        Value::Object(_) => allows("object"),
    };
    let value = serde_json::from_str(json).ok().filter(|value| fits(value) || !allows("string"));
    value.unwrap_or(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schema_decides_what_a_text_stands_for() {
        let optional = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] });
        let object =
            json!({ "properties": { "zip": optional, "n": { "type": ["integer", "string"] } } });
        let root = json!({ "$ref": "#/$defs/a", "$defs": { "a": object } });
        let values = [("zip", "12345"), ("zip", "None"), ("n", "7")]
            .map(|(key, text)| value(text, &root, key));
        assert_eq!(values, [json!("12345"), json!(null), json!(7)]);
        assert!(parameters(&root, true, &mut Vec::new()).unwrap().contains("<parameter=zip>"));
        assert!(parameters(&json!({ "anyOf": [object] }), true, &mut Vec::new()).is_err());
    }
}
