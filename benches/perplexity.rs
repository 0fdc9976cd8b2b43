//! Prints a model's perplexity on the start of the Apache licence: as stored, and with int8.

use hetr::Transformer;
use hetr::language::LanguageModel;
use hetr::nn::Quantize;

/// Under a thousand tokens.
const WORDS: usize = 700;

fn main() -> hetr::Result<()> {
    let name = std::env::args().nth(1).filter(|argument| argument != "--bench");
    let model = LanguageModel::open(name.unwrap_or("openai-community/gpt2".into()))?;
    let text =
        Vec::from_iter(include_str!("../LICENSE-APACHE").split_whitespace().take(WORDS)).join(" ");
    let perplexity = |model: LanguageModel| model.start(Transformer::builder())?.perplexity(&text);
    let (stored, int8) = (perplexity(model.clone())?, perplexity(model.quantize(Quantize::Int8))?);
    println!(r#"{{"stored": {stored}, "int8": {int8}}}"#);
    Ok(())
}
