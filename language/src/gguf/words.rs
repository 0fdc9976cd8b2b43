//! How a vocabulary of bytes cuts a text into the words within which it merges.

use std::io;

use fancy_regex::Regex;
use hetr_io::refuse;

use crate::tokenizer_class::QWEN2_WORDS;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]*[\p{L}\p{M}--A-Z]+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]+[\p{L}\p{M}--A-Z]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]*[\p{L}\p{M}--A-Z]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--a-z]+[\p{L}\p{M}--A-Z]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// How each of those ends. It leaves the last of several spaces to the word that follows, which is
/// done by hand here: to look ahead takes an engine that backtracks, and that fails on long runs.
const SPACES: &str = r"|\s+(?!\S)|\s+";

/// The values of `tokenizer.ggml.pre`, their patterns, and whether they are like Llama 3's.
const KINDS: &[(&[&str], &[&str], bool)] = &[
    (&["llama3", "llama-v3", "llama-bpe", "falcon3"], &[LLAMA3], true),
    (&["tekken", "pixtral"], &[TEKKEN], true),
    (&["dbrx", "smaug-bpe"], &[LLAMA3], false),
    (&["qwen2", "deepseek-r1-qwen", "megrez"], &[QWEN2_WORDS], false),
    (&["gpt-4o"], &[GPT4O], false),
    (&["gpt-2", "phi-2", "mpt", "olmo"], &[GPT2], false),
    (&["smollm", "refact", "starcoder", "command-r"], &[r"\p{N}", GPT2], false),
    (&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"], false),
];

pub struct Words {
    /// Each cuts what those before it have given, and may keep line breaks together.
    patterns: Vec<(Regex, bool)>,
    /// Whether a word that is a token needs no merges, and a text gets a start token.
    pub is_like_llama3: bool,
}

impl Words {
    pub fn new(kind: &str) -> io::Result<Self> {
        let Some(&(_, patterns, is_like_llama3)) =
            KINDS.iter().find(|(names, ..)| names.contains(&kind))
        else {
            let known =
                Vec::from_iter(KINDS.iter().flat_map(|(names, ..)| *names).copied()).join(", ");
            return refuse(format!(
                "tokenizer.ggml.pre = {kind:.100?} is not supported, only {known}"
            ));
        };
        let compile = |pattern: &&str| {
            let plain = pattern.strip_suffix(SPACES).map(|rest| format!(r"{rest}|\s+"));
            let regex = Regex::new(plain.as_deref().unwrap_or(pattern));
            (regex.expect("the patterns are valid"), pattern.contains(r"\s*[\r\n]+"))
        };
        Ok(Self { patterns: patterns.iter().map(compile).collect(), is_like_llama3 })
    }

    pub fn split<'a>(&self, text: &'a str) -> Result<Vec<&'a str>, Box<fancy_regex::Error>> {
        let mut words = vec![text];
        for (pattern, keeps_lines) in &self.patterns {
            for mut rest in std::mem::take(&mut words) {
                while let Some(found) = pattern.find(rest)? {
                    let (word, mut end) = (found.as_str(), found.end());
                    let is_line = *keeps_lines && word.ends_with(['\r', '\n']);
                    if word.trim().is_empty() && !is_line && end < rest.len() {
                        let last = word.char_indices().skip(1).last();
                        end = last.map_or(end, |(at, _)| found.start() + at);
                    }
                    words.extend([&rest[..found.start()], &rest[found.start()..end]]);
                    rest = &rest[end..];
                }
                words.push(rest);
            }
            words.retain(|word| !word.is_empty());
        }
        Ok(words)
    }
}
