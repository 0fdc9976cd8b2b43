//! What a training checkpoint takes from a store, and gives back to one.

use std::collections::BTreeMap;

use hetr_graph::Array;
use hetr_runtime::{DType, Result};
use hetr_train::internal::State;

use super::protocol::{Op, Request, Restore};
use super::tensor_type::TensorType;
use super::{Key, KvStore};

impl KvStore {
    /// The optimizer's state for `key` as whole arrays, and the most rounds that any of its servers
    /// has applied. With a name for it, the value is among them. It waits for no push.
    pub(super) fn state_of(&mut self, key: &Key, value_as: Option<&str>) -> Result<(State, u64)> {
        let entry = self.entry(key)?;
        let (ty, parts) = (entry.ty.clone(), entry.parts.clone());
        let op = Op::States(key.clone(), value_as.map(String::from));
        let requests = parts.iter().map(|(server, _)| (*server, Request::new(op.clone())));
        let (answers, mut state, mut rounds) = (self.call(requests.collect())?, BTreeMap::new(), 0);
        for ((_, range), answer) in parts.iter().zip(answers) {
            rounds = answer.number.max(rounds);
            for (name, part) in answer.arrays {
                let is_scalar = part.shape().is_empty();
                let shape = if is_scalar { Vec::new() } else { ty.shape.clone() };
                let whole = state.entry(name).or_insert_with(|| Array::zeros(part.dtype(), shape));
                let bytes = TensorType::of(whole).bytes_of(if is_scalar { &(0..1) } else { range });
                whole.bytes_mut()[bytes].copy_from_slice(part.bytes());
            }
        }
        Ok((state, rounds))
    }

    /// Offers the servers the `value` and the optimizer's `state` that `key` had after this many
    /// `pushes`. They take them unless theirs are newer, and count this worker's pushes from there.
    pub(super) fn restore(
        &mut self,
        key: &Key,
        pushes: u64,
        value: &Array,
        state: Option<&State>,
    ) -> Result<()> {
        let mut requests = Vec::new();
        for (server, range) in &self.entry(key)?.parts {
            let mut bytes = Vec::new();
            let mut append = |array: &Array| {
                let ty = TensorType::of(array);
                let rows = if ty.shape.is_empty() { &(0..1) } else { range };
                bytes.extend_from_slice(&array.bytes()[ty.bytes_of(rows)]);
                ty.with_height(rows.len())
            };
            append(value);
            let types = |state: &State| {
                state.iter().map(|(name, array)| (name.clone(), append(array))).collect()
            };
            let op = Op::Restore(key.clone(), Restore { pushes, states: state.map(types) });
            let ty = TensorType { dtype: DType::U8, shape: vec![bytes.len()] };
            requests.push((*server, Request::with(op, ty, bytes)));
        }
        self.call(requests).map(drop)
    }
}
