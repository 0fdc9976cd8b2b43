//! Leaves gaps after the rows of large 16-bit matrices, so that each row starts at a multiple of
//! [`Capabilities::row_alignment`]. Logits over 50,257 tokens are then multiplied where they lie.

use std::collections::BTreeMap;

use hetr_graph::Op;
use hetr_graph::program::{ALIGNMENT, Capabilities, Kernel, Operand, Step, Storage, View};

use super::steps::ProgramBuilder;

/// Shorter rows would grow too much, and smaller matrices gain too little.
const MIN_ROW: usize = 128;
const MIN_ELEMENTS: usize = 1 << 18;

pub fn pad(builder: &mut ProgramBuilder, capabilities: &Capabilities) {
    let multiple = (capabilities.row_alignment / 2).max(1);
    // The length of the rows of each buffer that is to be padded.
    let mut rows = BTreeMap::new();
    for kernel in builder.program.kernels() {
        let Kernel::Call(call) = kernel else { continue };
        let matrices = call.inputs.iter().chain(call.outputs.iter().flatten());
        for operand in matrices.filter(|_| matches!(call.op, Op::Dot(_))) {
            let len = row_length(operand).filter(|len| !len.is_multiple_of(multiple));
            rows.extend(len.map(|len| (builder.buffer_at(operand.view.offset), len)));
        }
    }
    if rows.is_empty() {
        return;
    }

    let mut steps = std::mem::take(&mut builder.program.steps);
    let ends = builder.program.inputs.iter().chain(&builder.program.results).cloned();
    let whole = ends.chain(steps.iter().flat_map(Step::messages).map(|message| message.0));
    let values = builder.writes.iter().map(|(_, value)| value.offset);
    for address in whole.map(|range| range.start).chain(values) {
        rows.remove(&builder.buffer_at(address));
    }
    for step in &mut steps {
        let Step::Kernel(kernel) = step else { continue };
        let takes_gaps = match kernel {
            Kernel::Fused(_) => true,
            Kernel::Call(call) => {
                matches!(call.op, Op::Dot(_))
                    && call.epilogue.residual.is_none()
                    && call.then.is_none()
            }
            Kernel::Repeat(_) => false,
        };
        kernel.visit(&mut |view, shape, _| {
            let Some(buffer) = buffer_of(builder, view) else { return };
            let is_whole = view.offset == builder.buffers[buffer].start && view.dtype.size() == 2;
            let fits = |&len: &usize| takes_gaps && is_whole && keeps_to_rows(view, shape, len);
            if !rows.get(&buffer).is_some_and(fits) {
                rows.remove(&buffer);
            }
        });
    }

    let mut grow = |(buffer, len): (usize, usize)| {
        let (buffers, padded) = (&mut builder.buffers, len.next_multiple_of(multiple));
        let start = (buffers[buffers.len() - 1].end + 1).next_multiple_of(ALIGNMENT);
        buffers.push(start..start + buffers[buffer].len().div_ceil(len) * padded);
        (buffer, (start, len, padded))
    };
    let moves = BTreeMap::from_iter(rows.into_iter().map(&mut grow));
    for step in &mut steps {
        let Step::Kernel(kernel) = step else { continue };
        kernel.visit(&mut |view, _, _| {
            let moved = buffer_of(builder, view).and_then(|buffer| moves.get(&buffer));
            let Some(&(start, len, padded)) = moved else { return };
            view.offset = start;
            let outer = view.strides.iter_mut().filter(|stride| stride.is_multiple_of(len));
            outer.for_each(|stride| *stride = *stride / len * padded);
        });
    }
    builder.program.steps = steps;
}

fn buffer_of(builder: &ProgramBuilder, view: &View) -> Option<usize> {
    (view.storage == Storage::Arena).then(|| builder.buffer_at(view.offset))
}

/// That of a matrix which is worth padding.
fn row_length(Operand { shape, view }: &Operand) -> Option<usize> {
    let is_large = shape.iter().product::<usize>() >= MIN_ELEMENTS;
    let mut axes = shape.iter().zip(&view.strides);
    let (&len, _) = axes.find(|&(&len, &stride)| stride == 1 && len >= MIN_ROW)?;
    (is_large && view.storage == Storage::Arena && view.dtype.size() == 2).then_some(len)
}

/// Whether each axis moves either by whole rows of `len` or within one.
fn keeps_to_rows(view: &View, shape: &[usize], len: usize) -> bool {
    let inner = shape.iter().zip(&view.strides).filter(|(_, stride)| !stride.is_multiple_of(len));
    inner.map(|(count, stride)| count.saturating_sub(1) * stride).sum::<usize>() < len
}
