//! Sequences and optionals, which exist only at compile time.

use hetr_graph::{DType, Val};

use super::shape::cut;
use super::{Operator, one};
use crate::call::{self, Call};
use crate::sequence::{self, items};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    one("SequenceEmpty", |c| sequence::new(c.emitter, &[])),
    one("SequenceConstruct", |c| sequence::new(c.emitter, &c.all()?)),
    one("SequenceLength", |c| Ok(c.emitter.scalar(DType::I64, sequence::len(c.input(0)?)?))),
    one("SequenceAt", item).known(&[1]),
    one("SequenceInsert", insert).known(&[2]),
    one("SequenceErase", erase).known(&[1]),
    one("SplitToSequence", split).known(&[1]),
    one("ConcatFromSequence", join),
    // An optional that holds a tensor is that tensor.
    one("OptionalHasElement", |c| {
        Ok(c.emitter.scalar(DType::Bool, i32::from(c.optional(0).is_some())))
    }),
    one("OptionalGetElement", |c| c.input(0)),
];

/// A place among `count`. The default is the last.
fn position(c: &Call<'_>, input: usize, count: usize) -> Result<usize> {
    call::axis(c.optional(input).map_or(Ok(-1), |_| c.known_scalar(input))?, count)
        .map_err(|_| format!("its position is not among {count}"))
}

fn item<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let [all, at] = c.inputs()?;
    let count = sequence::len(all)?;
    Ok(match sequence::stack(all) {
        Some(x) if at.number().is_none() => {
            ensure!(at.elements() == 1, "its position has {} elements", at.elements());
            x.take(0, at.reshape(&[]).indices_on(x.dims()[0]))
        }
        Some(x) => x.at(0, position(c, 1, count)?),
        None => all.operands()[position(c, 1, count)?],
    })
}

fn insert<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let mut items = items(c.input(0)?)?;
    let from_end = c.optional(2).is_some() && c.known_scalar::<i64>(2)? < 0;
    items.insert(position(c, 2, items.len() + usize::from(!from_end))?, c.input(1)?);
    sequence::new(c.emitter, &items)
}

fn erase<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let mut items = items(c.input(0)?)?;
    items.remove(position(c, 1, items.len())?);
    sequence::new(c.emitter, &items)
}

fn split<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axis = c.axis(0, x.rank())?;
    let size = match c.optional(1) {
        Some(sizes) if sizes.rank() > 0 => {
            return sequence::new(c.emitter, &cut(x, axis, &c.known_as(1)?)?);
        }
        Some(_) => call::length(c.known_scalar(1)?)?.max(1),
        None => 1,
    };
    if size == 1 {
        // The standard ignores `keepdims` beside a size, but PyTorch's `unbind` and ONNX Runtime do not.
        let slices = x.move_axis(axis, 0);
        return Ok(sequence::of_slices(if c.flag("keepdims", true) {
            slices.unsqueeze(axis + 1)
        } else {
            slices
        }));
    }
    c.emitter.count_unrolled(x.len(axis) / size)?;
    let part = |start: usize| x.slice(axis, start..x.len(axis).min(start + size));
    sequence::new(c.emitter, &(0..x.len(axis)).step_by(size).map(part).collect::<Vec<_>>())
}

fn join<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let is_new = c.flag("new_axis", false);
    if let Some(x) = sequence::stack(c.input(0)?) {
        let axis = c.axis(0, x.rank() - usize::from(!is_new))?;
        let moved = x.move_axis(0, axis);
        return Ok(if is_new { moved } else { moved.merge(axis..axis + 2) });
    }
    let items = items(c.input(0)?)?;
    let rank = items.first().ok_or("its sequence is empty")?.rank();
    Ok(match is_new {
        true => c.emitter.stack(&items, c.axis(0, rank + 1)?),
        false => c.emitter.concat(&items, c.axis(0, rank)?),
    })
}
