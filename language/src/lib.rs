//! The language models of hetr: decoders, tokenizers, sampling and serving. Internal: depend on `hetr`
//! instead.

mod adapter;
mod cache;
mod chat;
mod config;
mod decoder;
mod decoding;
mod description;
mod distribution;
mod engine;
mod escape;
mod family;
mod files;
mod generation_config;
mod generator;
mod gguf;
mod grammar;
#[cfg(feature = "serve")]
mod http;
mod intake;
#[doc(hidden)]
pub mod internal;
mod keys;
mod openai;
mod pages;
mod penalties;
mod pieces;
mod reply;
mod request;
mod rotary;
mod row;
mod runner;
mod sampling;
mod scheduler;
mod schema;
mod stream;
mod tensors;
mod text;
mod tojson;
mod tokenizer_class;
mod tokenizer_config;
mod tools;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hetr_runtime::internal::{errors, shares_as_pipeline};
use hetr_runtime::{Builder, Devices, Error, Result};
use hetr_train::nn::{Quantize, Weights};

use self::adapter::Adapter;
use self::cache::Cache;
use self::chat::ChatTemplate;
use self::config::Config;
use self::decoding::Decoding;
use self::description::Description;
pub use self::engine::{Engine, Status};
use self::generation_config::GenerationConfig;
pub use self::generator::{Continuation, Generation, Generator};
#[cfg(feature = "serve")]
pub use self::http::Server;
use self::pages::{PAGE, Pool};
pub use self::reply::{Candidate, End, Logprobs, Reply, ToolCall};
pub use self::request::{Message, Request, ToolChoice};
use self::runner::{CHUNK, Runner};
pub use self::sampling::Sampling;
pub use self::stream::Stream;
use self::text::Tokenizer;
use self::tokenizer_config::TokenizerConfig;

/// The context that a generator has room for, unless it is told or the model has less.
const USUAL_CONTEXT: usize = 2048;
/// The same for an engine.
const SERVING_CONTEXT: usize = 8192;
/// The batch of an engine, unless it is told.
const SERVING_BATCH: usize = 16;
/// The replies that may wait for an engine, unless it is told.
const USUAL_QUEUE: usize = 128;
/// The most tokens of all sequences together.
const MAX_CACHE: usize = 1 << 28;

/// A language model whose files have been found and checked.
///
/// ```
/// use hetr::language::{LanguageModel, Request, Sampling};
/// use hetr::{Transformer, nn::Quantize};
///
/// let name = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let name = "../tests/it/fixtures/language/llama";
/// let model = LanguageModel::open(name)?.raw().quantize(Quantize::Int8).batch(4).context(128);
/// assert!(!model.is_chat() && model.tokens("Hello")?.len() < model.max_context());
///
/// let mut generator = model.start(Transformer::builder())?;
/// generator.generate(&["Once upon a time"], &Sampling::new(4))?;
///
/// let engine = model.cache(256).queue(16).engine(Transformer::builder())?;
/// engine.complete(&Request::text("Once upon a time").sampling(Sampling::new(4)))?;
/// # Ok::<(), hetr::Error>(())
/// ```
///
/// A mixture of experts with an adapter. Its experts are on the CPU, and the rest is on a GPU:
///
/// ```no_run
/// use hetr::{Device, Devices, Transformer, language::LanguageModel};
///
/// let model = LanguageModel::open("Qwen/Qwen3-30B-A3B")?.lora("my-adapter")?;
/// let settings = Transformer::builder().devices(Devices::gpu([0]));
/// let generator = model.experts(Device::cpu(0)).start(settings)?;
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LanguageModel {
    /// The file that describes it.
    config: PathBuf,
    is_gguf: bool,
    description: Arc<Description>,
    weights: Weights,
    adapters: Vec<Adapter>,
    tokenizer: Arc<Tokenizer>,
    chat_template: Option<Arc<ChatTemplate>>,
    generation: Arc<GenerationConfig>,
    expert_devices: Option<Devices>,
    batch: usize,
    context: usize,
    /// Whether the user has set these two, since an engine has other defaults.
    has_batch: bool,
    has_context: bool,
    /// Those of the cache, if it has less than a whole context for each of the batch.
    pages: Option<usize>,
    queue: usize,
}

/// What the files of a model hold.
struct Contents {
    description: Description,
    weights: Weights,
    tokenizer: Tokenizer,
    chat_template: Option<ChatTemplate>,
    generation: GenerationConfig,
}

impl Contents {
    fn of_folder(folder: &Path) -> Result<Self> {
        let config = Config::read(&folder.join(files::CONFIG))?;
        let tokenizer_config = TokenizerConfig::read(folder, &config)?;
        Ok(Self {
            description: config.description,
            weights: Weights::open(folder)?,
            tokenizer: Tokenizer::open(&folder.join(files::TOKENIZER), &tokenizer_config)?,
            chat_template: ChatTemplate::find(folder, &tokenizer_config)?,
            generation: GenerationConfig::read(folder)?,
        })
    }
}

