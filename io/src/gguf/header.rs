//! The start of a GGUF file: its metadata, and where its tensors are.

use std::collections::HashMap;
use std::io::{self, Read, Take};

use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::{Encoding, Tensor};
use crate::elements::bytes;
use crate::refuse;

/// Real files have up to 20 MB, nearly all of it their vocabulary.
pub const MAX_HEADER_BYTES: u64 = 128 << 20;
/// The most keys, and the most tensors.
pub const MAX_ENTRIES: u64 = 1 << 16;
const MAX_RANK: u32 = 4;
const MAX_ALIGNMENT: u64 = 1 << 20;
const ALIGNMENT_KEY: &str = "general.alignment";

// The types of values that are no numbers.
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

type ReadNumber = fn(&[u8]) -> f64;

/// The size of each type of number, and how it is read.
fn number_type(code: u32) -> io::Result<(usize, ReadNumber)> {
    macro_rules! number {
        ($ty:ty) => {
            (size_of::<$ty>(), |bytes| {
                <$ty>::from_le_bytes(bytes.try_into().expect("it has the size")) as f64
            })
        };
    }
    Ok(match code {
        0 | BOOL => number!(u8),
        1 => number!(i8),
        2 => number!(u16),
        3 => number!(i16),
        4 => number!(u32),
        5 => number!(i32),
        6 => number!(f32),
        10 => number!(u64),
        11 => number!(i64),
        12 => number!(f64),
        ARRAY => return refuse("arrays of arrays are not supported"),
        _ => return refuse(format!("there is no type {code}")),
    })
}

/// Strings, which need not be UTF-8.
#[derive(Debug, Default)]
pub struct Texts {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Texts {
    /// One of them, if there are so many.
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let (end, before) = (*self.ends.get(index)?, index.checked_sub(1));
        Some(&self.bytes[before.map_or(0, |before| self.ends[before] as usize)..end as usize])
    }

    /// All, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.ends.len()).map(|index| self.get(index).unwrap_or_default())
    }
}

/// The values of a file, by their keys. Arrays take no more memory than they do there.
#[derive(Debug, Default)]
pub struct Metadata {
    /// Single numbers, bools and strings.
    pub values: Map<String, Value>,
    /// Arrays of strings.
    pub texts: HashMap<String, Texts>,
    /// Other arrays, with the type of their elements.
    numbers: HashMap<String, (u32, Vec<u8>)>,
}

impl Metadata {
    /// The elements of an array of numbers or bools.
    pub fn numbers(&self, key: &str) -> Option<impl ExactSizeIterator<Item = f64>> {
        let (code, bytes) = self.numbers.get(key)?;
        let (size, read) = number_type(*code).ok()?;
        Some(bytes.chunks_exact(size).map(read))
    }

    /// Whether there is a value of any kind.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
            || self.texts.contains_key(key)
            || self.numbers.contains_key(key)
    }
}

struct Reader<R> {
    inner: Take<R>,
    /// Whether the limit on headers ends it, and not the file.
    is_limited: bool,
}

impl<R: Read> Reader<R> {
    /// Refuses at once what cannot be there.
    fn expect(&self, bytes: u64) -> io::Result<usize> {
        match (bytes <= self.inner.limit(), self.is_limited) {
            (true, _) => Ok(bytes as usize),
            (false, true) => {
                refuse(format!("its header is over the limit of {MAX_HEADER_BYTES} bytes"))
            }
            (false, false) => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.expect(4).and_then(|_| bytes(&mut self.inner)).map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> io::Result<u64> {
        self.expect(8).and_then(|_| bytes(&mut self.inner)).map(u64::from_le_bytes)
    }

    fn append(&mut self, len: u64, to: &mut Vec<u8>) -> io::Result<()> {
        let start = to.len();
        to.resize(start + self.expect(len)?, 0);
        self.inner.read_exact(&mut to[start..])
    }

    fn bytes(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.append(len, &mut bytes).map(|()| bytes)
    }

    fn string(&mut self) -> io::Result<String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(&self.bytes(len)?).into())
    }

    fn count(&mut self, what: &str) -> io::Result<u64> {
        match self.u64()? {
            count @ ..=MAX_ENTRIES => Ok(count),
            count => refuse(format!("its {count} {what} are over the limit of {MAX_ENTRIES}")),
        }
    }

    fn value(&mut self, key: String, metadata: &mut Metadata) -> io::Result<()> {
        let value = match self.u32()? {
            ARRAY => return self.array(key, metadata),
            STRING => self.string()?.into(),
            code => {
                let (size, read) = number_type(code)?;
                match read(&self.bytes(size as u64)?) {
                    number if code == BOOL => json!(number != 0.0),
                    // JSON has no such number, and a null would count as absent.
                    number if !number.is_finite() => json!(number.to_string()),
                    number if number.fract() == 0.0 && number.abs() < 1e18 => json!(number as i64),
                    number => json!(number),
                }
            }
        };
        metadata.values.insert(key, value);
        Ok(())
    }

    fn array(&mut self, key: String, metadata: &mut Metadata) -> io::Result<()> {
        let (code, count) = (self.u32()?, self.u64()?);
        if code != STRING {
            let bytes = self.bytes(count.saturating_mul(number_type(code)?.0 as u64))?;
            metadata.numbers.insert(key, (code, bytes));
            return Ok(());
        }
        self.expect(count.saturating_mul(8))?;
        let texts = metadata.texts.entry(key).or_default();
        for _ in 0..count {
            let len = self.u64()?;
            self.append(len, &mut texts.bytes)?;
            texts.ends.push(texts.bytes.len() as u32);
        }
        Ok(())
    }

