//! Translates the keys and the tensor names of GGUF to those of Transformers.

use std::io;

use hetr_io::gguf::Metadata;
use hetr_io::refuse;
use hetr_train::internal::WeightsExt;
use hetr_train::nn::Weights;
use serde_json::{Map, Value, json};

use crate::description::{Biases, Description};
use crate::family::{Family, Style};
use crate::keys::Keys;
use crate::tensors::HEAD_WEIGHT;

/// Transformers' name, and what follows the architecture in GGUF's.
const KEYS: [(&str, &str); 23] = [
    ("vocab_size", "vocab_size"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("num_hidden_layers", "block_count"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("sliding_window_pattern", "attention.sliding_window_pattern"),
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("rope_theta", "rope.freq_base"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
];

/// Keys that would change the result, unless they are zero.
const UNSUPPORTED: [&str; 9] = [
    "pooling_type",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_weights_scale",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "rope.scaling.alpha",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_ext_factor",
];

/// Keys that mean something only to the architectures whose names start so.
const OWN_KEYS: [(&str, &[&str]); 2] = [
    (
        "granite",
        &["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"],
    ),
    ("gemma", &["attn_logit_softcapping", "final_logit_softcapping", "rope_local_base_freq"]),
];

/// Also gives `weights` the names that the decoder reads.
pub fn describe(metadata: &Metadata, weights: &mut Weights) -> io::Result<Description> {
    // To llama.cpp, a zero means that a key is not set.
    let is_set = |(_, value): &(&String, &Value)| **value != 0;
    let values =
        metadata.values.iter().filter(is_set).map(|(key, value)| (key.clone(), value.clone()));
    let mut keys = Keys::of(values.filter(|(key, _)| key.contains('.')).collect());
    keys.only("general.type", json!("model"))?;
    let Some(architecture) = keys.take::<String>("general.architecture")? else {
        return refuse("general.architecture is missing");
    };
    let family = Family::find(&architecture, |family| family.architecture)?;
    let own = |key: &str| format!("{architecture}.{key}");
    for (key, spelling) in KEYS {
        keys.spell(key, own(spelling));
        match metadata.numbers(&own(spelling)) {
            Some(slides) if key == "sliding_window_pattern" && slides.len() <= 1024 => {
                let kind =
                    |slides| if slides == 0.0 { "full_attention" } else { "sliding_attention" };
                keys.set("layer_types", Vec::from_iter(slides.map(kind)));
            }
            Some(_) => {
                return refuse(format!(
                    "{} is not supported with a value for each layer",
                    own(spelling)
                ));
            }
            None => {}
        }
    }
    for (_, foreign) in OWN_KEYS.iter().filter(|(start, _)| !architecture.starts_with(start)) {
        foreign.iter().for_each(|key| _ = keys.remove(key));
    }
    UNSUPPORTED.into_iter().try_for_each(|key| keys.only(&own(key), Value::Null))?;
    keys.only(&own("attention.causal"), json!(true))?;
    if let Some((_, &[tokens, _])) = weights.describe("token_embd.weight") {
        keys.set("vocab_size", tokens);
    }
    imply(&mut keys, &architecture)?;

    let mut peek = |key, default| keys.size(key, default).inspect(|&size| keys.set(key, size));
    let (width, queries) = (peek("hidden_size", None)?, peek("num_attention_heads", None)?);
    let (head_dim, layers) =
        (peek("head_dim", Some(width / queries))?, peek("num_hidden_layers", None)?);
    keys.only(&own("attention.value_length"), json!(head_dim))?;
    // The file does not tell, but the largest of each Gemma scales its scores otherwise.
    if matches!((&*architecture, layers), ("gemma2", 46) | ("gemma3", 62)) {
        keys.set("query_pre_attn_scalar", width / queries);
    }
    let turned = keys.size(&own("rope.dimension_count"), head_dim)?;
    if family.is_interleaved_in_gguf && turned != head_dim {
        return refuse(format!(
            "{} = {turned} is not supported, only {head_dim}",
            own("rope.dimension_count")
        ));
    }
    keys.set("partial_rotary_factor", turned as f64 / head_dim as f64);
    let mut floats = |name| weights.take_floats(name, turned / 2).or_else(refuse);
    let factors = [floats("rope_factors_short.weight")?, floats("rope_factors_long.weight")?];
    let (divisors, scaling) = (floats("rope_freqs.weight")?, scaling(&mut keys, &own, factors)?);
    keys.set("rope_scaling", scaling);

    let mut description = Description::of(family, &mut keys)?;
    for (rotary, divisors) in description.rotaries.iter_mut().zip(&divisors) {
        rotary.slow_down(divisors);
    }
    let has = |name: &str| weights.describe(&format!("blk.0.{name}")).is_some();
    let (qkv, output) = (has("attn_q.bias") || has("attn_qkv.bias"), has("attn_output.bias"));
    let (biases, is_fused) =
        (Biases { qkv, output, mlp: has("ffn_up.bias") }, architecture == "phi3");
    rename(weights, family, is_fused).or_else(refuse)?;
    Ok(Description {
        biases,
        gain_offset: 0.0,
        is_interleaved: family.is_interleaved_in_gguf,
        outputs_first: true,
        is_tied: weights.describe(HEAD_WEIGHT).is_none(),
        ..description
    })
}

/// What llama.cpp knows of an architecture without being told.
fn imply(keys: &mut Keys, architecture: &str) -> io::Result<()> {
    let implied = match architecture {
        "gpt2" => {
            keys.spell("rms_norm_eps", "gpt2.attention.layer_norm_epsilon".into());
            json!({})
        }
        "gemma2" => json!({
            "sliding_window": 4096, "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        }),
        "gemma3" => {
            keys.remove("attn_logit_softcapping");
            json!({ "sliding_window_pattern": 6, "rope_local_base_freq": 1e4 })
        }
        // This is how a file says that it has no rotary positions.
        "granite" | "granitemoe" => {
            return keys.only(&format!("{architecture}.rope.scaling.finetuned"), json!(true));
        }
        _ => return Ok(()),
    };
    let implied = implied.as_object().into_iter().flatten();
    implied.for_each(|(key, value)| keys.default_to(key, value.clone()));
    Ok(())
}

/// The `rope_scaling` of Transformers, given any short and long factors.
fn scaling(
    keys: &mut Keys,
    own: &dyn Fn(&str) -> String,
    factors: [Option<Vec<f32>>; 2],
) -> io::Result<Map<String, Value>> {
    let kind: Option<String> = keys.take(&own("rope.scaling.type"))?;
    let mut take = |key| keys.take::<f64>(&own(key));
    let factor = take("rope.scaling.factor")?.or(take("rope.scale_linear")?);
    let gain = take("rope.scaling.attn_factor")?;
    let scaling = match (kind.as_deref(), factors) {
        (_, [Some(short), long]) => json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": long,
            "attention_factor": gain.unwrap_or(1.0),
        }),
        _ if gain.is_some_and(|gain| gain != 1.0) => {
            return refuse(format!(
                "{} is supported only with longrope",
                own("rope.scaling.attn_factor")
            ));
        }
        (Some("none"), _) => json!({}),
        (kind, _) => json!({
            "rope_type": kind.unwrap_or("linear"),
            "factor": factor.unwrap_or(1.0),
            "attention_factor": take("rope.scaling.yarn_attn_factor")?,
            "beta_fast": take("rope.scaling.yarn_beta_fast")?,
            "beta_slow": take("rope.scaling.yarn_beta_slow")?,
        }),
    };
    Ok(serde_json::from_value(scaling)?)
}

/// If the MLP `is_fused`, what GGUF calls its up projection has the gate too.
fn rename(weights: &mut Weights, family: &Family, is_fused: bool) -> Result<(), String> {
    let names = &family.names;
    let [after_attention, after_mlp] =
        names.post_norms.unwrap_or(["post_attention_norm", "post_ffw_norm"]);
    let attention = |name: &str| format!("{}.{name}", names.attention);
    let mlp = |name: &str| format!("mlp.{name}");
    let all = [
        ("token_embd", names.embedding.into()),
        ("output_norm", names.last_norm.into()),
        ("output", "lm_head".into()),
        ("blk", names.layers.into()),
        ("attn_norm", names.norms[0].into()),
        ("ffn_norm", names.norms[1].into()),
        ("post_attention_norm", after_attention.into()),
        ("post_ffw_norm", after_mlp.into()),
        ("attn_qkv", attention(names.qkv)),
        ("attn_q", attention("q_proj")),
        ("attn_k", attention("k_proj")),
        ("attn_v", attention("v_proj")),
        ("attn_q_norm", attention("q_norm")),
        ("attn_k_norm", attention("k_norm")),
        ("attn_output", attention(names.output)),
        ("ffn_gate", mlp("gate_proj")),
        ("ffn_up", mlp(if is_fused { "gate_up_proj" } else { names.up })),
        ("ffn_down", mlp(names.down)),
        ("ffn_gate_inp", mlp("gate")),
        ("ffn_gate_exps", mlp("experts.gate_proj")),
        ("ffn_up_exps", mlp("experts.up_proj")),
        ("ffn_gate_up_exps", mlp("experts.gate_up_proj")),
        ("ffn_down_exps", mlp("experts.down_proj")),
    ];
    let learnt = (family.style == Style::Gpt2).then(|| ("position_embd", "wpe".into()));
    all.into_iter().chain(learnt).try_for_each(|(from, to): (_, String)| weights.rename(from, &to))
}
