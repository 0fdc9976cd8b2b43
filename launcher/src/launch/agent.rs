//! Starting a program on a host such that it never outlives whoever started it.
//!
//! An agent is `hetr agent`, here or behind ssh. It reads from its standard input what to run, and
//! then which signals to send it. When that input closes, it kills the program and all that it has
//! started. Paths, arguments and the secret all travel on it, so no shell and no list of processes
//! shows them.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use hetr_comm::clock::wait_until;
use hetr_comm::frame::write_frame;
use hetr_comm::net::is_this_host;
#[cfg(unix)]
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use super::{GRACE, REMOTE_SHELL, SSH_OPTIONS};
use crate::rank_mapping::without_user;
use crate::world::environment::forwarded;

/// All that the remote shell sees. The agent itself may need the libraries.
const BOOTSTRAP: &str = concat!(
    "sh -c 'IFS= read -r hetr && IFS= read -r path && ",
    r#"LD_LIBRARY_PATH="${path:-$LD_LIBRARY_PATH}" exec "$hetr" agent'"#
);
/// A shell adds this to the number of a signal, to make an exit status.
pub const SIGNALLED: i32 = 128;
const SSH_FAILED: i32 = 255;

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub folder: OsString,
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

/// What follows the [`Program`].
#[derive(Serialize, Deserialize)]
pub enum Control {
    /// With SIGINT or SIGTERM.
    Interrupt(i32),
    Suspend,
    Continue,
}

/// A running program. Dropping it kills the program.
pub struct Agent {
    process: Child,
    is_remote: bool,
}

impl Agent {
    /// Runs `command` in this folder on `host`, where `hetr` must have the same path as here.
    pub fn spawn(
        host: &str,
        command: &[OsString],
        variables: &[(&str, String)],
    ) -> io::Result<Self> {
        let (hetr, is_remote) = (super::command()?, !is_this_host(without_user(host)));
        let mut starter = match (is_remote, env::var_os(REMOTE_SHELL)) {
            (false, _) => Command::new(&hetr),
            (true, shell) => {
                let mut ssh = Command::new(shell.clone().unwrap_or("ssh".into()));
                ssh.args(SSH_OPTIONS.iter().filter(|_| shell.is_none())).arg(host);
                ssh
            }
        };
        // Outside the terminal's group, Ctrl-C cannot end ssh, nor Ctrl-Z stop an agent.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut starter, 0);
        starter.arg(if is_remote { BOOTSTRAP } else { "agent" }).stdin(Stdio::piped());
        let started = starter.spawn();
        let failed = |error| format!("cannot run {:?}: {error}", starter.get_program());
        let process = started.map_err(failed).map_err(io::Error::other)?;
        let variables =
            forwarded().chain(variables.iter().map(|(name, value)| (name.into(), value.into())));
        let program = Program {
            folder: env::current_dir()?.into(),
            command: command.into(),
            variables: variables.collect(),
        };
        let mut input = process.stdin.as_ref().expect("stdin is piped");
        // An agent that is gone shows in its exit status.
        if is_remote {
            for line in [hetr.into(), env::var_os("LD_LIBRARY_PATH").unwrap_or_default()] {
                let _ = input.write_all(&[line.as_encoded_bytes(), b"\n"].concat());
            }
        }
        let _ = write_frame(input, &program);
        Ok(Self { process, is_remote })
    }

    pub(super) fn send(&self, control: Control) {
        // An agent that is gone shows in its exit status.
        let _ = self.process.stdin.as_ref().map(|input| write_frame(input, &control));
    }

    /// How the program has ended, if it has.
    pub fn outcome(&mut self) -> Option<Result<(), String>> {
        let status = self.process.try_wait().map_err(|error| error.to_string()).transpose()?;
        Some(status.and_then(|status| match status.code() {
            Some(0) => Ok(()),
            Some(SSH_FAILED) if self.is_remote => {
                Err("ssh could not reach its host, or lost it".into())
            }
            Some(code @ 129..=192) => Err(format!("it was killed by signal {}", code - SIGNALLED)),
            Some(code) => Err(format!("it exited with status {code}")),
            None => Err(format!("its agent ended with {status}")),
        }))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        // A local agent kills its program and ends. A remote one does so when ssh has gone.
        let limit = if self.is_remote { Duration::ZERO } else { GRACE };
        wait_until(limit, || !matches!(self.process.try_wait(), Ok(None)));
        #[cfg(unix)]
        let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
    }
}
