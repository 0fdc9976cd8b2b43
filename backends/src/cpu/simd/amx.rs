//! Intel's AMX. Rust has no stable intrinsics for it, and never touches its registers.

use std::arch::asm;
use std::sync::LazyLock;

use super::matrix_unit::{Instructions, MatrixUnit, OnUnit, UNIT_STEP};
use super::{Word, avx512};
use crate::cpu::matrix::Matrix;

pub const BF16: MatrixUnit = MatrixUnit::of::<Amx<FLOATS>>();
pub const BYTES: MatrixUnit = MatrixUnit::of::<Amx<UNSIGNED_LEFT>>();
pub type Blocks = OnUnit<avx512::Bytes, Amx<UNSIGNED_RIGHT>>;

// What an `Amx` multiplies.
const FLOATS: u8 = 0;
const UNSIGNED_LEFT: u8 = 1;
const UNSIGNED_RIGHT: u8 = 2;

/// Whether the processor has it, and the system lets this process use it.
pub fn enabled() -> bool {
    static ENABLED: LazyLock<bool> = LazyLock::new(|| {
        const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        // SAFETY: every x86-64 has the instruction. Later versions of Rust know that.
        #[allow(unused_unsafe)]
        let features = unsafe { std::arch::x86_64::__cpuid_count(7, 0) }.edx;
        features & BF16_TILE_INT8 == BF16_TILE_INT8 && hetr_system::permit_amx()
    });
    *ENABLED
}

/// What `ldtilecfg` reads. Of the 16 registers that it has room for, eight exist.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

static FULL_REGISTERS: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [[(UNIT_STEP * size_of::<Word>()) as u16; 8], [0; 8]],
    rows: [[UNIT_STEP as u8; 8], [0; 8]],
};

#[derive(Clone, Copy)]
pub struct Amx<const OPERANDS: u8>;

impl<const OPERANDS: u8> Instructions for Amx<OPERANDS> {
    unsafe fn configure() {
        // SAFETY: the unit is handed out only if it is enabled, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &FULL_REGISTERS, options(nostack, readonly)) }
    }

    unsafe fn release() {
        // SAFETY: the unit is handed out only if it is enabled.
        unsafe { asm!("tilerelease", options(nostack, nomem)) }
    }

    #[inline(always)]
    unsafe fn zero<const R: usize>() {
        // SAFETY: the caller has configured the unit.
        unsafe { asm!("tilezero tmm{}", const R, options(nostack, nomem)) }
    }

    #[inline(always)]
    unsafe fn load<const R: usize>(Matrix { start, row_stride, .. }: Matrix<Word>) {
        // SAFETY: the caller has configured the unit, and vouches for the matrix.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 4]",
                const R, in(reg) start, in(reg) row_stride,
                options(nostack, readonly),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const R: usize>(Matrix { start, row_stride, .. }: Matrix<Word>) {
        // SAFETY: the caller has configured the unit, and vouches for the matrix.
        unsafe {
            asm!(
                "tilestored [{} + {} * 4], tmm{}",
                in(reg) start, in(reg) row_stride, const R,
                options(nostack),
            );
        }
    }

    #[inline(always)]
    unsafe fn dot<const SUMS: usize, const LEFT: usize, const RIGHT: usize>() {
        macro_rules! dot {
            ($mnemonic:literal) => {
                asm!(
                    concat!($mnemonic, " tmm{}, tmm{}, tmm{}"),
                    const SUMS, const LEFT, const RIGHT,
                    options(nostack, nomem),
                )
            };
        }
        // SAFETY: the caller has configured the unit.
        unsafe {
            match OPERANDS {
                FLOATS => dot!("tdpbf16ps"),
                UNSIGNED_LEFT => dot!("tdpbusd"),
                _ => dot!("tdpbsud"),
            }
        }
    }
}
