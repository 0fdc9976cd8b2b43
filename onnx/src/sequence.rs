//! Sequences of tensors. The node of one is a `Concat` without axes, which no tensor is. Only
//! lowerings read it, so it is dropped with the other dead nodes.

use std::sync::Arc;

use hetr_graph::op::Concat;
use hetr_graph::{Array, DType, Emitter, Op, Type, Val};

use crate::{Result, ensure};

pub fn new<'a>(emitter: &'a Emitter, items: &[Val<'a>]) -> Result<Val<'a>> {
    emitter.count_unrolled(items.len())?;
    ensure!(!items.iter().any(is_sequence), "sequences cannot nest");
    // The search for a loss's parameters follows floats alone.
    let has_floats = items.iter().any(|item| item.is_float());
    let ty = if has_floats { Type::scalar(DType::F32) } else { Type::unit() };
    Ok(emitter.push(Concat { axis: 0 }, items, ty))
}

pub fn is_sequence(value: &Val<'_>) -> bool {
    value.with_node(|node| matches!(node.op, Op::Concat(_)) && node.ty.rank() == 0)
}

/// The elements of a value on which a shape depends, which must be a tensor.
pub fn known(value: Val<'_>) -> Result<Arc<Array>> {
    ensure!(!is_sequence(&value), "a sequence cannot decide a shape");
    value.known()
}
