//! What the `hetr` command needs, and users must not see.

use hetr_runtime::Result;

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
