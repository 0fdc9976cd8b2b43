//! All the passes in a row.

use std::sync::Arc;

use hetr_graph::program::{BadIndex, Capabilities};
use hetr_graph::{Device, Hint, InputError, Module, Op};
use indexmap::IndexSet;

use crate::micro_batches::unroll;
use crate::overlap::{Buckets, prefetch};
use crate::recompute::recompute;
use crate::resample::find_resampling;
use crate::schedule::commit_late;
use crate::simplify::{absorb_casts, simplify};
use crate::split::split_with;
use crate::{Part, Placed, axes_update, communication, distributed, lower, schedule, verify};

/// Simplifies a bound module and unrolls what its hints split in time. `hints` has one entry per
/// source op.
pub fn prepare(module: &Module, hints: &[Hint]) -> Module {
    let mut distinct = IndexSet::new();
    let classes: Vec<_> = hints.iter().map(|hint| distinct.insert_full(hint).0).collect();
    let mut module = absorb_casts(simplify(module, |source_op| classes[source_op.index()]));
    let widens = module.nodes.iter().any(|node| module.is_widening(node));
    if widens || distinct.iter().any(|hint| hint.recompute.is_some()) {
        module = recompute(&module, hints);
    }
    if distinct.iter().any(|hint| hint.micro_batches.is_some()) {
        module = unroll(&module, hints);
    }
    if distinct.iter().flat_map(|hint| &hint.devices).any(|devices| devices.splits().count() > 0) {
        module = find_resampling(module);
    }
    debug_assert_eq!(module.check(), Ok(()));
    module
}

impl Part {
    /// The part that each of `targets` has of a scheduled graph.
    pub fn all(
        placed: &Arc<Placed>,
        targets: Vec<(Capabilities, Device)>,
        overlaps: bool,
    ) -> Vec<Self> {
        let buckets = if overlaps { Buckets::new(placed) } else { Buckets::default() };
        // One child at a time, so that only one is ever held in all its forms.
        let part = |(capabilities, device)| {
            let locals = split_with(&axes_update(distributed(placed.clone(), [device])), &buckets);
            locals.into_iter().map(move |local| lower(local, &capabilities, overlaps))
        };
        targets.into_iter().flat_map(part).collect()
    }
}

/// Everything needed to run one call.
#[derive(Debug)]
pub struct Plan {
    /// The scheduled graph.
    pub placed: Arc<Placed>,
    /// In the order of their devices.
    pub parts: Vec<Part>,
    /// Whether transfers run beside kernels.
    pub overlaps: bool,
}

impl Plan {
    /// Runs the passes that follow DeviceAssign. `targets` lists the devices whose parts are wanted.
    pub fn new(
        assigned: &Placed,
        targets: Vec<(Capabilities, Device)>,
        overlaps: bool,
    ) -> Result<Self, String> {
        Self::of(schedule(communication(assigned)), targets, overlaps)
    }

    /// The same without overlap, for a call that may be given up until it starts to write variables.
    pub fn interruptible(
        assigned: &Placed,
        targets: Vec<(Capabilities, Device)>,
    ) -> Result<Self, String> {
        Self::of(commit_late(schedule(communication(assigned))), targets, false)
    }

    fn of(
        placed: Placed,
        targets: Vec<(Capabilities, Device)>,
        overlaps: bool,
    ) -> Result<Self, String> {
        let placed = Arc::new(if overlaps { prefetch(placed) } else { placed });
        let parts = Part::all(&placed, targets, overlaps);
        if parts.len() == placed.devices().len() {
            verify::programs(&Vec::from_iter(
                parts.iter().map(|part| (&part.device, &part.program)),
            ))?;
        }
        Ok(Self { placed, parts, overlaps })
    }

    /// The error for an index that a device refused.
    pub fn explain(&self, bad: BadIndex) -> Option<InputError> {
        let module = &self.placed.module;
        module.nodes.iter().find_map(|node| match &node.op {
            Op::CheckIndex(check) if node.origin.source_op.index() == bad.check => {
                Some(check.error(module, node, bad.index))
            }
            _ => None,
        })
    }
}
