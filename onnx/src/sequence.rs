//! Sequences of tensors. The node of one is a `Concat` without axes, which no tensor is. Only
//! lowerings read it, so it is dropped with the other dead nodes.

use std::sync::Arc;

use hetr_graph::op::Concat;
use hetr_graph::{Array, DType, Emitter, Op, Type, Val};

use crate::{Result, ensure};

/// The operands are the items.
const LISTED: Concat = Concat { axis: 0 };
/// The items are the slices of the one operand, so their number costs nothing.
const STACKED: Concat = Concat { axis: 1 };

fn node<'a>(emitter: &'a Emitter, op: Concat, operands: &[Val<'a>]) -> Val<'a> {
    // The search for a loss's parameters follows floats alone.
    let has_floats = operands.iter().any(|item| item.is_float());
    emitter.push(op, operands, if has_floats { Type::scalar(DType::F32) } else { Type::unit() })
}

pub fn new<'a>(emitter: &'a Emitter, items: &[Val<'a>]) -> Result<Val<'a>> {
    emitter.count_unrolled(items.len())?;
    ensure!(!items.iter().any(is_sequence), "sequences cannot nest");
    Ok(node(emitter, LISTED, items))
}

/// The sequence of the slices of `x` along its first axis.
pub fn of_slices(x: Val<'_>) -> Val<'_> {
    node(x.emitter, STACKED, &[x])
}

pub fn is_sequence(value: &Val<'_>) -> bool {
    value.with_node(|node| matches!(node.op, Op::Concat(_)) && node.ty.rank() == 0)
}

/// The tensor whose slices a sequence is, if it was made so.
pub fn stack(sequence: Val<'_>) -> Option<Val<'_>> {
    sequence
        .with_node(|node| node.op == STACKED.into() && node.ty.rank() == 0)
        .then(|| sequence.operands()[0])
}

pub fn len(sequence: Val<'_>) -> Result<usize> {
    ensure!(is_sequence(&sequence), "its input is not a sequence");
    Ok(stack(sequence).map_or(sequence.operands().len(), |stack| stack.len(0)))
}

pub fn items(sequence: Val<'_>) -> Result<Vec<Val<'_>>> {
    sequence.emitter.count_unrolled(len(sequence)?)?;
    Ok(stack(sequence)
        .map_or(sequence.operands(), |x| (0..x.len(0)).map(|at| x.at(0, at)).collect()))
}

/// The elements of a value on which a shape depends, which must be a tensor.
pub fn known(value: Val<'_>) -> Result<Arc<Array>> {
    ensure!(!is_sequence(&value), "a sequence cannot decide a shape");
    value.known()
}
