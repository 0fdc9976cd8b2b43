//! The files of a language model, requests to it, and its calls of tools.

use std::fs;
use std::sync::LazyLock;

use hetr::Transformer;
use hetr::language::{Engine, LanguageModel, Sampling};
use hetr::ndarray::Array2;
use hetr_language::internal::{Endpoint, Exchange};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{fixture, is_accepted};

const TEMPLATE: &str = "{% for m in messages %}<|endoftext|>{{ m.content }}\
    {{ (m.tool_calls | default([]) | tojson)[:9] }}{% endfor %}{% if tools %}<tool_call>{% endif %}";

pub fn generates(model: LanguageModel) -> hetr::Result<()> {
    let settings = Transformer::builder().threads(1).memory(1 << 24);
    let mut generator = model.context(32).start(settings)?;
    generator.generate(&["ab a<x>"], &Sampling::new(2)).map(drop)
}

/// A tiny Llama.
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("language/llama")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

const FILES: [&str; 8] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "adapter_config.json",
];

/// The first byte says which of the model's files the rest is.
pub fn model_config(bytes: &[u8]) -> bool {
    let Some((&which, contents)) = bytes.split_first() else { return false };
    let (folder, name) = (folder(), FILES[usize::from(which) % FILES.len()]);
    fs::write(folder.path().join(name), contents).unwrap();
    let mut model = LanguageModel::open(&folder);
    if name == "adapter_config.json" {
        let name = |part| format!("base_model.model.model.layers.0.mlp.up_proj.lora_{part}.weight");
        let weights = hetr::data::Arrays::new().with(&name("A"), &Array2::<f32>::ones((2, 18)));
        let weights = weights.with(&name("B"), &Array2::<f32>::ones((36, 2)));
        weights.write(folder.path().join("adapter_model.safetensors")).unwrap();
        model = model.and_then(|model| model.lora(&folder));
    }
    is_accepted(model.and_then(generates))
}

pub fn model_config_seeds() -> Vec<Vec<u8>> {
    let stored = |name| fs::read_to_string(fixture("language/llama").join(name)).unwrap();
    let mut scaled: Value = serde_json::from_str(&stored(FILES[0])).unwrap();
    scaled["rope_parameters"] = json!({ "rope_type": "yarn", "factor": 2.0, "beta_fast": 8 });
    let generation = json!({
        "do_sample": true, "temperature": 0.5, "top_k": 5, "top_p": 0.9, "typical_p": 0.8,
        "repetition_penalty": 1.1, "no_repeat_ngram_size": 2, "bad_words_ids": [[1, 2]],
        "sequence_bias": [[[3], 1.5]], "suppress_tokens": [4], "min_new_tokens": 1,
        "forced_eos_token_id": 5, "eos_token_id": [256], "stop_strings": ["zz"],
    });
    let token = json!({ "content": "<|endoftext|>", "special": true, "lstrip": false });
    let tokenizer = json!({
        "tokenizer_class": "GPT2Tokenizer", "add_bos_token": true, "bos_token": token,
        "added_tokens_decoder": { "256": token }, "chat_template": "{{ messages[0].content }}",
    });
    let adapter = json!({
        "peft_type": "LORA", "lora_alpha": 4, "use_rslora": true, "alpha_pattern": { "up_.*": 2 },
    });
    let seeds = [
        (0, stored(FILES[0])),
        (0, scaled.to_string()),
        (1, generation.to_string()),
        (2, stored(FILES[2])),
        (3, tokenizer.to_string()),
        (4, json!({ "eos_token": token, "additional_special_tokens": [] }).to_string()),
        (5, json!({ "<|endoftext|>": 256 }).to_string()),
        (6, "{{ messages[0].content | trim | tojson(indent=1) }}".into()),
        (7, adapter.to_string()),
    ];
    seeds.map(|(which, text)| [&[which], text.as_bytes()].concat()).into()
}

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let folder = folder();
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let model = LanguageModel::open(&folder).unwrap().batch(2).queue(1 << 16);
    model.engine(Transformer::builder().threads(1)).unwrap()
});

pub fn openai_request(bytes: &[u8]) -> bool {
    let Ok(body) = serde_json::from_slice::<Value>(bytes) else { return false };
    let is_chat = body.get("messages").is_some();
    let endpoint = if is_chat { Endpoint::Chat } else { Endpoint::Completion };
    is_accepted(Exchange::start(&ENGINE, "tiny", endpoint, body).and_then(|mut exchange| {
        for _ in 0..4 {
            let piece = exchange.stream.next().transpose()?;
            exchange.push(piece);
        }
        Ok(())
    }))
}

pub fn openai_request_seeds() -> Vec<Vec<u8>> {
    let user = json!({ "role": "user", "content": [{ "type": "text", "text": "a<|endoftext|>" }] });
    let schema = json!({
        "type": "object", "required": ["a"], "$defs": { "n": { "type": "integer", "minimum": 1 } },
        "properties": { "a": { "$ref": "#/$defs/n" }, "b": { "type": "string", "format": "date" } },
    });
    let function = json!({ "name": "f", "parameters": schema, "strict": true });
    let call =
        json!({ "id": "1", "type": "function", "function": { "name": "f", "arguments": "{}" } });
    let seeds = [
        json!({ "prompt": ["ab", "c"], "echo": true, "n": 2, "max_tokens": 3, "stop": ["x"], "seed": 1 }),
        json!({ "prompt": [1, 2], "logprobs": 2, "logit_bias": { "5": -3 }, "top_k": 4, "min_p": 0.1 }),
        json!({
            "messages": [user], "stream": true, "stream_options": { "include_usage": true },
            "temperature": 0.5, "top_p": 0.9, "logprobs": true, "top_logprobs": 2,
            "response_format": { "type": "json_schema", "json_schema": { "name": "s", "schema": schema } },
        }),
        json!({
            "messages": [
                user,
                { "role": "assistant", "tool_calls": [call] },
                { "role": "tool", "tool_call_id": "1", "content": "2" },
            ],
            "tools": [{ "type": "function", "function": function }], "tool_choice": "required",
            "max_completion_tokens": 3, "chat_template_kwargs": { "x": 1 },
        }),
    ];
    seeds.map(|body| body.to_string().into()).into()
}

pub fn tool_calls(bytes: &[u8]) -> bool {
    hetr_language::internal::has_tool_call(&String::from_utf8_lossy(bytes))
}

pub fn tool_calls_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        r#"Hm. <tool_call>{"name": "f", "arguments": {"city": "é"}}</tool_call>"#,
        "<tool_call>\n<function=f>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>",
        r#"[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}]"#,
        r#"[TOOL_CALLS]f[CALL_ID]a[ARGS]{"n": 1}"#,
        r#"<|python_tag|>{"name": "f", "parameters": {"n": [1]}}"#,
    ];
    seeds.map(Vec::from).into()
}
