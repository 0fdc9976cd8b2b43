//! Finds the fastest strategy that fits.
//!
//! Compiling a strategy takes about as long as compiling the model, so the candidates are tried in
//! the order of a rough guess, until the rest are guessed to be well behind. The limits count work
//! and not time, so one machine always gives one answer.

use std::collections::BTreeSet;
use std::ops::Range;

use hetr_graph::op::gcd;
use hetr_graph::program::{Capabilities, Step, Summary};
use hetr_graph::{Device, DeviceKind, Module, Op, Phase};

use super::estimate::{Candidate, Totals, candidates};
use super::{Activity, Machine, representatives, simulate};
use crate::strategy::batch_axis;
use crate::strategy::long::{expert_axes, long_axis};
use crate::{Division, Homes, Placed, Plan, Split, device_assign, prepare};

/// The most strategies that are compiled, and the most ops that those have together.
const MAX_TRIALS: usize = 16;
const MAX_OPS: usize = 1_500_000;
/// The most devices whose memory is checked one by one, rather than by a sample.
const MAX_CHECKED: usize = 16;
/// How far a guess may be off.
const DOUBT: f64 = 1.3;
/// A plan must be this much faster to win over a simpler one.
const MARGIN: f64 = 1.02;
/// And this much if it needs the network, which is harder to predict and may fail.
const NETWORK_MARGIN: f64 = 1.1;
/// Sending the weights to other hosts must pay within this many calls.
const CALLS: f64 = 1000.0;

/// A model to place, and where.
pub struct Problem<'a> {
    /// With the user's hints, which stay.
    pub module: &'a Module,
    /// The variables that have a home already.
    pub homes: &'a Homes,
    /// It has all devices that are given or hinted.
    pub machine: &'a Machine,
    /// The devices to choose from, and the settings that the user has fixed.
    pub given: &'a Division,
    /// The budget of each device, if less than its memory.
    pub memory: Option<u64>,
    /// Whether transfers run beside kernels, if not just across hosts.
    pub overlap: Option<bool>,
    /// Whether the devices get their variables from the caller, and not from a file.
    pub sends_weights: bool,
    /// What each kind of device can do.
    pub capabilities: &'a dyn Fn(DeviceKind) -> Option<Capabilities>,
}

/// A strategy that was compiled and simulated.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The strategy.
    pub division: Division,
    /// A call, in seconds.
    pub time: f64,
    /// Sending the weights before the first call.
    pub upload: f64,
    /// Whether its devices are on several hosts.
    pub is_spread: bool,
    /// What a call is made of on the device that computes longest: compute, transfers and waiting.
    pub shares: [f64; 3],
    /// The device that is nearest to its budget or furthest over, and its peak in bytes.
    pub fullest: (Device, u64),
    /// That device's budget.
    pub budget: Option<u64>,
}

impl Trial {
    /// Whether every device stays within its budget.
    pub fn fits(&self) -> bool {
        self.budget.is_none_or(|budget| self.fullest.1 <= budget)
    }

    /// A call, with its part of the upload.
    pub fn amortized(&self) -> f64 {
        self.time + self.upload / CALLS
    }

    /// Its peak as a part of the budget.
    fn fullness(&self) -> f64 {
        self.fullest.1 as f64 / self.budget.unwrap_or(u64::MAX) as f64
    }

    /// The time, with a penalty for each thing that makes it harder to understand.
    fn cost(&self) -> f64 {
        let Division { devices, split, micro_batches, recompute, offload, .. } = &self.division;
        let extras =
            [*split != Split::data(), micro_batches.is_some(), *recompute, offload.is_some()];
        let count = extras.into_iter().filter(|&is_on| is_on).count() as f64;
        let margin = if self.is_spread { NETWORK_MARGIN } else { 1.0 };
        self.amortized() * margin * MARGIN.powf((count + (devices.len() as f64).log2()) / 2.0)
    }
}

