//! The server's checkpoint: one of hetr's ordinary ones, with the model under its own names, the
//! aggregator's state under a prefix, and the round in its metadata.

use std::io;
use std::path::Path;

use hetr_io::checksums::{Format, check_version};
use hetr_io::safetensors::Reader;
use hetr_io::{Archive, AtomicFile, refuse};
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;

use super::protocol::check;

const VERSION: u64 = 1;
const VERSION_KEY: &str = "federated.version";
const ROUND_KEY: &str = "federated.round";
pub const STATE_PREFIX: &str = "aggregator/";

pub struct Saved {
    /// The last that has ended.
    pub round: u64,
    pub model: Arrays,
    pub state: Arrays,
}

pub fn save(path: &Path, round: u64, model: &Arrays, state: Option<&Arrays>) -> Result<()> {
    let state = state.iter().flat_map(|arrays| arrays.iter());
    let state = state.map(|(name, array)| (format!("{STATE_PREFIX}{name}"), array));
    let all =
        Vec::from_iter(model.iter().map(|(name, array)| (name.to_owned(), array)).chain(state));
    let metadata = [(VERSION_KEY, VERSION), (ROUND_KEY, round)];
    let metadata = metadata.map(|(key, value)| (key.into(), value.to_string())).into();
    let all = Vec::from_iter(all.iter().map(|(name, array)| (&**name, *array)));
    at(path, |path| Format::Checkpoint.write(path, metadata, &all))
}

/// The checkpoint at `path`, if there is one, which must be of a model like `first`. It also makes
/// sure that the next can be saved.
pub fn open(path: &Path, first: &Arrays) -> Result<Option<Saved>> {
    at(path, |path| {
        let saved = match Archive::open(path) {
            Ok(Archive::Safetensors(reader)) => Some(read(reader, first)?),
            Ok(Archive::Npz(_)) => return not_ours(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        AtomicFile::prepare(path).map(|()| saved)
    })
}

fn not_ours<T>() -> io::Result<T> {
    refuse("it is not the checkpoint of a federated server")
}

fn read(reader: Reader, first: &Arrays) -> io::Result<Saved> {
    if let Some(metadata) = &reader.header.metadata {
        check_version(metadata, VERSION_KEY, VERSION, "federated checkpoint")?;
    }
    let Some((metadata, arrays)) = Format::Checkpoint.read(reader)? else { return not_ours() };
    let number = |key| metadata.get(key)?.parse::<u64>().ok();
    let Some(round) = number(VERSION_KEY).and(number(ROUND_KEY)) else { return not_ours() };
    let (mut model, mut state) = (first.clone(), Arrays::new());
    if let Some(name) = first.names().find(|name| !arrays.contains_key(*name)) {
        return refuse(format!("it is of another model: it lacks {name:?}"));
    }
    for (name, array) in arrays {
        match name.strip_prefix(STATE_PREFIX) {
            Some(name) => state.insert(name, array),
            // A model in low precision goes on as its master weights.
            None => match first.array(&name).map(|own| own.dtype()) {
                Some(wide) if wide == array.dtype().widened() => {
                    model.insert(&name, array.cast(wide))
                }
                _ => model.insert(&name, array),
            },
        }
    }
    check(&model, first).or_else(|problem| refuse(format!("it is of another model: {problem}")))?;
    Ok(Saved { round, model, state })
}
