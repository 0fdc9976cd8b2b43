//! Cluster files: machines in TOML, which need not be there. `docs/reference/auto.md` describes them.

use std::collections::HashSet;
use std::str::FromStr;

use hetr_graph::Device;
use serde::Deserialize;
use toml::Spanned;

use super::{Caller, Host, Link, Machine, Speed};
use crate::{PlacementError, versioned};

const VERSION: u64 = 1;
const MAX_DEVICES: usize = 1024;

/// What a file that does not say is taken to mean.
const WITHIN: Link = Link::steady(5e-6, 10e9);
const NETWORK: Link = Link::steady(100e-6, 125e6);
const CPU_OVERHEAD: f64 = 1e-6;
const GPU_OVERHEAD: f64 = 4e-6;

/// Units, and their size in the first of each kind.
const SECONDS: &[(&str, f64)] = &[("s", 1.0)];
const BYTES: &[(&str, f64)] = &[("B", 1.0)];
const RATES: &[(&str, f64)] =
    &[("B/s", 1.0), ("bit/s", 0.125), ("b/s", 0.125), ("bps", 0.125), ("bit", 0.125)];
const FLOPS: &[(&str, f64)] = &[("FLOP/s", 1.0), ("FLOPS", 1.0), ("flop/s", 1.0), ("flops", 1.0)];
const PREFIXES: [(&str, f64); 16] = [
    ("", 1.0),
    ("n", 1e-9),
    ("u", 1e-6),
    ("µ", 1e-6),
    ("μ", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", 1_073_741_824.0),
    ("Ti", 1_099_511_627_776.0),
];

type Quantity = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: Option<u64>,
    #[serde(default)]
    hosts: Vec<Hosts>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Hosts {
    name: Spanned<String>,
    count: Option<Spanned<usize>>,
    cpu: Option<Units>,
    gpu: Option<Units>,
    wgpu: Option<Units>,
    within: Option<Way>,
    network: Option<Way>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Units {
    count: Option<Spanned<usize>>,
    compute: Quantity,
    bandwidth: Quantity,
    memory: Option<Quantity>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Way {
    bandwidth: Quantity,
    latency: Option<Quantity>,
}

struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn error(&self, offset: usize, problem: String) -> PlacementError {
        PlacementError { line: versioned::Lines::of(self.0).at(offset), problem }
    }

    fn quantity(&self, text: &Quantity, units: &[(&str, f64)]) -> Result<f64, PlacementError> {
        let plain = text.get_ref().replace(char::is_whitespace, "");
        let read = |(unit, size): &(&str, f64)| {
            let rest = plain.strip_suffix(unit)?;
            // `m` is a thousandth only of a second; `mB` is a slip for `MB`.
            let mut prefixes =
                PREFIXES.iter().filter(|(_, scale)| units == SECONDS || *scale >= 1.0);
            prefixes.find_map(|(prefix, scale)| {
                Some(rest.strip_suffix(prefix)?.parse::<f64>().ok()? * scale * size)
            })
        };
        units.iter().find_map(read).filter(|value| (1e-12..1e30).contains(value)).ok_or_else(|| {
            let example = if units == SECONDS { "5 u" } else { "1.5 G" };
            self.error(
                text.span().start,
                format!(
                    "{:?} is no positive quantity such as \"{example}{}\"",
                    text.get_ref(),
                    units[0].0
                ),
            )
        })
    }

    fn count(&self, count: &Option<Spanned<usize>>) -> Result<usize, PlacementError> {
        match count {
            Some(count) if !(1..=MAX_DEVICES).contains(count.get_ref()) => {
                Err(self
                    .error(count.span().start, format!("a count must be from 1 to {MAX_DEVICES}")))
            }
            _ => Ok(count.as_ref().map_or(1, |count| *count.get_ref())),
        }
    }

    fn link(&self, way: &Option<Way>, default: Link) -> Result<Link, PlacementError> {
        let Some(Way { bandwidth, latency }) = way else { return Ok(default) };
        let latency =
            latency.as_ref().map_or(Ok(default.latency), |text| self.quantity(text, SECONDS))?;
        Ok(Link::steady(latency, self.quantity(bandwidth, RATES)?))
    }

    fn add(
        &self,
        table: &Hosts,
        machine: &mut Machine,
        names: &mut HashSet<String>,
    ) -> Result<(), PlacementError> {
        let error = |problem: String| self.error(table.name.span().start, problem);
        if table.cpu.is_none() && table.gpu.is_none() && table.wgpu.is_none() {
            return Err(error("these hosts need `cpu`, `gpu` or `wgpu`".into()));
        }
        for number in 0..self.count(&table.count)? {
            let name = table.name.get_ref().trim();
            let name = if table.count.is_some() { format!("{name}{number}") } else { name.into() };
            if !names.insert(name.to_ascii_lowercase()) {
                return Err(error(format!("there are two hosts called {name}")));
            }
            for (units, device, overhead) in [
                (&table.cpu, Device::cpu as fn(u32) -> Device, CPU_OVERHEAD),
                (&table.gpu, Device::gpu, GPU_OVERHEAD),
                (&table.wgpu, Device::wgpu, GPU_OVERHEAD),
            ] {
                let Some(Units { count, compute, bandwidth, memory }) = units else { continue };
                let speed = Speed {
                    host: machine.hosts.len(),
                    flops: self.quantity(compute, FLOPS)?,
                    bandwidth: self.quantity(bandwidth, RATES)?,
                    overhead,
                    memory: memory
                        .as_ref()
                        .map(|text| self.quantity(text, BYTES))
                        .transpose()?
                        .map(|bytes| bytes as u64),
                };
                for id in 0..self.count(count)? {
                    let device = device(id as u32).on(&name);
                    machine.speeds.insert(device.map_err(|cause| error(cause.to_string()))?, speed);
                }
            }
            if machine.speeds.len() > MAX_DEVICES {
                return Err(error(format!("a cluster may have at most {MAX_DEVICES} devices")));
            }
            machine.hosts.push(Host {
                within: self.link(&table.within, WITHIN)?,
                network: self.link(&table.network, NETWORK)?,
            });
        }
        Ok(())
    }
}

impl FromStr for Machine {
    type Err = PlacementError;

    fn from_str(text: &str) -> Result<Self, PlacementError> {
        let reader = Reader(text);
        let (speeds, hosts, mut names) = Default::default();
        let mut machine = Self {
            speeds,
            hosts,
            caller: None,
            are_ranks: false,
            pools_cores: false,
            is_described: true,
        };
        versioned::parse::<Document>(reader.0, VERSION)?
            .hosts
            .iter()
            .try_for_each(|table| reader.add(table, &mut machine, &mut names))?;
        match machine.hosts.is_empty() {
            true => Err(reader.error(0, "there is no [[hosts]] table".into())),
            false => Ok(Self { caller: Some(Caller::on_first(&machine.hosts)), ..machine }),
        }
    }
}
