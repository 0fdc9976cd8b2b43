//! The places in memory that a few nested loops visit.

use std::ops::Range;

use crate::cpu::matrix::Matrix;
use crate::window::SPACE_AXES;

/// Those of space and one more: the batch before them, or the channels after them.
pub const AXES: usize = SPACE_AXES + 1;

/// Offsets in elements, numbered in row-major order. Arithmetic wraps, so a stride may go back.
#[derive(Clone, Copy, PartialEq)]
pub struct Grid {
    lens: [usize; AXES],
    strides: [usize; AXES],
}

impl Grid {
    /// Merges axes wherever the strides allow, which makes the runs long.
    pub fn new(lens: [usize; AXES], strides: [usize; AXES]) -> Self {
        let (mut grid, mut at) = (Self { lens: [1; AXES], strides: [0; AXES] }, AXES - 1);
        for (len, stride) in lens.into_iter().zip(strides).rev().filter(|&(len, _)| len != 1) {
            if grid.lens[at] != 1 && stride != grid.strides[at].wrapping_mul(grid.lens[at]) {
                at -= 1;
            }
            if grid.lens[at] == 1 {
                grid.strides[at] = stride;
            }
            grid.lens[at] *= len;
        }
        grid
    }

    /// One loop.
    pub fn line(len: usize, stride: usize) -> Self {
        Self::new(std::array::from_fn(|axis| if axis == 0 { len } else { 1 }), [stride; AXES])
    }

    /// The length and the stride of each loop.
    pub fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.lens.into_iter().zip(self.strides)
    }

    pub fn count(&self) -> usize {
        self.lens.iter().product()
    }

    /// The stride within a run.
    pub fn step(&self) -> usize {
        self.strides[AXES - 1]
    }

    pub fn is_one_run(&self) -> bool {
        self.lens[AXES - 1] == self.count()
    }

    /// The offset of the place with this number, which exists.
    pub fn offset(&self, number: usize) -> usize {
        dot(unravel(number, self.lens), self.strides)
    }

    /// Calls `visit` with the offset of each run of `places`, and which of them it holds.
    #[inline]
    pub fn runs(&self, places: Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        if places.is_empty() {
            return;
        }
        let (mut index, mut done) = (unravel(places.start, self.lens), 0);
        while done < places.len() {
            let len = (self.lens[AXES - 1] - index[AXES - 1]).min(places.len() - done);
            visit(dot(index, self.strides), done..done + len);
            (done, index[AXES - 1]) = (done + len, 0);
            for axis in (0..AXES - 1).rev() {
                index[axis] += 1;
                if index[axis] < self.lens[axis] {
                    break;
                }
                index[axis] = 0;
            }
        }
    }

    /// The offsets of `places`, at the start of `table`.
    pub fn offsets<'a>(&self, places: Range<usize>, table: &'a mut [usize]) -> &'a [usize] {
        let (table, step) = (&mut table[..places.len()], self.step());
        self.runs(places, |mut offset, run| {
            for entry in &mut table[run] {
                (*entry, offset) = (offset, offset.wrapping_add(step));
            }
        });
        table
    }
}

/// A matrix whose rows start at the places of a grid.
#[derive(Clone, Copy)]
pub struct Scattered {
    pub start: *mut f32,
    pub rows: Grid,
    pub column_stride: usize,
}

impl Scattered {
    /// The run of rows that starts at `offset`.
    pub fn run(&self, offset: usize) -> Matrix<f32> {
        Matrix::new(self.start.wrapping_add(offset), self.rows.step(), self.column_stride)
    }

    /// The same, if its elements are of any `size`. The strides count bytes.
    pub fn run_of_bytes(&self, offset: usize, size: usize) -> Matrix<u8> {
        let [offset, row, column] =
            [offset, self.rows.step(), self.column_stride].map(|stride| stride.wrapping_mul(size));
        Matrix::new(self.start.cast::<u8>().wrapping_add(offset), row, column)
    }

    /// Calls `visit` with each run of `rows`, and which of them it holds.
    pub fn runs(&self, rows: Range<usize>, mut visit: impl FnMut(Matrix<f32>, Range<usize>)) {
        self.rows.runs(rows, |offset, run| visit(self.run(offset), run));
    }
}

/// `0..len` in even parts of at most `most`. There is one even if `len` is zero.
pub fn parts(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let part = len.div_ceil(len.div_ceil(most).max(1)).max(1);
    (0..len.max(1)).step_by(part).map(move |start| start..len.min(start + part))
}

/// The index that has this number in row-major order.
pub fn unravel<const N: usize>(mut number: usize, lens: [usize; N]) -> [usize; N] {
    let mut index = [0; N];
    for axis in (0..N).rev() {
        (index[axis], number) = (number % lens[axis], number / lens[axis]);
    }
    index
}

pub fn dot(index: [usize; AXES], strides: [usize; AXES]) -> usize {
    index.iter().zip(strides).fold(0, |sum, (at, stride)| sum.wrapping_add(at.wrapping_mul(stride)))
}
