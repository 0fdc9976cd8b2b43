//! What a program needs to know of a graph that it did not build.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Graph, Tensor};
use crate::model::Action;
use crate::{Devices, Function};

impl Graph {
    /// Its inputs, in the order in which they were made.
    pub fn inputs(&self) -> Vec<Tensor<'_>> {
        self.externals().filter(|x| !x.is_variable()).collect()
    }

    /// The values that it computes and that only training reads, if anything does.
    #[doc(hidden)]
    pub fn outputs(&self) -> Vec<Tensor<'_>> {
        let model = &self.state.borrow().model;
        let (mut is_output, mut trains) = (vec![false; model.entries.len()], Vec::new());
        for (id, (entry, source_op)) in model.entries.iter().zip(&model.source_ops).enumerate() {
            let reads_gradient = entry.operands.iter().any(|operand| trains[operand.index()]);
            let is_training = matches!(entry.action, Action::Gradient)
                || entry.is_update()
                || reads_gradient
                || source_op.follows.is_some();
            let is_variable = entry.is_variable();
            trains.push(is_training && !is_variable && !matches!(entry.action, Action::WithUpdate));
            if !trains[id] || is_variable {
                entry.operands.iter().for_each(|operand| is_output[operand.index()] = false);
            }
            is_output[id] = !trains[id] && !is_variable && !entry.operands.is_empty();
        }
        model
            .ids()
            .filter(|id| is_output[id.index()])
            .map(|id| Tensor { graph: self, id: Some(id) })
            .collect()
    }

    /// Places on `devices` all that has been made without any, but for inputs and followers.
    #[doc(hidden)]
    pub fn place_unhinted(&self, devices: &Devices) {
        let (model, devices) = (&mut self.state.borrow_mut().model, Arc::new(devices.clone()));
        for (entry, source_op) in model.entries.iter().zip(&mut model.source_ops) {
            if source_op.follows.is_none() && !entry.is_input() {
                source_op.hint.devices.get_or_insert_with(|| devices.clone());
            }
        }
    }
}

impl Function {
    /// Those of `variables` that it assigns to.
    pub fn assigned_among<'g>(&self, mut variables: Vec<Tensor<'g>>) -> Vec<Tensor<'g>> {
        let assigned: HashSet<_> = self.assigned().collect();
        variables.retain(|variable| variable.id.is_some_and(|id| assigned.contains(&id)));
        variables
    }

    /// Those of `tensors` that its outputs need.
    pub fn read_among<'g>(&self, mut tensors: Vec<Tensor<'g>>) -> Vec<Tensor<'g>> {
        tensors.retain(|&tensor| !self.source_ops_of(tensor).is_empty());
        tensors
    }
}
