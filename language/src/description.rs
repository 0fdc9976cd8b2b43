//! All that the decoder needs to know of a model besides its weights.

use std::io;

use hetr_graph::op::{Activation, PagedAttention};
use hetr_io::refuse;
use serde::Deserialize;

use super::family::{Family, Style};
use super::keys::Keys;
use super::rotary::Rotary;

#[derive(Debug)]
pub struct Description {
    pub family: &'static Family,
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    /// Those of keys and values, each of which serves a `group` of queries.
    pub heads: usize,
    pub group: usize,
    pub head_dim: usize,
    pub hidden: usize,
    pub layers: Vec<Layer>,
    pub experts: Option<Experts>,
    pub epsilon: f64,
    /// What is added to the stored gain of each norm.
    pub gain_offset: f64,
    pub activation: Activation,
    pub biases: Biases,
    /// Those that its layers use.
    pub rotaries: Vec<Rotary>,
    /// Whether the elements of a rotary pair are neighbours, and not half a vector apart.
    pub is_interleaved: bool,
    pub outputs_first: bool,
    pub is_tied: bool,
    pub embedding_scale: f64,
    pub score_scale: f64,
    /// The factor on what attention and the MLP add.
    pub residual_scale: f64,
    pub logit_divisor: f64,
    pub score_cap: Option<f64>,
    pub logit_cap: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// How many of the latest tokens it sees, if not all.
    pub window: Option<usize>,
    /// Which of the rotaries it uses, if there are any.
    pub rotary: usize,
    pub has_experts: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    /// How many each token chooses.
    pub chosen: usize,
    pub hidden: usize,
    /// Whether the shares of the chosen add up to one.
    pub normalises: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Description {
    /// From the keys of Transformers' configurations, to which those of GGUF are translated.
    pub fn of(family: &'static Family, keys: &mut Keys) -> io::Result<Self> {
        let is_gpt2 = family.style == Style::Gpt2;
        let (width, queries) =
            (keys.size("hidden_size", None)?, keys.size("num_attention_heads", None)?);
        let divide = |keys: &Keys, (name, whole): (&str, usize), (other, parts): (&str, usize)| {
            let [name, other] = [name, other].map(|key| keys.spelling(key));
            match whole % parts {
                0 => Ok(whole / parts),
                _ => refuse(format!("{name} = {whole} is no multiple of {other} = {parts}")),
            }
        };
        if is_gpt2 {
            divide(keys, ("hidden_size", width), ("num_attention_heads", queries))?;
        }
        let heads = keys.size("num_key_value_heads", queries)?;
        let head_dim =
            keys.within("head_dim", Some(width / queries), PagedAttention::MAX_HEAD_DIM)?;
        let context = keys.size("max_position_embeddings", None)?;
        let hidden = keys.size("intermediate_size", is_gpt2.then_some(4 * width))?;
        let experts = experts(keys, hidden)?;
        let mut layers = layers(keys, experts.is_some())?;

        let mut rotaries = if is_gpt2 { Vec::new() } else { Rotary::all(keys, head_dim, context)? };
        // Where there are two, the second is for layers with a window.
        if rotaries.len() == 2 && layers.iter().all(|layer| layer.window.is_some()) {
            rotaries.remove(0);
        } else if rotaries.len() == 2 && layers.iter().any(|layer| layer.window.is_some()) {
            layers.iter_mut().for_each(|layer| layer.rotary = layer.window.is_some().into());
        } else {
            rotaries.truncate(1);
        }
        layers.iter_mut().for_each(|layer| _ = layer.window.take_if(|window| *window >= context));

        let is_gemma = family.style == Style::Gemma;
        let has_attention_bias = is_gpt2 || keys.flag("attention_bias")?;
        let usual_scale = keys.positive("query_pre_attn_scalar", head_dim as f64)?.powf(-0.5);
        let positive = |keys: &mut Keys, key: &str| keys.positive(key, None);
        let usual_activation =
            if family.style == Style::Llama { Activation::Silu } else { Activation::GeluNew };
        Ok(Self {
            family,
            vocabulary: keys.size("vocab_size", None)?,
            context,
            width,
            heads,
            group: divide(keys, ("num_attention_heads", queries), ("num_key_value_heads", heads))?,
            head_dim,
            hidden,
            layers,
            experts,
            epsilon: keys.positive("rms_norm_eps", if is_gpt2 { 1e-5 } else { 1e-6 })?,
            gain_offset: is_gemma.into(),
            activation: keys.take("hidden_act")?.unwrap_or(usual_activation),
            biases: Biases {
                qkv: has_attention_bias || family.has_qkv_bias,
                output: has_attention_bias,
                mlp: is_gpt2 || keys.flag("mlp_bias")?,
            },
            rotaries,
            is_interleaved: false,
            outputs_first: !is_gpt2,
            is_tied: keys.flag("tie_word_embeddings")?,
            embedding_scale: keys.positive(
                "embedding_multiplier",
                if is_gemma { (width as f64).sqrt() } else { 1.0 },
            )?,
            score_scale: keys.positive("attention_multiplier", usual_scale)?,
            residual_scale: keys.positive("residual_multiplier", 1.0)?,
            logit_divisor: keys.positive("logits_scaling", 1.0)?,
            score_cap: keys.optional("attn_logit_softcapping", positive)?,
            logit_cap: keys.optional("final_logit_softcapping", positive)?,
        })
    }

    /// Whether a sequence of this many tokens has other rotary rates than a short one.
    pub fn is_long(&self, len: usize) -> bool {
        self.rotaries.iter().any(|rotary| rotary.is_long(len))
    }
}

fn size(keys: &mut Keys, key: &str) -> io::Result<usize> {
    keys.size(key, None)
}

fn experts(keys: &mut Keys, hidden: usize) -> io::Result<Option<Experts>> {
    let Some(count) = keys.optional("num_local_experts", size)? else { return Ok(None) };
    Ok(Some(Experts {
        count,
        chosen: keys.within("num_experts_per_tok", None, count)?,
        hidden: keys.size("moe_intermediate_size", hidden)?,
        normalises: keys.take("norm_topk_prob")?.unwrap_or(true),
    }))
}

fn layers(keys: &mut Keys, has_experts: bool) -> io::Result<Vec<Layer>> {
    let count = keys.layers("num_hidden_layers")?;
    let window = match keys.take("use_sliding_window")? {
        Some(false) => None,
        _ => keys.optional("sliding_window", size)?,
    };
    let types: Option<Vec<LayerType>> = keys.take("layer_types")?;
    if let Some(types) = types.as_ref().filter(|types| types.len() != count) {
        return refuse(format!(
            "{} has {} layers, not {count}",
            keys.spelling("layer_types"),
            types.len()
        ));
    }
    let first_with_window = keys.take("max_window_layers")?.unwrap_or(0);
    let period = keys.size("sliding_window_pattern", count + 1)?;
    let dense: Vec<usize> = keys.take("mlp_only_layers")?.unwrap_or_default();
    let sparse_period = keys.size("decoder_sparse_step", 1)?;
    let layer = |at: usize| {
        let slides = match &types {
            Some(types) => types[at] == LayerType::SlidingAttention,
            None => at >= first_with_window && !(at + 1).is_multiple_of(period),
        };
        let is_sparse = !dense.contains(&at) && (at + 1).is_multiple_of(sparse_period);
        Layer {
            window: window.filter(|_| slides),
            rotary: 0,
            has_experts: has_experts && is_sparse,
        }
    };
    Ok((0..count).map(layer).collect())
}
