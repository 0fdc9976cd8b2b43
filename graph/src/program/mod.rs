//! What one child transformer runs: kernels and communication over planned memory.
//!
//! A program is plain data that knows no back end. Its invariants, which lowering upholds:
//!
//! - Every view lies inside its storage and is aligned for its dtype.
//! - A kernel writes each element of its results once, and its results overlap neither each other
//!   nor what it reads. But [`Fused`] may store to a view that it loads, and a call may be
//!   [in place](Layout::InPlace).
//! - Any length may be zero.
//! - A low-precision dtype is only loaded, stored, filled, cast, gathered and scattered, but see
//!   [`Claim::low_precision`] and [`Claim::rounds`].

mod call;
mod capabilities;
mod collective;
mod fused;
mod kernel;
mod loops;
mod summary;

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use call::*;
pub use capabilities::*;
pub use collective::*;
pub use fused::*;
pub use kernel::*;
pub use loops::*;
pub use summary::Summary;

use crate::{DType, Device};

/// Every buffer in the arena starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 64;

/// The work of one device in one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Run in order.
    pub steps: Vec<Step>,
    /// The size of the arena, which holds nothing from one call to the next.
    pub arena_bytes: usize,
    /// The contents of each [`Storage::Constant`].
    pub constants: Vec<serde_bytes::ByteBuf>,
    /// The identity of each [`Storage::Variable`].
    pub variables: Vec<VariableSlot>,
    /// Where in the arena the inputs go before the first step, row-major.
    pub inputs: Vec<Range<usize>>,
    /// Where in the arena the results are after the last step, row-major.
    pub results: Vec<Range<usize>>,
    /// What each step that involves other devices does, in the user's words.
    pub labels: Vec<String>,
}

/// This device's shard of a variable. Programs that name the same variable share its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VariableSlot {
    /// The variable's name.
    pub name: String,
    /// The size of the shard.
    pub bytes: usize,
}

/// One step of a [`Program`]. All ranges are bytes of the arena.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Work for the back end.
    Kernel(Kernel),
    /// This device's messages of one transfer, all in flight together.
    Exchange {
        /// What goes to whom.
        sends: Vec<(Device, Range<usize>)>,
        /// What comes from whom.
        receives: Vec<(Device, Range<usize>)>,
        /// With it, rows of zeros do not travel. Only CPUs exchange such messages.
        sparse: Option<Sparse>,
    },
    /// This device's part in a collective.
    Collective {
        /// What the group does.
        collective: Collective,
        /// What this device contributes.
        input: Range<usize>,
        /// What it ends up with.
        output: Range<usize>,
    },
    /// The devices agree whether any has met a bad index, and if so all stop here. Every index is
    /// checked before this step and every variable is written after it.
    Commit {
        /// All devices of the plan.
        group: Arc<[Device]>,
    },
    /// In a program that has such steps, an exchange or a collective only starts a transfer. They
    /// finish in order, and until a wait says that one has, kernels keep off its memory. None is
    /// unfinished at a commit or at the end.
    Wait {
        /// How many of the latest transfers may stay unfinished.
        pending: usize,
    },
}

/// Messages in which many rows are all zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sparse {
    /// The size of a row.
    pub row_bytes: usize,
    /// How many of a thousand rows are expected to travel.
    pub per_mille: usize,
}

impl Sparse {
    /// What is expected to travel of a message of this size: a flag for each row, and some rows.
    pub fn bytes_sent(sparse: Option<Self>, bytes: usize) -> usize {
        sparse.map_or(bytes, |Self { row_bytes, per_mille }| {
            let rows = bytes / row_bytes;
            rows + rows.saturating_mul(per_mille).div_ceil(1000) * row_bytes
        })
    }
}

/// Memory that a [`Step`] uses.
pub enum Place<'a> {
    /// An operand or result of a kernel.
    View(&'a mut View),
    /// A message in the arena.
    Bytes(&'a mut Range<usize>),
}

impl Place<'_> {
    /// Where it starts, if it is in the arena.
    pub fn address(&self) -> Option<usize> {
        match self {
            Self::View(view) => (view.storage == Storage::Arena).then_some(view.offset),
            Self::Bytes(range) => Some(range.start),
        }
    }
}

