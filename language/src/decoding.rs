//! Choosing the next token, by the caller's settings and the model's together.

use std::path::PathBuf;

use hetr_graph::random::{threefry, uniform_f64};
use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use llguidance::toktrie::SimpleVob;

use super::Sampling;
use super::distribution::{Distribution, Truncation};
use super::generation_config::GenerationConfig;
use super::penalties::{Penalties, Sequence};

const USUAL_MAX_TOKENS: usize = 128;

pub struct Decoding {
    pub ends: Vec<u32>,
    /// The caller's, before which a text ends.
    pub stop_strings: Vec<String>,
    /// The model's, with which it ends, as in Transformers.
    pub last_strings: Vec<String>,
    /// The file that the model's settings come from.
    path: PathBuf,
    max_new_tokens: Option<usize>,
    max_length: Option<usize>,
    temperature: f64,
    truncation: Truncation,
    penalties: Penalties,
    seed: u64,
}

impl Decoding {
    pub fn new(sampling: &Sampling, model: &GenerationConfig) -> Result<Self> {
        let check =
            |name: &str, value: Option<f64>, range: &str, is_valid: fn(f64) -> bool| match value
                .filter(|&value| !(value.is_finite() && is_valid(value)))
            {
                Some(value) => Err(Error::Setting(format!("{name} must be {range}, not {value}"))),
                None => Ok(value),
            };
        let temperature =
            check("the temperature", sampling.temperature, "0 or more", |t| t >= 0.0)?;
        let top_p =
            check("top-p", sampling.top_p, "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)?;
        let repetition =
            check("the repetition penalty", sampling.repetition_penalty, "above 0", |r| r > 0.0)?;
        let min_p = check("min-p", sampling.min_p, "from 0 to 1", |p| (0.0..=1.0).contains(&p))?;
        let presence =
            check("the presence penalty", sampling.presence_penalty, "finite", |_| true)?;
        let frequency =
            check("the frequency penalty", sampling.frequency_penalty, "finite", |_| true)?;
        for &(_, bias) in &sampling.biases {
            check("a logit bias", Some(bias), "finite", |_| true)?;
        }
        if sampling.stop_strings.iter().any(String::is_empty) {
            return Err(Error::Setting("a stop string cannot be empty".into()));
        }

        let model = if sampling.ignores_generation_config { model.bare() } else { model.clone() };
        if let Some(obstacle) = model.obstacle {
            let problem = format!(
                "{obstacle}; to generate without the model's settings, use \
                 --ignore-generation-config or Sampling::ignore_generation_config"
            );
            return Err(errors::file(model.path, problem));
        }
        let biases = sampling.biases.iter().map(|&(token, bias)| (vec![token], bias as f32));
        Ok(Self {
            ends: if sampling.ignores_end_tokens { Vec::new() } else { model.ends },
            stop_strings: sampling.stop_strings.clone(),
            last_strings: model.stop_strings,
            path: model.path,
            max_new_tokens: sampling.max_tokens.or(model.max_new_tokens),
            max_length: model.max_length,
            temperature: temperature.unwrap_or(model.temperature),
            truncation: Truncation {
                top_k: sampling.top_k.unwrap_or(model.truncation.top_k),
                top_p: top_p.unwrap_or(model.truncation.top_p),
                min_p: min_p.unwrap_or(model.truncation.min_p),
                ..model.truncation
            },
            penalties: Penalties {
                repetition: repetition.map_or(model.penalties.repetition, |penalty| penalty as f32),
                presence: presence.unwrap_or(0.0) as f32,
                frequency: frequency.unwrap_or(0.0) as f32,
                biases: model.penalties.biases.into_iter().chain(biases).collect(),
                ..model.penalties
            },
            seed: sampling.seed,
        })
    }

    /// The most tokens that a prompt of `len` tokens may grow to.
    pub fn limit(&self, len: usize) -> Result<usize> {
        match (self.max_new_tokens, self.max_length) {
            (None, Some(most)) if len < most => Ok(most),
            (None, Some(most)) => Err(errors::file(
                self.path.clone(),
                format!(
                    "max_length = {most} leaves no room after a prompt of {len} tokens; \
                     ask for a number of tokens with --max-tokens or Sampling::new"
                ),
            )),
            (new, _) => Ok(len.saturating_add(new.unwrap_or(USUAL_MAX_TOKENS))),
        }
    }

    /// The token that follows `sequence`, which is that of the prompt with this `number`. It is
    /// one of the `allowed`, if those are given.
    pub fn choose(
        &self,
        mut logits: Vec<f32>,
        sequence: Sequence<'_>,
        number: usize,
        allowed: Option<&SimpleVob>,
    ) -> Result<u32> {
        let position = sequence.tokens.len();
        let is_damaged = logits
            .iter()
            .fold(false, |any, &logit| any | logit.is_nan() | (logit == f32::INFINITY));
        if is_damaged || !logits.iter().any(|logit| logit.is_finite()) {
            return Err(Error::Data(format!(
                "the logits for position {position} are not finite; the weights may be damaged"
            )));
        }
        self.penalties.apply(&mut logits, sequence, &self.ends);
        if let Some(allowed) = allowed {
            let forbidden = (0..).zip(&mut logits).filter(|(token, _)| !allowed.is_allowed(*token));
            forbidden.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        }
        let (likeliest, top) = first_greatest(&logits);
        if top == f32::NEG_INFINITY {
            let problem = format!("its settings rule out every token at position {position}");
            return Err(errors::file(self.path.clone(), problem));
        } else if self.temperature == 0.0 || top == f32::INFINITY {
            return Ok(likeliest);
        }
        let mut distribution = Distribution::softmax(&logits, top, self.temperature);
        distribution.truncate(&self.truncation);
        let uniform = uniform_f64(threefry(self.seed, number as u64) as i64, position as i64);
        Ok(distribution.quantile(1.0 - uniform))
    }
}

/// The position and the value of the first of the greatest logits. Most runs have none greater than
/// the best so far, which takes a few vector instructions to see.
fn first_greatest(logits: &[f32]) -> (u32, f32) {
    const RUN: usize = 64;
    let mut best = (0, f32::NEG_INFINITY);
    for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        if run.iter().fold(false, |any, &logit| any | (logit > best.1)) {
            let greater = |best: (u32, f32), (token, &logit)| {
                if logit > best.1 { (token, logit) } else { best }
            };
            best = (first..).zip(run).fold(best, greater);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(sampling: &Sampling, logits: &[f32], number: usize) -> Result<u32> {
        let sequence = Sequence { tokens: &[0], prompt: 1, limit: 9 };
        Decoding::new(sampling, &GenerationConfig::default())?.choose(
            logits.into(),
            sequence,
            number,
            None,
        )
    }

    #[test]
    fn draws_have_the_distribution_that_is_asked_for() {
        let logits = [0.1f32, 0.5, 0.0, 0.15, 0.25].map(f32::ln);
        let warm = Sampling::new(1).temperature(1.0);
        for (sampling, weights) in [
            (Sampling::new(1).top_p(0.9), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (warm.clone(), [0.1, 0.5, 0.0, 0.15, 0.25]),
            (warm.temperature(0.5), [0.01, 0.25, 0.0, 0.0225, 0.0625]),
            (warm.top_p(0.8), [0.0, 0.5, 0.0, 0.15, 0.25]),
            (warm.top_p(0.7), [0.0, 0.5, 0.0, 0.0, 0.25]),
            (warm.top_p(1e-9), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (warm.top_k(2), [0.0, 0.5, 0.0, 0.0, 0.25]),
            (warm.top_k(9), [0.1, 0.5, 0.0, 0.15, 0.25]),
            (warm.min_p(0.4), [0.0, 0.5, 0.0, 0.0, 0.25]),
            (warm.repetition_penalty(2.0), [0.01, 0.5, 0.0, 0.15, 0.25]),
        ] {
            let mut counts = [0.0; 5];
            (0..20_000)
                .for_each(|at| counts[choose(&sampling, &logits, at).unwrap() as usize] += 1.0);
            for (count, weight) in counts.into_iter().zip(weights) {
                let share = weight / weights.iter().sum::<f64>();
                assert!(
                    (count / 20_000.0 - share).abs()
                        <= 0.1 * share.min(0.15) + 0.003 * share.ceil(),
                    "{sampling:?}: {counts:?}"
                );
            }
        }
        assert!(choose(&warm, &[0.0, f32::NAN], 0).is_err());
    }
}
