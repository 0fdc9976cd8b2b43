//! Writing a checkpoint. The driver lays the file out, each device writes its own slices, and the
//! header goes in last, when the checksums are known.

use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use hetr_graph::{Array, Function};
use hetr_io::AtomicFile;
use hetr_io::checksums::Format;
use hetr_io::safetensors::{Header, Metadata};
use hetr_launcher::files::{Access, Digest};
use indexmap::IndexMap;

use super::by_name;
use crate::error::at;
use crate::progress::Task;
use crate::session::Session;
use crate::{Result, Tensor};

/// Replaces `path`, if `approve` does. It gets the names of the variables that hold a NaN or an
/// infinity. Among ranks, only the first does what the driver otherwise does to the file.
pub fn save(
    session: &mut Session,
    variables: &[Tensor<'_>],
    path: &Path,
    metadata: Metadata,
    approve: impl FnOnce(&[String]) -> Result<()>,
) -> Result<()> {
    let _task = Task::start("saving");
    let (partial, overflowed) =
        session.together("saving", |session| write(session, variables, path, metadata))?;
    approve(&overflowed)?;
    session.on_first_rank("publishing a file", || {
        at(path, |_| partial.map_or(Ok(()), AtomicFile::publish))
    })
}

fn write(
    session: &mut Session,
    variables: &[Tensor<'_>],
    path: &Path,
    metadata: Metadata,
) -> Result<(Option<AtomicFile>, Vec<String>)> {
    let variables = by_name(Some(session), variables)?;
    let types =
        variables.iter().map(|(name, variable)| (&**name, variable.dtype, &*variable.shape));
    let mut header = at(path, |_| Header::of(types))?;
    Format::Checkpoint.stamp(&mut header, metadata.clone(), |_| 0);
    let start = at(path, |_| header.encode())?.len();
    let offset = |name: &str| (start + header.entries[name].data_offsets.0) as u64;
    let (mut partial, is_shared) = (None, !session.config.method.keeps_files());
    let partial_path = session.on_first_rank("starting a file", || {
        let new = at(path, |path| AtomicFile::new(path, is_shared))?;
        Ok(partial.insert(new).path().as_os_str().to_owned())
    })?;
    let write = |offset: u64, bytes: &[u8]| {
        let Some(mut file) = partial.as_ref().map(AtomicFile::file) else { return Ok(()) };
        at(path, |_| file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes)))
    };
    let write_whole = |name: &str, value: Array| {
        let mut digest = Digest::default();
        digest.add(value.dtype(), value.bytes(), 0);
        write(offset(name), value.bytes()).map(|()| digest)
    };

    let mut digests = IndexMap::new();
    let fresh: Vec<_> = variables.iter().filter(|(name, _)| !session.has_value(name)).collect();
    for group in fresh.chunk_by(|a, b| std::ptr::eq(a.1.tensor.graph(), b.1.tensor.graph())) {
        let function =
            Function::of(&Vec::from_iter(group.iter().map(|(_, variable)| variable.tensor)))?;
        session.initialise(
            &function,
            group.iter().map(|(name, variable)| (name.as_str(), variable.source_op)),
        )?;
        for (name, variable) in group {
            if !session.has_value(name) {
                let value = session.first_value(&function, variable.source_op)?;
                digests.insert(name.as_str(), write_whole(name, value)?);
            }
        }
    }
    // Only now, because computing first values can replace the job, and so move values.
    let mut resident = Vec::new();
    for name in variables.keys() {
        if session.is_resident(name) {
            resident.push((name.as_str(), offset(name)));
        } else if let Some(value) = session.get(name)? {
            digests.insert(name, write_whole(name, value)?);
        }
    }
    let written = session.transfer(Access::Save, &resident, (partial_path.as_ref(), path))?;
    digests.extend(resident.iter().map(|&(name, _)| name).zip(written));

    Format::Checkpoint.stamp(&mut header, metadata, |name| digests[name].crc);
    write(0, &at(path, |_| header.encode())?)?;
    let overflowed = variables.keys().filter(|name| digests[name.as_str()].has_overflowed);
    Ok((partial, overflowed.cloned().collect()))
}
