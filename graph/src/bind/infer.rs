//! Finds the types of imported values, by binding the model to a few trial lengths.

use std::collections::HashSet;

use super::Binder;
use crate::fold::Folder;
use crate::length::Length;
use crate::{AxisId, Binding, Emitter, GraphError, Mode, Model, SourceOpId, Type};

/// The first length of each trial, and the step to that of the next open axis. Images often have to
/// be multiples of 32, texts short and sounds long. The last three are tried only if the first
/// three leave doubt.
const TRIALS: [(usize, usize); 6] =
    [(7, 1), (64, 32), (160, 32), (12, 1), (4000, 320), (8000, 320)];

pub(crate) fn infer_shapes(model: &mut Model, values: &[SourceOpId]) -> Result<(), GraphError> {
    let entries = model.reachable(values, Mode::Eval, false);
    let inputs = entries.iter().map(|&id| model.entry(id));
    let inputs = inputs.filter(|entry| entry.is_input());
    let (mut open, mut leading) = (Vec::new(), HashSet::new());
    for (position, &axis) in inputs.flat_map(|entry| entry.axes.iter().enumerate()) {
        if model.axes[axis.index()].length == Length::Open && !open.contains(&axis) {
            open.push(axis);
            leading.extend((position == 0).then_some(axis));
        }
    }
    let is_certain = open.is_empty() && !entries.iter().any(|id| model.deciding.contains(id));

    // For each value, its type in each trial that got as far, with the lengths of that trial.
    let mut seen: Vec<Vec<(Type, Vec<usize>)>> = vec![Vec::new(); values.len()];
    for (trial, (first, step)) in TRIALS.into_iter().enumerate() {
        if trial > 0 && open.is_empty() || trial > 2 && seen.iter().all(|seen| seen.len() > 1) {
            break;
        }
        let length = |(number, axis)| match leading.contains(axis) {
            true => 2 + trial + number,
            false => first + step * number,
        };
        let lengths: Vec<_> = open.iter().enumerate().map(length).collect();
        let names = open.iter().map(|axis| model.axis_names[axis.index()].clone());
        let binding: Binding = names.zip(lengths.clone()).collect();
        let emitter = Emitter::with_folder(model.blank(), Folder::new(&binding, true));
        let mut binder = Binder::new(model, Mode::Eval, &emitter, &binding);
        for &id in &entries {
            let operands = model.entry(id).operands_in(Mode::Eval);
            if operands.iter().all(|operand| binder.values.contains_key(operand))
                || model.entry(id).is_variable()
            {
                let outcome = binder.step(id, &entries);
                if is_certain && emitter.folder.misses() == 0 {
                    outcome?;
                }
            }
        }
        for (seen, id) in seen.iter_mut().zip(values) {
            seen.extend(binder.values.get(id).map(|value| (value.ty(), lengths.clone())));
        }
    }

    for (mut seen, &id) in seen.into_iter().zip(values) {
        let Some((last, _)) = seen.last().cloned() else { continue };
        seen.retain(|(ty, _)| ty.rank() == last.rank());
        let axis = |position: usize| -> (Option<AxisId>, Length) {
            let (dim, is_sure) = (last.dims[position], open.is_empty() || seen.len() > 1);
            let always = |expected: &dyn Fn(&[usize]) -> usize| {
                is_sure && seen.iter().all(|(ty, given)| ty.dims[position].len == expected(given))
            };
            match (0..open.len()).find(|&number| always(&|given| given[number])) {
                Some(number) => (Some(open[number]), Length::Product(vec![open[number]])),
                None if always(&|_| dim.len) => (Some(dim.label), Length::Fixed(dim.len)),
                None => (Some(dim.label), Length::Of { op: id, position }),
            }
        };
        if model.entry(id).is_imported() {
            model.retype(id, last.dtype, (0..last.rank()).map(axis).collect());
        }
    }
    Ok(())
}
