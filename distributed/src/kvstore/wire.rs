//! The two halves of a connection. A frame is followed by the raw elements of the tensors that it
//! announces.

use std::io::{BufReader, BufWriter, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use hetr_comm::net;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::Packing;

/// The longest frame. Row ids make the long ones.
pub const MAX_FRAME: u64 = 1 << 30;
const BUFFER: usize = 1 << 16;

pub struct Reader(BufReader<TcpStream>);

pub struct Writer {
    stream: BufWriter<TcpStream>,
    /// The bytes of frames and tensors since this was last reset.
    pub sent: u64,
}

/// The two halves of a connection, which give up after `silence` without progress.
pub fn split(stream: &TcpStream, silence: Duration) -> Result<(Reader, Writer), net::Error> {
    stream.set_read_timeout(Some(silence))?;
    stream.set_write_timeout(Some(silence))?;
    let writer = Writer { stream: BufWriter::with_capacity(BUFFER, stream.try_clone()?), sent: 0 };
    Ok((Reader(BufReader::with_capacity(BUFFER, stream.try_clone()?)), writer))
}

impl Reader {
    pub fn frame<T: DeserializeOwned>(&mut self) -> Result<T, net::Error> {
        net::read_frame(&mut self.0, MAX_FRAME)
    }

    pub fn fill(&mut self, bytes: &mut [u8]) -> Result<(), net::Error> {
        Ok(self.0.read_exact(bytes)?)
    }

    /// Memory is taken only as the bytes arrive.
    pub fn body(&mut self, packing: &Packing) -> Result<Vec<u8>, net::Error> {
        let len = packing.len().map_err(net::Error::Malformed)?;
        let no_room = |()| net::Error::Malformed(format!("there is no room for {}", packing.form));
        let mut bytes = bytemuck::allocation::try_zeroed_vec(len).map_err(no_room)?;
        self.fill(&mut bytes).map(|()| bytes)
    }
}

impl Writer {
    pub fn send<'a>(
        &mut self,
        frame: &impl Serialize,
        bodies: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(), net::Error> {
        let mut head = Vec::new();
        net::write_frame(&mut head, frame)?;
        self.write(&head)?;
        bodies.into_iter().try_for_each(|body| self.write(body))?;
        Ok(self.stream.flush()?)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), net::Error> {
        self.sent += bytes.len() as u64;
        let written = self.stream.write_all(bytes);
        // Half a frame spoils the rest, and dropping the buffer must not wait once more.
        Ok(written.inspect_err(|_| _ = self.stream.get_ref().shutdown(Shutdown::Both))?)
    }
}
