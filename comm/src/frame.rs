//! Values in pipes and files. A frame is a length, as 8 little-endian bytes, and a value in
//! postcard. The log of a parameter server is made of them, so the layout cannot change.

use std::io::{Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Error;

/// Beyond this, memory for a frame is taken only as its bytes arrive.
const MAX_RESERVED: u64 = 1 << 26;

/// Sends `value` in one write.
pub fn write_frame(mut stream: impl Write, value: &impl Serialize) -> Result<(), Error> {
    let mut frame = postcard::to_extend(value, vec![0; size_of::<u64>()])?;
    let (header, body) = frame.split_at_mut(size_of::<u64>());
    header.copy_from_slice(&(body.len() as u64).to_le_bytes());
    Ok(stream.write_all(&frame)?)
}

/// Reads a value of at most `limit` bytes.
pub fn read_frame<T: DeserializeOwned>(mut stream: impl Read, limit: u64) -> Result<T, Error> {
    let mut header = [0; size_of::<u64>()];
    stream.read_exact(&mut header)?;
    let len = u64::from_le_bytes(header);
    if len > limit {
        return Err(Error::TooLarge { len, limit });
    }
    let mut body = Vec::with_capacity(len.min(MAX_RESERVED) as usize);
    if (stream.take(len).read_to_end(&mut body)? as u64) < len {
        return Err(Error::Closed);
    }
    Ok(postcard::from_bytes(&body)?)
}
