//! Runs an optimizer on plain arrays, by compiling the same rule that a graph would hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use hetr_graph::{Array, Scalar, with_element};
use hetr_runtime::internal::{ComputationExt, ResultsExt};
use hetr_runtime::{Computation, DType, Error, Feed, Graph, Launcher, Result, Tensor, Transformer};
use hetr_train::internal::Portable;
use hetr_train::optim::Schedule;

use super::contribution::{gather, scatter};
use super::protocol::OptimizerConfig;
use super::tensor_type::TensorType;

/// The elements of one call. They stay in the cache, and no key needs much memory beside itself.
const CHUNK: usize = 1 << 16;
const MAX_COMPILED: usize = 64;

/// By names such as `adam.m`. Each is a scalar, or has the shape of its part.
pub type States = BTreeMap<String, Arc<Array>>;

/// An optimizer for one parameter, the parameter's dtype, and whether the rate is fed.
type Signature = (Portable, DType, bool);

#[derive(Default)]
pub struct Stepper {
    hetr: Option<Transformer>,
    compiled: Vec<(Signature, Compiled)>,
}

struct Compiled {
    computation: Computation,
    /// The value, and then each state.
    slots: Vec<Slot>,
}

struct Slot {
    input: String,
    dtype: DType,
    is_scalar: bool,
    /// Where its next value is among the results.
    result: usize,
}

fn input<'g>(name: &str, like: Tensor<'g>) -> Tensor<'g> {
    with_element!(like.dtype(), T => like.graph().input::<T>(name, like.axes()))
}

impl Stepper {
    /// Moves `value` and its `states` on by one step, in just these `rows` if there are any.
    pub fn step(
        &mut self,
        rule: &OptimizerConfig,
        name: &str,
        (value, states): (&mut Array, &mut States),
        (rows, gradient): (Option<&[usize]>, &Array),
    ) -> Result<()> {
        let signature =
            (rule.optimizer.clone().narrowed_to(name), value.dtype(), rule.rate.is_some());
        let compiled = self.compiled(signature, name)?;
        let state_name = |slot: &Slot| format!("{}.{}", rule.optimizer.name(), slot.input);
        let mut own = Vec::new();
        for slot in &compiled.slots[1..] {
            let shape = if slot.is_scalar { &[] } else { value.shape() };
            let (name, ty) =
                (state_name(slot), TensorType { dtype: slot.dtype, shape: shape.into() });
            own.push(match states.remove(&name) {
                None => ty.zeros().map_err(Error::Setting)?,
                Some(state) if TensorType::of(&state) == ty => Arc::unwrap_or_clone(state),
                Some(_) => return Err(Error::Setting(format!("its state {name} is not {ty}"))),
            });
        }
        let mut arrays = Vec::from_iter([value].into_iter().chain(&mut own));
        if let Some(rows) = rows {
            let slots = || compiled.slots.iter();
            let take = |(slot, array): (&Slot, &&mut Array)| {
                if slot.is_scalar { Array::clone(array) } else { gather(array, rows) }
            };
            let mut taken = Vec::from_iter(slots().zip(&arrays).map(take));
            compiled.run(rule, &mut Vec::from_iter(&mut taken), gradient)?;
            for ((slot, whole), next) in slots().zip(arrays).zip(taken) {
                if slot.is_scalar { *whole = next } else { scatter(whole, rows, &next) }
            }
        } else {
            compiled.run(rule, &mut arrays, gradient)?;
        }
        states
            .extend(compiled.slots[1..].iter().map(state_name).zip(own.into_iter().map(Arc::new)));
        Ok(())
    }

    fn compiled(&mut self, signature: Signature, name: &str) -> Result<&Compiled> {
        if let Some(at) = self.compiled.iter().position(|(known, _)| *known == signature) {
            return Ok(&self.compiled[at].1);
        }
        let hetr = match &self.hetr {
            Some(hetr) => hetr,
            None => self
                .hetr
                .insert(Transformer::builder().launcher(Launcher::Threads).threads(1).build()?),
        };
        let (g, (mut optimizer, dtype, feeds_rate)) = (Graph::new(), signature.clone());
        if feeds_rate {
            let rate = input("rate", g.scalar(0f64));
            optimizer = optimizer.with_schedule(Schedule::from(1.0).scaled_by(rate));
        }
        let element = g.open_axis("element");
        let [value, gradient] = [("value", dtype), ("gradient", dtype.widened())]
            .map(|(name, dtype)| with_element!(dtype, T => g.input::<T>(name, element)));
        let scale = input("scale", g.scalar(0f64)).cast(gradient.dtype());
        let pairs = optimizer.step(name, [value, gradient * scale], input);
        let computation = hetr.computation(pairs.iter().map(|[_, next]| *next))?;
        let slot = |&[now, next]: &[Tensor<'_>; 2]| Slot {
            input: now.name(),
            dtype: now.dtype(),
            is_scalar: now.axes().is_empty(),
            result: computation.function().result_position(next).expect("it is an output"),
        };
        let slots = pairs.iter().map(slot).collect();
        self.compiled.truncate(MAX_COMPILED);
        self.compiled.insert(0, (signature, Compiled { computation, slots }));
        Ok(&self.compiled[0].1)
    }
}

impl Compiled {
    /// `arrays` go by slot.
    fn run(
        &self,
        rule: &OptimizerConfig,
        arrays: &mut [&mut Array],
        gradient: &Array,
    ) -> Result<()> {
        let numbers = [("scale", Some(rule.gradient_scale)), ("rate", rule.rate)];
        let numbers = numbers
            .map(|(name, number)| Some((name, Array::scalar(DType::F64, Scalar::Float(number?)))));
        let total = gradient.elements();
        // A step without rows still counts.
        for start in (0..total.max(1)).step_by(CHUNK) {
            let (end, size) = (total.min(start + CHUNK), |array: &Array| array.dtype().size());
            // Few lengths make few plans.
            let padded = |array: &Array| {
                let (len, size) = ((end - start).next_power_of_two(), size(array));
                let (own, zeros) = (&array.bytes()[start * size..end * size], start + len - end);
                let bytes = [own, &vec![0; zeros * size]].concat();
                Array::from_buffer(array.dtype(), vec![len], bytes)
            };
            let mut inputs = vec![("gradient", padded(gradient))];
            for (slot, array) in self.slots.iter().zip(&*arrays) {
                inputs.push((
                    &slot.input,
                    if slot.is_scalar { Array::clone(array) } else { padded(array) },
                ));
            }
            let feeds = inputs.iter().chain(numbers.iter().flatten());
            let results =
                self.computation.run(feeds.map(|(name, array)| Feed::of_array(name, array)))?;
            for (slot, array) in self.slots.iter().zip(&mut *arrays) {
                let (next, size) = (results.arrays()[slot.result].bytes(), size(array));
                if !slot.is_scalar {
                    let chunk = &mut array.bytes_mut()[start * size..end * size];
                    chunk.copy_from_slice(&next[..chunk.len()]);
                } else if end == total {
                    array.bytes_mut().copy_from_slice(next);
                }
            }
        }
        Ok(())
    }
}
