//! Copies between dtypes, which is how operands get into the words that tiles read.
//!
//! Matrices here are untyped, so their strides count bytes. A conversion between u8 and i8 shifts
//! each value by 128, which a zero point makes up for.
#![allow(unsafe_code)]

use hetr_graph::DType;

use super::fused::low_precision::{from_bf16, to_bf16};
use super::matrix::{self, Matrix};
use super::simd::{InstructionSet, Single, Specialised, Vector, Word, inlined, opaque};

/// The words along each side of a block that is transposed at once.
const BLOCK: usize = 32;

/// Takes `to`, `from`, and the rows and columns of `from`, for which the caller vouches.
type Routine = unsafe fn(Matrix<u8>, Matrix<u8>, usize, usize);

/// The routines for one pair of dtypes.
#[derive(Clone, Copy)]
pub struct Converter {
    /// The bytes of an element before and after.
    pub sizes: [usize; 2],
    pub keeps_bits: bool,
    /// Takes any strides.
    pub copy: Routine,
    /// Joins the elements of successive rows into words, and pads the last word with zeros. Both
    /// matrices have contiguous rows.
    interleave: Routine,
    copy_words: unsafe fn(Matrix<Word>, Matrix<Word>, usize, usize),
}

struct Converters(fn(DType, DType) -> Converter);

impl Specialised for Converters {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        macro_rules! converter {
            ($keeps_bits:literal, |$x:ident: $from:ty| -> $to:ty $body:block) => {{
                #[derive(Clone, Copy)]
                struct Own;
                impl Conversion for Own {
                    type From = $from;
                    type To = $to;
                    #[inline(always)]
                    fn apply($x: $from) -> $to $body
                }
                Converter {
                    sizes: [size_of::<$from>(), size_of::<$to>()],
                    keeps_bits: $keeps_bits,
                    copy: copy::<S, Own>,
                    interleave: interleave::<S, Own>,
                    copy_words: matrix::copy::<S>,
                }
            }};
        }
        Self(|from, to| {
            use DType::{BF16, F32, I8, I16, I32, U8};
            match (from, to) {
                (F32, F32) | (I32, I32) => {
                    Converter { copy: copy_words::<S>, ..converter!(true, |x: u32| -> u32 { x }) }
                }
                (BF16, BF16) | (I16, I16) => converter!(true, |x: u16| -> u16 { x }),
                (U8, U8) | (I8, I8) => converter!(true, |x: u8| -> u8 { x }),
                (F32, BF16) => converter!(false, |x: f32| -> u16 { to_bf16(x) }),
                (BF16, F32) => converter!(false, |x: u16| -> u32 { from_bf16(x).to_bits() }),
                (U8, I8) | (I8, U8) => converter!(false, |x: u8| -> u8 { x ^ 0x80 }),
                (U8, I16) => converter!(false, |x: u8| -> u16 { x.into() }),
                (I8, I16) => converter!(false, |x: i8| -> u16 { x as u16 }),
                (U8, F32) => converter!(false, |x: u8| -> u32 { f32::from(x).to_bits() }),
                (I8, F32) => converter!(false, |x: i8| -> u32 { f32::from(x).to_bits() }),
                _ => unreachable!("no kernel reads {from} as {to}"),
            }
        })
    }
}

/// What a conversion adds to each value.
pub fn shift(from: DType, to: DType) -> i32 {
    match (from, to) {
        (DType::I8, DType::U8) => 128,
        (DType::U8, DType::I8) => -128,
        _ => 0,
    }
}

impl<T> Matrix<T> {
    /// The same memory, with strides that count bytes.
    #[inline]
    pub fn bytes(self) -> Matrix<u8> {
        let in_bytes = |stride: usize| stride.wrapping_mul(size_of::<T>());
        Matrix::new(self.start.cast(), in_bytes(self.row_stride), in_bytes(self.column_stride))
    }
}

impl Matrix<u8> {
    /// Undoes [`bytes`](Self::bytes). A stride may go back.
    #[inline]
    pub fn words(self) -> Matrix<Word> {
        let in_words = |stride: usize| (stride as isize / size_of::<Word>() as isize) as usize;
        Matrix::new(self.start.cast(), in_words(self.row_stride), in_words(self.column_stride))
    }
}

