//! Between text and tokens.

use std::path::Path;
use std::{fmt, io, panic};

use hetr_io::{read_text, refuse};
use hetr_runtime::internal::at;
use hetr_runtime::{Error, Result};

use super::tokenizer_config::TokenizerConfig;

const MAX_BYTES: u64 = 256 << 20;
/// What `clean_up_tokenization_spaces` takes the spaces out of.
const SPACED: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The token that starts a text.
    pub start: Option<u32>,
    cleans_up_spaces: bool,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Data(format!("the tokenizer failed: {error}"))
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
            config.apply(&mut inner, text.contains("\"ByteLevel\"")).map_err(io::Error::other)?;
            Ok(Self {
                start: config
                    .named
                    .get("bos_token")
                    .and_then(|token| inner.token_to_id(&token.content)),
                cleans_up_spaces: config.cleans_up_spaces(&inner),
                inner,
            })
        })
    }

    /// With the tokens that the tokenizer puts around a text, unless the text starts with them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, true).map_err(failed)?;
        let (tokens, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let (added, written) =
            tokens.split_at(is_added.iter().take_while(|&&flag| flag == 1).count());
        match !added.is_empty() && written.starts_with(added) {
            true => self.encode_exactly(text),
            false => Ok(tokens.into()),
        }
    }

    /// With no tokens but those of the text.
    pub fn encode_exactly(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().into())
    }

    /// The texts of the tokens that are read whole wherever they stand.
    pub fn added_tokens(&self) -> impl Iterator<Item = &str> {
        self.inner.get_added_vocabulary().get_vocab().keys().map(String::as_str)
    }

    /// Whether the last of `tokens` completes one of `strings`.
    pub fn completes_any(&self, tokens: &[u32], strings: &[String]) -> Result<bool> {
        let Some(longest) = strings.iter().map(String::len).max() else { return Ok(false) };
        // A token has at least one byte, and the first may lose a space.
        let tail = &tokens[tokens.len().saturating_sub(longest + 1)..];
        let decode = |tokens| self.inner.decode(tokens, false).map_err(failed);
        let (before, all) = (decode(&tail[..tail.len() - 1])?, decode(tail)?);
        let old = before.trim_end_matches(char::REPLACEMENT_CHARACTER).len();
        let ends_late =
            |string: &String| all.rfind(string).is_some_and(|at| at + string.len() > old);
        Ok(strings.iter().any(ends_late))
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.inner.decode(tokens, true).map_err(failed)?;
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
