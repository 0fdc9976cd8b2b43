//! What the `hetr` command and the Python package need, and users must not see.

use std::path::Path;

use hetr_runtime::Result;

pub use crate::openai::{Endpoint, Exchange};
use crate::pages::PAGE;
use crate::{LanguageModel, Sampling};

/// `model` with just enough room to continue prompts of these `lengths`, and the context that it
/// then has.
pub fn sized_for(
    model: LanguageModel,
    lengths: &[usize],
    sampling: &Sampling,
) -> Result<(LanguageModel, usize)> {
    let (decoding, most) = (model.decoding(sampling)?, model.max_context());
    let limits = lengths.iter().map(|&len| Ok(decoding.limit(len)?.max(len + 1).min(most)));
    let limits = limits.collect::<Result<Vec<_>>>()?;
    let context = limits.iter().copied().fold(0, usize::max);
    let pages = Some(limits.iter().map(|limit| limit.div_ceil(PAGE)).sum());
    let model = LanguageModel { pages, ..model.batch(lengths.len()).context(context) };
    lengths.iter().try_for_each(|&len| model.check_prompt(len))?;
    Ok((model, context))
}

/// What the API calls the model that was opened by this name. Clients need not know any folders.
pub fn name_of(model: &Path) -> String {
    let whole = std::path::absolute(model).ok().filter(|path| path.exists());
    let name = whole.as_deref().and_then(Path::file_name).unwrap_or(model.as_os_str());
    name.to_string_lossy().trim_end_matches(".gguf").into()
}

/// Reads a reply in each format, both whole and a character at a time, which must agree.
#[cfg(feature = "fuzzing")]
pub fn has_tool_call(reply: &str) -> bool {
    use crate::tools::{CallReader, Format, Tool};

    let parameters = serde_json::json!({ "properties": { "city": { "type": "string" } } });
    let tools = std::sync::Arc::from([Tool { name: "f".into(), parameters, is_strict: false }]);
    let has_call = |format: &Format| {
        let mut reader = CallReader::new(*format, std::sync::Arc::clone(&tools));
        let (text, calls) = reader.clone().read(reply, true);
        let pieces = reply.chars().map(|c| reader.read(&c.to_string(), false).0);
        let (streamed, (rest, last)) = (String::from_iter(pieces), reader.read("", true));
        assert_eq!((streamed + &rest, last.len()), (text, calls.len()));
        !calls.is_empty()
    };
    let listed = Format::Listed(&["[TOOL_CALLS]"]);
    [Format::Tagged, Format::Xml, listed, Format::Named, Format::Bare]
        .map(|own| has_call(&own))
        .contains(&true)
}
