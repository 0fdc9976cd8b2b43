//! PyTorch's optimizers as updates in the graph. Their settings are inputs, so that a scheduler
//! changes them without a new plan, and their state is PyTorch's own, tensor for tensor.

use std::collections::BTreeMap;

use hetr_graph::{DType, Init, Tensor};
use pyo3::prelude::*;

use crate::tensor::Dtype;
use crate::trace::{Builder, Value};

#[derive(FromPyObject)]
struct Parameter {
    value: Value,
    /// The position of its group among the optimizer's.
    group: usize,
    /// The options of that group that are turned on, with `adam` if it is one.
    options: Vec<String>,
    /// By PyTorch's key, the name and the dtype of each tensor of its state.
    state: BTreeMap<String, (String, Dtype)>,
    /// Whether this call's loss depends on it.
    has_gradient: bool,
}

#[derive(FromPyObject)]
pub struct Training {
    parameters: Vec<Parameter>,
    /// How many calls make a step.
    accumulate: usize,
    /// Whether this call is the last of them.
    applies: bool,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
}

/// A variable with its next value.
type Write<'g> = [Tensor<'g>; 2];

fn converted(x: Tensor<'_>, dtype: DType) -> Tensor<'_> {
    if x.dtype() == dtype { x } else { x.cast(dtype) }
}

impl Training {
    /// The updates, after the norm of the gradients if they are clipped by it. The name of each
    /// setting that they read, such as `param_groups.0.lr`, is added to `settings`.
    pub fn updates<'g>(
        &self,
        builder: &mut Builder<'g>,
        loss: Tensor<'g>,
        settings: &mut Vec<String>,
    ) -> Vec<Tensor<'g>> {
        let g = builder.graph;
        let variables =
            Vec::from_iter(self.parameters.iter().map(|own| builder.values[&own.value.number]));
        let (mut gradients, mut writes) = (Vec::new(), Vec::new());
        for (parameter, &w) in self.parameters.iter().zip(&variables) {
            let (gradient, write) = g.following(w, || self.gradient(parameter, w, loss));
            gradients.push(gradient);
            writes.push(Vec::from_iter(write));
        }
        let norm =
            self.clip_norm.filter(|_| self.applies).and_then(|_| norm(&variables, &gradients));
        let scale =
            norm.zip(self.clip_norm).map(|(norm, limit)| (limit / (norm + 1e-6)).minimum(1.0));

        let (mut outputs, mut inputs) = (Vec::from_iter(norm), BTreeMap::new());
        for (((parameter, w), mut gradient), mut writes) in
            self.parameters.iter().zip(variables).zip(gradients).zip(writes)
        {
            if self.applies {
                let names: &[_] = match parameter.has("adam") {
                    true => &["lr", "weight_decay", "beta1", "beta2", "eps"],
                    false => &["lr", "weight_decay", "momentum", "dampening"],
                };
                let setting = |key: &&str| {
                    let name = format!("param_groups.{}.{key}", parameter.group);
                    *inputs.entry(name).or_insert_with_key(|name| g.input::<f64>(name, []))
                };
                let numbers = Vec::from_iter(names.iter().map(setting));
                // The forward pass may have changed it.
                let value = builder.writes.remove(&parameter.value.number).unwrap_or(w);
                g.following(w, || {
                    gradient = scale
                        .map_or(gradient, |scale| gradient * converted(scale, gradient.dtype()));
                    gradient = self
                        .clip_value
                        .map_or(gradient, |most| gradient.maximum(-most).minimum(most));
                    let mut step = Step {
                        parameter,
                        w,
                        value: converted(value, gradient.dtype()),
                        writes: &mut writes,
                    };
                    let gradient = if parameter.has("maximize") { -gradient } else { gradient };
                    let next = if parameter.has("adam") {
                        step.adam(gradient, &numbers)
                    } else {
                        step.sgd(gradient, &numbers)
                    };
                    writes.push([w, next]);
                });
            }
            // With all assignments last, the whole rule fuses into one kernel.
            g.following(w, || {
                let rounded = Vec::from_iter(
                    writes.iter().map(|&[stored, next]| converted(next, stored.dtype())),
                );
                outputs.extend(
                    writes.iter().zip(rounded).map(|([stored, _], next)| stored.assign(next)),
                );
            });
        }
        settings.extend(inputs.into_keys());
        outputs
    }

    /// The gradient so far, and what becomes of the sum that earlier calls left.
    fn gradient<'g>(
        &self,
        parameter: &Parameter,
        w: Tensor<'g>,
        loss: Tensor<'g>,
    ) -> (Tensor<'g>, Option<Write<'g>>) {
        let dtype = w.dtype().widened();
        let own = || converted(loss.gradient(w), dtype);
        if self.accumulate == 1 {
            return (own(), None);
        }
        let sum =
            w.graph().variable_of(dtype, &format!("{}.grad", w.name()), w.axes(), Init::Zeros);
        let total = if parameter.has_gradient { sum + own() / self.accumulate as f64 } else { sum };
        let zero = || converted(w.graph().scalar(0f32), dtype).broadcast(w.axes());
        (total, Some([sum, if self.applies { zero() } else { total }]))
    }
}

