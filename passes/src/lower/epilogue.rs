//! Moves the elementwise work that follows a call into it: any map, or else a bias, a residual, an
//! activation and a clamp. That saves a pass over its output, which is often too large for the
//! cache. With the latter, a call that rounds its result does so only once, at the end.

use std::collections::{HashSet, VecDeque};

use hetr_graph::program::{
    Call, Capabilities, Epilogue, Fused, FusionKind, Instr, Kernel, Operand, Step, View,
    dense_strides,
};
use hetr_graph::{Binary, DType, Elementwise, Scalar};

use super::layout::{is_dense, memory_order, restride};
use super::steps::ProgramBuilder;

/// A call that waits keeps its operands alive. This is enough for queries, keys and values.
const MAX_WAITING: usize = 3;

/// No buffer is written after it is read yet, so a call may wait until its only reader runs.
pub fn absorb(builder: &mut ProgramBuilder, capabilities: &Capabilities) {
    let takes_epilogue = |step: &Step| {
        let Step::Kernel(Kernel::Call(call)) = step else { return false };
        call.op.rules().bias_axes().is_some()
            && capabilities
                .claims
                .iter()
                .find(|claim| call.fits(claim))
                .is_some_and(|claim| claim.epilogue || claim.maps)
    };
    if !builder.program.steps.iter().any(takes_epilogue) {
        return;
    }
    let (uses, steps) = (builder.uses(), std::mem::take(&mut builder.program.steps));
    // A new value of a variable is computed in place only by a kernel of its own.
    let updates: HashSet<_> = builder.writes.iter().map(|(_, value)| value.offset).collect();
    let is_claimed = |call: &Call| capabilities.claims.iter().any(|claim| call.fits(claim));
    // The positions of the latest calls that could still take an epilogue.
    let (mut kept, mut waiting) = (Vec::<Option<Step>>::new(), VecDeque::new());
    for mut step in steps {
        let joined = |&at: &usize| {
            let (Some(Step::Kernel(Kernel::Call(call))), Step::Kernel(Kernel::Fused(fused))) =
                (&kept[at], &step)
            else {
                return None;
            };
            let is_update = fused.stores.iter().any(|store| updates.contains(&store.view.offset));
            let mapped = followed(call, fused).filter(|call| !is_update && is_claimed(call));
            Some((at, mapped.or_else(|| extended(call, fused).filter(is_claimed))?))
        };
        if let Some((at, call)) = waiting.iter().rev().find_map(joined) {
            (kept[at], step) = (None, Step::Kernel(call.into()));
        } else if let Step::Kernel(Kernel::Call(call)) = &step
            && takes_epilogue(&step)
            && uses[builder.buffer_at(call.output().view.offset)] == 2
        {
            waiting.push_back(kept.len());
            waiting.drain(..waiting.len().saturating_sub(MAX_WAITING));
        } else if !matches!(step, Step::Kernel(_)) {
            // What overlaps a transfer stays ahead of it.
            waiting.drain(..waiting.len().saturating_sub(1));
        }
        kept.push(Some(step));
    }
    builder.program.steps = kept.into_iter().flatten().collect();
}

/// `call` with `fused` as the map that follows it, if that reads its result whole and in order.
fn followed(call: &Call, fused: &Fused) -> Option<Call> {
    let ([rows, channels], result) = (call.map_shape()?, &call.output().view);
    let is_result = |view: &View| (view.storage, view.offset) == (result.storage, result.offset);
    let own = fused.values.iter().find_map(|value| match &value.instr {
        Instr::Load(view) if is_result(view) => Some(view),
        _ => None,
    })?;
    let long = (0..fused.shape.len()).filter(|&axis| fused.shape[axis] > 1);
    let order = memory_order(own, long);
    let lengths: Vec<_> = order.iter().map(|&axis| fused.shape[axis]).collect();
    let flat = |view: &View| {
        let strides: Vec<_> = order.iter().map(|&axis| view.strides[axis]).collect();
        let strides = match restride(&lengths, &strides, &[rows, channels])?[..] {
            _ if is_dense(&lengths, &strides) => [channels, 1],
            [0, stride @ (0 | 1)] => [0, stride],
            _ => return None,
        };
        Some(View { strides: strides.into(), ..view.clone() })
    };
    if fused.kind != FusionKind::Map || lengths.iter().product::<usize>() != rows * channels {
        return None;
    }

    let mut map = Fused { shape: vec![rows, channels], ..fused.clone() };
    for store in &mut map.stores {
        store.view = flat(&store.view)?;
    }
    // The result may lie where the last value goes, which saves its memory.
    let last = map.stores.iter().find(|store| store.value + 1 == map.values.len());
    let last = last.map(|store| &store.view).filter(|view| view.dtype == result.dtype);
    let offset = last.map_or(result.offset, |view| view.offset);
    for value in &mut map.values {
        match &mut value.instr {
            Instr::Load(view) if is_result(view) => *view = View { offset, ..flat(view)? },
            Instr::Load(view) => *view = flat(view)?,
            Instr::Index { .. } => return None,
            _ => {}
        }
    }
    let output =
        Operand { shape: call.output().shape.clone(), view: View { offset, ..result.clone() } };
    let call = Call { outputs: vec![Some(output)], then: Some(map), ..call.clone() };
    call.check().is_ok().then_some(call)
}

