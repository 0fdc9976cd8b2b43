//! What the commands for language models share.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use super::not_negative;
use super::output::printable;
use crate::language::{End, LanguageModel, Sampling};
use crate::nn::Quantize;
use crate::{Devices, Result};

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A GGUF file, a folder with config.json, tokenizer.json and safetensors, or
    /// OWNER/REPO[@REVISION][/FILE.gguf] on Hugging Face
    pub model: PathBuf,
    /// Keep the weights in a smaller form
    #[arg(long, value_enum, value_name = "FORM")]
    quantize: Option<Quantize>,
    /// A LoRA adapter from PEFT, as a folder or a Hugging Face id; may be repeated
    #[arg(long, value_name = "ADAPTER")]
    lora: Vec<PathBuf>,
    /// Divide the experts of a mixture among these devices, wherever the rest is
    #[arg(long, value_name = "cpu:0,cpu:1")]
    experts: Option<Devices>,
}

impl ModelFlags {
    pub fn open(&self) -> Result<LanguageModel> {
        let model =
            self.lora.iter().try_fold(LanguageModel::open(&self.model)?, LanguageModel::lora)?;
        let model = self.quantize.into_iter().fold(model, LanguageModel::quantize);
        Ok(self.experts.iter().cloned().fold(model, LanguageModel::experts))
    }
}

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// Stop after this many tokens [default: the model's, or 128; in a chat, what fits]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's, or 0]
    #[arg(long, value_name = "T", value_parser = not_negative)]
    temperature: Option<f64>,
    /// Draw among this many of the likeliest tokens; 0 is all [default: the model's, or 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw among the fewest tokens that have this much probability together [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f64>,
    /// Draw among the tokens with at least this share of the likeliest's probability [default: the model's, or 0]
    #[arg(long, value_name = "P", value_parser = share)]
    min_p: Option<f64>,
    /// Above 1, tokens that the text already has become less likely [default: the model's, or 1]
    #[arg(long, value_name = "R", value_parser = positive)]
    repetition_penalty: Option<f64>,
    /// Take this from the logit of each token that the continuation already has
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// The same for each time that it has the token
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// End the text just before this would appear in it; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the tokens that end a text
    #[arg(long)]
    ignore_eos: bool,
    /// Take none of the model's defaults but the tokens that start and end a text
    #[arg(long)]
    ignore_generation_config: bool,
    /// The seed of the draws
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

fn probability(text: &str) -> Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|&number| number > 0.0 && number <= 1.0)
        .ok_or("write a number above 0 and at most 1")
}

fn share(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&number| number <= 1.0).ok_or("write a number from 0 to 1")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&number| number > 0.0).ok_or("write a number above 0")
}

impl SamplingFlags {
    pub fn sampling(&self) -> Sampling {
        let mut sampling =
            self.max_tokens.map_or_else(Sampling::default, Sampling::new).seed(self.seed);
        let numbers = [
            (self.temperature, Sampling::temperature as fn(&Sampling, f64) -> Sampling),
            (self.top_p, Sampling::top_p),
            (self.min_p, Sampling::min_p),
            (self.repetition_penalty, Sampling::repetition_penalty),
            (self.presence_penalty, Sampling::presence_penalty),
            (self.frequency_penalty, Sampling::frequency_penalty),
        ];
        for (number, set) in numbers {
            sampling = number.iter().fold(sampling, |sampling, &number| set(&sampling, number));
        }
        sampling = self.top_k.iter().fold(sampling, |sampling, &count| sampling.top_k(count));
        sampling = self.stop.iter().fold(sampling, |sampling, text| sampling.stop(text));
        sampling = if self.ignore_eos { sampling.ignore_eos() } else { sampling };
        if self.ignore_generation_config { sampling.ignore_generation_config() } else { sampling }
    }
}

/// A file or a pipe gets the very text.
pub fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    let text = if stdout.is_terminal() { printable(text) } else { text.into() };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Why a text has ended, for `--json`.
pub fn end_name(end: Option<End>) -> &'static str {
    match end {
        Some(End::Text) => "text",
        Some(End::MaxTokens) => "max_tokens",
        Some(End::Context) => "context",
        _ => "stopped",
    }
}
