//! The product of some rows with a *panel*: as many rows of a weight as a vector has lanes.
//!
//! Weights are read where they lie, in the file's layout. A few of each row are decoded into
//! registers, and meet all rows of the other side before the next are. So one loop serves one token
//! and a long prompt, and gives both the same bits.

use hetr_graph::blocks::BlockLayout;
use hetr_graph::op::{ACTIVATION_GROUP, MIN_ACTIVATION};
use hetr_graph::{BlockFormat, DType};

use super::block::{Block, WORDS, Weights, quant_bits, unroll, zero};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{
    Bitwise, ByteDot, CACHE_LINE, MAX_LANES, OverBytes, Single, UNIT_STEP, Vector, inlined,
    prefetch,
};

/// The most rows that meet a panel at once.
pub const MAX_ROWS: usize = 256;
/// The float weights of a row that are in registers at once.
pub const FLOAT_STEP: usize = 8;

/// Activations that were rounded together.
#[repr(C)]
pub struct Group {
    /// Four i8 each.
    words: [f32; WORDS],
    scale: f32,
    /// For each group of weights that it meets: what their minimum is multiplied by if they have
    /// one, and otherwise the i32 that makes up for their zero.
    terms: [f32; 2],
}

/// Vectors that start on a cache line.
#[repr(C, align(64))]
pub struct Rows<const N: usize>(pub [[f32; MAX_LANES]; N]);

/// What a matrix unit reads and writes.
#[repr(C)]
pub struct Tiles {
    weights: Rows<UNIT_STEP>,
    products: [Rows<MAX_ROWS>; 2],
}

/// All pointers are valid for the sizes here, and nothing else uses the last two meanwhile.
pub struct Panel {
    pub weights: *const u8,
    /// The bytes from one of its rows to the next.
    pub stride: usize,
    /// The blocks of each, or the [steps](FLOAT_STEP) of floats.
    pub steps: usize,
    /// The weights that this thread will read next. It need not be valid.
    pub ahead: *const u8,
    /// For each group or step, that of every row. A unit reads on for [`UNIT_STEP`] more rows.
    pub x: *const u8,
    pub rows: usize,
    /// Gets a vector for each row.
    pub sums: *mut Rows<MAX_ROWS>,
    pub tiles: *mut Tiles,
}

/// `(row, len, to, stride)` writes a row of f32 as a [`Panel`] wants it, `stride` bytes apart.
pub type Prepare = unsafe fn(*const f32, usize, *mut u8, usize);

/// For one kind of weights.
#[derive(Clone, Copy)]
pub struct Routines {
    pub lanes: usize,
    pub prepare: Prepare,
    pub multiply: unsafe fn(&Panel),
}

/// For each format, and then each of [`FLOATS`].
pub struct Table(pub [Routines; BlockFormat::ALL.len() + FLOATS.len()]);

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

impl OverBytes for Table {
    fn new<D: ByteDot>() -> Self {
        let lanes = D::Register::LANES;
        macro_rules! table {
            ($($format:literal)*; $($float:literal)*) => {[
                $(Routines { lanes, prepare: round::<D, $format>, multiply: blocks::<D, $format> },)*
                $(Routines { lanes, prepare: copy, multiply: floats::<D::Register, $float> },)*
            ]};
        }
        Self(table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13; 0 1 2))
    }
}

unsafe fn round<D: ByteDot, const FORMAT: usize>(
    x: *const f32,
    len: usize,
    to: *mut u8,
    stride: usize,
) {
    let layout = &const { BlockFormat::ALL[FORMAT].layout() };
    let zero = layout.min_factor.is_none().then_some(zero(layout, D::IS_UNSIGNED));
    // SAFETY: the contract is the same.
    unsafe { round_groups::<D::Register>(x, len, Matrix::new(to, stride, 1), layout.group, zero) }
}

