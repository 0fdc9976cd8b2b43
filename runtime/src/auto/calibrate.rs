//! Measures devices and links by running small graphs on them, all at once, as a real step would.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hetr_comm::group::RankInfo;
use hetr_graph::{Binding, Function};
use hetr_launcher::nodes::LOCAL;
use hetr_launcher::{Method, Timings};
use hetr_passes::auto::{Caller, Host, Link, Machine, Speed};
use indexmap::{IndexMap, IndexSet};

use super::network::{LARGEST, Prober, median};
use crate::config::Config;
use crate::session::Session;
use crate::{Device, Devices, Graph, Init, Result, Tensor};

/// The bytes that `device` may use, if it is one of `devices` on a node.
fn room(method: &Method, device: &Device, devices: &[Device]) -> usize {
    let Method::Nodes(nodes) = method else { return usize::MAX };
    nodes.budget(device, devices).map_or(usize::MAX, |bytes| bytes as usize)
}

/// The side of the matrices that are multiplied, and the elements that are streamed, where the
/// side may be at most `most`.
fn sizes(most: usize, room: usize) -> (usize, usize) {
    let long = (4 * most * most).max(1 << 22);
    (most.min((room / 64).isqrt() & !15).max(16), long.min(room / 32).max(1))
}

const CPU_SIDE: usize = 768;
/// Accelerators differ ten thousandfold, so a first probe tells which side takes about this long.
const ACCELERATOR_SIDES: [usize; 2] = [512, 4096];
const MATMULS_TIME: f64 = 0.1;
const MATMULS: usize = 3;
const TINY_KERNELS: usize = 200;
/// The elements of the messages that show a link's bandwidth.
const MESSAGE: usize = 1 << 20;
/// A probe is repeated for about this long, after one call to warm up.
const PROBE_TIME: Duration = Duration::from_millis(200);
const MAX_CALLS: usize = 30;

/// The timings of each device, call by call, and each call as the caller saw it.
struct Measured(IndexMap<Device, Vec<Timings>>, Vec<f64>);

impl Measured {
    fn of(session: &mut Session, outputs: &[Tensor<'_>]) -> Result<Self> {
        let function = Function::of(outputs)?;
        let module = session.bind(&function, &Binding::new())?;
        let compiled = session.config.compile(&module, &module.hints(), &session.homes)?;
        session.register(&compiled, &function)?;
        let (compiled, mut measured) = (Arc::new(compiled), Self(IndexMap::new(), Vec::new()));
        session.run(&compiled, &function, &[])?;
        // By the devices' clocks, on which all ranks agree.
        let mut spent = Duration::ZERO;
        while measured.1.len() < 3 || spent < PROBE_TIME && measured.1.len() < MAX_CALLS {
            let since = Instant::now();
            let timings = session.profile(&compiled, &[])?;
            measured.1.push(since.elapsed().as_secs_f64());
            spent += timings.iter().map(|timing| timing.total).max().unwrap_or(PROBE_TIME);
            compiled.devices.iter().zip(timings).for_each(|(device, timing)| {
                measured.0.entry(device.clone()).or_default().push(timing)
            });
        }
        Ok(measured)
    }

    fn on_each<'g>(
        session: &mut Session,
        g: &'g Graph,
        devices: &[Device],
        build: impl Fn(&Device) -> Tensor<'g>,
    ) -> Result<Self> {
        Self::of(
            session,
            &Vec::from_iter(devices.iter().map(|device| g.on(device.clone(), || build(device)))),
        )
    }

    fn total(&self, device: &Device) -> f64 {
        median(self.0[device].iter().map(|timing| timing.total.as_secs_f64()))
    }

    /// The mean of the medians of `devices`.
    fn typical(&self, devices: &[&Device]) -> f64 {
        devices.iter().map(|device| self.total(device)).sum::<f64>() / devices.len() as f64
    }

    /// The first communication step of a pair, as the one that came last saw it.
    fn comm_step(&self, [a, b]: &[Device; 2]) -> f64 {
        let time = |timing: &Timings| {
            timing
                .comm_steps
                .first()
                .map_or(0.0, |comm_step| (comm_step.span.end - comm_step.span.start).as_secs_f64())
        };
        median(self.0[a].iter().zip(&self.0[b]).map(|(a, b)| time(a).min(time(b))))
    }
}

/// Typical figures for CPU devices of one host.
pub fn guess(devices: &[Device]) -> Machine {
    let speed = Speed { host: 0, flops: 1e11, bandwidth: 1e10, overhead: 1e-6, memory: None };
    Machine {
        speeds: devices.iter().map(|device| (device.clone(), speed)).collect(),
        hosts: vec![Host { within: Link::steady(5e-6, 1e10), network: Link::FREE }],
        caller: None,
        are_ranks: false,
        pools_cores: false,
        is_described: false,
    }
}

