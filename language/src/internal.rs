//! What the `hetr` command and the Python package need, and users must not see.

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

/// The batch of a server, unless it is told.
pub const SERVING_BATCH: usize = 16;
/// Its context and that of a chat, unless they are told or the model has less.
const SERVING_CONTEXT: usize = 8192;

/// `model` with a context for conversations, and a cache for two of them unless one is given.
pub fn sized_for_serving(
    model: LanguageModel,
    context: Option<usize>,
    cache: Option<usize>,
) -> LanguageModel {
    let context = context.unwrap_or(model.max_context().min(SERVING_CONTEXT));
    model.context(context).cache(cache.unwrap_or(context.saturating_mul(2)))
}
