//! Moves the bias, residual, activation and clamp that follow a call into it. That saves a pass
//! over its output, which is often too large for the cache. A call that rounds its result then
//! does so only once, at the end.

use hetr_graph::program::{
    Call, Capabilities, Epilogue, Fused, FusionKind, Instr, Kernel, Operand, Step, View,
    dense_strides,
};
use hetr_graph::{Binary, DType, Elementwise, Scalar};

use super::layout::is_dense;
use super::steps::ProgramBuilder;

/// No buffer is written after it is read yet, so a call may wait until its only reader runs.
pub fn absorb(builder: &mut ProgramBuilder, capabilities: &Capabilities) {
    let takes_epilogue = |step: &Step| {
        let Step::Kernel(Kernel::Call(call)) = step else { return false };
        call.op.rules().bias_axes().is_some()
            && capabilities
                .claims
                .iter()
                .find(|claim| call.fits(claim))
                .is_some_and(|claim| claim.epilogue)
    };
    if !builder.program.steps.iter().any(takes_epilogue) {
        return;
    }
    let mut steps = std::mem::take(&mut builder.program.steps);
    let mut uses = vec![0; builder.buffers.len()];
    let mut count = |address: usize| uses[builder.buffer_at(address)] += 1;
    builder.program.results.iter().for_each(|result| count(result.start));
    builder.writes.iter().for_each(|(_, value)| count(value.offset));
    for step in &mut steps {
        step.visit(&mut |place, _| place.address().into_iter().for_each(&mut count));
    }

    let (mut kept, mut latest) = (Vec::with_capacity(steps.len()), None);
    for step in steps {
        if let (Step::Kernel(Kernel::Fused(fused)), Some(at)) = (&step, latest)
            && let Step::Kernel(Kernel::Call(call)) = &kept[at]
            && let Some(extended) = extended(call, fused)
            && capabilities.claims.iter().any(|claim| extended.fits(claim))
            && uses[builder.buffer_at(call.output().view.offset)] == 2
        {
            kept.remove(at);
            kept.push(Step::Kernel(extended.into()));
            latest = None;
        } else {
            latest = if takes_epilogue(&step) { Some(kept.len()) } else { latest };
            kept.push(step);
        }
    }
    builder.program.steps = kept;
}

/// The call that does the work of both, if there is one.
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