impl Converter {
    pub fn new(instructions: InstructionSet, from: DType, to: DType) -> Self {
        instructions.specialise::<Converters>().0(from, to)
    }

    /// The converted elements that a word holds.
    pub fn per_word(&self) -> usize {
        size_of::<Word>() / self.sizes[1]
    }

    /// `from` as words, if its rows of `k` elements already are what [`pack`](Self::pack) makes.
    pub fn as_words(&self, from: Matrix<u8>, k: usize) -> Option<Matrix<Word>> {
        if self.keeps_bits && self.per_word() == 1 {
            return Some(from.words());
        }
        let is_aligned = (from.start.addr() | from.row_stride).is_multiple_of(size_of::<Word>());
        let is_whole = from.column_stride == self.sizes[0] && k.is_multiple_of(self.per_word());
        (self.keeps_bits && is_aligned && is_whole)
            .then(|| Matrix { column_stride: 1, ..from.words() })
    }

    /// Converts each of `lines` rows of `k` elements to words, and pads the last word with zeros.
    ///
    /// # Safety
    ///
    /// Both matrices have that extent, and `to` has contiguous rows or columns.
    pub unsafe fn pack(&self, to: Matrix<Word>, from: Matrix<u8>, lines: usize, k: usize) {
        let (per_word, is_across) =
            (self.per_word(), from.row_stride == self.sizes[0] && lines > 1);
        let words = k.div_ceil(per_word);
        // SAFETY: each call is within the extent, and the buffer holds any block.
        unsafe {
            if let Some(from) = self.as_words(from, k) {
                return (self.copy_words)(to, from, lines, words);
            } else if (if is_across { to.row_stride } else { to.column_stride }) == 1 {
                return self.pack_as_it_lies(to, from, [lines, k], is_across);
            }
            let mut buffer = std::mem::MaybeUninit::<[Word; BLOCK * BLOCK]>::uninit();
            let staged = Matrix::row_major(buffer.as_mut_ptr().cast::<Word>(), BLOCK);
            let staged = if is_across { staged.transposed() } else { staged };
            for line in (0..lines).step_by(BLOCK) {
                for word in (0..words).step_by(BLOCK) {
                    let first = word * per_word;
                    let extent = [BLOCK.min(lines - line), (BLOCK * per_word).min(k - first)];
                    self.pack_as_it_lies(staged, from.skip(line, first), extent, is_across);
                    (self.copy_words)(
                        to.skip(line, word),
                        staged,
                        extent[0],
                        BLOCK.min(words - word),
                    );
                }
            }
        }
    }

    /// [`pack`](Self::pack), where both are contiguous across the lines, or else `to` is along them.
    unsafe fn pack_as_it_lies(
        &self,
        to: Matrix<Word>,
        from: Matrix<u8>,
        [lines, k]: [usize; 2],
        is_across: bool,
    ) {
        // SAFETY: the caller vouches for the extent.
        unsafe {
            if is_across {
                return (self.interleave)(to.transposed().bytes(), from.transposed(), k, lines);
            } else if !k.is_multiple_of(self.per_word()) {
                matrix::clear(to.skip(0, k / self.per_word()), lines, 1);
            }
            (self.copy)(Matrix { column_stride: self.sizes[1], ..to.bytes() }, from, lines, k);
        }
    }
}

trait Conversion: Copy {
    type From: Copy;
    /// The bits of the result.
    type To: Copy + Default + Into<u32>;
    fn apply(value: Self::From) -> Self::To;
}

unsafe fn copy_words<S: Single>(to: Matrix<u8>, from: Matrix<u8>, rows: usize, columns: usize) {
    // SAFETY: the contract is the same.
    unsafe { matrix::copy::<S>(to.words(), from.words(), rows, columns) }
}

/// Covers `0..len`, which is at least `N`, with runs of `N`. The last may overlap the one before.
#[inline(always)]
fn runs<const N: usize>(len: usize, mut visit: impl FnMut(usize)) {
    let mut at = 0;
    while at + N < len {
        // The compiler would vectorise this loop once more, with a long way in and out.
        visit(opaque(at));
        at += N;
    }
    visit(len - N);
}

