//! Telling a task of `srun` from a command in a shell that Slurm has started.
//!
//! After `srun -n 4 --pty bash` the variables claim four tasks, but three of the shells had no
//! input and have ended. The variables alone cannot settle it, since whatever is started from that
//! shell inherits them, the tasks of a further `srun` and the script of an `sbatch` included. So
//! this looks at the task that `SLURM_TASK_PID` names.

use std::fs;
use std::sync::OnceLock;

use super::environment::variable;

/// What `/proc` says of a process.
struct Process {
    id: u32,
    parent: u32,
    group: u32,
    has_terminal: bool,
    command: Vec<String>,
}

impl Process {
    fn of(id: u32) -> Option<Self> {
        let read = |file| fs::read(format!("/proc/{id}/{file}")).ok();
        let [status, command] = [read("stat")?, read("cmdline")?]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        // After its name come its state, parent, group, session and terminal.
        let fields = Vec::from_iter(status.rsplit_once(')')?.1.split_whitespace());
        Some(Self {
            id,
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            has_terminal: *fields.get(4)? != "0",
            command: command.split_terminator('\0').map(String::from).collect(),
        })
    }

    /// Whether it runs `own` because someone has typed that: it gives its commands groups of their
    /// own, or has no script to run.
    fn is_interactive(&self, own: &Self) -> bool {
        let has_script = self.command.iter().skip(1).any(|word| !word.starts_with('-'));
        self.has_terminal && self.id != own.id && (self.group != own.group || !has_script)
    }
}

/// Whether this process runs alone, however many tasks Slurm's variables claim.
pub fn is_in_shell() -> bool {
    static IS_IN_SHELL: OnceLock<bool> = OnceLock::new();
    *IS_IN_SHELL.get_or_init(|| {
        variable("SLURM_PROCID").is_some_and(|rank| rank == "0")
            && judge_by_task().unwrap_or_else(|| variable("SLURM_PTY_PORT").is_some())
    })
}

/// `None` if the task cannot be seen, as from inside a container.
fn judge_by_task() -> Option<bool> {
    let task = Process::of(variable("SLURM_TASK_PID")?.parse().ok()?)?;
    let own = Process::of(std::process::id())?;
    if task.id == own.id {
        return Some(false);
    }
    // As in `slurmstepd: [41.0]`, or `slurmstepd: [41.batch]`.
    let title = Process::of(task.parent)?.command.join(" ");
    title.contains("slurmstepd").then(|| title.contains(".batch]") || task.is_interactive(&own))
}
