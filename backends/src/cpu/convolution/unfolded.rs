//! Convolution as a packed matmul, for which a band of windows at a time is copied out.

use std::mem::MaybeUninit;
use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::op::Role;
use hetr_graph::program::Call;

use super::correlation::{Correlation, Sweep, Tensor};
use crate::cpu::convert::Converter;
use crate::cpu::grid::{AXES, Grid, dot, unravel};
use crate::cpu::kernel::{Context, Prepared, Sequence, Target};
use crate::cpu::matrix::{self, Matrix};
use crate::cpu::packed::{self, Left, Matrices, Multiplier, Operands, Padding};
use crate::cpu::simd::Word;
use crate::problem::zero_points;

const X: usize = AXES - 1;
/// The windows, and the terms of each, that are transposed at a time for the filter's gradient.
const STAGED: usize = 128;

/// One matmul for each phase.
pub fn prepare(
    mut correlation: Correlation,
    result: Role,
    call: &Call,
    target: Target,
) -> Box<dyn Prepared> {
    // The sum runs along the source's memory, so that windows are copied in runs.
    let Correlation { ref source, channels, .. } = correlation;
    correlation.is_channel_major = channels > 1 && source.channel != 1 && source.axes[X] == 1;
    let Correlation { source, filter, output, sets, columns, phases, .. } = &correlation;
    let matrices = |tensor: &Tensor, first, rows| Matrices {
        view: tensor.view.clone(),
        first,
        sets: vec![(*sets, tensor.set)],
        rows,
        columns: *columns,
        column_stride: if *columns > 1 { tensor.column } else { 1 },
    };
    let counts = phases.each_ref().map(Vec::len);
    let kernels = (0..counts.iter().product()).map(|phase| {
        let phase = unravel(phase, counts);
        let sweeps = std::array::from_fn(|axis| phases[axis][phase[axis]]);
        let (first, rows) = correlation.tap_rows(&sweeps);
        let filter = matrices(filter, first, rows);
        let (first, rows) = correlation.window_rows(&sweeps);
        let output = matrices(output, first, rows);
        let windows = Windows {
            source: source.clone(),
            sweeps,
            channels,
            is_channel_major: correlation.is_channel_major,
        };
        let (left, right, result): (Box<dyn Left>, _, _) = if result == Role::Filter {
            let dtype = Multiplier::new(source.view.dtype, target).dtypes[0];
            let identity = Converter::new(target.instructions, dtype, dtype);
            (Box::new(Transposed { windows, identity }), output, filter)
        } else {
            (Box::new(windows), filter, output)
        };
        // The input's gradient has its operands the other way round.
        let mut zero_points = zero_points(call);
        zero_points
            .iter_mut()
            .filter(|_| correlation.is_backward)
            .for_each(|views| views.reverse());
        packed::prepare(
            Operands { left, right, result, zero_points, has_weights: target.has_weights() },
            call,
            target,
        )
    });
    Box::new(Sequence(kernels.collect()))
}

/// The matrix with a row for each window, and in it a term for each tap and channel.
struct Windows {
    source: Tensor,
    sweeps: [Sweep; AXES],
    channels: usize,
    is_channel_major: bool,
}

/// Windows that follow each other along the last axis, and where their terms go.
struct Line<'a> {
    /// The position of the first.
    index: [usize; AXES],
    len: usize,
    to: Matrix<u8>,
    converter: &'a Converter,
    padding: &'a Padding,
}

impl Windows {
    /// Copies some terms of some rows to `to`, whose strides count bytes. The contract is that of
    /// [`Left::pack`].
    unsafe fn unfold(
        &self,
        context: &Context,
        (set, rows, terms): (usize, Range<usize>, Range<usize>),
        (converter, padding): (&Converter, &Padding),
        to: Matrix<u8>,
    ) {
        let (source, windows) =
            (self.source.bytes(context, set, 0), self.sweeps.map(|sweep| sweep.windows));
        let mut row = rows.start;
        while row < rows.end && !terms.is_empty() {
            let index = unravel(row, windows);
            let len = (windows[X] - index[X]).min(rows.end - row);
            let line = Line { index, len, to: to.skip(row - rows.start, 0), converter, padding };
            // SAFETY: the contract is the same.
            unsafe { self.unfold_line(source, &line, terms.clone()) };
            row += len;
        }
    }