/// Rounds for weights whose groups have this many `elements`, and either a `zero` or minimums.
#[inline(never)]
unsafe fn round_groups<V: Single>(
    x: *const f32,
    len: usize,
    to: Matrix<u8>,
    elements: usize,
    zero: Option<i32>,
) {
    // SAFETY: the caller vouches for the row, which is whole groups, and for as many `Group`s.
    V::enable(inlined!(move || unsafe {
        // A lane for each group, so that no step works across lanes.
        for first in (0..len / ACTIVATION_GROUP).step_by(V::LANES) {
            let count = V::LANES.min(len / ACTIVATION_GROUP - first);
            let vectors = ACTIVATION_GROUP / V::LANES;
            let load = inlined!(|group: usize, at: usize| {
                let group = first + group.min(count - 1);
                V::load(x.add(group * ACTIVATION_GROUP + at * V::LANES), V::LANES)
            });
            let (mut sizes, mut wholes) = ([V::zero(); MAX_LANES], [V::zero(); MAX_LANES]);
            let greater = inlined!(|a: V, b: V| a.if_less(b, b, a));
            for group in 0..V::LANES {
                for at in 0..vectors {
                    sizes[group] = greater(sizes[group], load(group, at).abs());
                }
            }
            let most = greater(V::fold_each(sizes, greater), V::splat(MIN_ACTIVATION));
            let (factors, mut sums) = (V::splat(127.0).div(most).lanes(), [sizes; 2]);
            for group in 0..V::LANES {
                let quants = to.at(first + group.min(count - 1), 0);
                (sums[0][group], sums[1][group]) = (V::zero(), V::zero());
                for at in 0..vectors {
                    let rounded = load(group, at).mul(V::splat(factors[group])).round();
                    rounded.float_to_int().store_bytes(quants.add(at * V::LANES));
                    let sum = &mut sums[2 * at / vectors][group];
                    *sum = sum.add(rounded);
                }
                wholes[group] = sums[0][group].add(sums[1][group]);
            }
            let add = inlined!(|a: V, b: V| a.add(b));
            let whole = V::fold_each(wholes, add);
            // What is not finite makes the sum NaN, and so reaches the result.
            let scale = whole.nan_or(most.div(V::splat(127.0)));
            let second =
                if elements < ACTIVATION_GROUP { V::fold_each(sums[1], add) } else { V::zero() };
            let term = inlined!(|sum: V| match zero {
                Some(zero) => sum.mul(V::splat(-zero as f32)).float_to_int().lanes(),
                None => sum.mul(scale).neg().lanes(),
            });
            let (scales, terms) = (scale.lanes(), [term(whole.sub(second)), term(second)]);
            for group in 0..count {
                let own = &mut *to.at(first + group, 0).cast::<Group>();
                (own.scale, own.terms) = (scales[group], [terms[0][group], terms[1][group]]);
            }
        }
    }));
}

unsafe fn copy(x: *const f32, len: usize, to: *mut u8, stride: usize) {
    // SAFETY: the caller vouches for the row, and for its steps with the last one filled up.
    unsafe {
        for (step, part) in std::slice::from_raw_parts(x, len).chunks(FLOAT_STEP).enumerate() {
            let padded = std::array::from_fn(|at| part.get(at).copied().unwrap_or(0.0));
            to.add(step * stride).cast::<[f32; FLOAT_STEP]>().write(padded);
        }
    }
}

impl Panel {
    #[inline(always)]
    fn sum(&self, row: usize) -> *mut f32 {
        self.sums.cast::<f32>().wrapping_add(row * MAX_LANES)
    }

    #[inline(always)]
    unsafe fn clear<V: Single>(&self) {
        for row in 0..self.rows {
            // SAFETY: there is a vector for each row.
            unsafe { V::zero().store(self.sum(row), V::LANES) };
        }
    }

    /// Asks for one `part` of the next panel, each of which has so many `bytes`. The processor cannot
    /// foresee so many short streams, but a panel is one range.
    #[inline(always)]
    fn fetch(&self, part: usize, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch(self.ahead.wrapping_add(part * bytes + line * CACHE_LINE));
        }
    }
}

unsafe fn blocks<D: ByteDot, const FORMAT: usize>(panel: &Panel) {
    // SAFETY: the caller vouches for the panel, and the unit is configured while it is used.
    D::enable(inlined!(move || unsafe {
        let (panel, layout) = (&Panel { ..*panel }, const { &BlockFormat::ALL[FORMAT].layout() });
        let groups = layout.elements / ACTIVATION_GROUP;
        if let Some(unit) = D::UNIT {
            (unit.configure)();
            (*panel.tiles).weights.0 = Default::default();
        }
        panel.clear::<D::Register>();
        for step in 0..panel.steps {
            let from = panel.weights.add(step * layout.bytes);
            let block = Block::<D::Register, FORMAT>::load(from, panel.stride);
            unroll!(GROUP in [0 1 2 3 4 5 6 7] {
                if const { GROUP * ACTIVATION_GROUP < BlockFormat::ALL[FORMAT].layout().elements } {
                    let (weights, at) = (block.group::<GROUP>(D::IS_UNSIGNED), step * groups + GROUP);
                    panel.fetch(at, D::Register::LANES * layout.bytes / groups);
                    let x = panel.x.cast::<Group>().add(at * panel.rows);
                    if const { D::UNIT.is_some() } {
                        on_unit::<D>(panel, layout, &weights, x);
                    } else {
                        on_vectors::<D>(panel, layout, &weights, x);
                    }
                }
            });
        }
        D::UNIT.iter().for_each(|unit| (unit.release)());
    }));
}

/// What the integer sums of a group start from.
#[inline(always)]
fn starts<V: Single>(layout: &BlockLayout, is_unsigned: bool, x: &Group) -> [V; 2] {
    match layout.min_factor.is_none() && zero(layout, is_unsigned) != 0 {
        true => [V::splat(x.terms[0]), V::splat(x.terms[1])],
        false => [V::zero(); 2],
    }
}