impl Problem<'_> {
    fn budget(&self, device: &Device) -> Option<u64> {
        self.machine.budget(device, self.memory)
    }

    fn assign(&self, division: &Division, homes: &Homes) -> Result<Placed, String> {
        let mut module = self.module.clone();
        division.write_hints(&mut module, homes).map_err(|error| error.to_string())?;
        let hints = module.hints();
        Ok(device_assign(
            &prepare(&module, &hints),
            &hints,
            &division.devices[0],
            homes,
            self.capabilities,
        ))
    }

    fn compile(&self, division: &Division) -> Result<(Plan, Machine), String> {
        let assigned = self.assign(division, self.homes)?;
        let machine = self.machine.using(&Vec::from_iter(assigned.devices()));
        let target = |device: Device| {
            ((self.capabilities)(device.kind()).expect("each device has been tried"), device)
        };
        // Uneven shards may make any device the fullest.
        let all = Vec::from_iter(machine.speeds.keys().cloned().collect::<BTreeSet<_>>());
        let is_checked =
            all.len() <= MAX_CHECKED && all.iter().any(|device| self.budget(device).is_some());
        let devices = if is_checked { all } else { representatives(&assigned, &machine) };
        let targets = devices.into_iter().map(target).collect();
        let overlaps = self.overlap.unwrap_or(machine.is_spread()) && machine.speeds.len() > 1;
        Ok((Plan::new(&assigned, targets, overlaps)?, machine))
    }

    fn judge(&self, division: &Division, (plan, machine): &(Plan, Machine)) -> Trial {
        let prediction = simulate(&plan.parts, machine);
        let times = prediction.lanes.iter().map(|lane| {
            [Activity::Compute, Activity::Transfer, Activity::Waiting]
                .map(|activity| lane.time_of(activity))
        });
        let shares = times.max_by(|a, b| a[0].total_cmp(&b[0])).unwrap_or_default();
        let feeds = machine.caller.iter().filter(|_| self.sends_weights).flat_map(|caller| {
            let feed = |part: &crate::Part| caller.feeds[machine.speeds[&part.device].host];
            plan.parts
                .iter()
                .map(move |part| feed(part).time(0.0, part.cost().variable_bytes as f64))
        });
        let (upload, is_spread) = (feeds.sum(), machine.is_spread());
        let on = |part: &crate::Part| Trial {
            division: division.clone(),
            time: prediction.time,
            upload,
            is_spread,
            shares,
            fullest: (part.device.clone(), part.peak_bytes() as u64),
            budget: self.budget(&part.device),
        };
        let fullest = plan
            .parts
            .iter()
            .map(on)
            .reduce(|a, b| if b.fullness() > a.fullness() { b } else { a });
        fullest.unwrap_or_else(|| Trial {
            division: division.clone(),
            time: 0.0,
            upload,
            is_spread,
            shares,
            fullest: (division.devices[0].clone(), 0),
            budget: None,
        })
    }

    /// Of the plan for the fastest device alone.
    fn totals(&self, alone: &Plan) -> Result<Totals, String> {
        let module = &alone.placed.module;
        let is_read = |phase| {
            let readers = module.nodes.iter().filter(move |node| node.origin.phase == phase);
            readers.flat_map(|node| node.inputs.iter().copied())
        };
        // An update is no part of the backward pass, and it alone reads the optimizer's state.
        let on_gradients = module.depends_on(|node| node.origin.phase == Phase::Backward);
        let is_training = on_gradients.contains(&true);
        let mut is_weight = vec![false; module.nodes.len()];
        is_read(Phase::Forward)
            .chain(is_read(Phase::Backward))
            .for_each(|id| is_weight[id.index()] = true);
        let mut totals = Totals {
            is_training,
            rows: batch_axis(self.module).map_or(1, |dim| dim.len),
            ..Totals::default()
        };
        for (id, node) in module.iter().filter(|(_, node)| matches!(node.op, Op::Variable(_))) {
            let is_weight = is_weight[id.index()] && module.source_op(node).follows.is_none();
            *if is_weight { &mut totals.weights } else { &mut totals.state } +=
                node.ty.bytes() as f64;
        }
        for part in &alone.parts {
            for step in part.program.steps.iter().filter(|step| matches!(step, Step::Kernel(_))) {
                let Summary { flops, bytes, .. } = step.summary();
                totals.flops += flops as f64;
                totals.traffic += bytes as f64;
                totals.kernels += 1.0;
            }
            let bytes =
                |buffers: &[Range<usize>]| buffers.iter().map(Range::len).sum::<usize>() as f64;
            totals.activations += part.program.arena_bytes as f64;
            totals.inputs += bytes(&part.program.inputs);
            totals.results += bytes(&part.program.results);
        }
        // The peak has only some of the gradients.
        totals.activations = (totals.activations - totals.weights * f64::from(is_training))
            .max(totals.activations / 4.0);
        if let Some(pair) = self.given.devices.first_chunk::<2>() {
            let division = Division {
                devices: pair.into(),
                split: Split::of([1, 1, 2], None),
                ..Division::default()
            };
            let assigned = self.assign(&division, &Homes::new())?;
            let transfers = Plan::new(&assigned, Vec::new(), false)?.transfers();
            let large = transfers
                .iter()
                .map(|transfer| transfer.bytes as f64)
                .filter(|&bytes| bytes > 64.0);
            (totals.reductions, totals.reduced) = (large.clone().count() as f64, large.sum());
        }
        Ok(totals)
    }

    /// The splits of all devices that the guesses do not cover: of a long axis if there are too few
    /// examples or if `nothing_fits`, and of experts in training.
    fn special_splits(&self, totals: &Totals, nothing_fits: bool) -> Vec<Split> {
        let count = self.given.devices.len();
        let long = (count > 1 && (totals.rows < count || nothing_fits))
            .then(|| long_axis(self.module, count));
        let long = long.flatten().filter(|(dim, _)| dim.len >= count);
        let replicas =
            Some(gcd(totals.rows, count)).filter(|&replicas| replicas < count).unwrap_or(1);
        let has_experts = totals.is_training && !expert_axes(self.module).is_empty();
        let splits = long.map(|(_, is_space)| Split::long(is_space, replicas)).into_iter();
        splits.chain(has_experts.then(Split::expert)).filter(|_| count > 1).collect()
    }

    /// What an expert would write: tensor within a host, and then data, with as few stages as fit.
    fn is_usual(&self, candidate: &Candidate) -> bool {
        let Candidate { devices, sizes: [stages, _, tensor], micro_batches, .. } = candidate;
        let host = |device: &Device| self.machine.speeds[device].host;
        let near = devices.iter().filter(|device| host(device) == host(&devices[0])).count();
        devices.len() == self.given.devices.len()
            && *tensor == near
            && *stages > 1
            && *micro_batches >= 2 * stages
    }
}

