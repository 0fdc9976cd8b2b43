//! Finds a model's files, on this machine or on Hugging Face.

use std::path::{Path, PathBuf};

use hetr_io::huggingface::{ModelFiles, Name, Repository, Snapshot};
use hetr_io::safetensors::{INDEX, WHOLE, shards};
use hetr_runtime::internal::{at, errors};
use hetr_runtime::{Error, Result};

use super::config::Config;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
const OPTIONAL: [&str; 5] =
    [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE];

/// A folder of that name wins over a repository, unless the name starts with `hf:`.
pub fn find(model: &Path) -> Result<PathBuf> {
    match at(model, Name::of)? {
        Some(name) => {
            let files = Files { subfolder: name.path.clone() };
            let root = at(model, |_| Repository::new(name))?.fetch(&files)?;
            Ok(root.join(files.subfolder))
        }
        None if model.is_dir() => Ok(model.into()),
        None => Err(errors::file(
            model.into(),
            "it is neither a folder nor a Hugging Face id such as openai-community/gpt2".into(),
        )),
    }
}

struct Files {
    subfolder: String,
}

impl Files {
    fn name(&self, file: &str) -> String {
        if self.subfolder.is_empty() { file.into() } else { format!("{}/{file}", self.subfolder) }
    }
}

impl ModelFiles for Files {
    type Error = Error;

    fn first(&self) -> String {
        self.name(CONFIG)
    }

    fn is_complete(&self, root: &Path) -> bool {
        let has = |file: &str| root.join(self.name(file)).is_file();
        let has_shards = || {
            shards(&root.join(self.name(INDEX)))
                .is_ok_and(|shards| shards.iter().all(|shard| has(shard)))
        };
        has(CONFIG) && has(TOKENIZER) && (has(WHOLE) || has_shards())
    }

    fn fetch(&self, snapshot: &Snapshot<'_>) -> Result<()> {
        let fetch = |file: &str| snapshot.fetch(&self.name(file));
        let look_for = |file: &str| snapshot.look_for(&self.name(file));
        // A model that cannot be run is refused before its weights are fetched.
        Config::read(&fetch(CONFIG)?)?;
        // These come before the weights, so that a complete folder has them.
        OPTIONAL.into_iter().try_for_each(|file| look_for(file).map(drop))?;
        fetch(TOKENIZER)?;
        if look_for(WHOLE)?.is_some() {
            return Ok(());
        }
        let index = look_for(INDEX)?.ok_or_else(|| {
            let problem = "the repository has neither this file nor shards of it";
            snapshot.error(&self.name(WHOLE), problem)
        })?;
        shards(&index)?.iter().try_for_each(|shard| Ok(fetch(shard).map(drop)?))
    }
}
