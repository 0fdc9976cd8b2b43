//! A right operand as panels: for each few columns, a row of words for each step of the sum.
//!
//! A panel of integers ends with the sum of each column, which a zero point is multiplied by.

use std::mem::MaybeUninit;
use std::ops::Range;

use hetr_graph::program::Storage;
use hetr_graph::{DType, Kind};

use super::{Matrices, Multiplier};
use crate::cpu::convert::Converter;
use crate::cpu::kernel::Target;
use crate::cpu::matmul::MAX_TILE_VECTORS;
use crate::cpu::matrix::Matrix;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{MAX_LANES, Single, Specialised, Vector, Word, inlined};

const MAX_WIDTH: usize = MAX_TILE_VECTORS * MAX_LANES;
/// The rows of a panel that pass through a buffer at a time, if their elements are scattered.
const STAGED_ROWS: usize = 64;
/// Fewer bytes are packed sooner than they are shared out.
const MIN_SHARED_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub struct Packing {
    /// Its rows are summed over.
    pub source: Matrices,
    stored: DType,
    pub width: usize,
    lanes: usize,
    /// The rows of a panel, without its sums.
    rows: usize,
    converter: Converter,
    /// The reverse, unless packing rounds.
    restorer: Option<Converter>,
    words: Converter,
    sum_columns: Option<ColumnSums>,
}

/// Two programs of a device number the same buffer differently.
impl PartialEq for Packing {
    fn eq(&self, other: &Self) -> bool {
        let view =
            |it: &Self| (it.source.view.offset, it.source.view.dtype, it.source.first, it.stored);
        let shape =
            |it: &Self| (it.source.rows, it.source.columns, it.source.column_stride, it.width);
        view(self) == view(other)
            && shape(self) == shape(other)
            && self.source.sets == other.source.sets
    }
}

impl Packing {
    pub fn new(source: Matrices, multiplier: &Multiplier, target: Target) -> Self {
        let (&Multiplier { dtypes: [_, stored], width, lanes, .. }, own) =
            (multiplier, source.view.dtype);
        let convert = |from, to| Converter::new(target.instructions, from, to);
        Self {
            rows: multiplier.words(1, source.rows.count()),
            converter: convert(own, stored),
            restorer: (own.size() == stored.size()).then(|| convert(stored, own)),
            words: convert(DType::F32, DType::F32),
            sum_columns: (stored.kind() == Kind::Int).then(|| target.instructions.specialise()),
            source,
            stored,
            width,
            lanes,
        }
    }

    pub fn storage(&self) -> Storage {
        self.source.view.storage
    }

    pub fn rounds(&self) -> bool {
        self.restorer.is_none()
    }

    fn panel_rows(&self) -> usize {
        self.rows + usize::from(self.sum_columns.is_some())
    }

    fn set_words(&self) -> usize {
        self.panel_rows().saturating_mul(self.source.columns.next_multiple_of(self.lanes))
    }

    pub fn bytes(&self) -> usize {
        self.set_words().saturating_mul(self.source.set_count()).saturating_mul(size_of::<Word>())
    }

    /// Whether it is small, or has no more padding and repeats than elements.
    pub fn is_tight(&self) -> bool {
        let elements = self.source.axes().filter(|axis| axis.1 != 0).map(|axis| axis.0);
        self.bytes() <= MIN_SHARED_BYTES.max(2 * elements.product::<usize>() * self.stored.size())
    }

    /// Whether it could stand in for a whole buffer of `len` bytes.
    pub fn holds_all(&self, len: usize) -> bool {
        let bytes = self.source.view.dtype.size();
        // The axes of a dense tensor each start where those with lesser strides end.
        let inside =
            |stride| self.source.axes().filter(move |axis| axis.1 < stride).map(|axis| axis.0);
        let mut axes = self.source.axes().filter(|axis| axis.0 > 1);
        let is_dense = axes.all(|(_, stride)| inside(stride).product::<usize>() == stride);
        let elements: usize = self.source.axes().map(|axis| axis.0).product();
        let span = self.source.axes().map(|(len, stride)| (len - 1).saturating_mul(stride));
        let is_whole = elements * bytes == len && span.fold(1, usize::saturating_add) == elements;
        is_dense && is_whole && !self.rounds() && self.is_tight()
    }

    pub fn panels(&self) -> usize {
        self.source.columns.div_ceil(self.width)
    }

    /// The columns of the source in a panel.
    pub fn columns(&self, panel: usize) -> usize {
        self.width.min(self.source.columns - panel * self.width)
    }

    /// The rows of a panel, if they were to start at `start`.
    pub fn rows_at(&self, start: *mut Word, panel: usize) -> Matrix<Word> {
        Matrix::row_major(start, self.columns(panel).next_multiple_of(self.lanes))
    }

    /// A panel of all that is packed at `packed`.
    pub fn panel(&self, packed: *mut Word, set: usize, panel: usize) -> Matrix<Word> {
        let words = set * self.set_words() + panel * self.width * self.panel_rows();
        self.rows_at(packed.wrapping_add(words), panel)
    }

    /// The sums at the end of a panel of integers.
    pub fn sums(&self, panel: Matrix<Word>) -> *const i32 {
        panel.at(self.rows, 0).cast()
    }

    /// Calls `work` with each set and panel.
    fn share(&self, pool: &Pool, work: impl Fn(usize, usize) + Sync) {
        let (panels, parallel) = (self.panels(), self.bytes() >= MIN_SHARED_BYTES);
        pool.run(self.source.set_count() * panels, parallel, &|_, tasks| {
            tasks.for_each(|task| work(task / panels, task % panels));
        });
    }

