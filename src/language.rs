//! Generating text with a pretrained language model, on any placement. A [`Generator`] continues
//! a list of prompts, and an [`Engine`] answers conversations as they come.
//!
//! ```
//! use hetr::language::{LanguageModel, Sampling};
//! use hetr::{Devices, Transformer};
//!
//! let name = "openai-community/gpt2";
//! # let name = "tests/it/fixtures/language/llama";
//! let model = LanguageModel::open(name)?;
//! let mut generator = model.start(Transformer::builder().devices(Devices::cpu(0..2)))?;
//! let generation = generator.generate(&["The history of computing"], &Sampling::new(32))?;
//! println!("{}", generation.continuations[0].text);
//! # Ok::<(), hetr::Error>(())
//! ```

#[cfg(feature = "serve")]
#[doc(inline)]
pub use hetr_language::Server;
#[doc(inline)]
pub use hetr_language::{
    Candidate, Continuation, End, Engine, Generation, Generator, LanguageModel, Logprobs, Message,
    Reply, Request, Sampling, Status, Stream, ToolCall, ToolChoice,
};
#[doc(no_inline)]
pub use serde_json::json;