unsafe fn copy<S: Single, C: Conversion>(
    mut to: Matrix<u8>,
    mut from: Matrix<u8>,
    mut rows: usize,
    mut columns: usize,
) {
    let sizes = (size_of::<C::From>(), size_of::<C::To>());
    if columns == 1 || from.column_stride != sizes.0 && from.row_stride == sizes.0 {
        (to, from, rows, columns) = (to.transposed(), from.transposed(), columns, rows);
    }
    let contiguous = if (from.column_stride, to.column_stride) == sizes { columns } else { 0 };
    // SAFETY: each arm has at least one run, of contiguous elements.
    S::enable(inlined!(move || unsafe {
        match contiguous {
            64.. if const { size_of::<C::From>() == 1 } => {
                copy_runs::<C, 64>(to, from, rows, columns)
            }
            32.. => copy_runs::<C, 32>(to, from, rows, columns),
            16.. => copy_runs::<C, 16>(to, from, rows, columns),
            4.. => copy_runs::<C, 4>(to, from, rows, columns),
            2.. => copy_runs::<C, 2>(to, from, rows, columns),
            _ if columns > 0 => copy_runs::<C, 1>(to, from, rows, columns),
            _ => {}
        }
    }));
}

#[inline(always)]
unsafe fn copy_runs<C: Conversion, const N: usize>(
    to: Matrix<u8>,
    from: Matrix<u8>,
    rows: usize,
    columns: usize,
) {
    // Constant strides make short rows much cheaper.
    let (to, from) = match N {
        1 => (to, from),
        _ => (
            Matrix { column_stride: size_of::<C::To>(), ..to },
            Matrix { column_stride: size_of::<C::From>(), ..from },
        ),
    };
    // SAFETY: the run is within the caller's extent.
    let run = inlined!(|row: usize, at: usize| unsafe {
        let values = from.at(row, at).cast::<[C::From; N]>().read();
        let mut converted = [C::To::default(); N];
        for i in 0..N {
            converted[i] = C::apply(values[i]);
        }
        to.at(row, at).cast::<[C::To; N]>().write(converted);
    });
    if N > 1 && columns <= 2 * N {
        for row in 0..rows {
            run(row, 0);
            run(row, columns - N);
        }
    } else {
        for row in 0..rows {
            runs::<N>(columns, inlined!(|at| run(row, at)));
        }
    }
}

unsafe fn interleave<S: Single, C: Conversion>(
    to: Matrix<u8>,
    from: Matrix<u8>,
    rows: usize,
    columns: usize,
) {
    // SAFETY: each arm has at least one run.
    S::enable(inlined!(move || unsafe {
        match columns {
            16.. => interleave_runs::<C, 16>(to, from, rows, columns),
            1.. => interleave_runs::<C, 1>(to, from, rows, columns),
            0 => {}
        }
    }));
}

#[inline(always)]
unsafe fn interleave_runs<C: Conversion, const N: usize>(
    to: Matrix<u8>,
    from: Matrix<u8>,
    rows: usize,
    columns: usize,
) {
    let (per_word, bits) = (size_of::<Word>() / size_of::<C::To>(), 8 * size_of::<C::To>());
    for (number, first) in (0..rows).step_by(per_word).enumerate() {
        // Rows that do not exist repeat the last, and are masked off.
        let last = (rows - first).min(per_word) - 1;
        let mask = u32::MAX >> (bits * (per_word - 1 - last));
        // SAFETY: the run is within the caller's extent.
        runs::<N>(
            columns,
            inlined!(|at| unsafe {
                let mut words = [0u32; N];
                for row in 0..per_word {
                    let values = from.at(first + row.min(last), at).cast::<[C::From; N]>().read();
                    for i in 0..N {
                        words[i] |= C::apply(values[i]).into() << (bits * row) & mask;
                    }
                }
                to.at(number, at).cast::<[u32; N]>().write(words);
            }),
        );
    }
}
