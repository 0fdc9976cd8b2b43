//! Packages as messages of a channel. The header has the code, and the name, dtype and shape of
//! each array. The arrays' elements are the bodies.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use hetr_comm::channel::{DEFAULT_LIMIT, Prefix, encode};
use hetr_comm::clock::Instant;
use hetr_graph::{Array, Type};
use hetr_runtime::{DType, Error, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;

/// An empty array takes far more memory than its part of the header does.
const MAX_ARRAYS: usize = 1 << 16;

type Header<'a> = (u32, Vec<(&'a str, DType, Vec<usize>)>);

/// A message. Its `Debug` form has names, dtypes and shapes, and no values.
///
/// ```
/// use hetr::{data::Arrays, federated::Package};
///
/// let package = Package::new(7, Arrays::new().with("ids", &[3i64]).with("w", &[0.5f32]));
/// assert_eq!((package.code, package.content.get::<i64>("ids")?[0]), (7, 3));
/// # Ok::<(), hetr::Error>(())
/// ```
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

/// A package on its way out. Many can share their arrays.
pub struct Outgoing {
    head: Vec<u8>,
    contents: Vec<Arc<Arrays>>,
    pub payload: u64,
    /// When it is no longer worth starting.
    pub expires: Option<Instant>,
}

impl Outgoing {
    /// The package with the arrays of all `contents`.
    pub fn new(code: u32, contents: Vec<Arc<Arrays>>, expires: Option<Instant>) -> Result<Self> {
        let arrays = contents.iter().flat_map(|content| content.iter());
        let entries = arrays.map(|(name, array)| (name, array.dtype(), array.shape().to_vec()));
        let header: Header<'_> = (code, entries.collect());
        let payload = contents.iter().map(|content| payload(content)).sum();
        let head = encode(&header, payload).map_err(Error::data)?;
        let checked = check_size(head.len() as u64, header.1.len());
        checked.and_then(|()| check_entries(&header)).map_err(Error::data)?;
        Ok(Self { head, contents, payload, expires })
    }

    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let arrays = self.contents.iter().flat_map(|content| content.iter());
        [&self.head[..]].into_iter().chain(arrays.map(|(_, array)| array.bytes()))
    }

    /// The bytes of the whole message.
    pub fn wire(&self) -> u64 {
        self.head.len() as u64 + self.payload
    }
}

fn check_size(header_bytes: u64, arrays: usize) -> Result<(), String> {
    match header_bytes {
        _ if arrays > MAX_ARRAYS => {
            Err(format!("a package holds {MAX_ARRAYS} arrays, not {arrays}"))
        }
        ..=DEFAULT_LIMIT => Ok(()),
        _ => Err(format!("a package holds {DEFAULT_LIMIT} bytes of names and shapes at most")),
    }
}

fn check_entries((_, entries): &Header<'_>) -> Result<(), String> {
    let mut names = HashSet::new();
    entries.iter().try_for_each(|(name, _, shape)| match names.insert(name) {
        true => Type::check_shape(shape.iter().copied()),
        false => Err(format!("two arrays are named {name:?}")),
    })
}

/// Reads what has followed `prefix`. Memory is taken only for elements that are there.
pub fn decode(prefix: Prefix, mut message: impl Read) -> Result<Package, String> {
    let damaged = |error: postcard::Error| error.to_string();
    check_size(prefix.header, 0)?;
    let mut header = vec![0; prefix.header as usize];
    message.read_exact(&mut header).map_err(|error| error.to_string())?;
    let (_code, arrays): (u32, usize) = postcard::from_bytes(&header).map_err(damaged)?;
    check_size(prefix.header, arrays)?;
    let header: Header<'_> = postcard::from_bytes(&header).map_err(damaged)?;
    check_entries(&header)?;

    let (mut content, mut left) = (Arrays::new(), prefix.bodies);
    for (name, dtype, shape) in header.1 {
        let len = shape.iter().product::<usize>() * dtype.size();
        left = left.checked_sub(len as u64).ok_or("it is cut short")?;
        let array = Array::filled(dtype, shape, |bytes| message.read_exact(bytes).ok());
        content.insert(name, array.ok_or("memory or its temporary file has failed")?);
    }
    match left {
        0 => Ok(Package { code: header.0, content }),
        rest => Err(format!("it has {rest} bytes too many")),
    }
}