/// The strategies that were tried: those that fit from the best on, and then the others from the
/// smallest on.
pub fn search(problem: &Problem<'_>) -> Result<Vec<Trial>, String> {
    let Problem { machine, given, .. } = *problem;
    let fastest = given
        .devices
        .iter()
        .rev()
        .max_by(|a, b| machine.speeds[*a].flops.total_cmp(&machine.speeds[*b].flops));
    let alone = Division {
        devices: fastest.into_iter().cloned().collect(),
        split: Split::data(),
        shares: None,
        micro_batches: given.micro_batches.filter(|&count| count > 1),
        ..given.clone()
    };
    let compiled = problem.compile(&alone)?;
    let (totals, ops) = (problem.totals(&compiled.0)?, compiled.0.placed.module.nodes.len());
    let mut trials = vec![problem.judge(&alone, &compiled)];
    drop(compiled);

    let mut left =
        candidates(&totals, machine, given, &|device| problem.budget(device).unwrap_or(u64::MAX));
    let ops = |candidate: &Candidate| ops * (1 + candidate.micro_batches) / 2;
    // Guesses are scaled so that the one for the best plan so far is right.
    let is_alone = |candidate: &Candidate| {
        *candidate.devices == alone.devices && candidate.division() == alone
    };
    let first = left.iter().find(|candidate| is_alone(candidate));
    let mut scale = first.map_or((1.0, 1.0), |first| {
        (trials[0].time / first.time, trials[0].fullness() / first.fullness)
    });
    left.retain(|candidate| !is_alone(candidate) && ops(candidate) <= MAX_OPS / 2);
    left.sort_by(|a, b| a.time.total_cmp(&b.time));
    let by_data = left.iter().find(|candidate| candidate.sizes == [1, given.devices.len(), 1]);
    let by_data = by_data.map(Candidate::division);
    let (mut spent, mut tried) = (0, Vec::<Candidate>::new());
    while trials.len() < MAX_TRIALS && spent < MAX_OPS {
        let best = trials
            .iter()
            .filter(|trial| trial.fits())
            .map(Trial::cost)
            .fold(f64::INFINITY, f64::min);
        let fullness = |candidate: &Candidate| {
            // One that was tried on the same mesh knows better.
            let twin =
                tried.iter().zip(&trials[1..]).rfind(|(twin, _)| twin.has_mesh_of(candidate));
            candidate.fullness
                * twin.map_or(scale.1 / DOUBT.sqrt(), |(twin, trial)| {
                    trial.fullness() / twin.fullness
                })
        };
        let is_plain = |candidate: &Candidate| {
            candidate.devices.len() == given.devices.len()
                && candidate.sizes.contains(&given.devices.len())
        };
        let is_new = |candidate: &Candidate| tried.iter().all(|twin| !twin.has_mesh_of(candidate));
        // Each mesh gets its turn before any gets a third, and the plain ones even if they look bad.
        let is_promising = |candidate: &Candidate| {
            let doubt = match tried.iter().filter(|twin| twin.has_mesh_of(candidate)).count() {
                0 if is_plain(candidate) && given.devices.len() <= 4 => f64::MAX,
                0 => DOUBT,
                1 | 2 => DOUBT.sqrt(),
                _ => 1.0 / MARGIN,
            };
            candidate.time * scale.0 / doubt < best && fullness(candidate) <= 1.0
        };
        let usual = || {
            left.iter().position(|candidate| {
                tried.len() == 1 && problem.is_usual(candidate) && fullness(candidate) <= 1.0
            })
        };
        let fresh = || {
            left.iter().position(|candidate| {
                tried.len() % 2 == 1 && is_new(candidate) && is_promising(candidate)
            })
        };
        let smallest = || {
            (0..left.len())
                // Micro-batches look smaller than they often are, so every other try has none.
                .filter(|&at| {
                    best.is_infinite()
                        && (tried.len() % 2 == 0
                            || left[at].micro_batches == given.micro_batches.unwrap_or(1))
                })
                .min_by(|&a, &b| fullness(&left[a]).total_cmp(&fullness(&left[b])))
        };
        let Some(next) =
            usual().or_else(fresh).or_else(|| left.iter().position(is_promising)).or_else(smallest)
        else {
            break;
        };

        let candidate = left.remove(next);
        spent += ops(&candidate);
        let division = candidate.division();
        let trial = problem.judge(&division, &problem.compile(&division)?);
        if trial.fits() && trial.cost() < best {
            scale.0 = trial.time / candidate.time;
        }
        trials.push(trial);
        tried.push(candidate);
    }

    // Where the tensor axis serves some layers well, it may serve the others better with the batch.
    let with_tensor = tried.iter().zip(&trials[1..]).filter(|(candidate, _)| {
        candidate.sizes[2] > 1
            && totals.is_training
            && totals.rows >= candidate.sizes[1] * candidate.sizes[2]
    });
    if let Some((_, best)) =
        with_tensor.min_by(|a, b| a.1.time.total_cmp(&b.1.time)).filter(|_| spent < MAX_OPS)
    {
        let division = Division { split: best.division.split.hybrid(), ..best.division.clone() };
        trials.push(problem.judge(&division, &problem.compile(&division)?));
    }
    for split in problem.special_splits(&totals, !trials.iter().any(Trial::fits)) {
        let Some(Division { devices, shares, .. }) = by_data.clone() else { break };
        let shares = shares.filter(|_| split.is_plain());
        let mut division = Division { devices, split, shares, ..given.clone() };
        trials.push(problem.judge(&division, &problem.compile(&division)?));
        if !trials[trials.len() - 1].fits() && totals.is_training && !division.recompute {
            division.recompute = true;
            trials.push(problem.judge(&division, &problem.compile(&division)?));
        }
    }
    let key =
        |trial: &Trial| (!trial.fits(), if trial.fits() { trial.cost() } else { trial.fullness() });
    trials.sort_by(|a, b| key(a).partial_cmp(&key(b)).expect("times and sizes are numbers"));
    Ok(trials)
}