/// Scales those integers, and adds them to the vector at `sum`.
#[inline(always)]
unsafe fn add<V: Single>(
    layout: &BlockLayout,
    Weights { factors, .. }: &Weights<V>,
    x: &Group,
    integers: [V; 2],
    sum: *mut f32,
) {
    let mut product = integers[0].int_to_float().mul(factors[0][0]);
    if layout.group < ACTIVATION_GROUP {
        product = integers[1].int_to_float().mul_add(factors[1][0], product);
    }
    if layout.min_factor.is_some() {
        // SAFETY: the caller vouches for the vector.
        let mut total = product.mul_add(V::splat(x.scale), unsafe { V::load(sum, V::LANES) });
        for half in 0..ACTIVATION_GROUP / layout.group {
            total = factors[half][1].mul_add(V::splat(x.terms[half]), total);
        }
        // SAFETY: the same.
        return unsafe { total.store(sum, V::LANES) };
    }
    // SAFETY: the same.
    unsafe { product.mul_add(V::splat(x.scale), V::load(sum, V::LANES)).store(sum, V::LANES) }
}

#[inline(always)]
unsafe fn on_vectors<D: ByteDot>(
    panel: &Panel,
    layout: &BlockLayout,
    weights: &Weights<D::Register>,
    x: *const Group,
) {
    for row in 0..panel.rows {
        // SAFETY: the caller vouches for a group and a vector for each row.
        unsafe {
            let x = &*x.add(row);
            let pair = inlined!(|at: usize| [weights.quants[at], Vector::splat(x.words[at])]);
            let mut integers = starts(layout, D::IS_UNSIGNED, x);
            for at in [0, WORDS / 2] {
                let pairs = [pair(at), pair(at + 1), pair(at + 2), pair(at + 3)];
                let sums = &mut integers[4 * at / layout.group];
                *sums = D::dot(pairs, quant_bits(layout), *sums);
            }
            add(layout, weights, x, integers, panel.sum(row));
        }
    }
}

/// The unit multiplies whole registers, in which the weights are followed by zeros.
#[inline(always)]
unsafe fn on_unit<D: ByteDot>(
    panel: &Panel,
    layout: &BlockLayout,
    weights: &Weights<D::Register>,
    x: *const Group,
) {
    let Some(unit) = D::UNIT else { return };
    let (words, lanes) = (layout.group / 4, D::Register::LANES);
    // SAFETY: the caller vouches for the tiles, and for groups up to a whole register of rows.
    unsafe {
        let tile = Matrix::row_major((&raw mut (*panel.tiles).weights).cast(), MAX_LANES);
        let products = [0, 1].map(|half| (&raw mut (*panel.tiles).products[half]).cast());
        let products = products.map(|start| Matrix::row_major(start, MAX_LANES));
        let rows = Matrix::row_major(x.cast_mut().cast(), size_of::<Group>() / 4);
        for half in 0..WORDS / words {
            for word in 0..words {
                weights.quants[half * words + word].store(tile.at(word, 0), lanes);
            }
            (unit.multiply)(products[half], rows.skip(0, half * words), tile, panel.rows);
        }
        for row in 0..panel.rows {
            let x = &*x.add(row);
            let mut integers = starts::<D::Register>(layout, D::IS_UNSIGNED, x);
            for half in 0..WORDS / words {
                integers[half] =
                    integers[half].add_int(Vector::load(products[half].at(row, 0), lanes));
            }
            add(layout, weights, x, integers, panel.sum(row));
        }
    }
}

unsafe fn floats<V: Bitwise, const FLOAT: usize>(panel: &Panel) {
    // SAFETY: the caller vouches for the panel.
    V::enable(inlined!(move || unsafe {
        let (panel, dtype) = (&Panel { ..*panel }, FLOATS[FLOAT]);
        panel.clear::<V>();
        for at in 0..panel.steps {
            panel.fetch(at, V::LANES * FLOAT_STEP * dtype.size());
            let from = panel.weights.add(at * FLOAT_STEP * dtype.size());
            let (mut weights, words) =
                ([V::zero(); FLOAT_STEP], V::load_transposed(from, panel.stride));
            for (at, word) in words.into_iter().enumerate() {
                let (places, pair) = match dtype {
                    DType::F32 => {
                        ([at, at + 4], [word, V::load_transposed(from.add(16), panel.stride)[at]])
                    }
                    DType::F16 => (
                        [2 * at, 2 * at + 1],
                        [word.half_to_float(), word.shift_right(16).half_to_float()],
                    ),
                    _ => (
                        [2 * at, 2 * at + 1],
                        [word.shift_left(16), word.and(V::splat_bits(!0xffff))],
                    ),
                };
                [weights[places[0]], weights[places[1]]] = pair;
            }
            for row in 0..panel.rows {
                let x = &*panel.x.cast::<[f32; FLOAT_STEP]>().add(at * panel.rows + row);
                let mut sum = weights[0].mul(V::splat(x[0]));
                for at in 1..FLOAT_STEP {
                    sum = weights[at].mul_add(V::splat(x[at]), sum);
                }
                sum.add(V::load(panel.sum(row), V::LANES)).store(panel.sum(row), V::LANES);
            }
        }
    }));
}
