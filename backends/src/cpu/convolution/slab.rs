//! The part of the source that a block of windows reads, with its padding written out.
//!
//! A slab is about as large as that part, and stays in the cache of the thread that makes it.

use std::array::from_fn;
use std::slice::from_raw_parts_mut;

use super::correlation::{Correlation, Sweep, Tensor};
use crate::cpu::convert::Converter;
use crate::cpu::grid::{AXES, dot, unravel};
use crate::cpu::matmul::Ahead;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{CACHE_LINE, MAX_LANES};

/// More elements would push those that are in use out of the second-level cache.
const MAX_PREFETCHED: usize = 64 << 10;

/// Where the source's elements are: in a slab, or in the source itself.
#[derive(Clone, Copy)]
pub struct Windows {
    /// The first tap of the first window.
    pub start: *mut f32,
    pub window_strides: [usize; AXES],
    pub tap_strides: [usize; AXES],
    pub channel_stride: usize,
}

impl Windows {
    /// The windows as they lie in the source, if tiles can read them there.
    pub fn in_place(
        correlation: &Correlation,
        source: *mut f32,
        sweeps: &[Sweep; AXES],
    ) -> Option<Self> {
        let Correlation { source: tensor, channels, is_lanewise, .. } = correlation;
        let is_inside =
            |sweep: &Sweep| sweep.first >= 0 && sweep.first as usize + span(sweep) <= sweep.len;
        let suits = !is_lanewise && (*channels <= 1 || tensor.channel <= 1);
        (suits && sweeps.iter().all(is_inside)).then(|| Self::in_source(tensor, source, sweeps))
    }

    /// The same, even if some taps are outside.
    pub fn in_source(tensor: &Tensor, source: *mut f32, sweeps: &[Sweep; AXES]) -> Self {
        Self {
            start: source.wrapping_add(dot(sweeps.map(|sweep| sweep.first as usize), tensor.axes)),
            window_strides: from_fn(|axis| sweeps[axis].stride.wrapping_mul(tensor.axes[axis])),
            tap_strides: from_fn(|axis| sweeps[axis].dilation.wrapping_mul(tensor.axes[axis])),
            channel_stride: tensor.channel,
        }
    }
}

/// The memory that these windows read, if it is small and near enough to one piece to prefetch.
pub fn ahead(correlation: &Correlation, source: *mut f32, sweeps: &[Sweep; AXES]) -> Ahead<f32> {
    let Correlation { source: tensor, channels, .. } = correlation;
    let corner = |reach: fn(&Sweep) -> usize| {
        let inside = |sweep: &Sweep| {
            (sweep.first + reach(sweep) as isize).min(sweep.len as isize - 1).max(0)
        };
        dot(sweeps.each_ref().map(|sweep| inside(sweep) as usize), tensor.axes)
    };
    let (first, last) = (corner(|_| 0), corner(|sweep| span(sweep) - 1));
    let (len, line) =
        (last.wrapping_sub(first).saturating_add(*channels), CACHE_LINE / size_of::<f32>());
    let mut ahead = Ahead::nothing();
    if len <= MAX_PREFETCHED && tensor.axes[AXES - 1] == *channels {
        ahead.push(Matrix::row_major(source.wrapping_add(first), line), len.div_ceil(line), line);
    }
    ahead
}

/// The elements from the first tap of the first window to the last tap of the last.
fn span(sweep: &Sweep) -> usize {
    (sweep.windows - 1) * sweep.stride + sweep.taps.saturating_sub(1) * sweep.dilation + 1
}

/// One axis of a slab: `pieces` that start a dilation apart, each of `len` elements `step` apart.
#[derive(Clone, Copy)]
struct Side {
    pieces: usize,
    len: usize,
    step: usize,
    window_stride: usize,
    tap_stride: usize,
}

impl Side {
    /// The whole span, unless the windows skip so much of it that a piece for each tap is smaller.
    fn new(sweep @ &Sweep { windows, taps, stride, dilation, .. }: &Sweep) -> Self {
        if span(sweep) <= windows * taps {
            let len = span(sweep);
            return Self { pieces: 1, len, step: 1, window_stride: stride, tap_stride: dilation };
        }
        Self { pieces: taps, len: windows, step: stride, window_stride: 1, tap_stride: windows }
    }

    /// The position in the source of an element of the slab, which may be padding.
    fn position(&self, sweep: &Sweep, at: usize) -> isize {
        sweep.first + (at / self.len * sweep.dilation + at % self.len * self.step) as isize
    }
}

pub struct Slab<'a> {
    correlation: &'a Correlation,
    sweeps: [Sweep; AXES],
    sides: [Side; AXES],
    channel_stride: usize,
    /// The elements from one position to the next.
    pixel: usize,
}

