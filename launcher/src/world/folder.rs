//! Meeting in a folder that all ranks see, for starters that give them no other way to talk.
//!
//! Each rank leaves a request there, and rank 0 leaves a sealed answer to each. So the folder, and
//! the network that it is shared over, never hold the job's secret.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use hetr_comm::clock::Instant;
use hetr_comm::group::{Coordinator, Member};

use super::environment::{Starter, start_timeout, starter, variable};
use super::rendezvous::{Applicant, invite};
use crate::LaunchError;

const POLL: Duration = Duration::from_millis(20);

/// The variables that together tell one job from all others.
const SLURM_JOB: [&str; 4] =
    ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT"];
const TORCH_JOB: [&str; 4] =
    ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];

struct Folder(PathBuf);

pub fn rendezvous(
    (rank, size): (usize, usize),
) -> Result<(Member, Option<Coordinator>), LaunchError> {
    let (folder, timeout) = (Folder::of_job()?, start_timeout()?);
    let (since, applicant, mut coordinator) = (Instant::now(), Applicant::default(), None);
    let request = applicant.request();
    let mut attempt = || {
        folder.ask(rank, &request)?;
        if rank == 0
            && let Some(requests) = folder.requests(size)?
        {
            let answers;
            (coordinator, answers) = invite(&requests);
            for (rank, (request, answer)) in requests.iter().zip(answers).enumerate() {
                folder.write(&answer_to(rank, request), &answer)?;
            }
        }
        folder.read(&answer_to(rank, &request))
    };
    // What an earlier job of the same name has left. A rank that has already asked asks again.
    folder.remove_if(rank == 0);
    let answer = loop {
        match attempt() {
            Ok(Some(answer)) => break Ok(answer),
            Err(error) if error.kind() != io::ErrorKind::NotFound => break Err(error.to_string()),
            _ if since.elapsed() > timeout => {
                break Err(format!("not all came within {timeout:?}"));
            }
            _ => thread::sleep(POLL),
        }
    };
    let unmet = |cause| {
        LaunchError::Start(format!(
            "the {size} ranks cannot meet in {}: {cause}. All hosts must share that folder, which \
             HETR_CACHE moves; or else set HETR_ROOT and HETR_JOB_SECRET_FILE",
            folder.0.display()
        ))
    };
    let member = answer.map_err(unmet).and_then(|answer| applicant.join(&answer, (rank, size)));
    folder.remove_if(rank == 0);
    Ok((member?, coordinator))
}

fn answer_to(rank: usize, request: &str) -> String {
    format!("answer-{rank}-{:08x}", crc32fast::hash(request.as_bytes()))
}

impl Folder {
    fn of_job() -> Result<Self, LaunchError> {
        let names = if starter() == Starter::Torchrun { TORCH_JOB } else { SLURM_JOB };
        let job = names.map(|name| variable(name).unwrap_or_default()).join("-");
        let job = job.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let caches = hetr_backends::cache_folder().ok_or_else(|| {
            LaunchError::start("the ranks need a folder to meet in; set HOME or HETR_CACHE")
        })?;
        Ok(Self(caches.join("rendezvous").join(job)))
    }

    fn remove_if(&self, is_wanted: bool) {
        // What is left does no harm.
        _ = is_wanted.then(|| fs::remove_dir_all(&self.0));
    }

    fn ask(&self, rank: usize, request: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let name = format!("request-{rank}");
        match self.read(&name)? {
            Some(found) if found == request => Ok(()),
            _ => self.write(&name, request),
        }
    }

    /// Those of all ranks, once they are there.
    fn requests(&self, size: usize) -> io::Result<Option<Vec<String>>> {
        let is_request = |path: &Path| path.to_string_lossy().contains("/request-");
        if self.list()?.iter().filter(|path| is_request(path)).count() < size {
            return Ok(None);
        }
        let read = |rank| fs::read_to_string(self.0.join(format!("request-{rank}")));
        (0..size).map(read).collect::<Result<_, _>>().map(Some)
    }

    /// NFS remembers for up to a minute that a name was absent, but lists a folder afresh.
    fn read(&self, name: &str) -> io::Result<Option<String>> {
        self.list()?
            .into_iter()
            .find(|path| path.ends_with(name))
            .map(fs::read_to_string)
            .transpose()
    }

    fn list(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(text.as_bytes())?;
        Ok(file.persist(self.0.join(name)).map(drop)?)
    }
}
