//! The strategies that could be tried, each with a guess of its time and memory from a few totals of
//! the model. The guess only decides which are worth compiling and simulating.

use std::cmp::Reverse;
use std::rc::Rc;

use hetr_graph::{Device, Shard};
use indexmap::IndexSet;

use super::machine::Group;
use super::{Link, Machine, Speed};
use crate::{Division, Split};

/// Speeds that differ by less get equal shares.
const ALIKE: f64 = 1.15;
/// Stages that take turns are filled in the order of their speeds if those differ by more.
const UNLIKE: f64 = 1.5;
/// The share of the fastest among unequal devices.
const FINEST: f64 = 24.0;
/// The part of a budget that shares are made to fill, since cuts are coarse.
const HEADROOM: f64 = 0.7;
/// The part of the activations that recomputing keeps, and that a tensor split leaves whole.
const KEPT_BY_RECOMPUTING: f64 = 0.35;
const WHOLE_UNDER_TENSOR: f64 = 0.3;

/// The totals of a call on one device. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub rows: usize,
    pub is_training: bool,
    pub flops: f64,
    /// What the kernels read and write.
    pub traffic: f64,
    pub kernels: f64,
    pub weights: f64,
    /// The other variables.
    pub state: f64,
    pub activations: f64,
    pub inputs: f64,
    pub results: f64,
    /// What a tensor split all-reduces, and in how many parts. Each is about what crosses a cut.
    pub reduced: f64,
    pub reductions: f64,
}

impl Totals {
    /// How fast a device would do it all, as a rate of arithmetic. One that decodes mostly waits for
    /// its weights, so then its bandwidth decides.
    fn pace(&self, speed: &Speed) -> f64 {
        let bytes_per_flop =
            if self.is_training { 0.0 } else { self.weights / self.flops.max(1.0) };
        1.0 / (1.0 / speed.flops + bytes_per_flop / speed.bandwidth)
    }
}

/// A strategy, and the guess.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Shared among the thousands that differ only in the fields below.
    pub devices: Rc<[Device]>,
    shares: Option<Rc<[u32]>>,
    shard: Option<Shard>,
    recompute: bool,
    offload: Option<Device>,
    /// The stages, data-parallel devices and tensor-parallel devices.
    pub sizes: [usize; 3],
    pub micro_batches: usize,
    pub time: f64,
    /// The memory of the fullest device, as a part of its budget.
    pub fullness: f64,
}

impl Candidate {
    pub fn has_mesh_of(&self, other: &Self) -> bool {
        (self.sizes, &self.devices, &self.shares) == (other.sizes, &other.devices, &other.shares)
    }

    pub fn division(&self) -> Division {
        Division {
            devices: self.devices.to_vec(),
            split: Split::of(self.sizes, self.shard),
            shares: self.shares.as_deref().map(Vec::from),
            micro_batches: Some(self.micro_batches).filter(|&count| count > 1 || self.sizes[0] > 1),
            recompute: self.recompute,
            offload: self.offload.clone(),
        }
    }
}

/// The bytes that a device may use.
pub type Budget<'a> = &'a dyn Fn(&Device) -> u64;

/// The sets of devices that are worth a thought, each in the order of their hosts.
fn subsets(
    totals: &Totals,
    machine: &Machine,
    devices: &[Device],
    budget: Budget<'_>,
) -> IndexSet<Vec<Device>> {
    let speed = |device: &Device| machine.speeds[device];
    let (mut fastest, pace) = (devices.to_vec(), |device: &Device| totals.pace(&speed(device)));
    fastest.sort_by_key(|device| Reverse(pace(device).log(ALIKE).round() as i32));
    let is_alike = |a: &Device, b: &Device| (pace(a) / pace(b)).log(ALIKE).abs() < 1.0;
    let mut counts: Vec<_> = (1..devices.len())
        .filter(|&at| at <= 8 || !is_alike(&fastest[at - 1], &fastest[at]))
        .collect();
    counts.push(devices.len());
    counts.extend(
        counts
            .clone()
            .into_iter()
            .flat_map(|count| (1..11).map(move |halved| count >> halved))
            .filter(|&size| size > 8),
    );
    let in_order = |set: &[Device]| {
        let mut set = set.to_vec();
        set.sort_by_key(|device| (speed(device).host, machine.speeds.get_index_of(device)));
        set
    };
    let mut subsets: IndexSet<_> =
        counts.into_iter().map(|count| in_order(&fastest[..count])).collect();
    // The fastest may lack room, or be far away.
    let link = |device: &Device| {
        let host = speed(device).host;
        let caller = machine.caller.as_ref().filter(|_| !machine.are_ranks);
        let both_ways = caller.map(|caller| caller.feeds[host].and(caller.fetches[host]));
        let network = both_ways.unwrap_or(machine.hosts[host].network);
        (network.bandwidth.log2().round() as u64, (1.0 / network.latency).log(4.0).round() as u64)
    };
    let (mut roomiest, mut nearest) = (fastest.clone(), fastest.clone());
    roomiest.sort_by_key(|device| Reverse(budget(device)));
    nearest.sort_by_key(|device| Reverse(link(device)));
    for count in 1..devices.len() {
        let (last, next) = (count - 1, count);
        if count <= 8 || budget(&roomiest[last]) > budget(&roomiest[next]) {
            subsets.insert(in_order(&roomiest[..count]));
        }
        if count <= 8 || link(&nearest[last]) > link(&nearest[next]) {
            subsets.insert(in_order(&nearest[..count]));
        }
    }
    if machine.pools_cores {
        let mut hosts = IndexSet::new();
        fastest.retain(|device| device.is_accelerator() || hosts.insert(speed(device).host));
        subsets.extend((1..=fastest.len()).map(|count| in_order(&fastest[..count])));
    }
    subsets
}

