//! A write-ahead log of what has changed a table since its snapshot. A change is in it before any
//! worker can learn of that change, so a server that is killed loses nothing that it has
//! acknowledged.
//!
//! Each snapshot starts a new file and names it, and the last record of the old file names it too.
//! So the log of any snapshot leads to the present, whether or not a later one was completed.
//!
//! A record is a frame, the elements of any tensor that it announces, and a CRC-32 of both.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hetr_comm::clock::wait_until;
use hetr_comm::frame::{read_frame, write_frame};
use hetr_graph::Array;
use hetr_io::refuse;
use serde::{Deserialize, Serialize};

use super::protocol::{Op, Packing};
use super::table::Table;
use super::tensor_type::TensorType;

/// Changes with the encoding of [`Op`].
const FORMAT: &[u8] = b"hetr-kvstore-log 1\n";
/// The longest frame. Row ids make the long ones.
const MAX_FRAME: u64 = 1 << 30;
/// How long a server that was killed may take to let go of its log.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum Record {
    Op {
        rank: usize,
        op: Op,
        body: Option<TensorType>,
    },
    /// The log goes on in the file of this id.
    Next(u64),
}

/// The file that is being written.
pub struct Journal {
    pub id: u64,
    pub bytes: u64,
    pub path: PathBuf,
    file: File,
}

fn path_of(snapshot: &Path, id: u64) -> PathBuf {
    let mut path = OsString::from(snapshot);
    path.push(format!(".{id:016x}.log"));
    path.into()
}

impl Journal {
    /// A file beside `snapshot` for the changes that follow, which the `previous` one leads to.
    pub fn start(snapshot: &Path, previous: Option<&mut Self>) -> io::Result<Self> {
        // Random, so that no snapshot is ever taken with the log of another.
        let id = RandomState::new().hash_one(());
        let path = path_of(snapshot, id);
        let mut journal = Self { id, bytes: 0, file: File::create_new(&path)?, path };
        // No one else knows of the file yet.
        _ = journal.file.try_lock();
        journal.file.write_all(FORMAT)?;
        previous.map_or(Ok(()), |previous| previous.write(&Record::Next(id), &[]))?;
        Ok(journal)
    }

    pub fn append(&mut self, rank: usize, op: &Op, body: Option<&Array>) -> io::Result<()> {
        let record = Record::Op { rank, op: op.clone(), body: body.map(TensorType::of) };
        self.write(&record, body.map_or(&[], Array::bytes))
    }

    fn write(&mut self, record: &Record, body: &[u8]) -> io::Result<()> {
        let head = encode(record)?;
        for bytes in [&head, body, &checksum(&head, body)] {
            self.file.write_all(bytes)?;
            self.bytes += bytes.len() as u64;
        }
        Ok(())
    }
}

fn encode(record: &Record) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    write_frame(&mut head, record).map_err(io::Error::other).map(|()| head)
}

fn checksum(head: &[u8], body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    [head, body].iter().for_each(|bytes| hasher.update(bytes));
    hasher.finalize().to_le_bytes()
}

/// The next record, unless the file ends or is spoilt there.
fn read(file: &mut impl Read) -> Option<(Record, Option<Arc<Array>>)> {
    let (record, mut bytes, mut stored) = (read_frame(&mut *file, MAX_FRAME).ok()?, vec![], [0; 4]);
    let packing = match &record {
        Record::Op { body: Some(ty), .. } => Some(Packing { ty: ty.clone(), codec: None }),
        _ => None,
    };
    let len = packing.as_ref().map_or(Ok(0), Packing::len).ok()?;
    file.by_ref().take(len as u64).read_to_end(&mut bytes).ok()?;
    file.read_exact(&mut stored).ok()?;
    if stored != checksum(&encode(&record).ok()?, &bytes) {
        return None;
    }
    let body = packing.map(|packing| packing.unpack(bytes).map(Arc::new)).transpose().ok()?;
    Some((record, body))
}

/// Brings `table`, which is as `snapshot` has it, up to date from the file `id` on.
pub fn replay(snapshot: &Path, id: u64, table: &mut Table) -> io::Result<()> {
    let mut next = Some(id);
    while let Some(path) = next.take().map(|id| path_of(snapshot, id)) {
        let mut file = match File::open(&path) {
            // A copy of the snapshot alone. Workers that know of later pushes are refused.
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            file => BufReader::new(file?),
        };
        let is_free = || !matches!(file.get_ref().try_lock_shared(), Err(TryLockError::WouldBlock));
        if !wait_until(LOCK_TIMEOUT, is_free) {
            return refuse("another server is using it");
        }
        let mut format = Vec::new();
        file.by_ref().take(FORMAT.len() as u64).read_to_end(&mut format)?;
        if !FORMAT.starts_with(&format) {
            let path = path.display();
            return refuse(format!("its log {path} is damaged, or of another version of hetr"));
        }
        while let Some((record, mut body)) = read(&mut file) {
            match record {
                Record::Next(id) => next = Some(id),
                // Only the last declaration of a key is logged, on which all agree.
                Record::Op { op: Op::Declare(key, ty), .. } => _ = table.types.insert(key, ty),
                Record::Op { rank, op, .. } if rank < table.workers.len() => {
                    table.apply(rank, &op, &mut body).map_err(|error| {
                        io::Error::other(format!("its log cannot be applied: {error}"))
                    })?;
                }
                Record::Op { .. } => return refuse("its log is that of another job"),
            }
        }
        // A crash cuts short only the last record, which was never acknowledged.
        if !file.fill_buf()?.is_empty() {
            return refuse(format!(
                "its log {} is damaged; remove that to go on without the pushes in it",
                path.display()
            ));
        }
    }
    Ok(())
}

/// Removes the logs of `snapshot`, but for the file `kept`.
pub fn remove(snapshot: &Path, kept: Option<u64>) -> io::Result<()> {
    let snapshot = std::path::absolute(snapshot)?;
    for entry in fs::read_dir(snapshot.parent().unwrap_or(&snapshot))? {
        let path = entry?.path();
        let id = path.file_stem().and_then(|stem| Path::new(stem).extension()?.to_str());
        let id = id.and_then(|id| u64::from_str_radix(id, 16).ok());
        if id.is_some_and(|id| Some(id) != kept && path == path_of(&snapshot, id)) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
