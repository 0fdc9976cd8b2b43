//! What the `hetr` command needs, and users must not see.

use hetr_runtime::Result;

use crate::{LanguageModel, Sampling};

/// `model` with just enough room to continue prompts of these `lengths`, and the context that it
/// then has.
pub fn sized_for(
    model: LanguageModel,
    lengths: &[usize],
    sampling: &Sampling,
) -> Result<(LanguageModel, usize)> {
    let longest = lengths.iter().copied().fold(0, usize::max);
    let limit = model.decoding(sampling)?.limit(longest)?;
    let context = limit.max(longest + 1).min(model.max_context());
    let model = model.batch(lengths.len()).context(context);
    model.check_prompt(longest)?;
    Ok((model, context))
}
