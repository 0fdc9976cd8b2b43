//! JSON schemas, as rules of a grammar.

use std::collections::HashSet;

use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use serde_json::{Value, json};

/// What may stand between the parts of JSON. A model that is given no limit may never stop.
pub const SPACE: &str = r"\x20|\x0A[\x20\x09]{0,20}";
/// How far a compiler may have to recurse, through a schema and its references.
const MAX_DEPTH: usize = 4096;
/// Those that are enforced. Any other only describes a string, as the standard has it.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

/// For a schema from this `field` of a request.
pub fn unenforceable(field: &str, cause: impl std::fmt::Display) -> Error {
    errors::request(field.into(), format!("the schema cannot be enforced: {cause}"))
}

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
    let cause = format!(
        "its depth of {depth} times one more than its {count} references is over the limit of {MAX_DEPTH}"
    );
    Err(unenforceable(field, cause))
}

fn drop_other_formats(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(drop_other_formats),
        Value::Object(keys) => keys.retain(|key, value| {
            if key != "const" && key != "enum" {
                drop_other_formats(value);
            }
            key != "format" || value.as_str().is_none_or(|name| FORMATS.contains(&name))
        }),
        _ => {}
    }
}

/// The rule for JSON that fits `schema`, an object. A keyword that cannot be enforced is refused if
/// it `is_strict`, and otherwise passed over.
pub fn json_rule(schema: &Value, is_strict: bool) -> String {
    let mut schema = schema.clone();
    drop_other_formats(&mut schema);
    schema["x-guidance"] =
        json!({ "whitespace_pattern": SPACE, "lenient": !is_strict, "coerce_one_of": !is_strict });
    format!("%json {schema}")
}
