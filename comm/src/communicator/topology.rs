//! Who does what for whom in a collective, so that each byte crosses between two hosts only once.
//!
//! Each member owns some columns, and has a *local leader* for them on every host: at home, itself.
//! A leader reduces its host's contributions to those columns for the owner, and hands the owner's
//! total to its neighbours.

use crate::Transport;

/// A group, as one member sees it.
pub struct Topology {
    /// The rank of each member.
    pub ranks: Vec<usize>,
    /// This member.
    pub own: usize,
    /// The ranks of the members on its host, and its position among them.
    pub neighbours: Vec<usize>,
    pub local_rank: usize,
    /// The first is for the owners on this host.
    pub steps: Vec<Step>,
    /// The most bytes in a message.
    pub piece: usize,
}

/// A step that all members take together.
pub struct Step {
    /// The members for whom the neighbours act, in their order. Some may act for no one.
    pub owners: Vec<usize>,
    /// The rank on another host that acts for this member.
    pub leader: Option<usize>,
}

impl Topology {
    pub fn new(ranks: &[usize], transport: &impl Transport) -> Self {
        let rank = transport.place().0;
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        for member in 0..ranks.len() {
            let host = |member: usize| transport.host(ranks[member]);
            match hosts.iter_mut().find(|there| host(there[0]) == host(member)) {
                Some(there) => there.push(member),
                None => hosts.push(vec![member]),
            }
        }
        let find = |(host, there): (usize, &Vec<usize>)| {
            Some((host, there.iter().position(|&member| ranks[member] == rank)?))
        };
        let (host, local_rank) =
            hosts.iter().enumerate().find_map(find).expect("a rank is in its own groups");
        let here = &hosts[host];
        let mut steps = vec![Step { owners: here.clone(), leader: None }];
        for (to, from) in rounds(host, hosts.len()) {
            // A smaller host takes several steps to act for all of a larger one.
            let (served, serving) = (&hosts[to], &hosts[from]);
            for step in 0..served.len().div_ceil(here.len()).max(here.len().div_ceil(serving.len()))
            {
                steps.push(Step {
                    owners: served.chunks(here.len()).nth(step).unwrap_or_default().into(),
                    leader: (local_rank / serving.len() == step)
                        .then(|| ranks[serving[local_rank % serving.len()]]),
                });
            }
        }
        let pieces = ranks.iter().map(|&peer| transport.piece(peer));
        Self {
            ranks: ranks.into(),
            own: here[local_rank],
            neighbours: here.iter().map(|&member| ranks[member]).collect(),
            local_rank,
            steps,
            piece: pieces.fold(0, usize::max),
        }
    }
}

/// Whom member `own` of `size` sends to and receives from in each round.
pub fn rounds(own: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    (1..size).map(move |shift| ((own + shift) % size, (own + size - shift) % size))
}
