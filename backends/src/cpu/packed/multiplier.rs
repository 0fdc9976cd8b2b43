//! The product of one tile of words, for any precision and instruction set.

use hetr_graph::DType;

use crate::cpu::caches::Caches;
use crate::cpu::kernel::Target;
use crate::cpu::matmul::{Micro, TILE_ROWS, Tile};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{
    Arithmetic, MAX_LANES, MatrixUnit, Single, Specialised, UNIT_SIDE, UNIT_STEP, Vector, Word,
    inlined,
};

/// Writes two rows of words for each of some rows. Takes the number of those, and their width.
type Widen = unsafe fn(*mut Word, *const Word, usize, usize);

pub struct Multiplier {
    micro: Micro<Word>,
    unit: Option<MatrixUnit>,
    /// What tiles read on the left, and what panels hold.
    pub dtypes: [DType; 2],
    /// For panels that hold narrower numbers than tiles read.
    pub widen: Option<Widen>,
    /// The most rows and columns of a tile.
    pub rows: usize,
    pub width: usize,
    /// The width of a panel is a multiple of this.
    pub lanes: usize,
    /// The summed axis is padded to a multiple of this many elements.
    pub step: usize,
}

impl Multiplier {
    /// For operands that are f32, bf16 or bytes.
    pub fn new(operands: DType, target: Target) -> Self {
        let Arithmetic { dtypes: [left, right], routines: micro, unit, .. }: Arithmetic<
            Micro<Word>,
        > = target.instructions.arithmetic(operands);
        let stored = if operands == DType::U8 { DType::I8 } else { operands };
        let Wideners { floats, integers } = target.instructions.specialise();
        let widen =
            (stored != right).then_some(if right == DType::F32 { floats } else { integers });
        let (rows, width, lanes, words) = match unit {
            Some(_) => (UNIT_SIDE, UNIT_SIDE, UNIT_SIDE, UNIT_STEP),
            None => (TILE_ROWS, micro.tile_columns, micro.lanes, 1),
        };
        let step = words * size_of::<Word>() / stored.size();
        Self { micro, unit, dtypes: [left, stored], widen, rows, width, lanes, step }
    }

    /// Whether a tile reads and writes its whole extent, even where the matrices end before.
    pub fn needs_padding(&self) -> bool {
        self.unit.is_some()
    }

    /// The words that `k` elements take on one side, with their padding.
    pub fn words(&self, side: usize, k: usize) -> usize {
        k.next_multiple_of(self.step) * self.dtypes[side].size() / size_of::<Word>()
    }

    /// Whether a tile reads so little for its work that the second-level cache keeps up.
    pub fn is_wide(&self) -> bool {
        self.width >= UNIT_SIDE
    }

    /// The terms of a panel that tiles should sum at a time.
    pub fn piece(&self, Caches { l1, l2 }: Caches) -> usize {
        let bytes = if self.is_wide() { l2 / 8 } else { l1 / 2 };
        bytes / self.width / self.dtypes[0].size()
    }

    /// Lets this thread compute tiles for as long as the result lives.
    pub fn start(&self) -> Started<'_> {
        // SAFETY: the unit is one that the host has.
        self.unit.inspect(|unit| unsafe { (unit.configure)() });
        Started(self)
    }
}

pub struct Started<'a>(&'a Multiplier);

impl Started<'_> {
    /// # Safety
    ///
    /// The matrices have the tile's extent, and any padding that the multiplier needs.
    #[inline(always)]
    pub unsafe fn compute(&self, tile: &Tile<Word>, rows: usize) {
        // SAFETY: the contract is the same, and a unit is configured.
        unsafe {
            match &self.0.unit {
                Some(unit) => (unit.tile)(tile),
                None => self.0.micro.compute(tile, rows),
            }
        }
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        // SAFETY: the unit is one that the host has. Released, it costs a switch of threads nothing.
        self.0.unit.inspect(|unit| unsafe { (unit.release)() });
    }
}

struct Wideners {
    floats: Widen,
    integers: Widen,
}

impl Specialised for Wideners {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        #[inline(always)]
        fn halves(word: u32) -> [u32; 2] {
            [word << 16, word & 0xffff_0000]
        }
        #[inline(always)]
        fn shorts(word: u32) -> [u32; 2] {
            let short = |byte: u32| u32::from((word >> (8 * byte)) as i8 as u16);
            [short(0) | short(1) << 16, short(2) | short(3) << 16]
        }
        Self {
            // SAFETY: the contract is the same.
            floats: |to, from, rows, width| unsafe { widen::<S>(to, from, [rows, width], halves) },
            // SAFETY: the contract is the same.
            integers: |to, from, rows, width| unsafe {
                widen::<S>(to, from, [rows, width], shorts)
            },
        }
    }
}

/// Both have dense rows of whole vectors, for which the caller vouches.
#[inline(always)]
unsafe fn widen<S: Single>(
    to: *mut Word,
    from: *const Word,
    [rows, width]: [usize; 2],
    split: impl Fn(u32) -> [u32; 2],
) {
    let (to, from) = (Matrix::row_major(to.cast::<u32>(), width), from.cast::<u32>());
    // SAFETY: every position is within the extent.
    S::enable(inlined!(move || unsafe {
        for row in 0..rows {
            for at in (0..width).step_by(S::LANES) {
                let [mut first, mut second] = [[0; MAX_LANES]; 2];
                for lane in 0..S::LANES {
                    [first[lane], second[lane]] = split(*from.add(row * width + at + lane));
                }
                for (half, words) in [first, second].iter().enumerate() {
                    to.at(2 * row + half, 0)
                        .add(at)
                        .copy_from_nonoverlapping(words.as_ptr(), S::LANES);
                }
            }
        }
    }));
}
