//! The tokenizer classes of Transformers that take only the vocabulary, the merges and the tokens
//! around a text from `tokenizer.json`, and have their own ways to split and to decode.

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{
    AddedVocabulary, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer,
};

const END_OF_TEXT: &str = "<|endoftext|>";
pub const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Llama,
    CodeLlama,
    Gpt2,
    GptNeoX,
    Qwen2,
}

impl Class {
    /// With any other class, `tokenizer.json` is taken as it is.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches("Fast") {
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "GPT2Tokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "Qwen2Tokenizer" => Self::Qwen2,
            _ => return None,
        })
    }

    pub fn usual_for(model_type: &str) -> Option<Self> {
        match model_type {
            "gpt2" => Some(Self::Gpt2),
            "qwen2" | "qwen3" | "qwen3_moe" => Some(Self::Qwen2),
            _ => None,
        }
    }

    /// The special tokens that it has unless it is told otherwise.
    pub fn special_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::CodeLlama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("prefix_token", "▁<PRE>"),
                ("middle_token", "▁<MID>"),
                ("suffix_token", "▁<SUF>"),
                ("eot_token", "▁<EOT>"),
                ("fill_token", "<FILL_ME>"),
            ],
            Self::Gpt2 => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
            ],
            Self::GptNeoX => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", "<|padding|>"),
            ],
            Self::Qwen2 => &[
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", END_OF_TEXT),
            ],
        }
    }

    /// Whether the vocabulary is of its kind. Many files name Llama's class for one of bytes.
    pub fn fits(self, tokenizer: &Tokenizer, is_byte_level: bool, is_assumed: bool) -> bool {
        matches!(tokenizer.get_model(), ModelWrapper::BPE(_))
            && if self == Self::Llama { !is_byte_level } else { is_byte_level || !is_assumed }
    }

    /// Leaves the tokenizer without added tokens.
    pub fn rebuild(
        self,
        tokenizer: &mut Tokenizer,
        add_prefix_space: Option<bool>,
        legacy: bool,
    ) -> tokenizers::Result<()> {
        let is_sentencepiece = matches!(self, Self::Llama | Self::CodeLlama);
        let has_space = add_prefix_space.unwrap_or(is_sentencepiece);
        let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": has_space, "trim_offsets": true, "use_regex": use_regex });
        let (pre_tokenizer, decoder) = match self {
            Self::Llama => (metaspace(has_space, legacy), sentencepiece_decoder(has_space)),
            Self::CodeLlama => (metaspace(has_space, false), sentencepiece_decoder(true)),
            Self::Gpt2 | Self::GptNeoX => (bytes(true), bytes(true)),
            Self::Qwen2 => {
                let words = json!({ "type": "Split", "pattern": { "Regex": QWEN2_WORDS }, "behavior": "Isolated", "invert": false });
                (json!({ "type": "Sequence", "pretokenizers": [words, bytes(false)] }), bytes(true))
            }
        };
        let composes = matches!(self, Self::GptNeoX | Self::Qwen2);
        let normalizer = composes.then_some(NormalizerWrapper::NFC(tokenizers::normalizers::NFC));
        tokenizer
            .with_added_vocabulary(AddedVocabulary::new())
            .with_normalizer(normalizer)?
            .with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(pre_tokenizer)?))
            .with_decoder(Some(DecoderWrapper::deserialize(decoder)?));
        // These two decide for themselves whether a text gets a start token.
        match self {
            Self::GptNeoX => _ = tokenizer.with_post_processor(None::<PostProcessorWrapper>),
            Self::CodeLlama => {
                if let Some(start) = tokenizer.token_to_id("<s>") {
                    let mut around =
                        tokenizers::processors::template::TemplateProcessing::builder();
                    around.try_single("<s> $A")?.special_tokens(vec![("<s>", start)]);
                    tokenizer.with_post_processor(Some(around.build()?));
                }
            }
            _ => {}
        }
        if let ModelWrapper::BPE(model) = tokenizer.get_model() {
            let mut model = model.clone();
            (model.fuse_unk, model.byte_fallback) = (is_sentencepiece, is_sentencepiece);
            (model.dropout, model.ignore_merges) = (None, false);
            (model.continuing_subword_prefix, model.end_of_word_suffix) = (None, None);
            model.unk_token = (self == Self::CodeLlama).then(|| "<unk>".into());
            tokenizer.with_model(model);
        }
        Ok(())
    }
}

/// With `legacy`, text after a special token gets a space before it, as the start of a prompt does.
fn metaspace(has_space: bool, legacy: bool) -> Value {
    let scheme = match (has_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })
}

fn sentencepiece_decoder(strips_space: bool) -> Value {
    json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": usize::from(strips_space), "stop": 0 },
    ] })
}
