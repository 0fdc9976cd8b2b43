//! Rotary positions: each pair of elements of a query or a key turns at its own rate.

use std::f64::consts::TAU;
use std::io;

use hetr_io::refuse;
use serde_json::{Map, Value, json};

use super::keys::Keys;

const TRAINED: &str = "original_max_position_embeddings";

#[derive(Debug)]
pub struct Rotary {
    /// Radians per position, for each pair.
    rates: Vec<f32>,
    /// Those of a sequence of more than so many tokens, if they differ.
    long: Option<(usize, Vec<f32>)>,
    gain: f64,
}

impl Rotary {
    /// That of a model, and then that of its layers with a window if they have their own.
    ///
    /// Transformers 5 writes `rope_parameters`, and earlier versions `rope_theta` and `rope_scaling`.
    pub fn all(model: &mut Keys, head_dim: usize, context: usize) -> io::Result<Vec<Self>> {
        let old = model.take("rope_scaling")?.filter(|old: &Map<_, _>| !old.is_empty());
        let mut new = Keys::of(model.take("rope_parameters")?.unwrap_or_default());
        let mut sets = Vec::new();
        if let Some(base) =
            model.optional("rope_local_base_freq", |keys, key| keys.positive(key, None))?
        {
            sets.push(Keys::of(new.take("sliding_attention")?.unwrap_or_default()));
            sets[0].default_to("rope_theta", base);
            new = new.take("full_attention")?.map_or(new, Keys::of);
        }
        sets.insert(0, old.map_or(new, Keys::of));
        sets[0].default_to("rope_theta", model.positive("rope_theta", 1e4)?);
        model.only("rope_interleaved", json!(false))?;
        let share = model.positive("partial_rotary_factor", 1.0)?;
        let trained = model.optional(TRAINED, |keys, key| keys.size(key, None))?;
        let new = |mut keys: Keys| {
            keys.default_to("partial_rotary_factor", share);
            trained.into_iter().for_each(|trained| keys.set(TRAINED, trained));
            Self::new(keys, head_dim, context)
        };
        sets.into_iter().map(new).collect()
    }

    fn new(mut keys: Keys, head_dim: usize, context: usize) -> io::Result<Self> {
        // Other keys mean nothing to Transformers, but this one holds a whole set of parameters.
        keys.only("full_attention", Value::Null)?;
        keys.only("rope_interleaved", json!(false))?;
        let turned =
            (head_dim as f64 * keys.positive("partial_rotary_factor", 1.0)? + 1e-9) as usize;
        if turned % 2 == 1 || !(1..=head_dim).contains(&turned) {
            return refuse(format!(
                "rotary positions turn pairs, and not {turned} elements of a head_dim of {head_dim}"
            ));
        }
        let base = keys.positive("rope_theta", 1e4)?;
        let (new, old): (Option<String>, _) = (keys.take("rope_type")?, keys.take("type")?);
        let mut divisors: [Option<Vec<f64>>; 2] =
            [keys.take("short_factor")?, keys.take("long_factor")?];
        let kind = match new.or(old).unwrap_or("default".into()) {
            // Early files of Phi-3 have other names for it.
            kind if ["su", "yarn"].contains(&&*kind) && divisors[0].is_some() => "longrope".into(),
            kind => kind,
        };
        let trained = keys.size(TRAINED, context)? as f64;
        let factor = match &*kind {
            "linear" | "llama3" => keys.positive("factor", None)?,
            "yarn" | "longrope" => keys.positive("factor", context as f64 / trained)?,
            _ => 1.0,
        };

        // How far each pair, given with its rate, is slowed by the factor: from 0 to 1.
        let mut gain = 1.0;
        let slowed: Box<dyn Fn(f64, f64) -> f64> = match &*kind {
            // Dynamic scaling only begins beyond the model's context.
            "default" | "dynamic" => Box::new(|_, _| 0.0),
            "linear" => Box::new(|_, _| 1.0),
            "llama3" => {
                let (low, high) = (
                    keys.positive("low_freq_factor", None)?,
                    keys.positive("high_freq_factor", None)?,
                );
                Box::new(move |_, rate| 1.0 - ramp(trained * rate / TAU, low, high))
            }
            "longrope" => {
                let usual_gain = (1.0 + factor.max(1.0).ln() / trained.max(2.0).ln()).sqrt();
                gain = keys.positive("attention_factor", usual_gain)?;
                Box::new(|_, _| 0.0)
            }
            "yarn" => {
                let gain_for = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
                let mut given =
                    |key| Ok::<_, io::Error>(keys.take::<f64>(key)?.filter(|&x| x != 0.0));
                let usual_gain = match (given("mscale")?, given("mscale_all_dim")?) {
                    (Some(scale), Some(all)) => gain_for(scale) / gain_for(all),
                    _ => gain_for(1.0),
                };
                gain = keys.positive("attention_factor", usual_gain)?;
                let pair_that_turns =
                    |times: f64| turned as f64 * (trained / (times * TAU)).ln() / (2.0 * base.ln());
                let mut first = pair_that_turns(keys.positive("beta_fast", 32.0)?);
                let mut last = pair_that_turns(keys.positive("beta_slow", 1.0)?);
                if keys.take("truncate")?.unwrap_or(true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(turned as f64 - 1.0));
                Box::new(move |pair, _| ramp(pair, first, last))
            }
            _ => {
                return refuse(format!(
                    "the rope_type {kind:?} is not supported, only default, linear, dynamic, llama3, yarn and longrope"
                ));
            }
        };
        if kind != "longrope" {
            divisors.fill(Some(vec![1.0; turned / 2]));
        }
        let rates = |name: &str, divisors: &Option<Vec<f64>>| {
            let fits =
                |all: &&Vec<f64>| all.len() == turned / 2 && all.iter().all(|&own| own > 0.0);
            let Some(divisors) = divisors.as_ref().filter(fits) else {
                return refuse(format!("{name} must be {} numbers above zero", turned / 2));
            };
            let rate = |(pair, divisor): (usize, &f64)| {
                let rate = base.powf(-2.0 * pair as f64 / turned as f64) / divisor;
                (rate + slowed(pair as f64, rate) * (rate / factor - rate)) as f32
            };
            Ok(Vec::from_iter(divisors.iter().enumerate().map(rate)))
        };
        let (rates, long) =
            (rates("short_factor", &divisors[0])?, rates("long_factor", &divisors[1])?);
        Ok(Self { long: (long != rates).then_some((trained as usize, long)), rates, gain })
    }

    /// Slows each pair by its divisor.
    pub fn slow_down(&mut self, divisors: &[f32]) {
        self.rates.iter_mut().zip(divisors).for_each(|(rate, divisor)| *rate /= divisor);
    }

    pub fn pairs(&self) -> usize {
        self.rates.len()
    }

    pub fn is_long(&self, len: usize) -> bool {
        self.long.as_ref().is_some_and(|(most, _)| len > *most)
    }

    /// The cosine and the sine of each pair at a position, times the gain.
    pub fn at(&self, position: usize, is_long: bool) -> impl Iterator<Item = [f32; 2]> {
        let long = self.long.as_ref().filter(|_| is_long);
        long.map_or(&self.rates, |(_, rates)| rates).iter().map(move |rate| {
            let (sin, cos) = (position as f32 * rate).sin_cos();
            [cos, sin].map(|value| value * self.gain as f32)
        })
    }
}

/// 0 up to `from`, and 1 from `to` on.
fn ramp(x: f64, from: f64, to: f64) -> f64 {
    ((x - from) / if to == from { 1e-3 } else { to - from }).clamp(0.0, 1.0)
}
