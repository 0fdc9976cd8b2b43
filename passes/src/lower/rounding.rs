//! Has a call read f32 weights themselves rather than their bf16 copy. The back end can then round
//! and pack them once, and not in every run. Weights that the program updates keep their copy, which
//! is half as much to pack.

use std::collections::{HashMap, HashSet};

use hetr_graph::program::{
    Call, Capabilities, Fused, FusionKind, Instr, Kernel, Step, Storage, View,
};
use hetr_graph::{DType, Elementwise};

use super::steps::ProgramBuilder;

pub fn absorb(builder: &mut ProgramBuilder, capabilities: &Capabilities) {
    let written: HashSet<_> =
        builder.writes.iter().map(|(slot, _)| Storage::Variable(*slot)).collect();
    // By the address of each copy: its step, and the weights.
    let mut copies: HashMap<usize, (usize, View)> = HashMap::new();
    for (at, step) in builder.program.steps.iter().enumerate() {
        if let Step::Kernel(Kernel::Fused(fused)) = step
            && let Some((from, to)) =
                rounding(fused).filter(|(from, _)| !written.contains(&from.storage))
        {
            copies.insert(to.offset, (at, from.clone()));
        }
    }
    if copies.is_empty() || !capabilities.claims.iter().any(|claim| claim.rounds_weights) {
        return;
    }

    let (mut uses, mut steps) = (builder.uses(), std::mem::take(&mut builder.program.steps));
    let mut unused = HashSet::new();
    for step in &mut steps {
        let Step::Kernel(Kernel::Call(call)) = step else { continue };
        let copy = call.inputs.get(1).map(|operand| &operand.view);
        let Some(copy) = copy.filter(|view| view.storage == Storage::Arena) else { continue };
        let buffer = builder.buffer_at(copy.offset);
        let start = builder.buffers[buffer].start;
        let Some((at, weights)) = copies.get(&start) else { continue };
        let offset =
            weights.offset + (copy.offset - start) / copy.dtype.size() * weights.dtype.size();
        let mut direct = Call { rounds_weights: true, ..Call::clone(call) };
        direct.inputs[1].view = View { offset, strides: copy.strides.clone(), ..weights.clone() };
        if direct.check().is_ok() && capabilities.claims.iter().any(|claim| direct.fits(claim)) {
            (**call, uses[buffer]) = (direct, uses[buffer] - 1);
            unused.extend((uses[buffer] == 1).then_some(*at));
        }
    }
    let kept = steps.into_iter().enumerate().filter(|(at, _)| !unused.contains(at));
    builder.program.steps = kept.map(|(_, step)| step).collect();
}

/// The weights and their copy, if `kernel` does nothing but round them and keeps their layout.
fn rounding(kernel: &Fused) -> Option<(&View, &View)> {
    let (FusionKind::Map, [load, cast], [store]) =
        (&kernel.kind, &kernel.values[..], &kernel.stores[..])
    else {
        return None;
    };
    let (Instr::Load(from), Instr::Apply(Elementwise::Cast, _)) = (&load.instr, &cast.instr) else {
        return None;
    };
    let steps_alike =
        |axis: usize| kernel.shape[axis] == 1 || from.strides[axis] == store.view.strides[axis];
    let fits = (from.dtype, store.view.dtype) == (DType::F32, DType::BF16)
        && from.storage != Storage::Arena;
    (fits && (0..kernel.shape.len()).all(steps_alike)).then_some((from, &store.view))
}
