//! The arguments and variables that start servers under Open MPI and under MPICH.

use std::env;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;

use tempfile::NamedTempFile;

use super::Cluster;
use super::mpirun::is_withheld;
use crate::launch::{REMOTE_SHELL, SSH_OPTIONS};
use crate::rank_mapping::without_user;
use crate::world::environment::forwarded;

/// A setting of Open MPI: its variables in versions 4 and 5, and its value.
type Setting<'a> = ([&'a str; 2], &'a str);

/// For every job.
const SETTINGS: [Setting<'_>; 3] = [
    // A rank that waits lets the others compute.
    (["OMPI_MCA_mpi_yield_when_idle"; 2], "1"),
    // After a failure there is nothing for the other ranks to save.
    (["OMPI_MCA_odls_base_sigkill_timeout", "PRTE_MCA_odls_base_sigkill_timeout"], "0"),
    // PMIx would keep its tables in files.
    (["PMIX_MCA_gds"; 2], "hash"),
];
/// For one host: no ssh client, and only loopback, which starts four times as fast. Tensors travel
/// by hetr's own shared memory, and Open MPI's would leave files if the job were killed.
const LOCAL_SETTINGS: [Setting<'_>; 6] = [
    (["OMPI_MCA_plm", ""], "isolated"),
    // Version 5 must find a remote shell that it will not use, and refuses loopback alone.
    (["", "PRTE_MCA_plm_ssh_agent"], "/bin/sh"),
    (["OMPI_MCA_oob_tcp_if_include", ""], "lo"),
    (["OMPI_MCA_pml"; 2], "ob1"),
    (["OMPI_MCA_btl"; 2], "tcp,self"),
    (["OMPI_MCA_btl_tcp_if_include"; 2], "lo"),
];
const DAEMON_INTERFACE: [&str; 2] = ["OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"];

/// Sets a variable unless the user has.
fn suggest(command: &mut Command, name: &str, value: impl AsRef<OsStr>) {
    if env::var_os(name).is_none() {
        command.env(name, value);
    }
}

/// What to start, with each host once and its number of servers.
pub(super) struct Request<'a> {
    pub cluster: &'a Cluster,
    pub hosts: Vec<(&'a str, usize)>,
    pub is_local: bool,
    pub server: PathBuf,
    pub driver: String,
    /// The driver's public key, if the secret cannot go in a variable.
    pub key: Option<String>,
}

impl Request<'_> {
    fn add_server(&self, command: &mut Command, count: usize) {
        command.args(["-n", &count.to_string()]).arg(&self.server);
        command.args(["server", "--wait", "0", "--driver", &self.driver]);
        command.args(self.key.iter().flat_map(|key| ["--key", key]));
    }

    fn size(&self) -> usize {
        self.hosts.iter().map(|(_, count)| count).sum()
    }

    /// Returns the hostfile that the command needs, if any.
    pub fn for_open_mpi(
        &self,
        command: &mut Command,
        is_5: bool,
    ) -> io::Result<Option<NamedTempFile>> {
        let (shell, options) = (env::var(REMOTE_SHELL), SSH_OPTIONS.join(" "));
        let mut settings = SETTINGS.to_vec();
        if self.is_local {
            settings.extend(LOCAL_SETTINGS);
        } else {
            settings.push(match &shell {
                Ok(shell) => (["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"], shell),
                Err(_) => (["OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"], &options),
            });
            // Otherwise hosts would log in to each other.
            settings
                .push((["OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"], "1"));
            if let Some(name) = &self.cluster.interface {
                settings.extend([
                    (DAEMON_INTERFACE, &**name),
                    (["OMPI_MCA_btl_tcp_if_include"; 2], name),
                ]);
            }
        }
        for (names, value) in settings {
            let name = Some(names[usize::from(is_5)]).filter(|name| !name.is_empty());
            name.into_iter().for_each(|name| suggest(command, name, value));
        }
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        command.args(&self.cluster.arguments);
        if self.is_local {
            self.add_server(command, self.size());
            return Ok(None);
        }
        // `-x` names a variable, not its value.
        let add_section = |command: &mut Command, count| {
            let names = forwarded().map(|(name, _)| name).filter(|name| !is_withheld(name));
            for name in names {
                command.arg("-x").arg(name);
            }
            self.add_server(command, count);
        };
        // It takes the names of users only from a file, whose hosts it fills in order, this one
        // first.
        if self.hosts.iter().any(|&(host, _)| host != without_user(host)) {
            let mut file = NamedTempFile::with_prefix("hetr-hosts-")?;
            self.hosts
                .iter()
                .try_for_each(|(host, count)| writeln!(file, "{host} slots={count}"))?;
            add_section(command.arg("--hostfile").arg(file.path()), self.size());
            return Ok(Some(file));
        }
        // One section a host fixes which ranks run where, even if a host has two names.
        for (at, &(host, count)) in self.hosts.iter().enumerate() {
            command.args((at > 0).then_some(":"));
            add_section(command.args(["--host", &format!("{host}:{count}")]), count);
        }
        Ok(None)
    }

    /// It hands on the whole environment by itself.
    pub fn for_mpich(&self, command: &mut Command) {
        if self.is_local {
            command.args(["-launcher", "fork", "-localhost", "127.0.0.1"]);
            suggest(command, "UCX_TLS", "self,sm");
        } else {
            let hosts: Vec<_> =
                self.hosts.iter().map(|(host, count)| format!("{host}:{count}")).collect();
            let (address, _) = self.driver.rsplit_once(':').unwrap_or_default();
            command.args(["-hosts", &hosts.join(","), "-localhost", address]);
            if let Some(shell) = env::var_os(REMOTE_SHELL) {
                command.args(["-launcher", "rsh", "-launcher-exec"]).arg(shell);
            }
            if let Some(interface) = &self.cluster.interface {
                ["UCX_NET_DEVICES", "FI_TCP_IFACE"]
                    .iter()
                    .for_each(|name| suggest(command, name, interface));
            }
        }
        self.add_server(command.args(&self.cluster.arguments), self.size());
    }
}
