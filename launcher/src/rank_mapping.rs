//! Which process is which device, and how many cores it gets.

use hetr_comm::group::RankInfo;
use hetr_comm::net::is_this_host;
use hetr_graph::{Device, apportion};

use crate::Options;
use crate::child::Setup;

/// Whether two names mean one host, with or without a user and a domain.
pub fn is_same_host(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|name| without_user(name).to_ascii_lowercase());
    let is_short_for = |short: &str, long: &str| {
        long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'))
    };
    a == b || is_short_for(&a, &b) || is_short_for(&b, &a)
}

pub fn without_user(host: &str) -> &str {
    host.rsplit('@').next().unwrap_or(host)
}

/// Gives each of `devices` that is not yet in `taken` a rank there. `cpu:N` prefers rank N.
pub fn assign(
    devices: &[Device],
    infos: &[RankInfo],
    taken: &mut [Option<Device>],
) -> Result<(), String> {
    let mut new: Vec<_> =
        devices.iter().filter(|&device| !taken.contains(&Some(device.clone()))).collect();
    new.sort_by_key(|device| device.host().is_none());
    for device in new {
        let suits = |&rank: &usize| {
            let is_there = |host| is_same_host(host, &infos[rank].host) || infos[rank].is_at(host);
            matches!(taken.get(rank), Some(None)) && device.host().is_none_or(is_there)
        };
        let Some(rank) = [device.id() as usize].into_iter().chain(0..infos.len()).find(suits)
        else {
            let mut hosts: Vec<_> = infos.iter().map(|info| &info.host).collect();
            hosts.dedup();
            return Err(format!(
                "no process is left for {device}; the job has {}, on {hosts:?}",
                infos.len()
            ));
        };
        taken[rank] = Some(device.clone());
    }
    Ok(())
}

/// The device of each rank, with a spare one where there is none.
pub fn padded(taken: &[Option<Device>]) -> Vec<Device> {
    let spare = |rank: usize| {
        let mut names = (rank..).step_by(taken.len()).map(|id| Device::cpu(id as u32));
        names.find(|name| !taken.contains(&Some(name.clone()))).expect("there are numbers enough")
    };
    taken
        .iter()
        .enumerate()
        .map(|(rank, device)| device.clone().unwrap_or_else(|| spare(rank)))
        .collect()
}

/// Refuses a device that is pinned to another host.
pub fn check_all_here(devices: &[Device]) -> Result<(), String> {
    match devices.iter().find(|device| !device.host().is_none_or(is_this_host)) {
        Some(device) => {
            Err(format!("{device} is on another host, which needs nodes or the mpi launcher"))
        }
        None => Ok(()),
    }
}

/// What the child of `rank` needs to know, given the `infos` of all.
pub fn setup(
    rank: usize,
    devices: &[Device],
    infos: &[RankInfo],
    options: Options,
    shares_process: bool,
) -> Setup {
    let (own, device) = (&infos[rank], &devices[rank]);
    let sharing_cores = |ranks: std::ops::Range<usize>, accelerators: bool| {
        let shares = |&other: &usize| infos[other].shares_cores(own);
        ranks
            .filter(shares)
            .filter(|&other| devices[other].is_accelerator() == accelerators)
            .count()
    };
    // An accelerator's child keeps one core busy, and the CPU devices divide the rest.
    let [cpus, accelerators] = [false, true].map(|which| sharing_cores(0..infos.len(), which));
    let bounds = apportion(own.cores.saturating_sub(accelerators), &vec![1; cpus.max(1)]);
    let at = sharing_cores(0..rank, false);
    let share = if device.is_accelerator() { 1 } else { bounds[at + 1] - bounds[at] };
    // Across hosts, `gpu:5` is the job's sixth GPU, and not its host's.
    let is_spread = device.host().is_none() && infos.iter().any(|info| info.host != own.host);
    let is_peer =
        |&other: &usize| devices[other].kind() == device.kind() && infos[other].host == own.host;
    let peers = |ranks: std::ops::Range<usize>| ranks.filter(is_peer).map(|other| &devices[other]);
    let is_free = |&ordinal: &u32| {
        peers(0..infos.len()).all(|peer| peer.host().is_none() || peer.id() != ordinal)
    };
    let before = peers(0..rank).filter(|peer| peer.host().is_none()).count();
    let ordinal = is_spread.then(|| (0..).filter(is_free).nth(before)).flatten();
    let threads = options.threads.unwrap_or(share.max(1));
    let is_near = infos.iter().map(|info| info.host == own.host).collect();
    let Options { tf32, trusts_network, .. } = options;
    Setup {
        devices: devices.into(),
        is_near,
        threads,
        ordinal,
        tf32,
        shares_process,
        trusts_network,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn infos(hosts: &[(&str, usize)]) -> Vec<RankInfo> {
        let info = |&(host, cores): &(&str, usize)| RankInfo {
            host: host.into(),
            cores,
            ..RankInfo::here()
        };
        hosts.iter().map(info).collect()
    }

    fn devices(list: &str) -> Vec<Device> {
        list.split(' ').map(|name| name.parse().unwrap()).collect()
    }

    #[test]
    fn pinned_devices_choose_first_and_ranks_never_change() {
        let (infos, mut taken) =
            (infos(&[("a.lab", 1), ("a.lab", 1), ("b", 1), ("b", 1)]), vec![None; 4]);
        assign(&devices("cpu:2 gpu:0@b"), &infos, &mut taken).unwrap();
        assert_eq!(padded(&taken), devices("cpu:2 cpu:1 gpu:0@b cpu:3"));
        assign(&devices("cpu:0@a cpu:2 cpu:3"), &infos, &mut taken).unwrap();
        assert_eq!(padded(&taken), devices("cpu:2 cpu:0@a gpu:0@b cpu:3"));
        assert!(
            assign(&devices("cpu:9"), &infos, &mut taken).unwrap_err().contains("left for cpu:9")
        );
    }

    #[test]
    fn each_host_divides_its_own_cores_and_numbers_its_own_gpus() {
        let infos = infos(&[("a", 8), ("a", 8), ("a", 8), ("b", 4), ("b", 4), ("b", 4)]);
        let devices = devices("cpu:0 cpu:1 gpu:0 cpu:2 gpu:0@b gpu:1");
        let setups =
            [0, 1, 2, 3, 4, 5].map(|rank| setup(rank, &devices, &infos, Options::default(), false));
        assert_eq!(setups.each_ref().map(|setup| setup.threads), [4, 3, 1, 2, 1, 1]);
        assert_eq!([2, 4, 5].map(|rank| setups[rank].ordinal), [Some(0), None, Some(1)]);
    }
}
