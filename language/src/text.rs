//! Between text and tokens.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::{fmt, io, panic};

use hetr_io::{read_text, refuse};
use hetr_runtime::internal::at;
use hetr_runtime::{Error, Result};
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::escape::ESCAPES;
use super::gguf::Vocabulary;
use super::pieces::{of_byte_level, of_sentencepiece};
use super::tokenizer_config::TokenizerConfig;

const MAX_BYTES: u64 = 256 << 20;
/// What `clean_up_tokenization_spaces` takes the spaces out of.
const SPACED: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

pub struct Tokenizer {
    inner: Inner,
    /// The file that it is from.
    pub path: PathBuf,
    /// The token that starts a text.
    pub start: Option<u32>,
    cleans_up_spaces: bool,
    /// Whether a `tokenizer.json` spells bytes as letters.
    is_byte_level: bool,
}

enum Inner {
    HuggingFace(Box<tokenizers::Tokenizer>),
    Gguf(Box<Vocabulary>),
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Data(format!("the tokenizer failed: {error}"))
}

/// The steps of `encode`, with the escapes taken out once the special tokens have been found.
fn encode_escaped(inner: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
    let (added, model) = (inner.get_added_vocabulary(), inner.get_model());
    let mut words = added.extract_and_normalize(inner.get_normalizer(), text);
    words.normalize(|text| ESCAPES.iter().try_for_each(|&(from, to)| text.replace(from, to)))?;
    inner.get_pre_tokenizer().iter().try_for_each(|steps| steps.pre_tokenize(&mut words))?;
    words.tokenize(|word| {
        let mut tokens = Vec::new();
        for token in model.tokenize(word.get())? {
            // Merges may spell a special token too.
            if !added.is_special_token(&token.value) || !word.get().contains(&token.value) {
                tokens.push(token);
                continue;
            }
            for letter in token.value.chars() {
                tokens.extend(model.tokenize(&letter.to_string())?);
            }
        }
        Ok(tokens)
    })?;
    Ok(words.into_encoding(None, 0, OffsetType::None)?.get_ids().into())
}

impl Tokenizer {
    pub fn open(path: &Path, config: &TokenizerConfig) -> Result<Self> {
        let text = read_text(path, "a tokenizer", MAX_BYTES)?;
        at(path, |_| {
            let read = || tokenizers::Tokenizer::from_bytes(&text);
            let mut inner = panic::catch_unwind(read)
                .or_else(|_| refuse("it is damaged"))?
                .map_err(io::Error::other)?;
            // Some files keep these from training, and they would change a prompt.
            inner.with_padding(None).with_truncation(None).map_err(io::Error::other)?;
            let is_byte_level = text.contains("\"ByteLevel\"");
            config.apply(&mut inner, is_byte_level).map_err(io::Error::other)?;
            Ok(Self {
                is_byte_level,
                start: config
                    .named
                    .get("bos_token")
                    .and_then(|token| inner.token_to_id(&token.content)),
                cleans_up_spaces: config.cleans_up_spaces(&inner),
                inner: Inner::HuggingFace(inner.into()),
                path: path.into(),
            })
        })
    }

    pub fn of_gguf(path: &Path, vocabulary: Vocabulary) -> Self {
        let (start, inner) = (vocabulary.start, Inner::Gguf(vocabulary.into()));
        Self { inner, path: path.into(), start, cleans_up_spaces: false, is_byte_level: false }
    }

