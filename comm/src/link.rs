//! The best transport between the processes of a job.

use std::sync::Arc;

use crate::group::Member;
use crate::shared::Shared;
use crate::{AbortSignal, Error, Failure, Mpi, PIECE, Receive, Sent, Transport};

/// A transport of any kind.
pub type Link = Box<dyn Transport + Send>;

/// A new transport to all other ranks: shared memory within a host, and beyond it TCP, which is
/// encrypted unless the network `is_trusted`. MPI encrypts nothing, so it stands in for TCP only
/// then, or on one host. All ranks make theirs in the same order, and with the same arguments.
pub fn link(member: &Member, mpi: Option<&Mpi>, is_trusted: bool) -> Result<Link, Failure> {
    let infos = member.rank_infos();
    // Two hosts may have one name.
    let is_on_one_host = infos
        .iter()
        .all(|info| info.host == infos[0].host && info.address.ip() == infos[0].address.ip());
    let far: Link = match mpi.filter(|_| is_trusted || is_on_one_host) {
        Some(mpi) => Box::new(mpi.transport(member.abort_signal().clone())),
        None => Box::new(member.transport(is_trusted)?),
    };
    let hosts =
        infos.iter().map(|info| infos.iter().take_while(|other| other.host != info.host).count());
    let willing = std::env::var("HETR_SHARED_MEMORY").map_or(true, |value| value.trim() != "0");
    let routed = Routed::new(far, hosts.collect(), willing, member.abort_signal().clone());
    Ok(Box::new(routed.map_err(|error| member.abort_on(&error))?))
}

/// Takes each message the shortest way. Of a send and a receive that go different ways, the far one
/// is first on every rank, so the two halves of a round cannot wait for each other.
struct Routed {
    near: Shared,
    far: Link,
    /// For each rank, the first on its host.
    hosts: Vec<usize>,
}

impl Routed {
    fn new(
        mut far: Link,
        hosts: Vec<usize>,
        willing: bool,
        signal: Arc<AbortSignal>,
    ) -> Result<Self, Error> {
        Ok(Self { near: Shared::negotiate(&mut far, &hosts, willing, signal)?, far, hosts })
    }
}

impl Transport for Routed {
    fn is_aborted(&self) -> bool {
        self.near.is_aborted()
    }

    fn place(&self) -> (usize, usize) {
        self.near.place()
    }

    fn host(&self, rank: usize) -> usize {
        self.hosts[rank]
    }

    fn piece(&self, rank: usize) -> usize {
        if rank == self.place().0 || self.near.reaches(rank) {
            self.near.piece(rank)
        } else {
            PIECE
        }
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        let Self { near, far, .. } = self;
        let peers = [send.map(|(to, _)| to), receive.as_ref().map(|receive| receive.from)];
        match peers.map(|peer| peer.map(|peer| near.reaches(peer))) {
            [Some(true), Some(false)] => {
                far.send_receive(None, receive).and_then(|()| near.send_receive(send, None))
            }
            [Some(false), Some(true)] => {
                far.send_receive(send, None).and_then(|()| near.send_receive(None, receive))
            }
            [Some(false), _] | [_, Some(false)] => far.send_receive(send, receive),
            _ => near.send_receive(send, receive),
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::communicator::tests::check_all;
    use crate::threads::Fabric;

    /// The rank `unwilling` shares no memory.
    fn on_hosts(
        hosts: &[usize],
        unwilling: Option<usize>,
        work: impl Fn(Routed, &AbortSignal) + Sync,
    ) {
        let (abort_signal, work) = (&Arc::new(AbortSignal::default()), &work);
        std::thread::scope(|scope| {
            for (rank, end) in Fabric::with_ends(hosts.len()).1.into_iter().enumerate() {
                let routed = move || {
                    Routed::new(
                        Box::new(end),
                        hosts.into(),
                        unwilling != Some(rank),
                        abort_signal.clone(),
                    )
                };
                scope.spawn(move || work(routed().unwrap(), abort_signal));
            }
        });
    }

    #[test]
    fn neighbours_share_memory_where_they_can_and_all_get_the_same_answers() {
        let hosts = [0, 0, 0, 3, 0, 3];
        on_hosts(&hosts, Some(1), |routed, _| {
            let (rank, size) = routed.place();
            for peer in (0..size).filter(|&peer| peer != rank) {
                let expected = hosts[peer] == hosts[rank] && peer != 1 && rank != 1;
                assert_eq!(routed.near.reaches(peer), expected, "{rank} and {peer}");
            }
            check_all(routed);
        });
        on_hosts(&[0; 3], None, |routed, _| check_all(routed));
    }

    #[test]
    fn messages_of_any_size_pass_round_a_ring_of_both_ways() {
        let message =
            |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| (at / 7 + rank) as u8));
        on_hosts(&[0, 0, 0, 3], None, |mut routed, _| {
            let rank = routed.place().0;
            let (to, from, slot) = ((rank + 1) % 4, (rank + 3) % 4, 128 << 10);
            for len in [0, 5, slot, slot + 1, 9 * slot, 0, 3] {
                let (sent, mut room) = (message(rank, len), vec![0; len]);
                routed.send_receive(Some((to, &sent)), Receive::fill(from, &mut room)).unwrap();
                assert!(room == message(from, len));
            }
        });
    }

    #[test]
    fn a_wrong_size_is_named_and_an_abort_wakes_a_sleeper() {
        on_hosts(&[0, 0], None, |mut routed, abort_signal| {
            if routed.place().0 == 0 {
                let outcome =
                    routed.send_receive(Some((1, &[1, 2, 3])), Receive::fill(1, &mut [0]));
                return assert_eq!(outcome, Err(Error::Aborted));
            }
            let outcome = routed.send_receive(None, Receive::fill(0, &mut [0]));
            abort_signal.raise(Failure { origin: None, cause: "sizes".into() });
            assert_eq!(outcome, Err(Error::Size { from: 0, sent: 3, expected: 1 }));
        });
    }
}
