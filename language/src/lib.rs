//! The language models of hetr: decoders, tokenizers and sampling. Internal: depend on `hetr`
//! instead.

mod chat;
mod config;
mod decoding;
mod distribution;
mod family;
mod folder;
mod generation_config;
mod generator;
mod gpt2;
#[doc(hidden)]
pub mod internal;
mod keys;
mod llama;
mod penalties;
mod rotary;
mod sampling;
mod text;
mod tojson;
mod tokenizer_class;
mod tokenizer_config;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hetr_runtime::internal::errors;
use hetr_runtime::{Builder, Error, Result};
use hetr_train::nn::{Quantize, Weights};

use self::chat::ChatTemplate;
use self::config::Config;
use self::decoding::Decoding;
use self::family::Family;
use self::generation_config::GenerationConfig;
pub use self::generator::{Continuation, End, Generation, Generator};
pub use self::sampling::Sampling;
use self::text::Tokenizer;
use self::tokenizer_config::TokenizerConfig;

/// The context that a generator has room for, unless it is told or the model has less.
const USUAL_CONTEXT: usize = 2048;

/// A GPT-2 or Llama model whose files have been found and checked.
#[derive(Clone, Debug)]
#[must_use]
pub struct LanguageModel {
    folder: PathBuf,
    family: Arc<dyn Family>,
    weights: Weights,
    tokenizer: Arc<Tokenizer>,
    chat_template: Option<Arc<ChatTemplate>>,
    generation: Arc<GenerationConfig>,
    batch: usize,
    context: usize,
}

impl LanguageModel {
    /// Opens a folder with `config.json`, `tokenizer.json` and safetensors, or else the Hugging Face
    /// model `OWNER/REPO` or `OWNER/REPO@REVISION`, which is downloaded unless the cache has it.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let folder = folder::find(name.as_ref())?;
        let config = Config::read(&folder.join(folder::CONFIG))?;
        let tokenizer_config = TokenizerConfig::read(&folder, &config)?;
        let family = config.family;
        Ok(Self {
            weights: Weights::open(&folder)?.without_prefix(family.prefix()),
            tokenizer: Tokenizer::open(&folder.join(folder::TOKENIZER), &tokenizer_config)?.into(),
            chat_template: ChatTemplate::find(&folder, &tokenizer_config)?.map(Arc::new),
            generation: GenerationConfig::read(&folder)?.into(),
            batch: 1,
            context: family.max_context().min(USUAL_CONTEXT),
            family,
            folder,
        })
    }

    /// Keeps the weights of the matmuls in a smaller form.
    pub fn quantize(self, form: Quantize) -> Self {
        Self { weights: self.weights.quantize(form), ..self }
    }

    /// How many prompts are continued at once. The default is 1.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// How many tokens a prompt and its continuation may have, which sizes the cache. The default is
    /// 2048, or [`max_context`](Self::max_context) if that is less.
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The longest context that the model is made for.
    pub fn max_context(&self) -> usize {
        self.family.max_context()
    }

    /// Continues prompts as they are written, even if the model has a chat template.
    pub fn raw(self) -> Self {
        Self { chat_template: None, ..self }
    }

    /// Whether a prompt is taken as a user's message, and put into the model's chat template.
    pub fn is_chat(&self) -> bool {
        self.chat_template.is_some()
    }

    /// The tokens of a prompt, in the model's chat template if it has one. A prompt that is already
    /// written in the template is not put into it again.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.chat_template else { return self.raw_tokens(text) };
        self.checked(self.tokenizer.encode_exactly(&template.apply(text, &self.tokenizer)?)?)
    }

    fn raw_tokens(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(self.tokenizer.encode(text)?)
    }

    fn decoding(&self, sampling: &Sampling) -> Result<Decoding> {
        Decoding::new(sampling, &self.generation)
    }

    /// At least one token, and only those that the model knows.
    fn checked(&self, mut tokens: Vec<u32>) -> Result<Vec<u32>> {
        if tokens.is_empty() {
            tokens.push(self.generation.start.or(self.tokenizer.start).ok_or_else(|| {
                Error::Data("the prompt is empty, and the model has no token to start with".into())
            })?);
        }
        let known = self.family.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= known) {
            Some(token) => Err(errors::file(
                self.folder.join(folder::TOKENIZER),
                format!("it gives the token {token}, but the model's vocab_size is {known}"),
            )),
            None => Ok(tokens),
        }
    }

    /// Places the model as `settings` say, and has the devices load their weights.
    pub fn start(&self, settings: Builder) -> Result<Generator> {
        let (batch, context, most) = (self.batch, self.context, self.max_context());
        if batch == 0 || !(1..=most).contains(&context) {
            return Err(Error::Setting(format!(
                "the model takes a batch from 1 on and a context from 1 to {most}, not {batch} and {context}"
            )));
        }
        Generator::start(self.clone(), settings.build()?)
    }
}
