//! PEFT's LoRA adapters. They stay beside the weights, which may be quantised.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use hetr_io::refuse;
use hetr_runtime::internal::{at, errors};
use hetr_runtime::{Axis, Result, Tensor};
use hetr_train::internal::WeightsExt;
use hetr_train::nn::{Linear, Weights};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::description::Description;
use super::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use super::keys::Keys;
use super::tensors;

const DOWN: &str = ".lora_A.weight";

#[derive(Clone, Debug)]
pub struct Adapter {
    pub path: PathBuf,
    pub weights: Weights,
    /// The rank and the scale for each layer that it changes.
    layers: HashMap<String, (usize, f64)>,
    /// Tells its variables from those of other adapters.
    number: usize,
}

struct Settings {
    alpha: f64,
    /// For the layers whose names end in these patterns.
    alphas: Vec<(Regex, f64)>,
    is_rank_stabilised: bool,
}

impl Settings {
    fn of(mut keys: Keys) -> io::Result<Self> {
        keys.only("peft_type", json!("LORA"))?;
        keys.only("bias", json!("none"))?;
        for key in ["use_dora", "use_qalora", "lora_bias"] {
            keys.only(key, json!(false))?;
        }
        for key in ["layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora"] {
            keys.only(key, Value::Null)?;
        }
        // The other ways to start change the model's own weights too.
        if let Some(Value::String(start)) = keys.take("init_lora_weights")?
            && !["gaussian", "eva", "orthogonal"].contains(&&*start)
        {
            return refuse(format!("init_lora_weights = {start:?} is not supported"));
        }
        let patterns: IndexMap<String, f64> = keys.take("alpha_pattern")?.unwrap_or_default();
        let compile =
            |(pattern, alpha): (String, f64)| match Regex::new(&format!(r"^(.*\.)?({pattern})$")) {
                Ok(regex) => Ok((regex, alpha)),
                Err(error) => refuse(format!("alpha_pattern: {error}")),
            };
        Ok(Self {
            alpha: keys.take("lora_alpha")?.unwrap_or(8.0),
            alphas: patterns.into_iter().map(compile).collect::<io::Result<_>>()?,
            is_rank_stabilised: keys.flag("use_rslora")?,
        })
    }

    fn scale(&self, layer: &str, rank: usize) -> f64 {
        let own = self.alphas.iter().find(|(pattern, _)| pattern.is_match(layer).unwrap_or(false));
        let divisor = if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        own.map_or(self.alpha, |(_, alpha)| *alpha) / divisor
    }
}

impl Adapter {
    pub fn open(folder: &Path, model: &Description, number: usize) -> Result<Self> {
        let [config, path] = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|file| folder.join(file));
        let keys = Keys::read(&config)?;
        let settings = at(&config, |_| Settings::of(keys))?;
        let failed = |problem| errors::file(path.clone(), problem);
        let mut weights = tensors::arrange(Weights::open(&path)?, model).map_err(failed)?;
        let mut layers = HashMap::new();
        for name in weights.names() {
            let (Some(layer), Some((origin, &[rank @ (1..), _]))) =
                (name.strip_suffix(DOWN), weights.describe(&name))
            else {
                continue;
            };
            let in_peft = origin.trim_start_matches("base_model.model.").trim_end_matches(DOWN);
            layers.insert(layer.into(), (rank, settings.scale(in_peft, rank)));
            for part in ["lora_A", "lora_B"] {
                let own = format!("{layer}.{part}.{number}.weight");
                weights.alias(&format!("{layer}.{part}.weight"), &[own]).map_err(failed)?;
            }
        }
        if weights.names().is_empty() {
            return Err(failed("it has no tensors".into()));
        }
        Ok(Self { path, weights, layers, number })
    }

    /// What it adds to the linear layer of this name, if anything.
    pub fn delta<'g>(
        &self,
        name: &str,
        [from, to]: [&[Axis<'g>]; 2],
        x: Tensor<'g>,
    ) -> Option<Tensor<'g>> {
        let &(rank, scale) = self.layers.get(&x.graph().qualified(name))?;
        let rank = &[x.graph().axis("rank", rank)][..];
        let linear = |part: &str, from, to, x| {
            let layer = Linear::new(&format!("{name}.{part}.{}", self.number), from, to);
            layer.no_bias().outputs_first().weights(&self.weights).apply(x)
        };
        Some(linear("lora_B", rank, to, linear("lora_A", from, rank, x) * scale))
    }
}