impl Step {
    /// An exchange of whole messages.
    pub fn exchange(
        sends: Vec<(Device, Range<usize>)>,
        receives: Vec<(Device, Range<usize>)>,
    ) -> Self {
        Self::Exchange { sends, receives, sparse: None }
    }

    /// Calls `visit` with all the memory that the step uses, and whether it writes there.
    pub fn visit(&mut self, visit: &mut dyn FnMut(Place<'_>, bool)) {
        match self {
            Self::Kernel(kernel) => {
                kernel.visit(&mut |view, _, writes| visit(Place::View(view), writes))
            }
            Self::Exchange { sends, receives, .. } => {
                sends.iter_mut().for_each(|(_, bytes)| visit(Place::Bytes(bytes), false));
                receives.iter_mut().for_each(|(_, bytes)| visit(Place::Bytes(bytes), true));
            }
            Self::Collective { input, output, .. } => {
                visit(Place::Bytes(input), false);
                visit(Place::Bytes(output), true);
            }
            Self::Commit { .. } | Self::Wait { .. } => {}
        }
    }

    /// Whether it is an exchange or a collective.
    pub fn is_transfer(&self) -> bool {
        matches!(self, Self::Exchange { .. } | Self::Collective { .. })
    }

    /// The memory of a transfer, and whether it is written.
    pub fn messages(&self) -> Vec<(Range<usize>, bool)> {
        match self {
            Self::Exchange { sends, receives, .. } => {
                let sent = sends.iter().map(|send| (send.1.clone(), false));
                sent.chain(receives.iter().map(|receive| (receive.1.clone(), true))).collect()
            }
            Self::Collective { input, output, .. } => {
                vec![(input.clone(), false), (output.clone(), true)]
            }
            _ => Vec::new(),
        }
    }
}

impl Program {
    /// The dtype of each value of each kernel.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.kernels().flat_map(Kernel::dtypes)
    }

    /// Its kernels, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.steps
            .iter()
            .filter_map(|step| if let Step::Kernel(own) = step { Some(own) } else { None })
    }

    /// Those of the weights that its calls [round](Call::rounds_weights), which a device may keep.
    pub fn rounded_bytes(&self) -> usize {
        let weights = self.steps.iter().filter_map(|step| match step {
            Step::Kernel(Kernel::Call(call)) if call.rounds_weights => Some(&call.inputs[1]),
            _ => None,
        });
        let distinct: HashSet<_> = weights.map(|Operand { shape, view }| (shape, view)).collect();
        let bytes = |(shape, view): (&Vec<usize>, &View)| summary::bytes(view, shape) as usize / 2;
        distinct.into_iter().map(bytes).sum()
    }

    /// Whether its transfers run beside its kernels.
    pub fn overlaps(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Wait { .. }))
    }
}

/// The transfers that are unfinished at some step of a program that overlaps.
#[derive(Default)]
pub struct InFlight(VecDeque<Vec<(Range<usize>, bool)>>);

impl InFlight {
    /// Moves past `step`, and returns the memory of the transfers that end with it.
    pub fn pass(&mut self, step: &Step) -> Vec<(Range<usize>, bool)> {
        self.0.extend(step.is_transfer().then(|| step.messages()));
        let Step::Wait { pending } = step else { return Vec::new() };
        self.0.drain(..self.0.len().saturating_sub(*pending)).flatten().collect()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether reading these bytes of the arena, or writing them, would race with one.
    pub fn races(&self, bytes: Range<usize>, writes: bool) -> bool {
        let meets = |held: &Range<usize>| held.start.max(bytes.start) < held.end.min(bytes.end);
        self.0.iter().flatten().any(|(held, is_written)| (writes || *is_written) && meets(held))
    }
}