/// Every strategy on some of the devices of `given` that keeps what else it says.
pub fn candidates(
    totals: &Totals,
    machine: &Machine,
    given: &Division,
    budget: Budget<'_>,
) -> Vec<Candidate> {
    let mut all = Vec::new();
    for devices in subsets(totals, machine, &given.devices, budget) {
        let (count, is_spare) = (devices.len(), |device: &&Device| {
            !device.is_accelerator() && !devices.contains(device)
        });
        let are_accelerators = devices.iter().all(|device| device.is_accelerator());
        let spare = given
            .devices
            .iter()
            .find(is_spare)
            .filter(|_| are_accelerators && totals.is_training && given.offload.is_none());
        let divisors = |whole: usize| (1..=whole).filter(move |part| whole.is_multiple_of(*part));
        let machine = machine.using(&devices);
        let meshes = divisors(count).flat_map(|stages| {
            divisors(count / stages).map(move |data| [stages, data, count / stages / data])
        });
        let shapes = meshes.flat_map(|sizes| {
            let gradients = totals.weights * f64::from(totals.is_training);
            let need = totals.weights + gradients + totals.state + totals.activations;
            let shape = |need, takes_turns| {
                Shape::new(sizes, &devices, totals, &machine, budget, need, takes_turns)
            };
            let mut shapes = vec![shape(need, false), shape(0.0, false)];
            if sizes[0] > 1 && !totals.is_training {
                shapes.insert(0, shape(need, true));
            }
            // Of those with the same shares, the last stays.
            shapes.reverse();
            shapes.dedup_by(|a, b| a.shares == b.shares);
            shapes.into_iter().rev()
        });
        let shared = Rc::<[_]>::from(&devices[..]);
        for shape in shapes {
            let ([_, data, _], shares) = (shape.sizes, shape.shares.as_deref().map(Rc::from));
            let shards: &[_] = match (data, totals.is_training) {
                (1, _) => &[None],
                (_, false) => &[None, Some(Shard::Parameters)],
                (_, true) => {
                    &[None, Some(Shard::State), Some(Shard::Gradients), Some(Shard::Parameters)]
                }
            };
            let micro_batches = (0..8)
                .map(|power| 1 << power)
                .filter(|micro_batches| *micro_batches == 1 || micro_batches * data <= totals.rows);
            let micro_batches = given
                .micro_batches
                .map_or(micro_batches.collect(), |micro_batches| vec![micro_batches]);
            for (&shard, &micro_batches) in shards.iter().flat_map(|shard| {
                micro_batches.iter().map(move |micro_batches| (shard, micro_batches))
            }) {
                for recompute in [false, true].into_iter().filter(|&recomputes| {
                    recomputes == given.recompute || recomputes && totals.is_training
                }) {
                    for offload in [given.offload.as_ref()].into_iter().chain(spare.map(Some)) {
                        let (time, memory) = shape.guess(
                            totals,
                            shard,
                            micro_batches as f64,
                            recompute,
                            offload.is_some(),
                        );
                        let fullness = memory / shape.room;
                        all.push(Candidate {
                            devices: shared.clone(),
                            shares: shares.clone(),
                            shard,
                            recompute,
                            offload: offload.cloned(),
                            sizes: shape.sizes,
                            micro_batches,
                            time,
                            fullness,
                        });
                    }
                }
            }
        }
    }
    all
}

