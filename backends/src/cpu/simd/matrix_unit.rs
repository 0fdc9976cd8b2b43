//! The tile of a unit such as AMX, which has eight registers of 16 by 16 words.
#![cfg_attr(not(any(test, target_arch = "x86_64")), allow(dead_code))]

use super::bytes::{Bitwise, ByteDot, Direct};
use super::words::Product;
use super::{CACHE_LINE, Word, prefetch};
use crate::cpu::matmul::{STEPS_PER_PREFETCH, Tile};
use crate::cpu::matrix::Matrix;

/// The rows and the columns of a register, and so the words that one instruction sums over.
pub const UNIT_STEP: usize = 16;
/// The rows and the columns of a tile, which takes four registers.
pub const UNIT_SIDE: usize = 2 * UNIT_STEP;

/// The instructions of a unit. Between `configure` and `release`, the thread has its registers.
pub trait Instructions: Copy + 'static {
    unsafe fn configure();
    unsafe fn release();
    unsafe fn zero<const R: usize>();
    /// The matrix has contiguous rows, and the extent of a register.
    unsafe fn load<const R: usize>(from: Matrix<Word>);
    unsafe fn store<const R: usize>(to: Matrix<Word>);
    unsafe fn dot<const SUMS: usize, const LEFT: usize, const RIGHT: usize>();
}

/// The routines of a unit, for one dtype.
#[derive(Clone, Copy)]
pub struct MatrixUnit {
    pub configure: unsafe fn(),
    pub release: unsafe fn(),
    /// Computes a whole tile, whatever its columns. All matrices have contiguous rows, and the depth
    /// is whole steps.
    pub tile: unsafe fn(&Tile<Word>),
}

impl MatrixUnit {
    pub const fn of<U: Instructions>() -> Self {
        Self { configure: U::configure, release: U::release, tile: tile::<U> }
    }
}

unsafe fn tile<U: Instructions>(&Tile { out, lhs, rhs, depth, addend, ahead, .. }: &Tile<Word>) {
    const HALF: usize = UNIT_STEP;
    // SAFETY: the caller has configured the unit, and vouches for the whole tile.
    unsafe {
        if let Some(addend) = addend {
            U::load::<0>(addend);
            U::load::<1>(addend.skip(0, HALF));
            U::load::<2>(addend.skip(HALF, 0));
            U::load::<3>(addend.skip(HALF, HALF));
        } else {
            U::zero::<0>();
            U::zero::<1>();
            U::zero::<2>();
            U::zero::<3>();
        }
        let (mut line, line_stride) = ahead;
        for step in (0..depth).step_by(UNIT_STEP) {
            // Each load comes just before its first use, since registers are not renamed.
            U::load::<4>(lhs.skip(0, step));
            U::load::<6>(rhs.skip(step, 0));
            U::dot::<0, 4, 6>();
            U::load::<7>(rhs.skip(step, HALF));
            U::dot::<1, 4, 7>();
            U::load::<5>(lhs.skip(HALF, step));
            U::dot::<2, 5, 6>();
            U::dot::<3, 5, 7>();
            for _ in 0..UNIT_STEP / STEPS_PER_PREFETCH {
                prefetch(line);
                prefetch(line.wrapping_byte_add(CACHE_LINE));
                line = line.wrapping_add(line_stride);
            }
        }
        U::store::<0>(out);
        U::store::<1>(out.skip(0, HALF));
        U::store::<2>(out.skip(HALF, 0));
        U::store::<3>(out.skip(HALF, HALF));
    }
}

/// The routines of a unit for blocks of weights, whose sums are scaled after every few words.
#[derive(Clone, Copy)]
pub struct BlockUnit {
    pub configure: unsafe fn(),
    pub release: unsafe fn(),
    /// `(out, x, weights, rows)` multiplies rows of i8 by one register of u8. It reads and writes
    /// whole registers, beyond the last row too.
    pub multiply: unsafe fn(Matrix<Word>, Matrix<Word>, Matrix<Word>, usize),
}

/// The vectors of `P`, and the unit `U` for their products.
#[derive(Clone, Copy)]
pub struct OnUnit<P, U>(P, U);

impl<P: Product<Register: Bitwise>, U: Instructions> ByteDot for OnUnit<P, U> {
    type Register = P::Register;
    const IS_UNSIGNED: bool = true;
    const UNIT: Option<BlockUnit> =
        Some(BlockUnit { configure: U::configure, release: U::release, multiply: rows::<U> });

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        P::enable(body)
    }

    #[inline(always)]
    fn dot(pairs: [[P::Register; 2]; 4], bits: u32, sums: P::Register) -> P::Register {
        Direct::<P, true>::dot(pairs, bits, sums)
    }
}

#[inline(always)]
unsafe fn rows<U: Instructions>(
    out: Matrix<Word>,
    x: Matrix<Word>,
    weights: Matrix<Word>,
    rows: usize,
) {
    // SAFETY: the caller has configured the unit, and vouches for whole registers.
    unsafe {
        U::load::<6>(weights);
        // Two at a time, since registers are not renamed.
        for row in (0..rows).step_by(UNIT_SIDE) {
            let second = Some(row + UNIT_STEP).filter(|&second| second < rows);
            U::zero::<0>();
            U::load::<4>(x.skip(row, 0));
            U::dot::<0, 4, 6>();
            if let Some(row) = second {
                U::zero::<1>();
                U::load::<5>(x.skip(row, 0));
                U::dot::<1, 5, 6>();
            }
            U::store::<0>(out.skip(row, 0));
            if let Some(row) = second {
                U::store::<1>(out.skip(row, 0));
            }
        }
    }
}