    /// Terms come in runs, one for each tap of the other axes, that cover the taps of the last.
    unsafe fn unfold_line(&self, source: *mut u8, line: &Line, terms: Range<usize>) {
        let ([batch, z, y, x], tensor) = (&self.sweeps, &self.source);
        let (outer, inner) =
            if self.is_channel_major { (self.channels, 1) } else { (1, self.channels) };
        let (run_len, size) = (x.taps * inner, tensor.view.dtype.size());
        for run in terms.start / run_len..terms.end.div_ceil(run_len) {
            let [channel, z_tap, y_tap] = unravel(run, [outer, z.taps, y.taps]);
            let start = terms.start.max(run * run_len);
            let own = start - run * run_len..run_len.min(terms.end - run * run_len);
            let to = line.to.skip(0, start - terms.start);
            let [image, depth, height, _] = line.index;
            let at =
                [batch.position(image, 0), z.position(depth, z_tap), y.position(height, y_tap), 0];
            // SAFETY: the caller vouches for `to`, and the source is read only inside.
            unsafe {
                if at[1] >= z.len || at[2] >= y.len {
                    line.pad(to, line.len, own.len());
                } else {
                    let offset =
                        dot(at, tensor.axes).wrapping_add(channel.wrapping_mul(tensor.channel));
                    let windows = line.index[X]..line.index[X] + line.len;
                    self.unfold_run(
                        source.wrapping_add(offset.wrapping_mul(size)),
                        line,
                        (to, inner),
                        windows,
                        own,
                    );
                }
            }
        }
    }

    /// Copies the terms `own` of a run, whose taps have `inner` terms each, from a line of the source.
    unsafe fn unfold_run(
        &self,
        source: *mut u8,
        line: &Line,
        (to, inner): (Matrix<u8>, usize),
        windows: Range<usize>,
        own: Range<usize>,
    ) {
        let (x, size) = (&self.sweeps[X], self.source.view.dtype.size());
        let [pixel, channel] =
            [self.source.axes[X], self.source.channel].map(|stride| stride.wrapping_mul(size));
        let taps = own.start / inner..own.end.div_ceil(inner);
        let tap_stride = x.dilation.wrapping_mul(pixel);
        let term_stride = if inner == 1 { tap_stride } else { channel };
        // Where all its taps are inside, a run is one copy if they step on as its channels do.
        let is_even = taps.len() == 1 || term_stride.wrapping_mul(inner) == tap_stride;
        let whole =
            if is_even { x.inside(&windows, taps.clone()) } else { windows.end..windows.end };
        // SAFETY: the caller vouches for `to`, and each copy is of taps that are inside.
        unsafe {
            if !whole.is_empty() {
                let start = x.position(whole.start, taps.start).wrapping_mul(pixel);
                let from = Matrix::new(
                    source.wrapping_add(start),
                    x.stride.wrapping_mul(pixel),
                    term_stride,
                );
                let (to, from) =
                    (to.skip(whole.start - windows.start, 0), from.skip(0, own.start % inner));
                (line.converter.copy)(to, from, whole.len(), own.len());
            }
            for edge in [windows.start..whole.start, whole.end..windows.end] {
                let to = to.skip(edge.start - windows.start, 0);
                if is_even {
                    line.pad(to, edge.len(), own.len());
                    for (row, window) in edge.enumerate().take_while(|_| taps.len() > 1) {
                        let mut inside =
                            taps.clone().filter(|&tap| x.position(window, tap) < x.len);
                        let Some(first) = inside.next() else { continue };
                        let last = inside.next_back().unwrap_or(first);
                        let part = own.start.max(first * inner)..own.end.min((last + 1) * inner);
                        let from = Matrix::new(
                            source.wrapping_add(x.position(window, first).wrapping_mul(pixel)),
                            0,
                            term_stride,
                        );
                        let (to, from) = (
                            to.skip(row, part.start - own.start),
                            from.skip(0, part.start - first * inner),
                        );
                        (line.converter.copy)(to, from, 1, part.len());
                    }
                    continue;
                }
                for tap in taps.clone().take_while(|_| !edge.is_empty()) {
                    let part = own.start.max(tap * inner)..own.end.min((tap + 1) * inner);
                    self.unfold_run(
                        source,
                        line,
                        (to.skip(0, part.start - own.start), inner),
                        edge.clone(),
                        part,
                    );
                }
            }
        }
    }
}

