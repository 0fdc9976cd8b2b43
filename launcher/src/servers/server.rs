//! What `hetr server` does: one child, in a process that `mpirun` started.

use std::time::Duration;

use crate::LaunchError;

/// Says that this build cannot serve.
#[cfg(not(feature = "mpi"))]
pub fn serve(_driver: &str, _timeout: Duration) -> Result<(), LaunchError> {
    Err(LaunchError::Start(format!("this hetr command {}", crate::world::WITHOUT_MPI)))
}

/// Serves the driver at this address, which may be late by `timeout`, until it ends the job. After
/// any failure the process exits.
#[cfg(feature = "mpi")]
pub fn serve(driver: &str, timeout: Duration) -> Result<(), LaunchError> {
    use std::{process, thread};

    use hetr_comm::channel::Secret;
    use hetr_comm::group::Member;
    use hetr_comm::{AbortSignal, Failure};

    use super::REPORT_GRACE;
    use super::wire::{self, Message};
    use crate::child::{Cause, Child, Fault, Outcome};
    use crate::world;

    let secret = Secret::from_environment().map_err(LaunchError::start)?;
    let (driver, mpi) = (world::rendezvous_address(driver, None)?, world::join_mpi()?);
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
        let mut channel = wire::prepare(member.await_coordinator()?);
        let setup = Message::receive(&mut channel).map_err(|error| own(&error))?;
        let link = hetr_comm::link(&member, Some(&mpi))?;
        let mut child = Child::open(setup, link).map_err(|cause| own(&cause))?;
        let mut outcome: Outcome = Ok(Ok(Default::default()));
        loop {
            // The coordinator hears first, so that the driver does not name a server that only
            // waited.
            let failure = outcome.as_ref().err().map(|Fault { cause, .. }| match cause {
                Cause::Own(cause) => own(cause),
                Cause::Peer(error) => member.abort_on(error),
            });
            outcome.send(channel.sender()).map_err(|error| own(&error))?;
            failure.map_or(Ok(()), Err)?;
            match Message::receive(&mut channel).map_err(|error| own(&error))? {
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