/// Each term is added where its variable is, so the sum crosses between stages only once.
fn norm<'g>(variables: &[Tensor<'g>], gradients: &[Tensor<'g>]) -> Option<Tensor<'g>> {
    let dtype =
        gradients.iter().map(|gradient| gradient.dtype()).max_by_key(|dtype| dtype.size())?;
    let add = |total: Option<Tensor<'g>>, (&w, &gradient): (&Tensor<'g>, &Tensor<'g>)| {
        w.graph().following(w, || {
            let squares = converted((gradient * gradient).sum(gradient.axes()), dtype);
            Some(total.map_or(squares, |total| total + squares))
        })
    };
    variables.iter().zip(gradients).fold(None, add).map(Tensor::sqrt)
}

impl Parameter {
    fn has(&self, option: &str) -> bool {
        self.options.iter().any(|own| own == option)
    }
}

/// One parameter's step, which computes in at least f32.
struct Step<'g, 'a> {
    parameter: &'a Parameter,
    w: Tensor<'g>,
    value: Tensor<'g>,
    writes: &'a mut Vec<Write<'g>>,
}

impl<'g> Step<'g, '_> {
    fn scalar(&self, number: Tensor<'g>) -> Tensor<'g> {
        converted(number, self.value.dtype())
    }

    /// A decay of zero adds nothing, even for a weight that is infinite.
    fn decayed(&self, gradient: Tensor<'g>, decay: Tensor<'g>) -> Tensor<'g> {
        let decay = self.scalar(decay);
        gradient + decay.eq(0).select(0, self.value * decay)
    }

    /// The next value of the state with this `key`, if it has one.
    fn advance(
        &mut self,
        key: &str,
        next: impl FnOnce(Tensor<'g>) -> Tensor<'g>,
    ) -> Option<Tensor<'g>> {
        let (name, dtype) = self.parameter.state.get(key)?;
        let (axes, wide) = if key == "step" {
            (Vec::new(), DType::F64)
        } else {
            (self.w.axes(), self.value.dtype())
        };
        let stored = self.w.graph().variable_of(dtype.0, name, axes, Init::Zeros);
        let next = next(converted(stored, wide));
        self.writes.push([stored, next]);
        Some(next)
    }

    fn sgd(&mut self, gradient: Tensor<'g>, numbers: &[Tensor<'g>]) -> Tensor<'g> {
        let [rate, momentum, passed] =
            [numbers[0], numbers[2], 1.0 - numbers[3]].map(|number| self.scalar(number));
        let gradient = self.decayed(gradient, numbers[1]);
        let added = if self.parameter.has("first") { gradient } else { gradient * passed };
        let direction = match self.advance("momentum_buffer", |buffer| buffer * momentum + added) {
            Some(buffer) if self.parameter.has("nesterov") => gradient + buffer * momentum,
            buffer => buffer.unwrap_or(gradient),
        };
        self.value - direction * rate
    }

    fn adam(&mut self, gradient: Tensor<'g>, numbers: &[Tensor<'g>]) -> Tensor<'g> {
        let [rate, decay, beta1, beta2, epsilon] = [0, 1, 2, 3, 4].map(|at| numbers[at]);
        let count = self.advance("step", |count| count + 1.0).unwrap_or(rate);
        let corrections = [rate / (1.0 - beta1.pow(count)), 1.0 / (1.0 - beta2.pow(count)).sqrt()];
        let [step_size, v_scale] = corrections.map(|number| self.scalar(number));
        let [m_new, v_kept, v_new, epsilon] =
            [1.0 - beta1, beta2, 1.0 - beta2, epsilon].map(|number| self.scalar(number));
        let (value, gradient) = match self.parameter.has("decoupled_weight_decay") {
            true => (self.value * self.scalar(1.0 - rate * decay), gradient),
            false => (self.value, self.decayed(gradient, decay)),
        };
        let m = self.advance("exp_avg", |m| m + (gradient - m) * m_new).unwrap_or(gradient);
        let v = self.advance("exp_avg_sq", |v| v * v_kept + gradient * gradient * v_new);
        let v = v.unwrap_or(gradient);
        let v = self.advance("max_exp_avg_sq", |most| most.maximum(v)).unwrap_or(v);
        value - m * step_size / (v.sqrt() * v_scale + epsilon)
    }
}
