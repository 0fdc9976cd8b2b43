//! What `hetr server` does: one child, in a process that `mpirun` started.

use std::time::Duration;

use crate::LaunchError;

/// Says that this build cannot serve.
#[cfg(not(feature = "mpi"))]
pub fn serve(_driver: &str, _patience: Duration) -> Result<(), LaunchError> {
    Err(LaunchError::Start(format!("this hetr command {}", crate::world::WITHOUT_MPI)))
}

/// Serves the driver at this address, which may be late by `timeout`, until it ends the job. After
/// any failure the process exits.
#[cfg(feature = "mpi")]
pub fn serve(driver: &str, timeout: Duration) -> Result<(), LaunchError> {
    use std::io::BufReader;
    use std::{process, thread};

    use hetr_comm::group::Member;
    use hetr_comm::net::{Secret, read_frame, write_frame};
    use hetr_comm::{AbortSignal, Failure};

    use super::{MAX_FRAME, REPORT_GRACE};
    use crate::child::{Cause, Child, Fault, Outcome};
    use crate::world;

    let secret = Secret::from_environment().map_err(LaunchError::start)?;
    let (driver, mpi) = (world::meeting_point(driver, None)?, world::join_mpi()?);
    let member = Member::join(&driver, &secret, mpi.place(), timeout, Duration::MAX)
        .map_err(LaunchError::start)?;

    world::warn_if_bound(&member);

    // This thread may be inside a kernel or an MPI call that will never return.
    let abort_signal = member.abort_signal().clone();
    let reap = move || {
        while abort_signal.failure().is_none() {
            thread::sleep(AbortSignal::PERIOD);
        }
        thread::sleep(REPORT_GRACE);
        process::exit(1)
    };
    let reaper = thread::Builder::new().spawn(reap).map_err(LaunchError::start)?;
    let own = |error: &dyn std::fmt::Display| member.abort(member.rank(), error.to_string());
    let work = || -> Result<(), Failure> {
        let stream = member.await_coordinator()?;
        let mut incoming = BufReader::new(&stream);
        let setup = read_frame(&mut incoming, MAX_FRAME).map_err(|it| own(&it))?;
        let mut child =
            Child::open(setup, hetr_comm::link(&member, Some(&mpi))?).map_err(|it| own(&it))?;
        let mut outcome: Outcome = Ok(Ok(Default::default()));
        loop {
            // The coordinator hears first, so that the driver does not blame a server that only waited.
            let failure = outcome.as_ref().err().map(|Fault { cause, .. }| match cause {
                Cause::Own(cause) => own(cause),
                Cause::Peer(error) => member.abort_on(error),
            });
            write_frame(&stream, &outcome).map_err(|it| own(&it))?;
            failure.map_or(Ok(()), Err)?;
            match read_frame(&mut incoming, MAX_FRAME).map_err(|it| own(&it))? {
                Some(request) => outcome = child.handle(request),
                None => return Ok(()),
            }
        }
    };
    if let Err(failure) = work() {
        tracing::info!(%failure, "the server ends");
        let _ = reaper.join();
    }
    member.leave();
    mpi.leave();
    Ok(())
}