impl Line<'_> {
    /// Fills `to`, which has this extent, with the padding.
    #[inline]
    unsafe fn pad(&self, to: Matrix<u8>, rows: usize, columns: usize) {
        let from = Matrix::new(self.padding.0.as_ptr().cast_mut(), 0, self.converter.sizes[0]);
        for first in (0..columns).step_by(Padding::LEN).take_while(|_| rows > 0) {
            // SAFETY: the padding has so many elements, and is only read.
            unsafe {
                (self.converter.copy)(
                    to.skip(0, first),
                    from,
                    rows,
                    Padding::LEN.min(columns - first),
                )
            };
        }
    }
}

impl Left for Windows {
    fn dtype(&self) -> DType {
        self.source.view.dtype
    }

    /// Windows of one tap and without padding are the source itself.
    fn matrix(&self, context: &Context, set: usize) -> Option<Matrix<u8>> {
        let (Self { source, sweeps, .. }, size) = (self, self.dtype().size());
        let is_point =
            |it: &Sweep| it.taps == 1 && it.first == 0 && it.position(it.windows - 1, 0) < it.len;
        let strides =
            std::array::from_fn(|axis| sweeps[axis].stride.wrapping_mul(source.axes[axis]));
        let rows = Grid::new(sweeps.map(|sweep| sweep.windows), strides);
        let [row_stride, column_stride] =
            [rows.step(), source.channel].map(|stride| stride.wrapping_mul(size));
        (sweeps.iter().all(is_point) && rows.is_one_run())
            .then(|| Matrix::new(source.bytes(context, set, 0), row_stride, column_stride))
    }

    unsafe fn pack(
        &self,
        context: &Context,
        part: (usize, Range<usize>, Range<usize>),
        how @ (converter, _): (&Converter, &Padding),
        to: Matrix<Word>,
    ) {
        let (set, rows, terms) = part.clone();
        // SAFETY: the contract is the same.
        unsafe {
            if let Some(all) = self.matrix(context, set) {
                return converter.pack(
                    to,
                    all.skip(rows.start, terms.start),
                    rows.len(),
                    terms.len(),
                );
            } else if !terms.len().is_multiple_of(converter.per_word()) {
                matrix::clear(to.skip(0, terms.len() / converter.per_word()), rows.len(), 1);
            }
            self.unfold(
                context,
                part,
                how,
                Matrix { column_stride: converter.sizes[1], ..to.bytes() },
            );
        }
    }
}

/// The left operand of the filter's gradient.
struct Transposed {
    windows: Windows,
    /// For the dtype that tiles read.
    identity: Converter,
}

impl Left for Transposed {
    fn dtype(&self) -> DType {
        self.windows.dtype()
    }

    unsafe fn pack(
        &self,
        context: &Context,
        (set, rows, terms): (usize, Range<usize>, Range<usize>),
        how: (&Converter, &Padding),
        to: Matrix<Word>,
    ) {
        let (mut buffer, size) =
            (MaybeUninit::<[Word; STAGED * STAGED]>::uninit(), self.identity.sizes[0]);
        let staged = Matrix::new(buffer.as_mut_ptr().cast(), STAGED * size, size);
        let blocks = |all: Range<usize>| {
            all.clone().step_by(STAGED).map(move |at| at..all.end.min(at + STAGED))
        };
        for windows in blocks(terms.clone()) {
            for own in blocks(rows.clone()) {
                let to = to.skip(
                    own.start - rows.start,
                    (windows.start - terms.start) / self.identity.per_word(),
                );
                // SAFETY: the contract is the same, and the buffer holds any block.
                unsafe {
                    self.windows.unfold(context, (set, windows.clone(), own.clone()), how, staged);
                    self.identity.pack(to, staged.transposed(), own.len(), windows.len());
                }
            }
        }
    }
}
