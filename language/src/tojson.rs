//! The `tojson` filter of chat templates, which is Python's `json.dumps` and not Jinja's filter.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
}

pub fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let is_set = |key| Ok::<_, Error>(options.get::<Option<bool>>(key)?.unwrap_or(false));
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| refusal("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = is_set("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    let style = Style { ensure_ascii, sort_keys: is_set("sort_keys")?, indent, separators };
    options.assert_all_used()?;
    style.write(value, 0)
}

fn refusal(cause: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(refusal("the value for tojson is nested too deeply"));
        }
        let items = || value.try_iter().map(Vec::from_iter);
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => value.to_string(),
            ValueKind::String => self.quote(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = items()?.into_iter().map(|item| self.write(&item, depth + 1));
                self.enclose(['[', ']'], items.collect::<Result<_, _>>()?, depth)
            }
            ValueKind::Map => {
                let mut keys = items()?;
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key
                        .as_str()
                        .map_or_else(|| self.write(key, depth + 1), |name| Ok(name.into()))?;
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{}{item}", self.quote(&name), self.separators[1]))
                };
                self.enclose(
                    ['{', '}'],
                    keys.iter().map(entry).collect::<Result<_, Error>>()?,
                    depth,
                )
            }
            _ => return Err(refusal("the value for tojson is undefined, or has no form in JSON")),
        })
    }

    fn enclose(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line =
            |depth| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let (inner, outer) = (line(depth + 1), line(depth));
        format!(
            "{open}{inner}{}{outer}{close}",
            items.join(&format!("{}{inner}", self.separators[0]))
        )
    }

    fn quote(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).into(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
