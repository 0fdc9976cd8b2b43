//! Rotary positions: each pair of elements, half a vector apart, turns at its own rate.

use std::f64::consts::TAU;
use std::io;

use hetr_io::refuse;
use hetr_runtime::{Axis, DType, Tensor};
use ndarray::Array1;
use serde_json::{Map, Value, json};

use super::keys::Keys;

const TRAINED: &str = "original_max_position_embeddings";

#[derive(Debug)]
pub struct Rotary {
    /// Radians per position, for each pair.
    rates: Vec<f64>,
    gain: f64,
}

impl Rotary {
    /// Transformers 5 writes `rope_parameters`, and earlier versions `rope_theta` and `rope_scaling`.
    pub fn new(model: &mut Keys, head_dim: usize, context: usize) -> io::Result<Self> {
        if head_dim % 2 == 1 {
            return refuse(format!("rotary positions need an even head_dim, not {head_dim}"));
        }
        let (old, new) = (model.take("rope_scaling")?, model.take("rope_parameters")?);
        let mut keys =
            Keys::of(old.filter(|old: &Map<_, _>| !old.is_empty()).or(new).unwrap_or_default());
        // Other keys mean nothing to Transformers, but this one holds a whole set of parameters.
        keys.only("full_attention", Value::Null)?;
        let base = keys.positive("rope_theta", model.positive("rope_theta", 1e4)?)?;
        for keys in [&mut *model, &mut keys] {
            keys.only("partial_rotary_factor", json!(1))?;
            keys.only("rope_interleaved", json!(false))?;
        }
        let (new, old): (Option<String>, _) = (keys.take("rope_type")?, keys.take("type")?);
        let kind = new.or(old).unwrap_or("default".into());
        let trained = model.size(TRAINED, keys.size(TRAINED, context)?)? as f64;
        let factor = match &*kind {
            "linear" | "llama3" => keys.positive("factor", None)?,
            "yarn" => keys.positive("factor", context as f64 / trained)?,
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
            "yarn" => {
                let gain_for = |scale: f64| 1.0 + 0.1 * scale * factor.max(1.0).ln();
                let mut given =
                    |key| Ok::<_, io::Error>(keys.take::<f64>(key)?.filter(|&x| x != 0.0));
                let usual_gain = match (given("mscale")?, given("mscale_all_dim")?) {
                    (Some(scale), Some(all)) => gain_for(scale) / gain_for(all),
                    _ => gain_for(1.0),
                };
                gain = keys.positive("attention_factor", usual_gain)?;
                let pair_that_turns = |times: f64| {
                    head_dim as f64 * (trained / (times * TAU)).ln() / (2.0 * base.ln())
                };
                let mut first = pair_that_turns(keys.positive("beta_fast", 32.0)?);
                let mut last = pair_that_turns(keys.positive("beta_slow", 1.0)?);
                if keys.take("truncate")?.unwrap_or(true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(head_dim as f64 - 1.0));
                Box::new(move |pair, _| ramp(pair, first, last))
            }
            _ => {
                return refuse(format!(
                    "the rope_type {kind:?} is not supported, only default, linear, dynamic, llama3 and yarn"
                ));
            }
        };
        let rate = |pair: f64| {
            let rate = base.powf(-2.0 * pair / head_dim as f64);
            rate + slowed(pair, rate) * (rate / factor - rate)
        };
        Ok(Self { rates: (0..head_dim / 2).map(|pair| rate(pair as f64)).collect(), gain })
    }

    /// The function that turns vectors along `head_dim` to these `positions`.
    pub fn at<'g>(
        &self,
        positions: Tensor<'g>,
        head_dim: Axis<'g>,
    ) -> impl Fn(Tensor<'g>) -> Tensor<'g> + use<'g> {
        let (g, half) = (positions.graph(), self.rates.len());
        // The sign that the first half's partners need comes with the sine.
        let rates = self.rates.iter().map(|rate| -rate).chain(self.rates.iter().copied());
        let angles = positions.cast(DType::F32)
            * g.constant(&Array1::from_iter(rates.map(|rate| rate as f32)), head_dim);
        let (cos, sin) = (angles.cos() * self.gain, angles.sin() * self.gain);
        move |x| {
            x * cos
                + g.concat(
                    [x.slice(head_dim, half..2 * half), x.slice(head_dim, 0..half)],
                    head_dim,
                ) * sin
        }
    }
}

/// 0 up to `from`, and 1 from `to` on.
fn ramp(x: f64, from: f64, to: f64) -> f64 {
    ((x - from) / if to == from { 1e-3 } else { to - from }).clamp(0.0, 1.0)
}
