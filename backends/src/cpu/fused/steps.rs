//! The register program that runs over each tile, and the last touches to it.
//!
//! Lowering gives every value a register of its own. [`Steps::allocate`] then lets registers share
//! memory, and [`Step::straighten`] makes the rows that routines loop over as long as they can be.

use std::collections::HashMap;
use std::ops::Range;

use hetr_graph::program::ALIGNMENT;

use super::routine::Routine;
use super::tiling::Extent;
use crate::cpu::simd::CACHE_LINE;

/// What an operand's offset counts from.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Base {
    /// The kernel's constants.
    #[default]
    Literals,
    /// The thread's scratch. The number tells registers apart until they are allocated.
    Register(usize),
    /// The first element of the tile, for this load or store.
    Memory(usize),
    /// The origin of the tile for this access, as an i64.
    Origin(usize),
    /// The running results of a `FusionKind::Reduce`.
    Accumulator,
}

/// Where a value lies. The offset counts bytes and the strides count elements.
#[derive(Clone, Copy, Default)]
pub struct Operand {
    pub base: Base,
    pub offset: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

/// A length, which may depend on the tile.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Fixed(usize),
    Rows,
    Columns,
    Elements,
}

impl Count {
    pub fn of(self, tile: Extent) -> usize {
        match self {
            Self::Fixed(count) => count,
            Self::Rows => tile.rows,
            Self::Columns => tile.columns,
            Self::Elements => tile.rows * tile.columns,
        }
    }
}

/// One call of a routine.
pub struct Step {
    pub routine: Routine,
    pub rows: Count,
    pub columns: Count,
    /// Whether each position is independent, as it is in all but reductions.
    pub elementwise: bool,
    /// Whether the routine is as fast when its result overwrites an input.
    pub in_place: bool,
    pub out: Operand,
    pub inputs: Vec<Operand>,
    /// Bytes to prefetch first, from the start of the tile of each of these accesses.
    pub prefetches: Vec<(usize, Range<usize>)>,
}

impl Step {
    pub fn operands(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.inputs.iter_mut().chain([&mut self.out])
    }

    /// Turns one column, or rows that follow each other without a gap, into one row. `row_len` is
    /// the number of columns if all tiles have the same.
    pub fn straighten(&mut self, row_len: Option<usize>) {
        if !self.elementwise {
            return;
        }
        let gapless = |o: &mut Operand| Some(o.row_stride) == row_len.map(|n| n * o.column_stride);
        if self.columns == Count::Fixed(1) {
            self.operands().for_each(|operand| operand.column_stride = operand.row_stride);
            (self.rows, self.columns) = (Count::Fixed(1), self.rows);
        } else if (self.rows, self.columns) == (Count::Rows, Count::Columns)
            && self.operands().all(gapless)
        {
            (self.rows, self.columns) = (Count::Fixed(1), Count::Elements);
        }
    }
}

/// All steps of a kernel.
#[derive(Default)]
pub struct Steps {
    /// Run once by each thread, at the full extent: what is the same in every tile.
    pub setup: Vec<Step>,
    /// Run for each tile.
    pub body: Vec<Step>,
    /// Run before the tiles of a `FusionKind::Reduce` are accumulated.
    pub begin: Vec<Step>,
    /// Run afterwards, to store the results.
    pub finish: Vec<Step>,
}

impl Steps {
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Step> {
        [&mut self.setup, &mut self.begin, &mut self.body, &mut self.finish].into_iter().flatten()
    }

    /// Spreads over the body the prefetching of the next tile of each stream, given as an access
    /// and the bytes of its tiles. Otherwise memory would idle during all steps but a few.
    pub fn prefetch(&mut self, streams: &[(usize, usize)]) {
        let steps = self.body.len();
        if steps < streams.len().max(3) {
            return;
        }
        for (position, step) in self.body.iter_mut().enumerate() {
            let share = |&(access, bytes): &(usize, usize)| {
                let bound = |position: usize| {
                    bytes + (bytes * position / steps).next_multiple_of(CACHE_LINE)
                };
                (access, bound(position)..bound(position + 1))
            };
            step.prefetches = streams.iter().map(share).collect();
        }
    }

    /// Places registers of these sizes in the scratch, and returns the bytes used.
    ///
    /// Only registers that the body writes are reused, since the others must outlive a tile.
    pub fn allocate(&mut self, sizes: &[usize]) -> usize {
        let register = |operand: &Operand| match operand.base {
            Base::Register(number) => Some(number),
            _ => None,
        };
        let mut last_use = HashMap::new();
        for (position, step) in self.body.iter().enumerate() {
            last_use.extend(register(&step.out).map(|number| (number, position)));
            for number in step.inputs.iter().filter_map(register) {
                last_use.entry(number).and_modify(|last| *last = position);
            }
        }

        let (mut offsets, mut end) = (vec![None; sizes.len()], 0);
        let mut fresh = |number: usize| {
            let offset = end;
            end += sizes[number].next_multiple_of(ALIGNMENT);
            offset
        };
        let mut free: HashMap<usize, Vec<usize>> = HashMap::new();
        for (position, step) in self.body.iter().enumerate() {
            let out = register(&step.out);
            let mut dying: Vec<_> = step.inputs.iter().filter_map(register).chain(out).collect();
            dying.retain(|n| last_use.get(n) == Some(&position) && last_use.remove(n).is_some());
            if let Some(number) = out.filter(|&number| offsets[number].is_none()) {
                let fits = |&input: &usize| input != number && sizes[input] == sizes[number];
                let reused = match dying.iter().position(fits) {
                    Some(input) if step.in_place => offsets[dying.remove(input)],
                    _ => free.get_mut(&sizes[number]).and_then(Vec::pop),
                };
                offsets[number] = reused.or_else(|| Some(fresh(number)));
            }
            for number in dying {
                free.entry(sizes[number]).or_default().extend(offsets[number]);
            }
        }
        for operand in self.iter_mut().flat_map(Step::operands) {
            if let Some(number) = register(operand) {
                operand.offset += *offsets[number].get_or_insert_with(|| fresh(number));
            }
        }
        end
    }
}