/// Devices as a mesh.
struct Shape {
    sizes: [usize; 3],
    /// Along the first axis that has several devices.
    shares: Option<Vec<u32>>,
    /// Of the mesh as a whole, in which a slice goes at the pace of its slowest device.
    flops: f64,
    bandwidth: f64,
    /// That with which it reads its weights.
    weights_bandwidth: f64,
    /// The time of the average stage over that of the slowest.
    evenness: f64,
    overhead: f64,
    /// The first device's group along each axis; for stages, with the next one.
    groups: [Group; 3],
    is_spread: bool,
    /// The time of a byte to and from the average device.
    with_caller: [f64; 2],
    /// The most that the average device can hold before one is over its budget.
    room: f64,
}

/// Parts in proportion to `speeds` that add up to one, but within their `limits`, or as near as can
/// be.
fn parts(speeds: &[f64], limits: &[f64]) -> Vec<f64> {
    let allowed =
        Vec::from_iter(limits.iter().map(|limit| limit / limits.iter().sum::<f64>().min(1.0)));
    let mut by_limit = Vec::from_iter(0..speeds.len());
    by_limit.sort_by(|&a, &b| (allowed[a] / speeds[a]).total_cmp(&(allowed[b] / speeds[b])));
    let (mut parts, mut left, mut speed) =
        (vec![0.0; speeds.len()], 1.0, speeds.iter().sum::<f64>());
    for at in by_limit {
        parts[at] = (left * speeds[at] / speed.max(speeds[at])).min(allowed[at]);
        (left, speed) = (left - parts[at], speed - speeds[at]);
    }
    parts
}

impl Shape {
    /// Its shares follow the speeds, as far as a model that will `need` these bytes allows. If
    /// it `takes_turns`, as a pipeline that decodes does, the fastest gets all that it has room for.
    fn new(
        sizes: [usize; 3],
        devices: &[Device],
        totals: &Totals,
        machine: &Machine,
        budget: Budget<'_>,
        need: f64,
        takes_turns: bool,
    ) -> Self {
        let slices = sizes.into_iter().find(|&size| size > 1).unwrap_or(1);
        let least_of = |rate: &dyn Fn(&Device) -> f64| -> Vec<f64> {
            let of = |slice: &[Device]| {
                slice.iter().map(rate).fold(f64::MAX, f64::min) * slice.len() as f64
            };
            devices.chunks(devices.len() / slices).map(of).collect()
        };
        let (flops, rooms) = (
            least_of(&|device| machine.speeds[device].flops),
            least_of(&|device| budget(device) as f64),
        );
        // Replicas hold all weights, whatever their shares.
        let divides_weights = sizes[0] > 1 || sizes[1] == 1;
        let limit = |room: &f64| if divides_weights { room * HEADROOM / need } else { 1.0 };
        let bandwidths = least_of(&|device| machine.speeds[device].bandwidth);
        let paces = if divides_weights {
            least_of(&|device| totals.pace(&machine.speeds[device]))
        } else {
            flops.clone()
        };
        let fastest = paces.iter().copied().fold(0.0, f64::max);
        let claim = |&pace: &f64| {
            if takes_turns && pace * UNLIKE < fastest {
                pace * (pace / fastest).powi(8)
            } else {
                pace
            }
        };
        let parts = parts(
            &Vec::from_iter(paces.iter().map(claim)),
            &Vec::from_iter(rooms.iter().map(limit)),
        );
        let most_within = |amounts: &[f64], part: &dyn Fn(usize) -> f64| {
            (0..slices).map(|at| amounts[at] / part(at)).fold(f64::MAX, f64::min)
        };
        let held = |at: usize| if divides_weights { parts[at] } else { 1.0 / slices as f64 };
        let (least, most) = parts
            .iter()
            .fold((f64::MAX, 0.0f64), |(least, most), &part| (least.min(part), most.max(part)));
        let mut shares: Vec<_> =
            parts.iter().map(|part| (FINEST * part / most).round().max(1.0) as u32).collect();
        let divisor =
            shares.iter().fold(0, |all, &share| hetr_graph::op::gcd(all, share as usize)) as u32;
        shares.iter_mut().for_each(|share| *share /= divisor);
        let network = machine.network_shares();
        let group = |stride, size| {
            Group::of(devices.iter().step_by(stride).take(size), &devices[0], machine, &network)
        };
        let with_caller = machine.caller.as_ref().map_or([0.0; 2], |caller| {
            let time = |links: &[Link], device: &Device| {
                1.0 / links[machine.speeds[device].host].bandwidth
            };
            [&caller.feeds, &caller.fetches].map(|links| {
                devices.iter().map(|device| time(links, device)).sum::<f64>() / devices.len() as f64
            })
        });
        let [stages, data, tensor] = sizes;
        Self {
            sizes,
            shares: (most / least > ALIKE).then_some(shares),
            flops: most_within(&flops, &|at| parts[at]),
            bandwidth: bandwidths.iter().sum(),
            weights_bandwidth: most_within(&bandwidths, &held),
            evenness: match stages {
                1 => 1.0,
                _ => {
                    (0..slices).map(|at| parts[at] / paces[at]).sum::<f64>()
                        * most_within(&paces, &|at| parts[at])
                        / slices as f64
                }
            },
            room: most_within(&rooms, &held) / devices.len() as f64,
            overhead: machine.speeds[&devices[0]].overhead,
            groups: [group(data * tensor, stages.min(2)), group(tensor, data), group(1, tensor)],
            is_spread: machine.is_spread(),
            with_caller,
        }
    }

