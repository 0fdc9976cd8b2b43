//! First values that lie in a model's file. Each device reads its own slices, and the driver sends
//! them only to a device that cannot.

use std::collections::BTreeMap;
use std::path::Path;

use hetr_graph::{Function, Stored, runs};
use hetr_launcher::files::{self, Access, Digest, Slice};
use hetr_launcher::{Refusal, Request};
use hetr_passes::Homes;

use super::variables::shards;
use super::{Session, refused};
use crate::progress::Task;
use crate::{Device, Error, Result};

type Work<'a> = BTreeMap<&'a Device, Vec<(Slice, &'a Stored)>>;

impl Session {
    /// Loads those of these variables that have no value, and whose first value is in a file.
    pub(super) fn load_stored(&mut self, homes: &Homes, function: &Function) -> Result<()> {
        let (mut by_file, mut names) = (BTreeMap::<Option<&Path>, Work<'_>>::new(), Vec::new());
        for (name, home) in homes.iter().filter(|(name, _)| !self.has_value(name)) {
            let Some(stored) = function.stored(home.source_op) else { continue };
            names.push(name.clone());
            let file = stored.file.as_ref();
            let (offset, is_mapped) = file.map_or((0, false), |file| (file.offset, file.is_mapped));
            for (member, slot, region) in shards(name, home).filter(|_| !stored.contents.is_blank())
            {
                let (dtype, shape) = (home.ty.dtype, home.ty.shape());
                let slice = Slice { slot, region, dtype, shape, offset, is_mapped };
                let work = by_file.entry(file.map(|file| &*file.path)).or_default();
                work.entry(&home.placement.mesh.devices[member]).or_default().push((slice, stored));
            }
        }
        for (path, mut work) in by_file {
            path.into_iter().try_for_each(|path| self.read_in_place(path, &mut work))?;
            let bytes = work.values().flatten().map(|(slice, _)| slice.slot.bytes).sum();
            let task = Task::of("sending weights", bytes);
            for (device, slices) in work {
                for (slice, stored) in slices {
                    let bytes = read(&slice, stored).map_err(|problem| Error::Tensor {
                        name: slice.slot.name.clone(),
                        problem: format!("cannot be read: {problem}"),
                    })?;
                    task.advance(bytes.len());
                    self.call(vec![(device, Request::Write(slice.slot, bytes.into()))], None)?;
                }
            }
        }
        self.resident.extend(names);
        Ok(())
    }

    /// Has each device read its slices, and leaves those that it could not. Another host may have
    /// another file of the same name, so a server's slices must have the driver's checksums.
    fn read_in_place(&mut self, path: &Path, work: &mut Work<'_>) -> Result<()> {
        let is_here = self.config.method.keeps_files();
        let modified = path.metadata().and_then(|metadata| metadata.modified()).ok();
        let is_same_file = |stored: &Stored| {
            let opened = stored.file.as_ref().and_then(|file| file.modified);
            is_here && modified.is_some() && modified == opened
        };
        let request = |slices: &[(Slice, &Stored)]| {
            let wants_digests = !slices.iter().all(|(_, stored)| is_same_file(stored));
            let slices = slices.iter().map(|(slice, _)| slice.clone()).collect();
            Request::File(files::Request {
                path: path.into(),
                access: Access::Load,
                slices,
                wants_digests,
            })
        };
        let requests = work.iter().map(|(&device, slices)| (device, request(slices)));
        let can_be_named = is_here || path.to_str().is_some();
        let mut replies =
            self.replies(requests.filter(|_| can_be_named).collect(), None)?.into_iter();

        for (device, slices) in work {
            let digests = match replies.next() {
                Some(Ok(reply)) => Some(Digest::all_in(&reply)),
                Some(Err(refusal @ Refusal::Backend(_))) => {
                    return Err(refused(device, refusal, None));
                }
                _ => None,
            };
            let mut digests = digests.into_iter().flatten();
            slices.retain(|(slice, stored)| {
                digests
                    .next()
                    .is_none_or(|read| !is_same_file(stored) && Ok(read) != digest(slice, stored))
            });
        }
        Ok(())
    }
}

fn read(slice: &Slice, stored: &Stored) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; slice.slot.bytes];
    runs(&slice.shape, slice.dtype.size(), &slice.region)
        .try_for_each(|(whole, dense)| stored.read(slice.dtype, whole.start, &mut bytes[dense]))?;
    Ok(bytes)
}

/// It reads a chunk at a time, so the driver needs no room for the slice.
fn digest(slice: &Slice, stored: &Stored) -> Result<Digest, String> {
    let total = slice.shape.iter().product::<usize>() * slice.dtype.size();
    let (mut digest, mut chunk) = (Digest::default(), vec![0; slice.slot.bytes.min(files::CHUNK)]);
    for (whole, _) in runs(&slice.shape, slice.dtype.size(), &slice.region) {
        for start in whole.clone().step_by(files::CHUNK) {
            let bytes = &mut chunk[..files::CHUNK.min(whole.end - start)];
            stored.contents.read(start, bytes)?;
            digest.add(slice.dtype, bytes, total - start - bytes.len());
        }
    }
    Ok(digest)
}
