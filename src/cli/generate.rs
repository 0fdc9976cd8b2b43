//! `hetr generate`

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::PathBuf;

use bytesize::ByteSize;
use hetr_graph::Array;
use hetr_runtime::internal::{Task, errors};
use hetr_train::internal::ArraysExt;
use serde_json::json;

use super::language::{ModelFlags, SamplingFlags, end_name, write};
use super::{Format, remark};
use crate::data::Arrays;
use crate::language::{Continuation, End, Generation, LanguageModel};
use crate::{DeviceCost, Flags, Result};

#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to continue, or the message to a chat model; several share a batch
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Continue the prompt as it is written, without the model's chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Write the first prompt's `tokens`, with its continuation, and the `logits` after each to this .npz or .safetensors file
    #[arg(long, value_name = "FILE", value_parser = archive)]
    logits: Option<PathBuf>,
    #[command(flatten)]
    placement: Flags,
}

fn archive(text: &str) -> Result<PathBuf, &'static str> {
    let holds_several =
        [".npz", ".safetensors"].iter().any(|suffix| text.to_lowercase().ends_with(suffix));
    holds_several.then(|| text.into()).ok_or("name a .npz or .safetensors file")
}

impl Generate {
    pub fn carry_out(self, format: Format) -> Result<()> {
        self.logits.iter().try_for_each(|path| hetr_io::check_writable(path))?;
        let (model, sampling) = (self.model.open()?, self.sampling.sampling());
        let model = if self.raw { model.raw() } else { model };
        let lengths = self.prompt.iter().map(|prompt| Ok(model.tokens(prompt)?.len()));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        let (model, context) = hetr_language::internal::sized_for(model, &lengths, &sampling)?;
        let mut generator = model.start(self.placement.builder())?;

        // The first continuation is shown as it comes, and the others when all have ended.
        let (is_shown, mut written) = (crate::rank() == 0 && format == Format::Text, Ok(()));
        let mut task = Some(Task::start("generating"));
        let generation = generator.stream(&self.prompt, &sampling, |number, text| {
            if is_shown && number == 0 && written.is_ok() {
                task = None;
                written = write(text);
            }
            // Ranks must stay in step.
            if written.is_err() && crate::ranks() == 1 {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        drop(task);
        let devices = generator.devices()?;
        if let Some(path) = &self.logits {
            let tokens =
                [model.tokens(&self.prompt[0])?, generation.continuations[0].tokens.clone()]
                    .concat();
            let (logits, mut arrays) = (generator.logits(&tokens)?, Arrays::default());
            arrays.insert(
                "tokens",
                Array::from_view(&Vec::from_iter(tokens.into_iter().map(i64::from))),
            );
            arrays.insert("logits", Array::from_view(&logits));
            if crate::rank() == 0 {
                arrays.write(path)?;
            }
        }
        if is_shown {
            let others = generation.continuations[1..]
                .iter()
                .map(|continuation| format!("\n{}", continuation.text));
            let rest =
                others.chain(io::stdout().is_terminal().then(|| "\n".into())).collect::<String>();
            if let Err(error) = written.and_then(|()| write(&rest))
                && error.kind() != io::ErrorKind::BrokenPipe
            {
                return Err(errors::file("stdout".into(), error.to_string()));
            }
        }
        if crate::rank() == 0 {
            // Where both go to one place, the summary needs a line of its own.
            let gap = if is_shown && !io::stdout().is_terminal() { "\n" } else { "" };
            remark(gap.to_owned() + &summary(&generation, lengths.iter().sum(), context, &devices));
            for (number, continuation) in (1..).zip(&generation.continuations) {
                if let Some(reason) = why_blank(continuation, &model, self.raw) {
                    let whose = if lengths.len() > 1 {
                        format!(" for prompt {number}")
                    } else {
                        String::new()
                    };
                    remark(format!("warning: there is no text{whose}, because {reason}"));
                }
            }
        }
        format.json(to_json(&generation, &devices))
    }
}

/// Why a continuation has nothing to see, if so.
fn why_blank(continuation: &Continuation, model: &LanguageModel, is_raw: bool) -> Option<String> {
    let Continuation { text, tokens, end, .. } = continuation;
    let advice = match (model.is_chat(), is_raw) {
        (true, _) => {
            "a prompt that starts with a special token is not put into the chat template, and with \
             --raw none is"
        }
        (false, true) => "a chat model may need its template, which --raw leaves out",
        (false, false) => {
            "it has no chat template, so write a prompt that calls for a continuation"
        }
    };
    Some(match (tokens.len(), end) {
        _ if !text.trim().is_empty() => return None,
        (0, _) => "no tokens were asked for".into(),
        (1, End::Text) => format!("the model ended the text at once; {advice}"),
        _ if text.is_empty() => "the model made only special tokens, which --json shows".into(),
        _ => "the model made only white space".into(),
    })
}

/// The tokens after the first of each prompt.
fn decoded(generation: &Generation) -> usize {
    generation
        .continuations
        .iter()
        .map(|continuation| continuation.tokens.len().saturating_sub(1))
        .sum()
}

fn summary(
    generation: &Generation,
    prompted: usize,
    context: usize,
    devices: &[DeviceCost],
) -> String {
    let made: usize =
        generation.continuations.iter().map(|continuation| continuation.tokens.len()).sum();
    let mut lines = vec![format!(
        "{prompted} prompt tokens in {:.0?}; {made} new tokens",
        generation.prompt_time
    )];
    if !generation.decode_time.is_zero() {
        lines[0] += &format!(
            " at {:.1} tokens/s",
            decoded(generation) as f64 / generation.decode_time.as_secs_f64()
        );
    }
    if generation.continuations.iter().any(|continuation| continuation.end == End::Context) {
        lines.push(format!(
            "warning: it stopped early, because the model's context of {context} tokens is full"
        ));
    }
    lines.extend(
        devices.iter().map(|cost| format!("{}: {}", cost.device, ByteSize(cost.peak_bytes as u64))),
    );
    lines.join("\n")
}

fn to_json(generation: &Generation, devices: &[DeviceCost]) -> serde_json::Value {
    let continuations = generation.continuations.iter().map(|continuation| {
        let end = end_name(Some(continuation.end));
        json!({ "text": continuation.text, "tokens": continuation.tokens, "end": end })
    });
    let device = |cost: &DeviceCost| json!({ "device": cost.device.to_string(), "peak_bytes": cost.peak_bytes });
    json!({
        "continuations": Vec::from_iter(continuations),
        "prompt_ms": 1e3 * generation.prompt_time.as_secs_f64(),
        "token_ms": 1e3 * generation.decode_time.as_secs_f64() / decoded(generation) as f64,
        "devices": Vec::from_iter(devices.iter().map(device)),
    })
}
