//! Packages and their frames. All numbers are little-endian.
//!
//! A frame is a code (u32), the length of the rest (u64), and a record for each array: the length
//! of its name (u16), the name, its dtype (u8), its number of axes (u8), their lengths (u64 each),
//! and its elements.

use hetr_graph::Array;
use hetr_runtime::{DType, Error, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;

pub const HEADER_BYTES: usize = 12;
/// An empty array takes far more memory than its record does.
const MAX_ARRAYS: usize = 1 << 16;
/// A dtype is sent as its position here.
const DTYPES: [DType; 13] = {
    use DType::*;
    [I8, I16, I32, I64, F16, F32, F64, BF16, U8, U16, U32, U64, Bool]
};

/// A message. Its `Debug` form has names, dtypes and shapes, and no values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Package {
    /// What it means, as the two ends agree.
    pub code: u32,
    /// Up to 65,536 arrays, each of its own dtype.
    pub content: Arrays,
}

impl Package {
    /// A package with this code and content.
    pub fn new(code: u32, content: Arrays) -> Self {
        Self { code, content }
    }
}

/// The bytes of all elements.
pub fn payload(arrays: &Arrays) -> u64 {
    arrays.iter().map(|(_, array)| array.bytes().len() as u64).sum()
}

pub fn header(code: u32, len: u64) -> Vec<u8> {
    [&code.to_le_bytes()[..], &len.to_le_bytes()].concat()
}

pub fn parse_header(header: [u8; HEADER_BYTES]) -> (u32, u64) {
    let [a, b, c, d, len @ ..] = header;
    (u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(len))
}

/// Arrays as they are sent. Many frames can share them.
pub struct Records {
    pub bytes: Vec<u8>,
    pub payload: u64,
}

impl Records {
    pub fn of(arrays: &Arrays) -> Result<Self> {
        let (count, payload) = (arrays.names().count(), payload(arrays));
        if count > MAX_ARRAYS {
            return Err(Error::data(format!("a package holds {MAX_ARRAYS} arrays, not {count}")));
        }
        let mut bytes = Vec::with_capacity(payload as usize + 128 * count);
        for (name, array) in arrays.iter() {
            let too_long = |_| Error::data(format!("the name {name:.40}... is over 65,535 bytes"));
            bytes.extend(u16::try_from(name.len()).map_err(too_long)?.to_le_bytes());
            bytes.extend(name.as_bytes());
            let dtype = DTYPES.iter().position(|&it| it == array.dtype());
            let dtype = dtype.expect("every dtype is listed");
            let shape = array.shape();
            hetr_graph::Type::check_shape(shape.iter().copied()).map_err(Error::data)?;
            bytes.extend([dtype as u8, shape.len() as u8]);
            bytes.extend(shape.iter().flat_map(|&len| (len as u64).to_le_bytes()));
            bytes.extend_from_slice(array.bytes());
        }
        Ok(Self { bytes, payload })
    }
}

/// Memory is taken only for elements that are in `records`.
pub fn decode(mut records: &[u8]) -> Result<Arrays, String> {
    fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], &'static str> {
        bytes.split_off(..len).ok_or("it is cut short")
    }
    fn fixed<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], &'static str> {
        take(bytes, N).map(|taken| taken.try_into().expect("it has N bytes"))
    }

    let (mut arrays, rest) = (Arrays::new(), &mut records);
    for _ in 0..=MAX_ARRAYS {
        if rest.is_empty() {
            return Ok(arrays);
        }
        let len = u16::from_le_bytes(fixed(rest)?);
        let name = str::from_utf8(take(rest, len.into())?).or(Err("a name is not UTF-8"))?;
        let [dtype, axes] = fixed(rest)?;
        let dtype = *DTYPES.get(usize::from(dtype)).ok_or_else(|| format!("no dtype {dtype}"))?;
        let lens = (0..axes).map(|_| fixed(rest).map(u64::from_le_bytes));
        let lens = lens.map(|len| len.map(|len| usize::try_from(len).unwrap_or(usize::MAX)));
        let shape = lens.collect::<Result<Vec<_>, _>>()?;
        hetr_graph::Type::check_shape(shape.iter().copied())?;
        let bytes = take(rest, shape.iter().product::<usize>() * dtype.size())?;
        if arrays.array(name).is_some() {
            return Err(format!("two arrays are named {name:?}"));
        }
        arrays.insert(name, Array::from_bytes(dtype, shape, bytes).ok_or("out of memory")?);
    }
    Err(format!("it has over {MAX_ARRAYS} arrays"))
}