impl LanguageModel {
    /// Opens a GGUF file, or a folder with `config.json`, `tokenizer.json` and safetensors. Otherwise
    /// it is `OWNER/REPO[@REVISION][/FILE.gguf]` on Hugging Face, and is downloaded unless the cache
    /// has it.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let path = files::find_model(name.as_ref())?;
        let is_gguf = !path.is_dir();
        let Contents { description, weights, tokenizer, chat_template, generation } =
            if is_gguf { gguf::open(&path)? } else { Contents::of_folder(&path)? };
        let config = if is_gguf { path } else { path.join(files::CONFIG) };
        let misfit = |problem| {
            errors::file(config.clone(), format!("it does not fit the weights: {problem}"))
        };
        Ok(Self {
            weights: tensors::arrange(weights, &description).map_err(misfit)?,
            adapters: Vec::new(),
            tokenizer: tokenizer.into(),
            chat_template: chat_template.map(Arc::new),
            generation: generation.into(),
            expert_devices: None,
            batch: 1,
            context: description.context.min(USUAL_CONTEXT),
            has_batch: false,
            has_context: false,
            pages: None,
            queue: USUAL_QUEUE,
            description: description.into(),
            config,
            is_gguf,
        })
    }

    /// Adds a LoRA adapter that PEFT has saved: a folder, or else a Hugging Face id.
    pub fn lora(mut self, name: impl AsRef<Path>) -> Result<Self> {
        let folder = files::find_adapter(name.as_ref())?;
        self.adapters.push(Adapter::open(&folder, &self.description, self.adapters.len())?);
        Ok(self)
    }

    /// Divides the experts of a mixture among these devices, wherever the rest of the model is.
    pub fn experts(self, devices: impl Into<Devices>) -> Self {
        Self { expert_devices: Some(devices.into()), ..self }
    }

    /// Keeps the weights of the matmuls in a smaller form.
    pub fn quantize(self, form: Quantize) -> Self {
        Self { weights: self.weights.quantize(form), ..self }
    }

    /// How many prompts are continued at once. The default is 1, and 16 for an engine.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, has_batch: true, ..self }
    }

    /// How many tokens a prompt and its continuation may have. The default is 2048, and 8192 for an
    /// engine, or [`max_context`](Self::max_context) if that is less.
    pub fn context(self, context: usize) -> Self {
        Self { context, has_context: true, ..self }
    }

    /// How many tokens the cache holds for the whole batch: at least one context, and by default one
    /// for each prompt, or two for an engine. When it is full, the latest prompts wait.
    pub fn cache(self, tokens: usize) -> Self {
        Self { pages: Some(tokens.div_ceil(PAGE)), ..self }
    }

    /// How many replies may wait for a place in the batch of an [`Engine`]. The default is 128.
    pub fn queue(self, queue: usize) -> Self {
        Self { queue, ..self }
    }

    /// The longest context that the model is made for.
    pub fn max_context(&self) -> usize {
        self.description.context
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
        self.checked(self.tokenizer.encode_rendered(&template.apply(text, &self.tokenizer)?)?)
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
        let known = self.description.vocabulary;
        match tokens.iter().find(|&&token| token as usize >= known) {
            Some(token) => Err(errors::file(
                self.tokenizer.path.clone(),
                format!("it gives the token {token}, but the model's vocab_size is {known}"),
            )),
            None => Ok(tokens),
        }
    }

    /// One for each window that its layers have.
    fn pools(&self) -> Vec<Pool> {
        let windows = BTreeSet::from_iter(self.description.layers.iter().map(|layer| layer.window));
        let pool = |window: Option<usize>| {
            // A call writes all of its keys before its first token attends.
            let reach = window.map_or(self.context, |window| window + CHUNK + PAGE);
            let each = reach.min(self.context).div_ceil(PAGE);
            Pool { window, each, total: (self.batch * each).min(self.pages.unwrap_or(usize::MAX)) }
        };
        windows.into_iter().map(pool).collect()
    }

    fn new_cache(&self) -> Cache {
        Cache::new(self.batch, self.context, self.pools())
    }

    /// Places the model as `settings` say, and has the devices load their weights. Shares without a
    /// split are those of a pipeline.
    pub fn start(&self, settings: Builder) -> Result<Generator> {
        self.check()?;
        Ok(Generator { runner: Runner::start(self, shares_as_pipeline(settings))? })
    }

    /// The same for requests that come at any time. It compiles every plan that they can need.
    pub fn engine(&self, settings: Builder) -> Result<Engine> {
        let batch = if self.has_batch { self.batch } else { SERVING_BATCH };
        let context =
            if self.has_context { self.context } else { self.max_context().min(SERVING_CONTEXT) };
        let pages = self.pages.or(Some(context.saturating_mul(2).div_ceil(PAGE)));
        let model = Self { batch, context, pages, ..self.clone() };
        model.check()?;
        if hetr_runtime::ranks() > 1 {
            return Err(Error::Setting(
                "an engine runs in one process, and not in each rank; place it with --nodes or --hostfile".into(),
            ));
        }
        Engine::start(model, shares_as_pipeline(settings))
    }

    fn check(&self) -> Result<()> {
        let (batch, context, most) = (self.batch, self.context, self.max_context());
        if batch == 0 || !(1..=most).contains(&context) {
            return Err(Error::Setting(format!(
                "the model takes a batch from 1 on and a context from 1 to {most}, not {batch} and {context}"
            )));
        }
        if batch.saturating_mul(context.next_multiple_of(PAGE)) > MAX_CACHE {
            return Err(Error::Setting(format!(
                "a batch of {batch} contexts of {context} is over the limit of {MAX_CACHE} tokens"
            )));
        }
        if self.expert_devices.is_some() && self.description.experts.is_none() {
            return Err(Error::Setting(
                "devices were given for experts, but the model has none".into(),
            ));
        }
        match self.pages.map(|pages| pages.saturating_mul(PAGE)) {
            Some(cache) if cache < context => Err(Error::Setting(format!(
                "a cache of {cache} tokens cannot hold the context of {context}"
            ))),
            _ => Ok(()),
        }
    }
}