/// `hosts` has the host of each of `devices`.
pub fn measure(session: &mut Session, devices: &[Device], hosts: &[String]) -> Result<Machine> {
    let Config { method, options, precision, .. } = &session.config;
    let config = Config {
        method: method.clone(),
        options: *options,
        precision: *precision,
        overlap: Some(false),
        ..Config::default()
    };
    let mut probe = Session::new(config);
    // Two threads that share the cores stand for any number, each of which would need its own memory.
    let mut cpus = 0;
    let is_measured = |(device, _): &(&Device, &String)| {
        cpus += usize::from(!device.is_accelerator());
        device.is_accelerator() || cpus <= 2 || !matches!(method, Method::Threads)
    };
    let (measured, own_hosts): (Vec<_>, Vec<_>) = devices
        .iter()
        .zip(hosts)
        .filter(is_measured)
        .map(|(device, host)| (device.clone(), host.clone()))
        .unzip();
    probe.devices.extend(measured.iter().cloned());
    let mut machine = measure_on(&mut probe, &measured, &own_hosts)?;
    if measured.len() < devices.len() {
        machine.speeds = among_all(&machine.speeds, devices, options.threads);
    }
    session.inherit_servers(&mut probe);
    // Each rank has seen the calls by its own clock.
    session.on_first_rank("sharing a calibration", || Ok(machine))
}

/// The speeds of all `devices` of this host, from those of its accelerators and of two CPU devices.
fn among_all(
    measured: &IndexMap<Device, Speed>,
    devices: &[Device],
    threads: Option<usize>,
) -> IndexMap<Device, Speed> {
    let cpus = || devices.iter().filter(|device| !device.is_accelerator());
    let cores = RankInfo::here().cores as f64;
    let cores_of_each =
        |count: usize| (cores / count as f64).min(threads.map_or(cores, |threads| threads as f64));
    let (share, twin) = (cores_of_each(cpus().count()) / cores_of_each(2), cpus().next());
    let speed = |device: &Device| match twin
        .filter(|_| !device.is_accelerator())
        .map(|twin| measured[twin])
    {
        Some(speed) => {
            Speed { flops: speed.flops * share, bandwidth: speed.bandwidth * share, ..speed }
        }
        None => measured[device],
    };
    devices.iter().map(|device| (device.clone(), speed(device))).collect()
}