    /// The time, and the bytes on the fullest device.
    fn guess(
        &self,
        totals: &Totals,
        shard: Option<Shard>,
        micro_batches: f64,
        recompute: bool,
        offload: bool,
    ) -> (f64, f64) {
        let ([stages, data, tensor], [across, replicas, within]) =
            (self.sizes.map(|size| size as f64), self.groups);
        let divided = |level| if shard >= Some(level) { data } else { 1.0 };
        let (passes, again) = (if totals.is_training { 3.0 } else { 1.0 }, f64::from(recompute));
        let rows = totals.rows.max(1) as f64;
        let unevenness = if self.shares.is_some() && data <= rows {
            1.0
        } else {
            (rows / data).ceil() * data / rows
        };
        let whole = 1.0 + WHOLE_UNDER_TENSOR * (tensor - 1.0);

        // Weights are read by each replica in each micro-batch, and updated with their state once.
        let updates = 2.0 * (totals.weights + totals.state) * f64::from(totals.is_training);
        let flowing = (totals.traffic - passes * totals.weights - updates).max(0.0);
        let work = (totals.flops / self.flops + flowing * whole / self.bandwidth) * unevenness
            + passes * totals.weights * data * micro_batches / self.weights_bandwidth
            + totals.kernels * micro_batches / stages * self.overhead;
        let (each, count) = (
            totals.reduced / totals.reductions.max(1.0) / data / micro_batches,
            totals.reductions * micro_batches / stages,
        );
        let talk = 2.0 * within.collective(each) * count
            + across.direct(2.0 * each) * micro_batches * (passes + 1.0) / 2.0;
        let pass =
            (work + talk) * (1.0 + again / 3.0) * (micro_batches + stages * self.evenness - 1.0)
                / micro_batches;

        let own = totals.weights / stages / tensor;
        let collectives = match (shard, totals.is_training) {
            (None, false) => 0.0,
            (_, false) => micro_batches,
            (None | Some(Shard::State), true) => 2.0,
            (Some(Shard::Gradients), true) => micro_batches + 1.0,
            (_, true) => 3.0 * micro_batches,
        };
        let syncing = collectives * replicas.collective(own);
        let hidden = if self.is_spread { syncing.min(pass * 0.6 / micro_batches) } else { 0.0 };
        let updating = updates * data / divided(Shard::State) / self.bandwidth
            * if offload { 100.0 } else { 1.0 };

        // Micro-batches add theirs to a sum of all.
        let gradients = own * f64::from(totals.is_training) / divided(Shard::Gradients)
            * if micro_batches > 1.0 { 1.25 } else { 1.0 };
        let state = totals.state / stages / tensor / divided(Shard::State) * f64::from(!offload);
        let held = if totals.is_training { stages.min(micro_batches) / stages } else { 1.0 };
        let activations = totals.activations * unevenness / data / micro_batches * held * whole
            / tensor
            * if recompute { KEPT_BY_RECOMPUTING } else { 1.0 };
        let outside =
            totals.inputs * tensor * self.with_caller[0] + totals.results * self.with_caller[1];
        (
            outside + pass + syncing - hidden + updating,
            own / divided(Shard::Parameters) + gradients + state + activations,
        )
    }
}
