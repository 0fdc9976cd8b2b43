//! What `AutoTokenizer` of Transformers 5 makes of the files beside `tokenizer.json`.
//!
//! Like it, this passes over `add_bos_token` and `add_eos_token`: where there is a `tokenizer.json`,
//! that file alone says which tokens go around a text.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use hetr_runtime::Result;
use hetr_runtime::internal::at;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{AddedToken, ModelWrapper, Tokenizer};

use super::config::Config;
use super::files::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use super::keys::Keys;
use super::tokenizer_class::Class;

/// In the order in which new ones get their ids.
const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A token, written as its text or with its options.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a token")]
enum Token {
    Text(String),
    Options {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        #[serde(default)]
        special: bool,
    },
}

impl Token {
    fn into_added(self, is_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, true),
            Self::Options { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = special || is_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tokens, or tokens by name")]
enum Extra {
    Listed(Vec<Token>),
    Named(IndexMap<String, Token>),
}

#[derive(Default)]
pub struct TokenizerConfig {
    /// The special tokens that have a name, such as `bos_token`.
    pub named: IndexMap<String, AddedToken>,
    pub chat_template: Option<Value>,
    /// Those among them that only the class has named.
    of_class: Vec<&'static str>,
    extra: Vec<AddedToken>,
    /// By id. Those of `added_tokens_decoder` are complete, and those of `added_tokens.json` are not.
    added: BTreeMap<u32, AddedToken>,
    is_added_complete: bool,
    class: Option<Class>,
    /// The class is merely the usual one for the model.
    is_class_assumed: bool,
    legacy: bool,
    add_prefix_space: Option<bool>,
    split_special_tokens: bool,
    clean_up_spaces: bool,
    clean_up_spaces_for_bpe: bool,
}

impl TokenizerConfig {
    pub fn read(folder: &Path, model: &Config) -> Result<Self> {
        let path = folder.join(TOKENIZER_CONFIG);
        let keys = Keys::read_optional(&path)?.unwrap_or_default();
        let mut config = at(&path, |_| Self::of(keys, model))?;
        // These older files count only where the newer key is absent.
        if !config.is_added_complete {
            let [special, added] = [SPECIAL_TOKENS, ADDED_TOKENS].map(|file| folder.join(file));
            if let Some(keys) = Keys::read_optional(&special)? {
                at(&special, |_| config.take_special_tokens(keys))?;
            }
            if let Some(keys) = Keys::read_optional(&added)? {
                at(&added, |_| config.take_added_tokens(keys))?;
            }
        }
        Ok(config)
    }

    fn of(mut keys: Keys, model: &Config) -> io::Result<Self> {
        let declared = keys.take::<String>("tokenizer_class")?.or(model.tokenizer_class.clone());
        let class = declared
            .as_deref()
            .map_or(Class::usual_for(model.description.family.model_type), Class::named);
        let added: Option<BTreeMap<u32, Token>> = keys.take("added_tokens_decoder")?;
        keys.only("sanitize_control_tokens", json!(false))?;
        let mut flag = |key| Ok::<_, io::Error>(keys.take(key)?.unwrap_or(false));
        let mut config = Self {
            legacy: flag("legacy")?,
            split_special_tokens: flag("split_special_tokens")?,
            clean_up_spaces: flag("clean_up_tokenization_spaces")?,
            clean_up_spaces_for_bpe: flag(
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
            )?,
            add_prefix_space: keys.take("add_prefix_space")?,
            chat_template: keys.take("chat_template")?,
            is_added_complete: added.is_some(),
            added: added
                .into_iter()
                .flatten()
                .map(|(id, token)| (id, token.into_added(false)))
                .collect(),
            class,
            is_class_assumed: declared.is_none(),
            ..Self::default()
        };
        for &(name, text) in class.iter().flat_map(|class| class.special_tokens()) {
            if !keys.is_null(name) {
                config.named.insert(name.into(), AddedToken::from(text, true));
                config.of_class.push(name);
            }
        }
        config.take_special_tokens(keys)?;
        Ok(config)
    }

    fn take_special_tokens(&mut self, mut keys: Keys) -> io::Result<()> {
        let mut named = Vec::new();
        for name in NAMED {
            named.extend(keys.take::<Token>(name)?.map(|token| (name.to_owned(), token)));
        }
        let mut listed = Vec::new();
        for key in ["extra_special_tokens", "additional_special_tokens"] {
            match keys.take(key)? {
                Some(Extra::Listed(tokens)) if listed.is_empty() => listed = tokens,
                Some(Extra::Named(tokens)) => named.extend(tokens),
                _ => {}
            }
        }
        // A model may have names of its own. Flags such as `add_bos_token` are no tokens.
        let own = keys.into_rest().into_iter().filter(|(key, _)| key.ends_with("_token"));
        named.extend(own.filter_map(|(key, value)| Some((key, Token::deserialize(value).ok()?))));
        self.of_class.retain(|own| named.iter().all(|(name, _)| name != own));
        self.named.extend(named.into_iter().map(|(name, token)| (name, token.into_added(true))));
        self.named
            .sort_by_cached_key(|name, _| NAMED.iter().take_while(|known| known != &name).count());
        self.extra.extend(listed.into_iter().map(|token| token.into_added(true)));
        Ok(())
    }

    fn take_added_tokens(&mut self, keys: Keys) -> io::Result<()> {
        for (text, id) in BTreeMap::<String, u32>::deserialize(Value::Object(keys.into_rest()))? {
            let is_special = self.special().any(|token| token.content == text);
            self.added.insert(id, AddedToken::from(text, is_special));
        }
        Ok(())
    }

    fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.values().chain(&self.extra)
    }

    /// Changes the tokenizer of a `tokenizer.json`, which may be one that works on bytes.
    pub fn apply(&self, tokenizer: &mut Tokenizer, is_byte_level: bool) -> tokenizers::Result<()> {
        let mut added = self.added.clone();
        if !self.is_added_complete {
            added.extend(tokenizer.get_added_tokens_decoder());
        }
        let class =
            self.class.filter(|class| class.fits(tokenizer, is_byte_level, self.is_class_assumed));
        if let Some(class) = class {
            class.rebuild(tokenizer, self.add_prefix_space, self.legacy)?;
        }
        for token in added.values_mut() {
            token.special |= self.named.values().any(|named| named.content == token.content);
        }
        tokenizer.add_tokens(added.into_values())?;
        // A token that is there already keeps its options.
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let holds = |name: &str| class.is_some() || !self.of_class.contains(&name);
        let named = self.named.iter().filter(|(name, _)| holds(name)).map(|(_, token)| token);
        let new = named.chain(&self.extra).filter(|token| !known.contains_key(&token.content));
        let new = Vec::from_iter(new.cloned());
        tokenizer.add_tokens(new)?;
        tokenizer.set_encode_special_tokens(self.split_special_tokens);
        Ok(())
    }

    pub fn cleans_up_spaces(&self, tokenizer: &Tokenizer) -> bool {
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
        self.clean_up_spaces && (!is_bpe || self.clean_up_spaces_for_bpe)
    }
}
