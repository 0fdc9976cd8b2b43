//! The kernel that repeats other kernels.

use std::cell::Cell;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Kernel, Operand, Storage, View};

/// Kernels that run once in each round. They work on the program's memory, and reach what differs from
/// round to round through [cursors](Storage::Cursor).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repeat {
    /// How many rounds there are at most.
    pub rounds: usize,
    /// Whether cursors start at their last slice.
    pub reverse: bool,
    /// A bool without axes. The loop ends before a round in which it is false.
    pub condition: Option<View>,
    /// The number of its first cursor. The lower ones are those of the loops inside.
    pub first_cursor: usize,
    /// Its cursors, in order.
    pub cursors: Vec<Cursor>,
    /// Run in order.
    #[serde(deserialize_with = "nested")]
    pub kernels: Vec<Kernel>,
}

/// Refuses loops that nest so deeply that reading them would overflow the stack.
fn nested<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Kernel>, D::Error> {
    const MAX_DEPTH: usize = 64;
    thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });
    let depth = DEPTH.get();
    if depth == MAX_DEPTH {
        return Err(D::Error::custom(format!("loops nest more than {MAX_DEPTH} deep")));
    }
    DEPTH.set(depth + 1);
    let kernels = Vec::deserialize(from);
    DEPTH.set(depth);
    kernels
}

/// A tensor of which each round sees one slice along the first axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// All the slices.
    pub slices: Operand,
    /// Whether the rounds write them, or else read them.
    pub writes: bool,
}

impl Repeat {
    /// How many cursors it and the loops inside need.
    pub fn cursor_count(&self) -> usize {
        self.first_cursor + self.cursors.len()
    }

    /// The cursor that `storage` is, if it is one of this loop's.
    pub fn cursor(&self, storage: Storage) -> Option<&Cursor> {
        let Storage::Cursor(number) = storage else { return None };
        self.cursors.get(number.checked_sub(self.first_cursor)?)
    }

    /// For each round in turn, the slice that its cursors are at.
    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let Self { rounds, reverse, .. } = *self;
        (0..rounds).map(move |turn| if reverse { rounds - 1 - turn } else { turn })
    }

    /// [`Kernel::visit`], without the views of its own cursors.
    pub(super) fn visit(&mut self, visit: &mut dyn FnMut(&mut View, &[usize], bool)) {
        let own = self.first_cursor..self.cursor_count();
        self.condition.iter_mut().for_each(|condition| visit(condition, &[], false));
        for Cursor { slices, writes } in &mut self.cursors {
            visit(&mut slices.view, &slices.shape, *writes);
        }
        for kernel in &mut self.kernels {
            kernel.visit(&mut |view, shape, writes| match view.storage {
                Storage::Cursor(number) if own.contains(&number) => {}
                _ => visit(view, shape, writes),
            });
        }
    }
}

impl Cursor {
    /// The bytes from one slice to the next.
    pub fn step(&self) -> usize {
        self.slices.view.strides[0].wrapping_mul(self.slices.view.dtype.size())
    }
}
