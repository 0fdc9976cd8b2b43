//! A model's `config.json`. A key that would change what Transformers computes is used or refused.
//! The others are ignored, as they are there; `auto_map` is one, since no code of a model's is run.

use std::io;
use std::path::Path;

use hetr_io::refuse;
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use serde_json::{Map, Value, json};

use super::description::Description;
use super::family::{Family, OPTIONS, Style};
use super::keys::Keys;

pub struct Config {
    pub description: Description,
    pub tokenizer_class: Option<String>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let keys = Keys::read(path)?;
        at(path, |_| Self::of(keys))
    }

    fn of(mut keys: Keys) -> io::Result<Self> {
        let Some(mut model_type) = keys.take::<String>("model_type")? else {
            return refuse("model_type is missing");
        };
        let tokenizer_class = keys.take("tokenizer_class")?;
        keys.only("quantization_config", Value::Null)?;
        // `model_type` says what the model is. These names only show what it was trained for.
        let classes: Vec<String> = keys.take("architectures")?.unwrap_or_default();
        // The larger Gemma 3 can see too, and their decoder is a part of them.
        if model_type == "gemma3" {
            keys = Keys::of(keys.take("text_config")?.unwrap_or_default());
            model_type = "gemma3_text".into();
        }
        let family = Family::find(&model_type, |family| Some(family.model_type))?;
        if !classes.is_empty() && classes.iter().all(|class| is_for_another_task(class)) {
            return refuse(format!(
                "architectures = {classes:?} is not a model that continues text"
            ));
        }
        for key in ["attention_chunk_size", "per_layer_config", "transformers_weights"] {
            keys.only(key, Value::Null)?;
        }
        keys.only("is_causal", json!(true))?;
        keys.only("is_encoder_decoder", json!(false))?;
        keys.only("use_bidirectional_attention", json!(false))?;
        keys.only("pruned_heads", json!({}))?;
        Ok(Self { description: describe(family, keys)?, tokenizer_class })
    }
}

/// Brings the keys of a family into the form that all share.
fn describe(family: &'static Family, mut keys: Keys) -> io::Result<Description> {
    family.spellings.iter().for_each(|&(key, spelling)| keys.spell(key, spelling.into()));
    let own: &[_] = match family.style {
        Style::Llama => &[],
        Style::Gemma => &[("hidden_act", "hidden_activation")],
        Style::Gpt2 => {
            keys.only("scale_attn_weights", json!(true))?;
            keys.only("scale_attn_by_inverse_layer_idx", json!(false))?;
            keys.only("add_cross_attention", json!(false))?;
            &[
                ("hidden_act", "activation_function"),
                ("intermediate_size", "n_inner"),
                ("rms_norm_eps", "layer_norm_epsilon"),
            ]
        }
    };
    for &(key, spelling) in own {
        keys.remove(key);
        keys.spell(key, spelling.into());
    }
    let defaults: Map<_, _> = serde_json::from_str(family.defaults)?;
    let lacks = |key: &&str| !defaults.contains_key(*key);
    OPTIONS.into_iter().filter(lacks).for_each(|key| _ = keys.remove(key));
    let (has_window, is_partial) = (!lacks(&"sliding_window"), !lacks(&"partial_rotary_factor"));
    defaults.into_iter().for_each(|(key, value)| keys.default_to(&key, value));

    let description = Description::of(family, &mut keys)?;
    if !has_window && description.layers.iter().any(|layer| layer.window.is_some()) {
        return refuse("sliding_window is not supported unless it spans the whole context");
    }
    match description.rotaries.iter().find(|rotary| 2 * rotary.pairs() < description.head_dim) {
        Some(rotary) if !is_partial => refuse(format!(
            "partial_rotary_factor = {} is not supported, only 1",
            2.0 * rotary.pairs() as f64 / description.head_dim as f64
        )),
        _ => Ok(description),
    }
}

/// As `LlamaForSequenceClassification` is.
fn is_for_another_task(class: &str) -> bool {
    class.rsplit_once("For").is_some_and(|(_, task)| {
        task.starts_with(char::is_uppercase)
            && !["causallm", "conditionalgeneration"]
                .iter()
                .any(|own| task.to_lowercase().starts_with(own))
    })
}
