//! `hetr node`.

use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use bytesize::ByteSize;
use hetr_comm::channel::Secret;
use hetr_launcher::nodes::{self, KEY, Settings, Survey};
use hetr_launcher::signal::{self, Catcher};
use hetr_launcher::world::listen_at;
use hetr_runtime::internal::trusts_network;
use serde_json::json;

use super::{Format, remark};
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Node {
    /// Where to listen, such as 0.0.0.0:7000 or [::]:7000. The address is printed, so port 0 may
    /// choose a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    listen: String,
    /// The most that all jobs together may hold outside GPUs [default: 90% of what is free]
    #[arg(long, value_name = "8GiB", value_parser = memory)]
    memory: Option<ByteSize>,
    /// The threads that a job's CPU devices share [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The most disk space for the weights that it has been sent; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    cache_size: ByteSize,
    /// Do not encrypt where the other end says so too
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true, default_missing_value = "true")]
    trusted_network: Option<bool>,
}

pub fn address(text: &str) -> Result<String, &'static str> {
    match text.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.trim().into())
        }
        _ => Err("write HOST:PORT, such as 0.0.0.0:7000 for all of this machine's addresses"),
    }
}

fn memory(text: &str) -> Result<ByteSize, &'static str> {
    let size = text.trim().parse().ok().filter(|&size| size >= ByteSize::mib(1));
    size.ok_or("write at least 1MiB, with its unit")
}

/// What a node offers, in a few words.
pub fn describe(Survey { threads, memory, gpus, .. }: &Survey) -> String {
    let count = |count: usize, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    format!(
        "{}, {} free, {}",
        count(*threads, "thread"),
        ByteSize(*memory),
        count(gpus.iter().filter(|gpu| gpu.is_offered).count(), "GPU")
    )
}

impl Node {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let given =
            Secret::from_variable(KEY).map_err(|error| Error::Setting(error.to_string()))?;
        let (key, socket) =
            (given.clone().unwrap_or_else(Secret::random), listen_at(&self.listen, None)?);
        let memory =
            self.memory.map_or(hetr_system::memory::available() / 10 * 9, |size| size.as_u64());
        nodes::limit_memory(memory);
        let folder = hetr_backends::cache_folder().map(|caches| caches.join("weights"));
        let settings = Settings {
            key: key.clone(),
            threads: self.threads.map(usize::from),
            cache: folder.zip(Some(self.cache_size.as_u64()).filter(|&bytes| bytes > 0)),
            trusts_network: trusts_network(self.trusted_network)?,
            remark,
        };
        // The first process of a container gets no signal that it does not catch.
        let (node, catcher) = (nodes::Node::start(socket, settings)?, Catcher::start());
        if given.is_none() {
            remark("made a key; paste this line wherever you use the node or start another:");
            format.text(format!("export {KEY}={}", key.expose()))?;
        }
        remark(format!("listening at {} with {}", node.address(), describe(&node.survey())));
        let made = given.is_none().then(|| key.expose());
        format.json(json!({ "listen": node.address(), "key": made }))?;
        loop {
            match catcher.received() {
                Some(received) => std::process::exit(signal::exit_status(received).into()),
                None => thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}
