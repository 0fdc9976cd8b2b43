//! GGUF files: the header, the description of the model and the tokenizer.

use serde_json::{Value, json};

use crate::language::generates;
use crate::{file, is_accepted};

const WIDTH: u64 = 32;

/// All tensors are zeros, which follow the input, so that mutations are spent on the header.
pub fn gguf(bytes: &[u8]) -> bool {
    let (_folder, path) = file("model.gguf", &[bytes, &[0; 1 << 15]].concat());
    is_accepted(hetr::language::LanguageModel::open(path).and_then(generates))
}

/// The number of its type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(all) => {
            let head = [&encode(&all[0]).0.to_le_bytes()[..], &(all.len() as u64).to_le_bytes()];
            (
                9,
                head.concat()
                    .into_iter()
                    .chain(all.iter().flat_map(|item| encode(item).1))
                    .collect(),
            )
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

fn header(tokenizer: Value) -> Vec<u8> {
    let model = json!({
        "general.architecture": "llama",
        "general.sampling.temp": 0.5,
        "llama.block_count": 1,
        "llama.context_length": 64,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.scaling.type": "linear",
        "llama.rope.scaling.factor": 2.0,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 4],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    });
    let keys =
        Vec::from_iter([&model, &tokenizer].into_iter().flat_map(Value::as_object).flatten());
    let matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split(' ');
    let mut tensors =
        Vec::from_iter(matrices.map(|name| (format!("blk.0.{name}"), vec![WIDTH; 2])));
    let norms = ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"];
    tensors.extend(norms.map(|name| (name.into(), vec![WIDTH])));
    tensors.push(("token_embd".into(), vec![WIDTH, 8]));

    let mut bytes = b"GGUF\x03\0\0\0".to_vec();
    bytes.extend([tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes()).concat());
    for (key, value) in keys {
        let (kind, value) = encode(value);
        bytes.extend([encode(&json!(key)).1, kind.to_le_bytes().into(), value].concat());
    }
    for (number, (name, shape)) in (0u64..).zip(tensors) {
        // Q8_0 or f32.
        let kind: u32 = if shape.len() == 2 { 8 } else { 0 };
        bytes.extend(encode(&json!(name + ".weight")).1);
        bytes.extend((shape.len() as u32).to_le_bytes());
        bytes.extend(shape.iter().flat_map(|len| len.to_le_bytes()));
        bytes.extend([&kind.to_le_bytes()[..], &(number * 2048).to_le_bytes()].concat());
    }
    bytes
}

pub fn gguf_seeds() -> Vec<Vec<u8>> {
    let tokens = |space| json!(["<unk>", "<s>", "</s>", "a", "b", "ab", space, "<x>"]);
    let pieces = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens("▁"),
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -0.5, -3.0, 0.0],
    });
    let bytes = json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens("Ġ"),
        "tokenizer.ggml.merges": ["a b"],
    });
    [pieces, bytes].map(header).into()
}