    /// Its offset still counts from the end of the header.
    fn tensor(&mut self) -> io::Result<Tensor> {
        let rank = self.u32()?;
        if rank > MAX_RANK {
            return refuse(format!("its {rank} axes are over the limit of {MAX_RANK}"));
        }
        let lengths = (0..rank).map(|_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX)));
        let mut shape = lengths.collect::<io::Result<Vec<_>>>()?;
        shape.reverse();
        hetr_graph::Type::check_shape(shape.iter().copied()).or_else(refuse)?;
        Ok(Tensor { shape, encoding: Encoding::of(self.u32()?)?, offset: self.u64()?, file: 0 })
    }
}

fn about<T>(what: &str, name: &str, outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| refuse(format!("{what} {name:.100?}: {}", crate::explain(&error))))
}

/// Reads what follows the magic number of a file of `len` bytes, in which all tensors must lie.
pub fn read(file: impl Read, len: u64) -> io::Result<(Metadata, IndexMap<String, Tensor>)> {
    let limit = len.min(MAX_HEADER_BYTES);
    let mut reader = Reader { inner: file.take(limit), is_limited: limit < len };
    reader.u32()?;
    match reader.u32()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 => {
            return refuse("big-endian files are not supported");
        }
        version => {
            return refuse(format!("version {version} of GGUF is not supported, only 2 and 3"));
        }
    }
    let (tensor_count, key_count) = (reader.count("tensors")?, reader.count("keys")?);
    let (mut metadata, mut tensors) = (Metadata::default(), IndexMap::new());
    for _ in 0..key_count {
        let key = reader.string()?;
        let once = if metadata.has(&key) { refuse("it is there twice") } else { Ok(()) };
        about("key", &key, once.and_then(|()| reader.value(key.clone(), &mut metadata)))?;
    }
    for _ in 0..tensor_count {
        let name = reader.string()?;
        let once = if tensors.contains_key(&name) { refuse("it is there twice") } else { Ok(()) };
        let tensor = about("tensor", &name, once.and_then(|()| reader.tensor()))?;
        tensors.insert(name, tensor);
    }

    let alignment = metadata.values.get(ALIGNMENT_KEY).map_or(Some(32), Value::as_u64);
    let Some(alignment) = alignment.filter(|&own| own.is_power_of_two() && own <= MAX_ALIGNMENT)
    else {
        return refuse(format!("{ALIGNMENT_KEY} must be a power of two up to {MAX_ALIGNMENT}"));
    };
    let start = (limit - reader.inner.limit()).next_multiple_of(alignment);
    // Tensors that shared bytes could make a small file ask for any amount of memory.
    let (mut in_order, mut end) = (Vec::from_iter(&mut tensors), start);
    in_order.sort_by_key(|(_, tensor)| tensor.offset);
    for (name, tensor) in in_order {
        tensor.offset = tensor.offset.saturating_add(start);
        let own_end = tensor.bytes().map(|bytes| tensor.offset.saturating_add(bytes as u64));
        let own_end = match own_end {
            None => refuse(format!("rows of {:?} are no whole blocks", tensor.shape)),
            Some(own_end) if own_end > len => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(_) if tensor.offset < end => refuse("it overlaps another"),
            Some(own_end) => Ok(own_end),
        };
        end = about("tensor", name, own_end)?;
    }
    Ok((metadata, tensors))
}

#[cfg(test)]
mod tests {
    use hetr_graph::random::threefry;

    use super::*;

    fn file() -> Vec<u8> {
        let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let (short, long) = (|x: u32| x.to_le_bytes().to_vec(), |x: u64| x.to_le_bytes().to_vec());
        #[rustfmt::skip]
        let mut bytes = [
            b"GGUF".to_vec(), short(3), long(2), long(3),
            text(ALIGNMENT_KEY), short(4), short(64),
            text("texts"), short(ARRAY), short(STRING), long(2), text("a"), text("bc"),
            text("numbers"), short(ARRAY), short(5), long(2), short(7), short(!0),
            text("blocks"), short(2), long(32), long(3), short(8), long(0),
            text("floats"), short(1), long(5), short(0), long(128),
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(64) + 128 + 20, 0);
        bytes
    }

    #[test]
    fn a_damaged_header_is_refused_or_has_its_tensors_inside_the_file() {
        let whole = file();
        let (metadata, tensors) = read(&whole[..], whole.len() as u64).unwrap();
        assert!(metadata.numbers("numbers").unwrap().eq([7.0, -1.0]));
        assert_eq!(
            (metadata.texts["texts"].get(1), &tensors["blocks"].shape[..]),
            (Some(&b"bc"[..]), &[3, 32][..])
        );
        assert!((0..whole.len()).all(|len| read(&whole[..len], len as u64).is_err()));
        for seed in 0..20_000 {
            let (mut bytes, draw) = (whole.clone(), |counter| threefry(seed, counter) as usize);
            for change in 0..=seed % 3 {
                let value = [0, 1, 8, 9, 0x7f, 0x80, 0xff, draw(9) as u8][draw(2 * change) % 8];
                bytes[draw(2 * change + 1) % (whole.len() - 148)] = value;
            }
            for tensor in
                read(&bytes[..], bytes.len() as u64).iter().flat_map(|(_, all)| all.values())
            {
                assert!(tensor.offset as usize + tensor.bytes().unwrap() <= bytes.len());
            }
        }
    }

    #[test]
    fn what_is_over_a_limit_is_refused_before_it_is_read() {
        for (at, saying) in [
            (11, "tensors are over the limit"),
            (19, "keys are over the limit"),
            (28, "header is over the limit"),
        ] {
            let mut bytes = file();
            bytes[at] = 1;
            let error = read(&bytes[..], 1 << 40).unwrap_err().to_string();
            assert!(error.contains(saying), "{error}");
        }
    }
}