fn measure_on(probe: &mut Session, devices: &[Device], hosts: &[String]) -> Result<Machine> {
    let (g, method) = (Graph::new(), probe.config.method.clone());
    let least_room = devices.iter().map(|device| room(&method, device, devices)).min().unwrap_or(0);
    let variable = |what: &str, device: &Device, axes: &[_]| {
        g.variable::<f32>(&format!("calibration.{what} of {device}"), axes, Init::Zeros)
    };
    let multiply = |probe: &str, device: &Device, side: usize| {
        let [a, b, c] = ["a", "b", "c"].map(|name| g.axis(&format!("{name} of {device}"), side));
        let [x, w] = [("x", [a, b]), ("w", [b, c])]
            .map(|(name, axes)| variable(&format!("{probe} {name}"), device, &axes));
        x.assign((0..MATMULS).fold(x, |x, _| x.dot(w).rename(c, b)))
    };
    let ([least, most], mut sides) = (ACCELERATOR_SIDES, IndexMap::new());
    let accelerators = Vec::from_iter(devices.iter().filter(|own| own.is_accelerator()).cloned());
    if !accelerators.is_empty() {
        let first =
            Measured::on_each(probe, &g, &accelerators, |device| multiply("first", device, least))?;
        let times = |device| (MATMULS_TIME / first.total(device)).cbrt() as usize;
        sides.extend(
            accelerators
                .iter()
                .map(|own| (own, least << times(own).clamp(1, most / least).ilog2())),
        );
    }
    let sizes = |device: &Device| {
        sizes(*sides.get(device).unwrap_or(&CPU_SIDE), room(&method, device, devices))
    };
    let matmuls =
        Measured::on_each(probe, &g, devices, |device| multiply("own", device, sizes(device).0))?;
    let stream = Measured::on_each(probe, &g, devices, |device| {
        let long =
            variable("long", device, &[g.axis(&format!("long of {device}"), sizes(device).1)]);
        long.assign(long * 0.5 + 1.0)
    })?;
    let tiny = Measured::on_each(probe, &g, devices, |device| {
        let [a, b, c] = ["d", "e", "f"].map(|name| g.axis(name, 2));
        let (x, w) = (variable("y", device, &[a, b]), variable("v", device, &[b, c]));
        x.assign((0..TINY_KERNELS).fold(x, |x, _| x.dot(w).rename(c, b)))
    })?;

    let names: IndexSet<_> = hosts.iter().collect();
    let are_ranks = matches!(method, Method::Ranks(_));
    let memories = probe.memories(devices)?;
    let speed = |(device, host): (&Device, &String)| {
        // The CPU devices that hetr starts on one host share its cores, so they can differ by noise
        // alone.
        let is_twin = |(other, own): &(&Device, &String)| {
            let are_cpus = [device, other].iter().all(|device| !device.is_accelerator());
            *other == device || are_cpus && *own == host && !are_ranks
        };
        let twins = Vec::from_iter(devices.iter().zip(hosts).filter(is_twin).map(|(twin, _)| twin));
        let (side, long) = (sizes(device).0 as f64, sizes(device).1 as f64);
        let bandwidth = 8.0 * long / stream.typical(&twins);
        // The simulator adds a matmul's memory traffic, so that is taken out here.
        let time = matmuls.typical(&twins) / MATMULS as f64;
        let flops = 2.0 * side.powi(3) / (time - 12.0 * side.powi(2) / bandwidth).max(time / 2.0);
        let (host, overhead) =
            (names.get_index_of(host).unwrap_or(0), tiny.typical(&twins) / TINY_KERNELS as f64);
        (device.clone(), Speed { host, flops, bandwidth, overhead, memory: memories[device] })
    };
    let speeds: IndexMap<_, _> = devices.iter().zip(hosts).map(speed).collect();

    let on =
        |host| speeds.iter().filter(move |(_, speed)| speed.host == host).map(|(device, _)| device);
    let mut measured = vec![Host { within: Link::FREE, network: Link::FREE }; names.len()];
    let neighbours = (0..names.len())
        .filter_map(|host| Some([on(host).next()?, on(host).nth(1)?].map(Device::clone)));
    for ([device, _], link) in links(probe, &g, MESSAGE.min(least_room / 64), neighbours.collect())?
    {
        measured[speeds[&device].host].within = link;
    }
    let firsts: Vec<_> = (0..names.len()).flat_map(|host| on(host).next()).collect();
    let pools_cores = probe.config.options.threads.is_none() && method.frees_cores();
    let mut prober = Prober::new(probe, LARGEST.min(least_room / 8));
    if names.len() > 1 {
        measured
            .iter_mut()
            .zip(prober.networks(&firsts)?)
            .for_each(|(host, link)| host.network = link);
    }
    let caller = match method {
        Method::Threads => None,
        Method::Ranks(_) => {
            let inside = devices.iter().map(|device| tiny.total(device)).fold(0.0, f64::max);
            let latency = (median(tiny.1.iter().copied()) - inside).max(0.0) / 2.0;
            Some(Caller::in_each_rank(&measured, Link::steady(latency, speeds[0].bandwidth / 16.0)))
        }
        Method::Servers(_) | Method::Nodes(_) => {
            let own = [LOCAL, "localhost", &RankInfo::here().host].map(String::from);
            Some(prober.caller(&firsts, names.iter().position(|name| own.contains(name)))?)
        }
    };
    Ok(Machine { speeds, hosts: measured, caller, are_ranks, pools_cores, is_described: false })
}

/// Has each pair add up a short tensor, and one of so many `elements`.
fn links(
    probe: &mut Session,
    g: &Graph,
    elements: usize,
    pairs: Vec<[Device; 2]>,
) -> Result<Vec<([Device; 2], Link)>> {
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let mut sum = |len: usize| {
        let (member, element) = (g.axis("member", 2), g.axis(&format!("element of {len}"), len));
        let add = |pair: &[Device; 2]| {
            g.on(Devices::new(pair.clone()).parallel(member), || {
                let name = format!("calibration.sum {len} {}", pair[0]);
                let partials = g.variable::<f32>(&name, [member, element], Init::Zeros);
                partials.assign(partials.sum(member).broadcast([member, element]))
            })
        };
        Measured::of(probe, &Vec::from_iter(pairs.iter().map(add)))
    };
    let (short, long) = (sum(1)?, sum(elements)?);
    let link = |pair: [Device; 2]| {
        let (latency, time) = (short.comm_step(&pair), long.comm_step(&pair));
        // Each sends half of the tensor, twice.
        let time = (time - 2.0 * latency).max(time / 2.0).max(1e-9);
        (pair, Link::steady(latency, (4 * elements) as f64 / time))
    };
    Ok(pairs.into_iter().map(link).collect())
}