    /// Packs all of the source, whose storage starts at `storage`.
    ///
    /// # Safety
    ///
    /// The view was checked against that storage, and `packed` has [`bytes`](Self::bytes).
    pub unsafe fn pack(&self, pool: &Pool, storage: *mut u8, packed: *mut Word) {
        let (storage, packed) = (storage.expose_provenance(), packed.expose_provenance());
        // SAFETY: the contract is the same, and each panel goes to one thread.
        self.share(pool, |set, panel| unsafe {
            let to = self.panel(packed as *mut Word, set, panel);
            self.pack_piece(
                to,
                storage as *mut u8,
                [set, panel],
                0..self.source.rows.count(),
                self.rows,
            );
            if let Some(ColumnSums(sum)) = self.sum_columns {
                sum(to, self.rows);
            }
        });
    }

    /// Packs some `terms` of one panel, which start a word, and pads them with zeros to `rows`.
    ///
    /// # Safety
    ///
    /// The view was checked against `storage`, and `to` has the rows.
    pub unsafe fn pack_piece(
        &self,
        to: Matrix<Word>,
        storage: *mut u8,
        [set, panel]: [usize; 2],
        terms: Range<usize>,
        rows: usize,
    ) {
        let (columns, used) =
            (self.columns(panel), terms.len().div_ceil(self.converter.per_word()));
        let from = self.source.matrix(storage, set).skip(0, panel * self.width);
        // SAFETY: the terms and columns are within the source, and the words within `to`.
        unsafe {
            to.at(used, 0).write_bytes(0, (rows - used) * to.row_stride);
            if self.source.rows.is_one_run() {
                let from = from.skip(terms.start, 0).transposed();
                return self.converter.pack(to.transposed(), from, columns, terms.len());
            }
            self.staged(terms, |staged, row, terms| {
                let words = terms.len().div_ceil(self.converter.per_word());
                (0..columns).for_each(|column| staged.at(words - 1, column).write(0.0));
                self.runs(staged, from, terms, |own, run, len| {
                    (self.converter.copy)(own, run, len, columns)
                });
                (self.words.copy)(to.skip(row, 0).bytes(), staged.bytes(), words, columns);
            });
        }
    }

    /// Undoes [`pack`](Self::pack), under the same contract, for a packing that does not round.
    pub unsafe fn unpack(&self, pool: &Pool, storage: *mut u8, packed: *mut Word) {
        let (storage, packed) = (storage.expose_provenance(), packed.expose_provenance());
        let restorer = self.restorer.expect("only what keeps all bits is unpacked");
        // SAFETY: the contract is the same, and each panel goes to one thread.
        self.share(pool, |set, panel| unsafe {
            let (from, columns) =
                (self.panel(packed as *mut Word, set, panel), self.columns(panel));
            let to = self.source.matrix(storage as *mut u8, set).skip(0, panel * self.width);
            self.staged(0..self.source.rows.count(), |staged, row, terms| {
                let words = terms.len().div_ceil(self.converter.per_word());
                (self.words.copy)(staged.bytes(), from.skip(row, 0).bytes(), words, columns);
                self.runs(staged, to, terms, |own, run, len| {
                    (restorer.copy)(run, own, len, columns)
                });
            });
        });
    }

    /// Calls `work` with a buffer for some rows of a panel, whose columns are contiguous, the first
    /// of those rows, and their part of `terms`.
    fn staged(&self, terms: Range<usize>, work: impl Fn(Matrix<Word>, usize, Range<usize>)) {
        let mut buffer = MaybeUninit::<[Word; STAGED_ROWS * MAX_WIDTH]>::uninit();
        let staged = Matrix::new(buffer.as_mut_ptr().cast(), 1, STAGED_ROWS);
        let most = STAGED_ROWS * self.converter.per_word();
        for (number, first) in terms.clone().step_by(most).enumerate() {
            work(staged, number * STAGED_ROWS, first..terms.end.min(first + most));
        }
    }

    /// Calls `visit` with each run of `terms` in that buffer and in `source`, and its length.
    fn runs(
        &self,
        staged: Matrix<Word>,
        source: Matrix<u8>,
        terms: Range<usize>,
        visit: impl Fn(Matrix<u8>, Matrix<u8>, usize),
    ) {
        let staged = Matrix { row_stride: self.stored.size(), ..staged.bytes() };
        self.source.rows.runs(terms, |offset, run| {
            let start =
                source.start.wrapping_add(offset.wrapping_mul(self.source.view.dtype.size()));
            visit(staged.skip(run.start, 0), Matrix { start, ..source }, run.len());
        });
    }
}

/// Writes the sums of a panel of i8 behind its rows, for which the caller vouches.
#[derive(Clone, Copy)]
struct ColumnSums(unsafe fn(Matrix<Word>, usize));

impl Specialised for ColumnSums {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self(|panel, rows| {
            // SAFETY: rows are whole vectors.
            S::enable(inlined!(move || unsafe {
                for column in (0..panel.row_stride).step_by(S::LANES) {
                    let (panel, mut sums) =
                        (panel.cast::<i32>().skip(0, column), [0i32; MAX_LANES]);
                    for row in 0..rows {
                        for (lane, sum) in sums[..S::LANES].iter_mut().enumerate() {
                            let word = *panel.at(row, 0).add(lane);
                            let bytes = (word << 24 >> 24)
                                + (word << 16 >> 24)
                                + (word << 8 >> 24)
                                + (word >> 24);
                            *sum = sum.wrapping_add(bytes);
                        }
                    }
                    panel.at(rows, 0).copy_from_nonoverlapping(sums.as_ptr(), S::LANES);
                }
            }))
        })
    }
}