    /// With the tokens that the tokenizer puts around a text, unless the text starts with them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = match &self.inner {
            Inner::HuggingFace(inner) => inner.encode_fast(text, true).map_err(failed)?,
            Inner::Gguf(vocabulary) => return vocabulary.encode(text, true).map_err(failed),
        };
        let (tokens, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let (added, written) =
            tokens.split_at(is_added.iter().take_while(|&&flag| flag == 1).count());
        match !added.is_empty() && written.starts_with(added) {
            true => self.encode_rendered(text),
            false => Ok(tokens.into()),
        }
    }

    /// For a text in a chat template. Transformers adds no token to that, and llama.cpp only the one
    /// that starts a text. What was [escaped](crate::escape) stays text.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        match &self.inner {
            Inner::HuggingFace(inner) if text.contains(super::escape::MARK) => {
                encode_escaped(inner, text)
            }
            Inner::HuggingFace(inner) => {
                inner.encode_fast(text, false).map(|all| all.get_ids().into())
            }
            Inner::Gguf(vocabulary) => vocabulary.encode(text, false),
        }
        .map_err(failed)
    }

    /// The texts of the tokens that are read whole wherever they stand.
    pub fn added_tokens(&self) -> Vec<&str> {
        match &self.inner {
            Inner::HuggingFace(inner) => {
                inner.get_added_vocabulary().get_vocab().keys().map(String::as_str).collect()
            }
            Inner::Gguf(vocabulary) => vocabulary.special_texts().collect(),
        }
    }

    /// Those that steer the model, and are no part of a text.
    pub fn special_tokens(&self) -> Vec<(u32, &str)> {
        match &self.inner {
            Inner::HuggingFace(inner) => {
                let added = inner.get_added_vocabulary().get_added_tokens_decoder().iter();
                let special = added.filter(|(_, token)| token.special);
                special.map(|(&id, token)| (id, &*token.content)).collect()
            }
            Inner::Gguf(vocabulary) => vocabulary.control_tokens().collect(),
        }
    }

    /// What a token stands for in the middle of a text, or its name if it is special.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let inner = match &self.inner {
            Inner::HuggingFace(inner) => inner,
            Inner::Gguf(vocabulary) => return vocabulary.bytes(token),
        };
        let piece = inner.id_to_token(token).unwrap_or_default();
        match inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token) {
            true => piece.into(),
            false if self.is_byte_level => of_byte_level(&piece),
            false => of_sentencepiece(&piece),
        }
    }

    pub fn text_of(&self, tokens: &[u32], skips_special: bool) -> Result<String> {
        match &self.inner {
            Inner::HuggingFace(inner) => inner.decode(tokens, skips_special).map_err(failed),
            Inner::Gguf(vocabulary) => Ok(vocabulary.decode(tokens, skips_special)),
        }
    }

    /// Whether the last of `tokens` completes one of `strings`.
    pub fn completes_any(&self, tokens: &[u32], strings: &[String]) -> Result<bool> {
        let Some(longest) = strings.iter().map(String::len).max() else { return Ok(false) };
        // A token has at least one byte, and the first may lose a space.
        let tail = &tokens[tokens.len().saturating_sub(longest + 1)..];
        let decode = |tokens| self.text_of(tokens, false);
        let (before, all) = (decode(&tail[..tail.len() - 1])?, decode(tail)?);
        let old = before.trim_end_matches(char::REPLACEMENT_CHARACTER).len();
        let ends_late =
            |string: &String| all.rfind(string).is_some_and(|at| at + string.len() > old);
        Ok(strings.iter().any(ends_late))
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.text_of(tokens, true)?;
        Ok(self.spaced().fold(text, |text, spaced| text.replace(spaced, spaced.trim())))
    }

    fn spaced(&self) -> impl Iterator<Item = &'static str> {
        SPACED.into_iter().filter(|_| self.cleans_up_spaces)
    }

    /// Whether further tokens may change the end of this text.
    fn may_change(&self, text: &str) -> bool {
        text.ends_with(char::REPLACEMENT_CHARACTER)
            || self
                .spaced()
                .any(|spaced| (1..spaced.len()).any(|len| text.ends_with(&spaced[..len])))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

/// How much of a growing sequence has become text. A token's text may depend on those before it,
/// and a character may take several tokens.
pub struct Cursor {
    /// Where the last piece of text started and ended.
    start: usize,
    end: usize,
}

impl Cursor {
    pub fn after(prompt: &[u32]) -> Self {
        Self { start: 0, end: prompt.len() }
    }

    /// For a text that is decoded without the prompt.
    pub fn apart_from(prompt: &[u32]) -> Self {
        Self { start: prompt.len(), end: prompt.len() }
    }

    /// The text that is new. Half a character waits for the rest, unless the sequence `is_whole`.
    pub fn advance(
        &mut self,
        tokenizer: &Tokenizer,
        tokens: &[u32],
        is_whole: bool,
    ) -> Result<String> {
        let (old, all) = (
            tokenizer.decode(&tokens[self.start..self.end])?,
            tokenizer.decode(&tokens[self.start..])?,
        );
        if all == old || tokenizer.may_change(&all) && !is_whole {
            return Ok(String::new());
        }
        *self = Self { start: self.end, end: tokens.len() };
        all.strip_prefix(&old)
            .map_or_else(|| tokenizer.decode(&tokens[self.start..]), |new| Ok(new.into()))
    }
}

/// The text of a continuation. It ends before the first stop string, so what may be the start of
/// one is held back.
#[derive(Default)]
pub struct Transcript {
    text: String,
    /// How much of it has been passed on.
    released: usize,
}

impl Transcript {
    /// Breaks at a stop string.
    pub fn push(&mut self, new: &str, stops: &[String]) -> ControlFlow<()> {
        self.text += new;
        let found = stops.iter().filter_map(|stop| self.text[self.released..].find(stop)).min();
        found.map_or(ControlFlow::Continue(()), |at| {
            self.text.truncate(self.released + at);
            ControlFlow::Break(())
        })
    }

    pub fn held(&self) -> &str {
        &self.text[self.released..]
    }

    /// The text that has become certain.
    pub fn release(&mut self, stops: &[String], is_whole: bool) -> &str {
        let held = &self.text[self.released..];
        let may_stop =
            |&at: &usize| !is_whole && stops.iter().any(|stop| stop.starts_with(&held[at..]));
        let len = held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(held.len());
        self.released += len;
        &held[..len]
    }
}
