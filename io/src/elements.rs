//! Reading the elements that a header announces.

use std::io::{self, Read};

use hetr_graph::{Array, DType, with_element};

use super::refuse;

/// As many as a tensor may have.
const MAX_AXES: usize = 16;
const MAX_BYTES: u64 = 1 << 40;
/// What is taken at a time for a stream of unknown length.
const PIECE_BYTES: u64 = 1 << 20;
/// Deflate shrinks nothing by more.
const MAX_COMPRESSION: u64 = 1032;

/// What a header says of the elements that follow it.
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    /// Whether the first axis varies fastest.
    pub is_fortran: bool,
}

impl Layout {
    /// Reads the elements, as [`read`] does.
    pub fn read(self, reader: impl Read, present: u64) -> io::Result<Array> {
        let Self { dtype, mut shape, big_endian, is_fortran } = self;
        if !is_fortran {
            return read(reader, present, dtype, shape, big_endian);
        }
        shape.reverse();
        read(reader, present, dtype, shape, big_endian).map(|reversed| transposed(&reversed))
    }
}

/// `array` with its axes in the opposite order.
pub fn transposed(array: &Array) -> Array {
    with_element!(array.dtype(), T => {
        Array::from_view(array.view::<T>().expect("its own dtype").reversed_axes())
    })
}

/// The bytes of such an array, if it is within the limits.
pub fn byte_len(dtype: DType, shape: &[usize]) -> io::Result<u64> {
    if shape.len() > MAX_AXES {
        return refuse(format!("it has {} axes, over the limit of {MAX_AXES}", shape.len()));
    }
    let bytes = |least: usize| {
        let lens = shape.iter().map(|&len| len.max(least) as u64);
        lens.fold(dtype.size() as u64, u64::saturating_mul)
    };
    // The other axes of an empty array count too, so that no product of lengths can overflow.
    if bytes(1) > MAX_BYTES.min(isize::MAX as u64) {
        return refuse(format!("{dtype}{shape:?} is over the limit of 1 TiB"));
    }
    Ok(bytes(0))
}

/// Reads row-major elements that fill the rest of `reader`. `present` is the length of the file: a
/// claim of more than that is believed only as the bytes arrive.
pub fn read(
    mut reader: impl Read,
    present: u64,
    dtype: DType,
    shape: Vec<usize>,
    big_endian: bool,
) -> io::Result<Array> {
    let needed = byte_len(dtype, &shape)?;
    let wrong = |found: &str| refuse(format!("{dtype}{shape:?} needs {needed} bytes, and {found}"));
    let cut_short = || wrong("the file is cut short");

    let limit = hetr_system::memory::limit();
    let too_large = || wrong(&format!("this machine gives at most {limit}"));
    if (limit.saturating_add(1)..=present).contains(&needed) {
        return too_large();
    }

    let (mut pieces, mut found) = (Vec::new(), 0);
    while needed > present && found < needed {
        let mut piece = Vec::new();
        let wanted = PIECE_BYTES.min(needed - found);
        piece.try_reserve_exact(wanted as usize)?;
        found += reader.by_ref().take(wanted).read_to_end(&mut piece)? as u64;
        if (piece.len() as u64) < wanted {
            return cut_short();
        } else if needed > limit && needed / MAX_COMPRESSION <= present {
            return too_large();
        }
        pieces.push(piece);
    }
    let Some(mut array) = Array::try_zeros(dtype, shape.clone()) else {
        return wrong("there is not enough memory");
    };
    // Each piece is freed as the array's untouched pages fill.
    let (filled, rest) = array.bytes_mut().split_at_mut(found as usize);
    for (to, piece) in filled.chunks_mut(PIECE_BYTES as usize).zip(pieces) {
        to.copy_from_slice(&piece);
    }
    match reader.read_exact(rest) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return cut_short(),
        outcome => outcome?,
    }
    // Reaching the end also makes gzip and zip compare their checksums.
    if io::copy(&mut reader.take(1), &mut io::sink())? > 0 {
        return wrong("the file has more");
    }

    normalise(&mut array, big_endian);
    Ok(array)
}

/// Turns the bytes of a file into this machine's, and any bool that is not zero into one.
pub fn normalise(array: &mut Array, big_endian: bool) {
    let dtype = array.dtype();
    if big_endian != cfg!(target_endian = "big") && dtype.size() > 1 {
        array.bytes_mut().chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if dtype == DType::Bool {
        array.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    }
}

/// The next `N` bytes.
pub fn bytes<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}