impl<'a> Slab<'a> {
    /// The slab of these windows, for panels of at most `width` columns.
    pub fn new(correlation: &'a Correlation, sweeps: [Sweep; AXES], width: usize) -> Self {
        let channel_stride = if correlation.is_lanewise { width } else { 1 };
        let pixel = correlation.channels * channel_stride;
        // At a large power of two apart, pixels would compete for a few sets of the cache.
        let pixel = pixel + if pixel.is_multiple_of(8 * MAX_LANES) { MAX_LANES } else { 0 };
        Self { correlation, sweeps, sides: sweeps.each_ref().map(Side::new), channel_stride, pixel }
    }

    fn lens(&self) -> [usize; AXES] {
        self.sides.map(|side| side.pieces * side.len)
    }

    /// No slab of fewer windows or taps has more.
    pub fn elements(&self) -> usize {
        self.lens().into_iter().fold(self.pixel, usize::saturating_mul)
    }

    /// Widens the windows to `start`, and pads them with a value. If the source is lanewise, that is `columns` of it.
    ///
    /// # Safety
    ///
    /// `source` is the first element of a set and a panel, and `start` has room for the slab.
    pub unsafe fn fill(
        &self,
        how @ (converter, padding): (&Converter, f32),
        start: *mut f32,
        source: *mut u8,
        columns: usize,
    ) -> Windows {
        let ([lens @ .., line], axes) = (self.lens(), self.correlation.source.axes);
        let is_empty =
            self.correlation.channels == 0 || self.sweeps.iter().any(|sweep| sweep.len == 0);
        for number in 0..lens.iter().product() {
            let index = unravel(number, lens);
            let offset = (0..AXES - 1).try_fold(0, |offset, axis| {
                let sweep = &self.sweeps[axis];
                let at = self.sides[axis].position(sweep, index[axis]) as usize;
                (at < sweep.len && !is_empty).then(|| offset + at * axes[axis])
            });
            // SAFETY: the line is within the slab, and an offset is within the source.
            unsafe {
                let to = start.add(number * line * self.pixel);
                match offset {
                    Some(offset) => {
                        self.fill_line(how, to, source.add(offset * converter.sizes[0]), columns)
                    }
                    None => from_raw_parts_mut(to, line * self.pixel).fill(padding),
                }
            }
        }
        self.windows(start)
    }

    /// Those of a slab at `start`.
    pub fn windows(&self, start: *mut f32) -> Windows {
        let lens = self.lens();
        let stride = |axis: usize| self.pixel * lens[axis + 1..].iter().product::<usize>();
        Windows {
            start,
            window_strides: from_fn(|axis| {
                stride(axis).wrapping_mul(self.sides[axis].window_stride)
            }),
            tap_strides: from_fn(|axis| stride(axis).wrapping_mul(self.sides[axis].tap_stride)),
            channel_stride: self.channel_stride,
        }
    }

    /// [`fill`](Self::fill) along the last axis.
    unsafe fn fill_line(
        &self,
        (converter, padding): (&Converter, f32),
        to: *mut f32,
        from: *mut u8,
        columns: usize,
    ) {
        let Correlation { source, channels, is_lanewise, .. } = self.correlation;
        let (side, sweep) = (self.sides[AXES - 1], &self.sweeps[AXES - 1]);
        let (pixel, size) = (self.pixel, converter.sizes[0]);
        let [stride, channel_stride, column_stride] =
            [source.axes[AXES - 1], source.channel, source.column]
                .map(|stride| stride.wrapping_mul(size));
        // SAFETY: its callers vouch for the extent.
        let copy = |to: Matrix<f32>, from, rows, columns| unsafe {
            (converter.copy)(to.bytes(), from, rows, columns)
        };
        for piece in 0..side.pieces {
            let first = sweep.first + (piece * sweep.dilation) as isize;
            let before = |end: isize| ((end - first).max(0) as usize).div_ceil(side.step);
            let [low, high] = [0, sweep.len as isize].map(|end| before(end).min(side.len));
            let to = Matrix::row_major(to.wrapping_add(piece * side.len * pixel), pixel);
            let offset = (first as usize).wrapping_add(low * side.step).wrapping_mul(stride);
            let from = Matrix::row_major(from.wrapping_add(offset), stride.wrapping_mul(side.step));
            // SAFETY: the piece is within the slab, and its part `low..high` within the source.
            unsafe {
                for margin in
                    [0..low, high..side.len].into_iter().filter(|margin| !margin.is_empty())
                {
                    from_raw_parts_mut(to.at(margin.start, 0), margin.len() * pixel).fill(padding);
                }
                let (to, rows) = (to.skip(low, 0), high - low);
                let from = Matrix { column_stride: channel_stride, ..from };
                if rows == 0 {
                    continue;
                } else if *is_lanewise {
                    for channel in 0..*channels {
                        let from = Matrix { column_stride, ..from.skip(0, channel) };
                        copy(to.skip(0, channel * self.channel_stride), from, rows, columns);
                    }
                } else if (from.row_stride, from.column_stride, *channels)
                    == (pixel * size, size, pixel)
                {
                    copy(to, from, 1, rows * pixel);
                } else {
                    copy(to, from, rows, *channels);
                }
            }
        }
    }
}
