//! Where the elements of a matmul's operands and result lie.

use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::program::View;

use crate::cpu::convert::Converter;
use crate::cpu::grid::Grid;
use crate::cpu::kernel::Context;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Word;

/// Matrices of one shape within a view. Offsets and strides count elements, and wrap.
#[derive(Clone)]
pub struct Matrices {
    /// Its own strides play no part.
    pub view: View,
    pub first: usize,
    /// The length and the stride of each axis that tells the matrices apart.
    pub sets: Vec<(usize, usize)>,
    pub rows: Grid,
    pub columns: usize,
    pub column_stride: usize,
}

impl Matrices {
    /// The last two axes of `view`, for each index of the others.
    pub fn of(view: &View, batch: &[usize], [rows, columns]: [usize; 2]) -> Self {
        let sets = batch.iter().copied().zip(view.strides.iter().copied()).collect();
        let rows = Grid::line(rows, view.strides[batch.len()]);
        let column_stride = if columns > 1 { view.strides[batch.len() + 1] } else { 1 };
        Self { view: view.clone(), first: 0, sets, rows, columns, column_stride }
    }

    pub fn set_count(&self) -> usize {
        self.sets.iter().map(|axis| axis.0).product()
    }

    /// The length and the stride of every axis.
    pub fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.sets
            .iter()
            .copied()
            .chain(self.rows.axes())
            .chain([(self.columns, self.column_stride)])
    }

    /// That of the first element of a set, from the start of the view.
    pub fn offset(&self, mut set: usize) -> usize {
        self.sets.iter().rev().fold(self.first, |offset, &(len, stride)| {
            let index = set % len;
            set /= len;
            offset.wrapping_add(index.wrapping_mul(stride))
        })
    }

    /// The start of the view's storage.
    pub fn storage(&self, context: &Context) -> *mut u8 {
        context.address::<u8>(&self.view).wrapping_sub(self.view.offset)
    }

    /// The first run of a set's rows, with strides in bytes.
    pub fn matrix(&self, storage: *mut u8, set: usize) -> Matrix<u8> {
        let [start, row_stride, column_stride] =
            [self.offset(set), self.rows.step(), self.column_stride]
                .map(|elements| elements.wrapping_mul(self.view.dtype.size()));
        Matrix::new(
            storage.wrapping_add(self.view.offset).wrapping_add(start),
            row_stride,
            column_stride,
        )
    }
}

/// What a left operand holds outside its tensor: zeros, or its zero point.
#[repr(align(64))]
pub struct Padding(pub [u8; Self::LEN * size_of::<Word>()]);

impl Padding {
    /// It has at least so many elements.
    pub const LEN: usize = 64;
}

/// A left operand.
pub trait Left: Send + Sync {
    fn dtype(&self) -> DType;

    /// All rows of a set, if they lie as a matrix. Its strides count bytes.
    fn matrix(&self, _context: &Context, _set: usize) -> Option<Matrix<u8>> {
        None
    }

    /// Writes some rows and terms of a set as words, and pads the last word with zeros.
    ///
    /// # Safety
    ///
    /// They exist in a view that was checked, and `to` has contiguous rows with room for them.
    unsafe fn pack(
        &self,
        context: &Context,
        part: (usize, Range<usize>, Range<usize>),
        how: (&Converter, &Padding),
        to: Matrix<Word>,
    );
}

/// Its rows must be one run.
impl Left for Matrices {
    fn dtype(&self) -> DType {
        self.view.dtype
    }

    fn matrix(&self, context: &Context, set: usize) -> Option<Matrix<u8>> {
        Some(self.matrix(self.storage(context), set))
    }

    unsafe fn pack(
        &self,
        context: &Context,
        (set, rows, terms): (usize, Range<usize>, Range<usize>),
        (converter, _): (&Converter, &Padding),
        to: Matrix<Word>,
    ) {
        let from = self.matrix(self.storage(context), set).skip(rows.start, terms.start);
        // SAFETY: the contract is the same.
        unsafe { converter.pack(to, from, rows.len(), terms.len()) }
    }
}
