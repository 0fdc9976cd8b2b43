//! What `hetr server` does: one child, in a process that `mpirun` started.

use std::time::Duration;
use std::{process, thread};

use hetr_comm::channel::Secret;
use hetr_comm::channel::sealed::{Recipient, seal};
use hetr_comm::group::Member;
use hetr_comm::{AbortSignal, Failure, Mpi};

use crate::child::{Child, Outcome, Setup};
use crate::driver::REPORT_GRACE;
use crate::wire::{self, Message};
use crate::world::rendezvous::ask_first;
use crate::{LaunchError, world};

/// What the first server prints before the secret that it has sealed for the driver.
pub(super) const SEALED: &str = "hetr-sealed-secret:";

/// A new secret for the driver that has this `key`, or else the user's.
fn first_secret(key: Option<&str>) -> Result<Secret, LaunchError> {
    let Some(key) = key else { return Secret::from_environment().map_err(LaunchError::start) };
    let secret = Secret::random();
    let sealed = seal(key, secret.expose()).ok_or_else(|| LaunchError::start("that is no key"))?;
    println!("{SEALED}{sealed}");
    Ok(secret)
}

/// Only the first server has the secret at first, because `mpirun` sends variables in the clear.
fn share_secret(mpi: &Mpi, key: Option<&str>) -> Result<Secret, LaunchError> {
    let recipient = Recipient::default();
    let answer = ask_first(mpi, recipient.public_key(), |keys| {
        let secret = first_secret(key);
        let answer = |key: &String| match &secret {
            Ok(secret) => seal(key, secret.expose()).unwrap_or_default(),
            Err(LaunchError::Start(cause)) => cause.clone(),
            Err(error) => error.to_string(),
        };
        keys.iter().map(answer).collect()
    })?;
    let secret = recipient.open(&answer).ok_or(LaunchError::Start(answer))?;
    Secret::new(&secret).map_err(LaunchError::start)
}

/// Serves the driver at this address, which may be late by `timeout`, until it ends the job. After
/// any failure the process exits. A driver that has started it gives its public `key`.
pub fn serve(driver: &str, timeout: Duration, key: Option<&str>) -> Result<(), LaunchError> {
    let driver = world::rendezvous_address(driver, None)?;
    // Servers that the driver has started share their secret through MPI, whatever starts them.
    let mpi = (key.is_some() || world::mpi::is_needed()).then(world::mpi::join).transpose()?;
    let (secret, place) = match &mpi {
        Some(mpi) => (share_secret(mpi, key)?, mpi.place()),
        None => (first_secret(None)?, world::place()?.unwrap_or((0, 1))),
    };
    let member = Member::join(&driver, &secret, place, timeout, Duration::MAX)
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
        let setup: Setup = Message::receive(&mut channel).map_err(|error| own(&error))?;
        let link = hetr_comm::link(&member, mpi.as_ref(), setup.trusts_network)?;
        let mut child = Child::open(setup, link).map_err(|cause| own(&cause))?;
        let mut outcome: Outcome = Ok(Ok(Default::default()));
        loop {
            // The coordinator hears first, so that the driver does not name a server that only
            // waited.
            let failure = outcome.as_ref().err().map(|fault| fault.report(&member));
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
    mpi.iter().for_each(Mpi::leave);
    Ok(())
}
