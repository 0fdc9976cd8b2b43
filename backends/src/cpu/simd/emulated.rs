//! The registers of AVX-512, the dot products of all makers and a matrix unit, in plain Rust. With
//! them any machine tests the blocking that only some can run at speed.

use std::array::from_fn;
use std::cell::RefCell;

use super::matrix_unit::{Instructions, MatrixUnit, OnUnit, UNIT_STEP};
use super::portable::{self, Lanes};
use super::words::Product;
use super::{Vector, Word};
use crate::cpu::fused::low_precision::from_bf16;
use crate::cpu::matrix::Matrix;

pub type F32 = Lanes<f32, 16>;

pub const BF16: MatrixUnit = MatrixUnit::of::<Unit<Bf16>>();
pub const BYTES: MatrixUnit = MatrixUnit::of::<Unit<Bytes>>();
pub type Blocks = OnUnit<Bytes, Unit<SwappedBytes>>;

macro_rules! products {
    ($($name:ident, $is_integer:literal, $dot:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Product for $name {
            type Register = F32;
            const IS_INTEGER: bool = $is_integer;

            #[inline(never)]
            fn dot(left: F32, right: F32, sums: F32) -> F32 {
                portable::lane_by_lane([left, right, sums], $dot)
            }
        }
    )*};
}

products! {
    Bf16, false, |[left, right, sum]| {
        let product = |shift: u32| from_bf16((left >> shift) as u16) * from_bf16((right >> shift) as u16);
        (f32::from_bits(sum) + product(16) + product(0)).to_bits()
    };
    Bytes, true, |words| portable::bytes(words, [false, true]);
    SignedBytes, true, |words| portable::bytes(words, [true; 2]);
    SwappedBytes, true, |words| portable::bytes(words, [true, false]);
    Shorts, true, portable::shorts;
}

type Registers = [[F32; UNIT_STEP]; 8];

thread_local! {
    static REGISTERS: RefCell<Option<Registers>> = const { RefCell::new(None) };
}

fn with_registers(work: impl FnOnce(&mut Registers)) {
    REGISTERS.with_borrow_mut(|all| work(all.as_mut().expect("the unit is configured")));
}

#[derive(Clone, Copy)]
pub struct Unit<P>(P);

impl<P: Product<Register = F32>> Instructions for Unit<P> {
    unsafe fn configure() {
        REGISTERS.set(Some([[F32::zero(); UNIT_STEP]; 8]));
    }

    unsafe fn release() {
        REGISTERS.set(None);
    }

    unsafe fn zero<const R: usize>() {
        with_registers(|all| all[R] = [F32::zero(); UNIT_STEP]);
    }

    unsafe fn load<const R: usize>(from: Matrix<Word>) {
        // SAFETY: the caller vouches for the matrix.
        with_registers(|all| all[R] = from_fn(|row| unsafe { F32::load(from.at(row, 0), 16) }));
    }

    unsafe fn store<const R: usize>(to: Matrix<Word>) {
        with_registers(|all| {
            // SAFETY: the caller vouches for the matrix.
            (0..UNIT_STEP).for_each(|row| unsafe { all[R][row].store(to.at(row, 0), 16) })
        });
    }

    unsafe fn dot<const SUMS: usize, const LEFT: usize, const RIGHT: usize>() {
        with_registers(|all| {
            for (row, step) in (0..UNIT_STEP * UNIT_STEP).map(|at| (at / UNIT_STEP, at % UNIT_STEP))
            {
                let left = F32::splat(all[LEFT][row].0[step]);
                all[SUMS][row] = P::dot(left, all[RIGHT][step], all[SUMS][row]);
            }
        });
    }
}
