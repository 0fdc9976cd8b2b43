//! A child's own slices of tensors that lie whole and row-major in a file.
//!
//! CRC-32 is linear, so the checksum of a whole tensor is the XOR of one partial per slice, however
//! the tensor is cut. No one has to see all of it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::BitAnd;
use std::path::PathBuf;

use bytemuck::Pod;
use crc32fast::Hasher;
use hetr_backends::Access as Use;
use hetr_graph::half::{bf16, f16};
use hetr_graph::program::VariableSlot;
use hetr_graph::{DType, Region, runs};
use serde::{Deserialize, Serialize};

use crate::{Refusal, Reply};

/// The most bytes that are read at once only to be checked.
pub const CHUNK: usize = 1 << 20;

/// What to do with the slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Write them to the file, which exists, and wait until they are on the disk.
    Save,
    /// Read them only for their digests.
    Verify,
    /// Read them into their variables.
    Load,
}

/// One device's shard of a variable, and where the whole variable is in the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slice {
    /// The shard.
    pub slot: VariableSlot,
    /// The box of the variable that it holds.
    pub region: Region,
    /// The type of the elements.
    pub dtype: DType,
    /// The lengths of the whole variable.
    pub shape: Vec<usize>,
    /// Bytes from the start of the file to the variable.
    pub offset: u64,
    /// Whether a device that loads it may use it where it lies.
    pub is_mapped: bool,
}

/// Work on one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// An absolute path.
    pub path: PathBuf,
    /// What to do.
    pub access: Access,
    /// To which slices.
    pub slices: Vec<Slice>,
    /// If not, the digests in the reply mean nothing.
    pub wants_digests: bool,
}

/// What was seen of one slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// Its partial of the whole tensor's CRC-32.
    pub crc: u32,
    /// Whether it holds a NaN or an infinity.
    pub has_overflowed: bool,
}

impl Digest {
    /// The digests in a reply, in the order of the slices.
    pub fn all_in(reply: &[u8]) -> Vec<Self> {
        postcard::from_bytes(reply).expect("a child of this version wrote it")
    }

    /// Takes in `bytes`, which `after` more bytes follow in their tensor.
    pub fn add(&mut self, dtype: DType, bytes: &[u8], after: usize) {
        let mut partial = Hasher::new_with_initial(crc32fast::hash(bytes));
        partial.combine(&Hasher::new_with_initial_len(0, after as u64));
        self.crc ^= partial.finalize();
        // Each float has an exponent field, whose bits are all set in just those values.
        fn any_is_full<T: Pod + BitAnd<Output = T> + PartialEq>(bytes: &[u8], exponent: T) -> bool {
            let words = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
            words.fold(false, |found, word| found | (word & exponent == exponent))
        }
        self.has_overflowed |= match dtype {
            DType::F16 => any_is_full(bytes, f16::INFINITY.to_bits()),
            DType::BF16 => any_is_full(bytes, bf16::INFINITY.to_bits()),
            DType::F32 => any_is_full(bytes, f32::INFINITY.to_bits()),
            DType::F64 => any_is_full(bytes, f64::INFINITY.to_bits()),
            _ => false,
        };
    }
}

/// Calls a function once with the bytes of a variable.
pub(crate) type Variables<'a> =
    &'a mut dyn FnMut(&VariableSlot, Use, &mut dyn FnMut(&mut [u8])) -> Result<(), Refusal>;

impl Request {
    pub(crate) fn carry_out(&self, variable: Variables<'_>) -> Reply {
        self.finish(vec![None; self.slices.len()], variable)
    }

    /// The same for the slices that are not `done` yet.
    pub(crate) fn finish(&self, done: Vec<Option<Digest>>, variable: Variables<'_>) -> Reply {
        let refused = |error: io::Error| Refusal::File(error.to_string());
        let saves = self.access == Access::Save;
        let mut file =
            OpenOptions::new().read(!saves).write(saves).open(&self.path).map_err(refused)?;
        let mut digests = Vec::new();
        for (slice, done) in self.slices.iter().zip(done) {
            let mut digest = Ok(done.unwrap_or_default());
            let mut transfer = |shard: &mut [u8]| digest = slice.transfer(self, &mut file, shard);
            match self.access {
                _ if done.is_some() => {}
                Access::Verify => transfer(&mut vec![0; slice.slot.bytes.min(CHUNK)]),
                Access::Save => variable(&slice.slot, Use::Read, &mut transfer)?,
                Access::Load => variable(&slice.slot, Use::Replace, &mut transfer)?,
            }
            digests.push(digest.map_err(refused)?);
        }
        if saves {
            file.sync_data().map_err(refused)?;
        }
        Ok(postcard::to_stdvec(&digests).expect("digests are plain data").into())
    }
}

impl Slice {
    fn total_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// That of a slice that holds `shard`.
    pub(crate) fn digest_of(&self, shard: &[u8]) -> Digest {
        let mut digest = Digest::default();
        for (whole, dense) in runs(&self.shape, self.dtype.size(), &self.region) {
            digest.add(self.dtype, &shard[dense], self.total_bytes() - whole.end);
        }
        digest
    }

    /// To verify, `shard` need only hold a chunk.
    fn transfer(&self, request: &Request, file: &mut File, shard: &mut [u8]) -> io::Result<Digest> {
        let (access, total) = (request.access, self.total_bytes());
        let mut digest = Digest::default();
        for (whole, dense) in runs(&self.shape, self.dtype.size(), &self.region) {
            file.seek(SeekFrom::Start(self.offset + whole.start as u64))?;
            for done in (0..whole.len()).step_by(CHUNK) {
                let start = if access == Access::Verify { 0 } else { dense.start + done };
                let bytes = &mut shard[start..][..CHUNK.min(whole.len() - done)];
                match access {
                    Access::Save => file.write_all(bytes)?,
                    Access::Verify | Access::Load => file.read_exact(bytes)?,
                }
                if request.wants_digests {
                    digest.add(self.dtype, bytes, total - whole.start - done - bytes.len());
                }
                if access == Access::Load && self.dtype == DType::Bool {
                    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                }
            }
        }
        Ok(digest)
    }
}
