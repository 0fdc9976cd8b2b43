//! A model's `config.json`. A key that would change what Transformers computes is used or refused.
//! The others are ignored, as they are there; `auto_map` is one, since no code of a model's is run.

use std::io;
use std::path::Path;
use std::sync::Arc;

use hetr_io::refuse;
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use serde_json::{Value, json};

use super::family::Family;
use super::gpt2::Gpt2;
use super::keys::Keys;
use super::llama::Llama;

pub struct Config {
    pub model_type: String,
    pub family: Arc<dyn Family>,
    pub tokenizer_class: Option<String>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut keys = Keys::read(path)?;
        at(path, |_| Self::of(&mut keys))
    }

    fn of(keys: &mut Keys) -> io::Result<Self> {
        let Some(model_type) = keys.take::<String>("model_type")? else {
            return refuse("model_type is missing");
        };
        let family: Arc<dyn Family> = match &*model_type {
            "gpt2" => Arc::new(Gpt2::new(keys)?),
            "llama" => Arc::new(Llama::new(keys)?),
            other => {
                return refuse(format!(
                    "the architecture {other:?} is not supported, only \"gpt2\" and \"llama\""
                ));
            }
        };
        // `model_type` says what the model is. These names only show what it was trained for.
        let classes: Vec<String> = keys.take("architectures")?.unwrap_or_default();
        if !classes.is_empty() && classes.iter().all(|class| is_for_another_task(class)) {
            return refuse(format!(
                "architectures = {classes:?} is not a model that continues text"
            ));
        }
        let has_window = keys.take("use_sliding_window")?.unwrap_or(true);
        let window = keys.take::<usize>("sliding_window")?;
        if has_window && window.is_some_and(|window| window < family.max_context()) {
            return refuse("sliding_window is not supported unless it spans the whole context");
        }
        for key in [
            "quantization_config",
            "attention_chunk_size",
            "per_layer_config",
            "transformers_weights",
        ] {
            keys.only(key, Value::Null)?;
        }
        keys.only("is_causal", json!(true))?;
        keys.only("is_encoder_decoder", json!(false))?;
        keys.only("pruned_heads", json!({}))?;
        Ok(Self { model_type, family, tokenizer_class: keys.take("tokenizer_class")? })
    }
}

/// As `LlamaForSequenceClassification` is.
fn is_for_another_task(class: &str) -> bool {
    class.rsplit_once("For").is_some_and(|(_, task)| {
        task.starts_with(char::is_uppercase) && !task.to_lowercase().starts_with("causallm")
    })
}
