//! Downloading one blob, so that it is in the cache whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA256};

use super::cache::with_folder;
use super::client::{Backoff, Client, Failure, Metadata};
use super::environment;
use crate::AtomicFile;
use crate::screen::SCREEN;

const CHUNK: usize = 1 << 20;

pub struct Download<'a> {
    pub client: &'a Client,
    pub url: &'a str,
    /// The name to show.
    pub file: &'a str,
    pub metadata: &'a Metadata,
}

impl Download<'_> {
    /// Only the holder of the blob's lock may continue what an earlier process left.
    pub fn save(&self, blob: &Path, is_locked: bool) -> Result<(), Failure> {
        let is_whole = |size: u64| self.metadata.size.is_none_or(|expected| size == expected);
        if with_folder(blob)?.metadata().is_ok_and(|found| is_whole(found.len())) {
            return Ok(());
        }
        if !is_locked {
            let partial = AtomicFile::of(blob)?;
            self.complete(partial.file())?;
            return Ok(partial.publish()?);
        }
        let mut path = blob.as_os_str().to_owned();
        path.push(".incomplete");
        let path = PathBuf::from(path);
        let part =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        let is_resumed = part.metadata()?.len() > 0;
        let mut outcome = self.complete(&part);
        if outcome.is_ok() && is_resumed && self.is_damaged(&part)? {
            part.set_len(0)?;
            outcome = self.complete(&part);
        }
        if outcome.is_err() && part.metadata()?.len() == 0 {
            _ = fs::remove_file(&path);
        }
        outcome?;
        part.sync_all()?;
        Ok(fs::rename(path, blob)?)
    }

    /// Adds what `part` lacks. A connection that breaks is taken up where it broke.
    fn complete(&self, part: &File) -> Result<(), Failure> {
        let (bar, mut backoff) = (self.progress_bar(), Backoff::default());
        let mut furthest = part.metadata()?.len();
        if self.metadata.size.is_some_and(|size| furthest > size) {
            part.set_len(0)?;
            furthest = 0;
        }
        while self.metadata.size != Some(furthest) {
            let Err(failure) = self.receive(part, &bar) else { break };
            let reached = part.metadata()?.len();
            if reached > furthest {
                (furthest, backoff) = (reached, Backoff::default());
            }
            backoff.wait(failure)?;
        }
        Ok(())
    }

    fn receive(&self, mut part: &File, bar: &ProgressBar) -> Result<(), Failure> {
        let (mut size, body) = self.client.get(self.url, part.metadata()?.len())?;
        part.set_len(size)?;
        part.seek(SeekFrom::Start(size))?;
        let announced = body.content_length().map(|rest| size.saturating_add(rest));
        let expected = self.metadata.size.or(announced);
        let (mut body, mut chunk) = (body.into_reader(), vec![0; CHUNK]);
        let broken =
            |cause: String| Failure::Transient(format!("the download broke off: {cause}"), None);
        loop {
            if let Some(expected) = expected
                && let Some(other) =
                    announced.filter(|&all| all != expected).or((size > expected).then_some(size))
            {
                part.set_len(0)?;
                return Err(Failure::Refused(format!(
                    "the server sends {other} bytes for a file that should have {expected}"
                )));
            }
            bar.set_position(size);
            match body.read(&mut chunk).map_err(|error| broken(error.to_string()))? {
                0 if expected.is_none_or(|expected| size == expected) => return Ok(()),
                0 => return Err(broken(format!("it ended after {size} bytes"))),
                len => {
                    part.write_all(&chunk[..len])?;
                    size += len as u64;
                }
            }
        }
    }

    /// A crash may have spoilt what was kept. The ETag of a large file is its SHA-256.
    fn is_damaged(&self, mut part: &File) -> io::Result<bool> {
        if self.metadata.etag.len() != 2 * SHA256.output_len() {
            return Ok(false);
        }
        let (mut digest, mut chunk) = (Context::new(&SHA256), vec![0; CHUNK]);
        part.rewind()?;
        while let len @ 1.. = part.read(&mut chunk)? {
            digest.update(&chunk[..len]);
        }
        let digits =
            Vec::from_iter(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
        Ok(digits.concat() != self.metadata.etag)
    }

    fn progress_bar(&self) -> ProgressBar {
        if environment::is_set("HF_HUB_DISABLE_PROGRESS_BARS") {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{msg} {bar:20} {bytes}/{total_bytes} {eta} left")
            .expect("the template is valid");
        let bar = self.metadata.size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        SCREEN.add(bar.with_style(style).with_message(self.file.to_owned()))
    }
}
