//! A model in a GGUF file, read as llama.cpp reads it.

mod config;
mod merge;
mod vocabulary;
mod words;

use std::io;
use std::path::Path;

use hetr_io::gguf::Model;
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use hetr_train::internal::WeightsExt;
use hetr_train::nn::Weights;
use serde_json::{Map, Value};

pub use self::vocabulary::Vocabulary;
use super::Contents;
use super::chat::ChatTemplate;
use super::generation_config::GenerationConfig;
use super::keys::Keys;
use super::text::Tokenizer;

pub fn open(path: &Path) -> Result<Contents> {
    let model = Model::open(path)?;
    let mut weights = Weights::of_gguf(&model)?;
    at(path, |_| {
        let description = config::describe(&model.metadata, &mut weights)?;
        let mut keys = Keys::of(model.metadata.values.clone());
        let (source, settings) = (keys.take("tokenizer.chat_template")?, sampling(&mut keys)?);
        let for_tools = keys.take("tokenizer.chat_template.tool_use")?;
        let vocabulary = Vocabulary::new(model.metadata, keys)?;
        let template = |source| {
            ChatTemplate::new(path.into(), Ok(source), for_tools, vocabulary.named.clone())
        };
        let (start, ends) = (vocabulary.start, vocabulary.ends.clone());
        Ok(Contents {
            description,
            weights,
            chat_template: source.and_then(template),
            generation: GenerationConfig::new(path.into(), start, ends, settings),
            tokenizer: Tokenizer::of_gguf(path, vocabulary),
        })
    })
}

/// How its makers would have it generate, in the keys of `generation_config.json`.
fn sampling(keys: &mut Keys) -> io::Result<Keys> {
    let mut settings = Map::new();
    for (key, own) in [
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
        ("mirostat", "mirostat"),
        ("xtc_probability", "xtc_probability"),
    ] {
        let value: Option<Value> = keys.take(&format!("general.sampling.{own}"))?;
        settings.extend(value.map(|value| (key.into(), value)));
    }
    settings.insert("do_sample".into(), settings.contains_key("temperature").into());
    Ok(Keys::of(settings))
}
