//! Generating text with a pretrained language model, on any placement.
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

#[doc(inline)]
pub use hetr_language::{Continuation, End, Generation, Generator, LanguageModel, Sampling};
