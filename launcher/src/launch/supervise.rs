//! What `hetr agent` does: runs one program in a process group of its own, and signals that group
//! as the launcher says.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use hetr_comm::frame::read_frame;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::agent::{Control, Program, SIGNALLED};
use crate::signal::Catcher;

const MAX_FRAME: u64 = 16 << 20;
/// How long Slurm or systemd may take to signal all processes of a job on one host.
const BROADCAST: Duration = Duration::from_millis(100);
/// How long the program's last processes get to end once they are killed.
const GRACE: Duration = Duration::from_secs(2);

/// Runs the program that standard input names, and ends as that does.
pub fn agent() -> Result<u8, String> {
    let Program { folder, command, variables } =
        read_frame(io::stdin(), MAX_FRAME).map_err(|error| {
            format!("only `hetr launch` of the same version starts an agent: {error}")
        })?;
    let (program, arguments) = command.split_first().ok_or("there is no program to run")?;
    let folder = PathBuf::from(folder);
    env::set_current_dir(&folder)
        .map_err(|error| format!("cannot enter {}: {error}", folder.display()))?;
    // It is for the launcher to end the job.
    Catcher::for_supervisor();

    let mut command = Command::new(program);
    command.args(arguments).envs(variables).stdin(Stdio::null()).process_group(0);
    hetr_system::adopt(&mut command);
    let child = command.spawn().map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let (group, is_stopping) = (Pid::from_child(&child), Arc::new(AtomicBool::new(false)));
    let told_to_stop = is_stopping.clone();
    thread::spawn(move || follow_launcher(group, &told_to_stop));

    let mut code = None;
    // A script that a signal ends leaves the program that it ran, which may be saving its work.
    while code.is_none() || is_stopping.load(Ordering::SeqCst) {
        match wait(WaitOptions::empty()) {
            Ok(Some((ended, status))) if ended == group => {
                code = status.exit_status().or(status.terminating_signal().map(|n| SIGNALLED + n));
                if [SIGINT, SIGTERM].map(|signal| Some(SIGNALLED + signal)).contains(&code) {
                    // The signal may be on its way to the launcher too.
                    thread::sleep(2 * BROADCAST);
                }
            }
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(_) => break,
        }
    }
    let _ = kill_process_group(group, Signal::KILL);
    Ok(code.unwrap_or(1) as u8)
}

/// Carries out what the launcher says, and kills the program when the launcher has gone.
fn follow_launcher(group: Pid, is_stopping: &AtomicBool) {
    let send = |signal| _ = kill_process_group(group, signal);
    while let Ok(control) = read_frame(io::stdin(), MAX_FRAME) {
        match control {
            Control::Interrupt(signal) => {
                is_stopping.store(true, Ordering::SeqCst);
                send(if signal == SIGINT { Signal::INT } else { Signal::TERM });
                send(Signal::CONT);
            }
            Control::Suspend => send(Signal::STOP),
            Control::Continue => send(Signal::CONT),
        }
    }
    is_stopping.store(false, Ordering::SeqCst);
    send(Signal::KILL);
    // The main thread may be waiting for a process that has left the group.
    thread::sleep(GRACE);
    process::exit(1)
}