/// The call whose [`Epilogue`] does the work of both, if there is one.
fn extended(call: &Call, fused: &Fused) -> Option<Call> {
    let (FusionKind::Map, [store]) = (&fused.kind, &fused.stores[..]) else { return None };
    let Operand { shape, view: output } = call.output();
    let bias_shape = &shape[shape.len() - call.op.rules().bias_axes()?..];
    let channels: usize = bias_shape.iter().product();
    let is_output = |view: &View| (view.storage, view.offset) == (output.storage, output.offset);
    // The length of each axis that matters, and the strides of the store and of `view` along it.
    let all_axes = |view: &View, holds: &dyn Fn(usize, usize, usize) -> bool| {
        (fused.shape.iter().zip(&store.view.strides).zip(&view.strides))
            .all(|((&len, &stored), &own)| len == 1 || holds(len, stored, own))
    };
    let is_like_store = |view: &View| all_axes(view, &|_, stored, own| own == stored);
    let is_per_channel = |view: &View| {
        all_axes(view, &|len, stored, own| match own {
            0 => stored.is_multiple_of(channels),
            _ => own == stored && len * stored <= channels,
        })
    };
    let instr = |value: usize| &fused.values[value].instr;
    let operands = |value: usize, function: Elementwise| match instr(value) {
        Instr::Apply(own, operands) if *own == function => Some(&operands[..]),
        _ => None,
    };
    // What a value was before any casts between the dtypes of the accumulator and the result.
    let uncast = |mut value: usize| {
        let is_own = |at: usize| [output.dtype, DType::F32].contains(&fused.values[at].dtype);
        while let Some(&[operand]) = operands(value, Elementwise::Cast)
            && is_own(value)
            && is_own(operand)
        {
            value = operand;
        }
        value
    };

    // From the last operation back to the first.
    let mut value = uncast(store.value);
    let mut bound = |op| {
        let &[inner, bound] = operands(value, Elementwise::Binary(op))? else { return None };
        let Instr::Constant(Scalar::Float(bound)) = *instr(bound) else { return None };
        value = uncast(inner);
        Some(bound)
    };
    let (ceiling, floor) = (bound(Binary::Min), bound(Binary::Max));
    let mut activation = None;
    if let Instr::Apply(Elementwise::Unary(function), operands) = instr(value) {
        (activation, value) = (Some(*function), uncast(operands[0]));
    }
    let mut term = |fits: &dyn Fn(&View) -> bool, shape: &[usize]| {
        let &[a, b] = operands(value, Elementwise::Binary(Binary::Add))? else { return None };
        let term;
        (value, term) = [(a, b), (b, a)].into_iter().find_map(|(inner, term)| {
            let Instr::Load(view) = instr(uncast(term)) else { return None };
            (!is_output(view) && fits(view)).then_some((uncast(inner), view))
        })?;
        let strides = dense_strides(shape, 0..shape.len());
        Some(Operand { shape: shape.into(), view: View { strides, ..term.clone() } })
    };
    let mut residual = term(&|view| view.dtype == output.dtype && is_like_store(view), shape);
    residual.iter_mut().for_each(|residual| residual.view.strides.clone_from(&output.strides));
    let bias = term(&is_per_channel, bias_shape);

    // The output is dense, so a load of as many distinct elements reads it whole.
    let elements: usize = shape.iter().product();
    let is_whole = fused.shape.iter().product::<usize>() == elements
        && is_dense(shape, &output.strides)
        && store.view.dtype == output.dtype;
    let Instr::Load(load) = instr(value) else { return None };
    (is_whole && is_output(load) && is_like_store(load)).then(|| {
        let epilogue = Epilogue { bias, residual, activation, floor, ceiling };
        let view = View { strides: output.strides.clone(), ..store.view.clone() };
        Call {
            epilogue,
            outputs: vec![Some(Operand { shape: shape.clone(), view })],
            ..call.clone()
        }
    })
}
