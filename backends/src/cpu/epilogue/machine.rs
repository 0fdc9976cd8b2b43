//! The loop over an epilogue's instructions, compiled for each instruction set.

use std::array::from_fn;

use hetr_graph::DType;

use super::compile::{Addressing, Instruction, MAX_SOURCES, Place};
use super::{Rows, TILE_ROWS};
use crate::cpu::fused::Call;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::partial::{load, store};
use crate::cpu::simd::{Single, Specialised, Vector, Word, inlined};

/// Where the rows of the current tile are.
pub struct Frame {
    pub bases: [*mut u8; MAX_SOURCES],
    /// In elements, for each [`Addressing`].
    offsets: [[usize; TILE_ROWS]; 5],
}

impl Default for Frame {
    fn default() -> Self {
        Self { bases: [std::ptr::null_mut(); MAX_SOURCES], offsets: Default::default() }
    }
}

impl Frame {
    #[inline(always)]
    fn row<T>(&self, Place { source, addressing }: Place, row: usize) -> *mut T {
        // SAFETY: no code has more sources.
        let base = unsafe { self.bases.get_unchecked(source) };
        base.cast::<T>().wrapping_add(self.offsets[addressing as usize][row])
    }
}

/// Rows whose sums start at `stride * row`, or else lie as the results do.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub rows: Rows<'a>,
    pub stride: Option<usize>,
    pub channel: usize,
}

pub struct Loops {
    /// The rows must exist in all sources.
    pub run: unsafe fn(&[Instruction], &mut Frame, Work),
}

impl Specialised for Loops {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self { run: run::<S> }
    }
}

unsafe fn run<S: Single>(code: &[Instruction], frame: &mut Frame, work: Work) {
    let (mut done, columns) = (0, work.rows.columns);
    while done < columns {
        // SAFETY: each arm takes no more columns than are left.
        done += unsafe {
            match (columns - done) / S::LANES {
                4.. if const { S::REGISTERS >= 32 } => strip::<S, 4>(code, frame, &work, done),
                2.. => strip::<S, 2>(code, frame, &work, done),
                _ => strip::<S, 1>(code, frame, &work, done),
            }
        };
    }
}

/// Runs `code` on `N` vectors of each row from `column` on, and returns how many columns those are.
/// Only a lone vector may be partial.
unsafe fn strip<S: Single, const N: usize>(
    code: &[Instruction],
    frame: &mut Frame,
    work: &Work,
    column: usize,
) -> usize {
    let Work { rows: Rows { first, offsets, columns }, stride, channel } = *work;
    let lanes = if N > 1 { S::LANES } else { S::LANES.min(columns - column) };
    S::enable(inlined!(|| {
        frame.offsets[Addressing::Dense as usize] = from_fn(|row| row * N * S::LANES);
        frame.offsets[Addressing::ByChannel as usize] = [channel + column; TILE_ROWS];
        for top in (0..offsets.len()).step_by(TILE_ROWS) {
            for row in 0..TILE_ROWS {
                // Rows that do not exist repeat the last.
                let number = (top + row).min(offsets.len() - 1);
                let own = first.wrapping_add(offsets[number]).wrapping_add(column);
                frame.offsets[Addressing::LikeResult as usize][row] = own;
                frame.offsets[Addressing::Sums as usize][row] =
                    stride.map_or(own, |stride| number * stride + column);
            }
            // SAFETY: the caller vouches for the rows.
            unsafe { tile::<S, N>(code, frame, if N > 1 { S::LANES } else { lanes }) };
        }
    }));
    N * lanes
}

#[inline(always)]
unsafe fn tile<S: Single, const N: usize>(code: &[Instruction], frame: &Frame, lanes: usize) {
    // SAFETY: every position is within the rows that the caller vouches for, or in scratch.
    unsafe {
        let mut all = [[S::zero(); N]; TILE_ROWS];
        // Sets each vector `x` of the tile, given where it is in some places.
        macro_rules! each {
            (|$x:pat_param $(, $at:ident in $place:ident)*| $value:expr) => {
                for row in 0..TILE_ROWS {
                    $(let $at = frame.row($place, row);)*
                    for vector in 0..N {
                        let $x = all[row][vector];
                        $(let $at = <*mut _>::add($at, vector * S::LANES);)*
                        all[row][vector] = $value;
                    }
                }
            };
        }
        let read = inlined!(|at: *mut Word| S::load(at, lanes));
        let write = inlined!(|x: S, at: *mut Word| {
            x.store(at, lanes);
            x
        });
        for instruction in code {
            match *instruction {
                Instruction::Load(a) => each!(|_, at in a| read(at)),
                Instruction::LoadNarrow(a, DType::BF16) => {
                    each!(|_, at in a| load(at, lanes, S::load_bf16))
                }
                Instruction::LoadNarrow(a, DType::U8) => {
                    each!(|_, at in a| load(at, lanes, S::load_u8))
                }
                Instruction::LoadNarrow(a, _) => each!(|_, at in a| load(at, lanes, S::load_i8)),
                Instruction::Store(a) => each!(|x, at in a| write(x, at)),
                Instruction::StoreBf16(a) => each!(|x, at in a| store(x, at, lanes, S::store_bf16)),
                Instruction::StoreBytes(a) => {
                    each!(|x, at in a| store(x, at, lanes, S::store_bytes))
                }
                Instruction::Add(a) => each!(|x, at in a| x.add(read(at))),
                Instruction::Sub(a) => each!(|x, at in a| x.sub(read(at))),
                Instruction::SubFrom(a) => each!(|x, at in a| read(at).sub(x)),
                Instruction::Mul(a) => each!(|x, at in a| x.mul(read(at))),
                Instruction::Div(a) => each!(|x, at in a| x.div(read(at))),
                Instruction::MulAdd(a, b) => {
                    each!(|x, by in a, at in b| x.mul_add(read(by), read(at)))
                }
                Instruction::Clamp { floor, ceiling, takes_nan } => {
                    let (low, high) = (S::splat(floor), S::splat(ceiling));
                    if takes_nan {
                        each!(|x| low.if_less(x, x, low));
                    } else {
                        each!(|x| x.if_less(low, low, x));
                    }
                    if ceiling < f32::INFINITY {
                        each!(|x| high.if_less(x, high, x));
                    }
                }
                Instruction::ZeroForNan => each!(|x| x.if_nan(S::zero(), x)),
                Instruction::AddInt(a) => each!(|x, at in a| x.add_int(read(at))),
                Instruction::SubInt(a) => each!(|x, at in a| x.sub_int(read(at))),
                Instruction::Round => each!(|x| x.round()),
                Instruction::RoundToBf16 => each!(|x| x.round_to_bf16()),
                Instruction::IntToFloat => each!(|x| x.int_to_float()),
                Instruction::FloatToInt => each!(|x| x.float_to_int()),
                Instruction::Call(routine, slot) => {
                    each!(|x, at in slot| {
                        x.store(at, S::LANES);
                        x
                    });
                    let out = Matrix::row_major(frame.row::<Word>(slot, 0).cast(), 0);
                    routine(&Call {
                        rows: 1,
                        columns: TILE_ROWS * N * S::LANES,
                        out,
                        inputs: [out; 3],
                    });
                    each!(|_, at in slot| read(at));
                }
            }
        }
    }
}
