//! The tokenizer in a GGUF file. It gives the tokens that llama.cpp gives.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use aho_corasick::{AhoCorasick, Input};
use foldhash::HashMap;
use hetr_io::gguf::{Metadata, Texts};
use hetr_io::refuse;
use serde_json::json;

use super::merge::merge;
use super::words::Words;
use crate::escape::unescape;
use crate::keys::Keys;
use crate::pieces::{LETTERS, SPACE, of_byte_level, of_sentencepiece};

/// The most tokens, merges, and tokens that are read whole. Real files have a tenth of each.
const MAX_TOKENS: usize = 1 << 21;
const MAX_MERGES: usize = 1 << 22;
const MAX_SPECIAL: usize = 1 << 16;
/// These end a turn, though files often name only one token that does.
const ENDS: [&str; 11] = [
    "<EOT>",
    "▁<EOT>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    /// Read whole, and no part of the text that a model writes.
    Control,
    /// Read whole, and written as it is.
    UserDefined,
    Unused,
}

enum Model {
    /// Joins the pair that is the token with the best score.
    SentencePiece { scores: Vec<f32>, adds_space: bool },
    /// Joins the pair that comes first among the merges, each of which is two pieces and a space.
    Bytes { merges: HashMap<Box<[u8]>, u32>, words: Words },
}

pub struct Vocabulary {
    pub start: Option<u32>,
    /// Those that end a text.
    pub ends: Vec<u32>,
    /// The texts of the special tokens that chat templates know by name.
    pub named: Vec<(String, String)>,
    texts: Texts,
    kinds: Vec<Kind>,
    ids: HashMap<Box<[u8]>, u32>,
    /// Those that are read whole wherever they stand, the longest first.
    special: Vec<(String, u32)>,
    /// Finds them, by their positions in that list.
    finder: AhoCorasick,
    model: Model,
    unknown: Option<u32>,
    /// What is put before a text, and after it.
    around: [Option<u32>; 2],
    /// Whether special tokens swallow the white space after them, as those of Phi-3 do.
    trims: bool,
}

enum Fragment<'a> {
    Text(&'a str),
    Token(u32),
}

fn texts(metadata: &mut Metadata, key: &str, most: usize) -> io::Result<Texts> {
    match metadata.texts.remove(key) {
        Some(texts) if texts.iter().len() <= most => Ok(texts),
        Some(_) => refuse(format!("{key} is over the limit of {most}")),
        None => refuse(format!("{key} is missing")),
    }
}

/// A value for each of `count` tokens.
fn each<T>(
    metadata: &Metadata,
    key: &str,
    count: usize,
    of: fn(Option<f64>) -> T,
) -> io::Result<Vec<T>> {
    match metadata.numbers(key) {
        Some(all) if all.len() < count => {
            refuse(format!("{key} has fewer than the {count} tokens"))
        }
        Some(all) => Ok(all.take(count).map(Some).map(of).collect()),
        None => Ok((0..count).map(|_| of(None)).collect()),
    }
}

impl Vocabulary {
    /// `keys` are the single values of the `metadata`.
    pub fn new(mut metadata: Metadata, mut keys: Keys) -> io::Result<Self> {
        let key = |name: &str| format!("tokenizer.ggml.{name}");
        let kind = keys.take::<String>(&key("model"))?.unwrap_or("none".into());
        if !["llama", "gpt2"].contains(&&*kind) {
            return refuse(format!(
                "{} = {kind:.100?} is not supported, only llama and gpt2",
                key("model")
            ));
        }
        for name in ["remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"]
        {
            keys.only(&key(name), json!(false))?;
        }
        let tokens = texts(&mut metadata, &key("tokens"), MAX_TOKENS)?;
        let count = tokens.iter().len();
        let (model, adds_start, usual) = if kind == "llama" {
            let scores =
                each(&metadata, &key("scores"), count, |score| score.unwrap_or(0.0) as f32)?;
            let adds_space = keys.take(&key("add_space_prefix"))?.unwrap_or(true);
            (Model::SentencePiece { scores, adds_space }, true, [1, 2, 0].map(Some))
        } else {
            let words = Words::new(&keys.take(&key("pre"))?.unwrap_or(String::from("default")))?;
            let all = texts(&mut metadata, &key("merges"), MAX_MERGES)?;
            // Of two alike, the earlier counts.
            let ranks =
                (0..all.iter().len()).rev().filter_map(|at| Some((all.get(at)?.into(), at as u32)));
            let (mut merges, adds_start) = (HashMap::default(), words.is_like_llama3);
            merges.reserve(all.iter().len());
            merges.extend(ranks);
            (Model::Bytes { merges, words }, adds_start, [None; 3])
        };
        let mut kinds = each(&metadata, &key("token_type"), count, |code| {
            match code.map(|code| code as i32) {
                Some(2 | 3) => Kind::Control,
                Some(4) => Kind::UserDefined,
                Some(5) => Kind::Unused,
                _ => Kind::Normal,
            }
        })?;
        let ids: HashMap<Box<[u8]>, u32> = tokens.iter().map(Box::from).zip(0..).collect();

        let mut id = |name: &str, usual: Option<u32>| {
            let id = keys.take::<i64>(&key(&format!("{name}_token_id")))?.or(usual.map(i64::from));
            io::Result::Ok(id.filter(|id| (0..count as i64).contains(id)).map(|id| id as u32))
        };
        let (start, end, unknown) =
            (id("bos", usual[0])?, id("eos", usual[1])?, id("unknown", usual[2])?);
        let mut ends =
            Vec::from_iter(ENDS.iter().filter_map(|text| ids.get(text.as_bytes()).copied()));
        ends.iter().for_each(|&end| kinds[end as usize] = Kind::Control);
        // To Qwen it is a tag of HTML like any other.
        ends.extend(ids.get(&b"</s>"[..]).filter(|&&id| kinds[id as usize] == Kind::Control));
        ends.extend(end);
        for name in ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
            ends.extend(id(name, None)?);
        }
        let text = |id: u32| {
            String::from_utf8_lossy(tokens.get(id as usize).unwrap_or_default()).into_owned()
        };
        let named = [("bos", start), ("eos", end), ("unk", unknown), ("pad", id("padding", None)?)];
        let named =
            named.into_iter().filter_map(|(name, id)| Some((format!("{name}_token"), text(id?))));

