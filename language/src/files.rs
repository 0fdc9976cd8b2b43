//! Finds a model's files, on this machine or on Hugging Face.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use hetr_io::huggingface::{ModelFiles, Name, Repository, Snapshot};
use hetr_io::safetensors::{INDEX, WHOLE, shards};
use hetr_io::{gguf, refuse};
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
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const OPTIONAL: [&str; 6] = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
];

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// A GGUF file, or the folder of a model. A path wins over a repository of that name, unless the
/// name starts with `hf:`.
pub fn find_model(model: &Path) -> Result<PathBuf> {
    match at(model, Name::of)? {
        Some(name) if gguf::has_suffix(&name.path) => fetch(model, &Listed(gguf::parts(&name.path)), name),
        Some(name) => fetch(model, &Files { subfolder: name.path.clone() }, name),
        None if model.is_dir() && !model.join(CONFIG).exists() => at(model, only_gguf_in),
        None if model.exists() || gguf::has_suffix(model) => Ok(model.into()),
        None => Err(errors::file(
            model.into(),
            "it is neither a folder nor a GGUF file nor a Hugging Face id such as openai-community/gpt2".into(),
        )),
    }
}

/// The folder of an adapter.
pub fn find_adapter(adapter: &Path) -> Result<PathBuf> {
    match at(adapter, Name::of)? {
        Some(name) => {
            let files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|file| within(&name.path, file));
            fetch(adapter, &Listed(files.into()), name)
        }
        None if adapter.is_dir() => Ok(adapter.into()),
        None => Err(errors::file(
            adapter.into(),
            format!("an adapter is a folder or a Hugging Face id, with {ADAPTER_CONFIG}"),
        )),
    }
}

/// Where the path of `name` is, once the `files` are in the cache.
fn fetch(typed: &Path, files: &impl ModelFiles<Error = Error>, name: Name) -> Result<PathBuf> {
    let path = name.path.clone();
    Ok(at(typed, |_| Repository::new(name))?.fetch(files)?.join(path))
}

/// The GGUF model in a folder, or else the folder.
fn only_gguf_in(folder: &Path) -> io::Result<PathBuf> {
    let names =
        folder.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let names =
        names.filter(|name| gguf::has_suffix(name)).map(|name| gguf::parts(&name).remove(0));
    match &Vec::from_iter(BTreeSet::from_iter(names))[..] {
        [] => Ok(folder.into()),
        [only] => Ok(folder.join(only)),
        several => {
            refuse(format!("it has several GGUF files, so name one: {}", several.join(", ")))
        }
    }
}

fn within(folder: &str, file: &str) -> String {
    if folder.is_empty() { file.into() } else { format!("{folder}/{file}") }
}

/// Files that are all needed.
struct Listed(Vec<String>);

impl ModelFiles for Listed {
    type Error = Error;

    fn first(&self) -> String {
        self.0[0].clone()
    }

    fn is_complete(&self, root: &Path) -> bool {
        self.0.iter().all(|file| root.join(file).is_file())
    }

    fn fetch(&self, snapshot: &Snapshot<'_>) -> Result<()> {
        self.0.iter().try_for_each(|file| Ok(snapshot.fetch(file).map(drop)?))
    }
}

/// Those of a model of Transformers.
struct Files {
    subfolder: String,
}

impl Files {
    fn name(&self, file: &str) -> String {
        within(&self.subfolder, file)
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
