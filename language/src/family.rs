//! The families of models. Each is the one [decoder](crate::decoder) with other settings and names.

use std::io;

use hetr_io::refuse;

/// What a family calls its layers. Those that not all have are called alike in all that do.
#[derive(Debug)]
pub struct Names {
    pub embedding: &'static str,
    pub layers: &'static str,
    pub attention: &'static str,
    /// The projection that ends attention.
    pub output: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    /// The norms before attention and the MLP.
    pub norms: [&'static str; 2],
    /// Those after them, if any.
    pub post_norms: Option<[&'static str; 2]>,
    pub last_norm: &'static str,
    /// What the projections of queries, keys and values are called as one.
    pub qkv: &'static str,
}

const LLAMA_NAMES: Names = Names {
    embedding: "embed_tokens",
    layers: "layers",
    attention: "self_attn",
    output: "o_proj",
    up: "up_proj",
    down: "down_proj",
    norms: ["input_layernorm", "post_attention_layernorm"],
    post_norms: None,
    last_norm: "norm",
    qkv: "qkv_proj",
};

/// How the vectors of a family are normalised, and what goes with that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// RMS norm, rotary positions and a gated MLP.
    Llama,
    /// The same, with gains that are stored less one, and embeddings that are scaled up.
    Gemma,
    /// Layer norm, learnt positions, a plain MLP, and weights that have their inputs first.
    Gpt2,
}

#[derive(Debug)]
pub struct Family {
    /// In `config.json`.
    pub model_type: &'static str,
    /// In GGUF files, which tell fewer apart.
    pub architecture: Option<&'static str>,
    pub style: Style,
    pub names: Names,
    /// Its own names for some keys of Llama's.
    pub spellings: &'static [(&'static str, &'static str)],
    /// JSON: what its keys are unless the file says. Of the [`OPTIONS`] it reads only these.
    pub defaults: &'static str,
    /// Whether queries, keys and values always have a bias.
    pub has_qkv_bias: bool,
    /// Whether each head of queries and keys is normalised.
    pub has_head_norms: bool,
    /// Whether GGUF has the two elements of each rotary pair side by side.
    pub is_interleaved_in_gguf: bool,
}

/// The keys that mean nothing to a family that has no default for them, as in Transformers.
pub const OPTIONS: [&str; 17] = [
    "attention_bias",
    "mlp_bias",
    "head_dim",
    "num_key_value_heads",
    "max_window_layers",
    "sliding_window_pattern",
    "rope_local_base_freq",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "num_local_experts",
    "moe_intermediate_size",
    "norm_topk_prob",
];

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: Some("llama"),
    style: Style::Llama,
    names: LLAMA_NAMES,
    spellings: &[],
    defaults: r#"{"max_position_embeddings": 2048, "num_key_value_heads": null, "head_dim": null,
        "attention_bias": false, "mlp_bias": false}"#,
    has_qkv_bias: false,
    has_head_norms: false,
    is_interleaved_in_gguf: true,
};

const QWEN: Family = Family { is_interleaved_in_gguf: false, ..LLAMA };

const GEMMA: Family = Family {
    style: Style::Gemma,
    names: Names {
        norms: ["input_layernorm", "pre_feedforward_layernorm"],
        post_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
        ..LLAMA_NAMES
    },
    ..QWEN
};

const FAMILIES: &[Family] = &[
    Family {
        model_type: "gpt2",
        architecture: Some("gpt2"),
        style: Style::Gpt2,
        names: Names {
            embedding: "wte",
            layers: "h",
            attention: "attn",
            output: "c_proj",
            up: "c_fc",
            down: "c_proj",
            norms: ["ln_1", "ln_2"],
            post_norms: None,
            last_norm: "ln_f",
            qkv: "c_attn",
        },
        spellings: &[
            ("hidden_size", "n_embd"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
            ("max_position_embeddings", "n_positions"),
        ],
        defaults: r#"{"max_position_embeddings": 1024, "tie_word_embeddings": true}"#,
        ..QWEN
    },
    LLAMA,
    Family {
        model_type: "mistral",
        architecture: None,
        defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": null,
            "sliding_window": 4096}"#,
        ..LLAMA
    },
    Family {
        model_type: "mixtral",
        architecture: None,
        defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": null,
            "sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_local_experts": 8, "num_experts_per_tok": 2}"#,
        ..LLAMA
    },
    Family {
        model_type: "qwen2",
        architecture: Some("qwen2"),
        defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": null,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}"#,
        has_qkv_bias: true,
        ..QWEN
    },
    Family {
        model_type: "qwen3",
        architecture: Some("qwen3"),
        defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
            "attention_bias": false}"#,
        has_head_norms: true,
        ..QWEN
    },
    Family {
        model_type: "qwen3_moe",
        architecture: Some("qwen3moe"),
        spellings: &[("num_local_experts", "num_experts")],
        defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": null,
            "use_sliding_window": false, "sliding_window": 4096, "attention_bias": false,
            "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "norm_topk_prob": false}"#,
        has_head_norms: true,
        ..QWEN
    },
    Family {
        model_type: "gemma2",
        architecture: Some("gemma2"),
        defaults: r#"{"max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
            "tie_word_embeddings": true, "attention_bias": false, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30}"#,
        ..GEMMA
    },
    Family {
        model_type: "gemma3_text",
        architecture: Some("gemma3"),
        defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256,
            "vocab_size": 262208, "num_attention_heads": 8, "tie_word_embeddings": true,
            "attention_bias": false, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            "final_logit_softcapping": null}"#,
        has_head_norms: true,
        ..GEMMA
    },
    Family {
        model_type: "phi3",
        architecture: Some("phi3"),
        defaults: r#"{"max_position_embeddings": 4096, "num_key_value_heads": null, "head_dim": null,
            "sliding_window": null, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1,
            "original_max_position_embeddings": 4096}"#,
        ..QWEN
    },
    Family {
        model_type: "granite",
        architecture: Some("granite"),
        defaults: r#"{"max_position_embeddings": 2048, "num_key_value_heads": null, "head_dim": null,
            "attention_bias": false, "mlp_bias": false, "attention_multiplier": 1,
            "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}"#,
        ..LLAMA
    },
    Family {
        model_type: "granitemoe",
        architecture: Some("granitemoe"),
        defaults: r#"{"max_position_embeddings": 2048, "num_key_value_heads": null, "head_dim": null,
            "attention_bias": false, "attention_multiplier": 1, "embedding_multiplier": 1,
            "residual_multiplier": 1, "logits_scaling": 1,
            "num_local_experts": 8, "num_experts_per_tok": 2}"#,
        ..LLAMA
    },
];

impl Family {
    /// The one that has this `name`, of those that `name_of` gives.
    pub fn find(
        name: &str,
        name_of: fn(&Self) -> Option<&'static str>,
    ) -> io::Result<&'static Self> {
        FAMILIES.iter().find(|family| name_of(family) == Some(name)).map_or_else(
            || {
                let known = Vec::from_iter(FAMILIES.iter().filter_map(name_of)).join(", ");
                refuse(format!("the architecture {name:.100?} is not supported, only {known}"))
            },
            Ok,
        )
    }
}