        let special =
            (0..).zip(&kinds).filter(|(_, kind)| [Kind::Control, Kind::UserDefined].contains(kind));
        let special = special.map(|(id, _)| (text(id), id)).filter(|(text, _)| !text.is_empty());
        let mut special = Vec::from_iter(special.take(MAX_SPECIAL + 1));
        if special.len() > MAX_SPECIAL {
            return refuse(format!("its special tokens are over the limit of {MAX_SPECIAL}"));
        }
        special.sort_by_key(|(text, _)| Reverse(text.len()));
        let adds_start = keys.take(&key("add_bos_token"))?.unwrap_or(adds_start);
        let adds_end = keys.flag(&key("add_eos_token"))?;
        let name = keys.take::<String>("general.name")?.unwrap_or_default().to_lowercase();
        Ok(Self {
            named: named.collect(),
            around: [start.filter(|_| adds_start), end.filter(|_| adds_end)],
            trims: name.contains("phi-3") || name.contains("phi3"),
            texts: tokens,
            start,
            ends,
            kinds,
            ids,
            finder: AhoCorasick::new(special.iter().map(|(text, _)| text))
                .map_err(io::Error::other)?,
            special,
            model,
            unknown,
        })
    }

    pub fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.special.iter().map(|(text, _)| &**text)
    }

    pub fn control_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let all = self.special.iter().map(|(text, id)| (*id, &**text));
        all.filter(|&(id, _)| self.kinds[id as usize] == Kind::Control)
    }

    fn id(&self, text: impl AsRef<[u8]>) -> Option<u32> {
        self.ids.get(text.as_ref()).copied()
    }

    /// The special tokens in a text, and what is between them.
    fn fragments<'a>(&self, text: &'a str) -> Vec<Fragment<'a>> {
        // Of two that overlap the longer wins, wherever it starts. So each pass takes the longest
        // that any stretch of text has, and leaves the stretches between them.
        let (mut stretches, mut tokens) = (Vec::from_iter(Some(0..text.len())), Vec::new());
        while let Some(stretch) = stretches.pop() {
            let (mut longest, mut found) = (0, Vec::new());
            for own in self.finder.find_overlapping_iter(Input::new(text).range(stretch.clone())) {
                if own.len() > longest {
                    (longest, found) = (own.len(), Vec::new());
                }
                found.extend(
                    (own.len() == longest).then_some((own.pattern().as_usize(), own.start())),
                );
            }
            found.sort_unstable();
            let mut taken = BTreeMap::new();
            for (number, start) in found {
                let before = taken.range(..start + longest).next_back();
                if before.is_some_and(|(_, &end)| end > start) {
                    continue;
                }
                let (special, id) = &self.special[number];
                let next = taken.range(start..).next().map_or(stretch.end, |(&next, _)| next);
                let trims = self.trims && !["<unk>", "<s>", "<|endoftext|>"].contains(&&**special);
                let is_space = |c: char| trims && (c.is_ascii_whitespace() || c == '\x0b');
                let end = next - text[start + longest..next].trim_start_matches(is_space).len();
                taken.insert(start, end);
                tokens.push((start, end, *id));
            }
            if !taken.is_empty() {
                let starts = [stretch.start].into_iter().chain(taken.values().copied());
                let gaps = starts.zip(taken.keys().copied().chain([stretch.end]));
                stretches.extend(gaps.map(|(start, end)| start..end).filter(|gap| !gap.is_empty()));
            }
        }
        tokens.sort_unstable();
        let (mut fragments, mut done) = (Vec::new(), 0);
        for (start, end, id) in tokens {
            fragments.extend([Fragment::Text(&text[done..start]), Fragment::Token(id)]);
            done = end;
        }
        fragments.push(Fragment::Text(&text[done..]));
        fragments
    }

    /// With any token that the file wants before a text, unless the text starts with it. The one that
    /// it wants after a text comes only if that `is_whole`, and is not from a chat template.
    pub fn encode(&self, text: &str, is_whole: bool) -> tokenizers::Result<Vec<u32>> {
        let mut tokens = Vec::new();
        let plain = |text| if is_whole { Cow::from(text) } else { unescape(text) };
        for fragment in self.fragments(text) {
            match (fragment, &self.model) {
                (Fragment::Token(id), _) => tokens.push(id),
                (Fragment::Text(""), _) => {}
                (Fragment::Text(text), Model::SentencePiece { scores, adds_space }) => {
                    let text = format!("{}{}", if *adds_space { " " } else { "" }, plain(text));
                    self.by_scores(&text.replace(' ', SPACE), scores, &mut tokens);
                }
                (Fragment::Text(text), Model::Bytes { merges, words }) => {
                    for word in words.split(&plain(text))? {
                        let word =
                            String::from_iter(word.bytes().map(|byte| LETTERS[usize::from(byte)]));
                        match self.id(&word).filter(|_| words.is_like_llama3) {
                            Some(id) => tokens.push(id),
                            None => self.by_merges(&word, merges, &mut tokens),
                        }
                    }
                }
            }
        }
        let start = self.around[0].filter(|start| tokens.first() != Some(start));
        Ok(start.into_iter().chain(tokens).chain(self.around[1].filter(|_| is_whole)).collect())
    }

    fn by_scores(&self, text: &str, scores: &[f32], tokens: &mut Vec<u32>) {
        // The bits of a float are in its order, once those of negative ones are turned round.
        let rank = |pair: &str, _| {
            let id = self.id(pair).filter(|&id| self.kinds[id as usize] != Kind::Control)?;
            let score = scores[id as usize];
            Some(i64::from(score.abs().to_bits()) * if score < 0.0 { 1 } else { -1 })
        };
        for piece in merge(text, rank).into_iter().map(|piece| &text[piece]) {
            let of_byte =
                |byte: u8| self.id(format!("<0x{byte:02X}>")).or(self.id([byte])).or(self.unknown);
            match self.id(piece) {
                Some(id) => tokens.push(id),
                None => tokens.extend(piece.bytes().filter_map(of_byte)),
            }
        }
    }

    fn by_merges(&self, word: &str, merges: &HashMap<Box<[u8]>, u32>, tokens: &mut Vec<u32>) {
        let rank = |pair: &str, middle| {
            let (left, right) = pair.split_at(middle);
            merges.get([left, right].join(" ").as_bytes()).map(|&rank| rank.into())
        };
        for piece in merge(word, rank).into_iter().map(|piece| &word[piece]) {
            match self.id(piece) {
                Some(id) => tokens.push(id),
                None => tokens.extend(piece.bytes().filter_map(|byte| self.id([byte]))),
            }
        }
    }

    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let Some(text) = self.texts.get(token as usize).map(String::from_utf8_lossy) else {
            return Vec::new();
        };
        match (self.kinds[token as usize], &self.model) {
            (Kind::Unused, _) => Vec::new(),
            (Kind::Control | Kind::UserDefined, _) => text.bytes().collect(),
            (_, Model::SentencePiece { .. }) => of_sentencepiece(&text),
            (_, Model::Bytes { .. }) => of_byte_level(&text),
        }
    }

    pub fn decode(&self, tokens: &[u32], skips_special: bool) -> String {
        let is_shown = |&&token: &&u32| {
            !skips_special || self.kinds.get(token as usize) != Some(&Kind::Control)
        };
        let bytes = tokens.iter().filter(is_shown).flat_map(|&token| self.bytes(token));
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    /// llama.cpp keeps the vocabularies of real models, with texts and its tokens for them.
    #[test]
    #[ignore = "needs the source of llama.cpp, which scripts/test fetches"]
    fn the_tokens_are_those_of_llama_cpp() {
        let folder = PathBuf::from(std::env::var_os("HETR_TEST_LLAMA_CPP").unwrap()).join("models");
        for name in
            ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2", "refact", "starcoder", "mpt"]
        {
            let file = |suffix| folder.join(format!("ggml-vocab-{name}.gguf{suffix}"));
            let metadata = hetr_io::gguf::Model::open(&file("")).unwrap().metadata;
            let keys = Keys::of(metadata.values.clone());
            let vocabulary =
                Vocabulary { around: [None; 2], ..Vocabulary::new(metadata, keys).unwrap() };
            let [texts, answers] =
                [".inp", ".out"].map(|suffix| std::fs::read_to_string(file(suffix)).unwrap());
            assert!(answers.lines().count() > 40);
            for (text, answer) in texts.split("\n__ggml_vocab_test__\n").zip(answers.lines()) {
                let expected =
                    Vec::from_iter(answer.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
                assert_eq!(vocabulary.encode(text, true).unwrap(), expected, "{name}: {text:?}");
                let decoded = vocabulary.decode(&expected, false);
                assert!(decoded == text || decoded == format!(" {text}"), "{name}: {decoded:?}");
            }
        }
    }
}
