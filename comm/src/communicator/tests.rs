use std::sync::atomic::{AtomicUsize, Ordering};

use hetr_graph::{DType, Device, Reduction};

use super::*;
use crate::Sent;
use crate::threads::{Fabric, ThreadTransport};

const KINDS: [CollectiveKind; 3] = [
    CollectiveKind::AllGather,
    CollectiveKind::ReduceScatter(Reduction::Sum),
    CollectiveKind::AllReduce(Reduction::Sum),
];

/// Rows long enough that pieces start and end in mid-row; member 1 owns nothing.
fn ragged(kind: CollectiveKind, size: usize, rows: usize) -> Collective {
    let bound = |member: usize| if member == 0 { 0 } else { 50_001 + 1_003 * (member.max(2) - 2) };
    let group = (0..size as u32).map(Device::cpu).collect();
    let bounds = (0..=size).map(bound).collect();
    Collective { kind, group, dtype: DType::I32, rows, bounds, width: 2, compression: None }
}

/// Takes part in `collective`, and compares the outcome with plain loops.
fn check(
    communicator: &mut Communicator<impl Transport>,
    collective: &Collective,
    ranks: &[usize],
) {
    let Collective { kind, rows, bounds, width, .. } = collective;
    let member = ranks.iter().position(|&rank| rank == communicator.rank()).unwrap();
    let columns = bounds[ranks.len()] * width;
    let element = |member: usize, at: usize| (at * 7 + member * 1_000_003) as i32;
    let (own, total) =
        (|at| element(member, at), |at| (0..ranks.len()).map(|other| element(other, at)).sum());
    let all = 0..rows * columns;
    let owned = all
        .clone()
        .filter(|at| (bounds[member]..bounds[member + 1]).contains(&(at % columns / width)));
    let (input, expected): (Vec<i32>, Vec<i32>) = match kind {
        CollectiveKind::AllGather => (owned.map(total).collect(), all.map(total).collect()),
        CollectiveKind::ReduceScatter(_) => (all.map(own).collect(), owned.map(total).collect()),
        CollectiveKind::AllReduce(_) => (all.clone().map(own).collect(), all.map(total).collect()),
    };
    let mut output = vec![-1; expected.len()];
    let (from, to) = (bytemuck::cast_slice(&input), bytemuck::cast_slice_mut(&mut output));
    communicator.collective(collective, ranks, from, to).unwrap();
    assert!(output == expected, "{kind:?} on member {member}");
}

/// Checks every collective among all ranks of `transport`, in another order than theirs.
pub fn check_all(transport: impl Transport) {
    let size = transport.place().1;
    let ranks = Vec::from_iter((0..size).map(|member| (member + 2) % size));
    let mut communicator = Communicator::new(transport);
    for (kind, rows) in KINDS.into_iter().flat_map(|kind| [(kind, 1), (kind, 3)]) {
        check(&mut communicator, &ragged(kind, size, rows), &ranks);
    }
    assert!(communicator.any(&ranks, communicator.rank() == 1).unwrap());
    assert!(!communicator.any(&ranks, false).unwrap());
}

/// Threads that claim to be on several hosts, and count the bytes that cross between them.
struct Spread<'a>(ThreadTransport, &'a [usize], &'a AtomicUsize);

impl Transport for Spread<'_> {
    fn is_aborted(&self) -> bool {
        false
    }

    fn place(&self) -> (usize, usize) {
        self.0.place()
    }

    fn host(&self, rank: usize) -> usize {
        self.1[rank]
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        if let Some((_, bytes)) =
            send.filter(|message| self.host(message.0) != self.host(self.place().0))
        {
            self.2.fetch_add(bytes.len(), Ordering::Relaxed);
        }
        self.0.send_receive(send, receive)
    }
}

/// Returns the bytes that have crossed.
fn on_hosts(hosts: &[usize], work: impl Fn(Spread) + Sync) -> usize {
    let (crossed, work) = (&AtomicUsize::new(0), &work);
    std::thread::scope(|scope| {
        for end in Fabric::with_ends(hosts.len()).1 {
            scope.spawn(move || work(Spread(end, hosts, crossed)));
        }
    });
    crossed.load(Ordering::Relaxed)
}

#[test]
fn collectives_agree_with_plain_loops_on_any_hosts() {
    for hosts in [&[0, 0, 0][..], &[0, 1, 2], &[0, 0, 2, 2], &[0, 1, 0, 0, 4, 1], &[0, 1, 1, 1]] {
        on_hosts(hosts, |transport| check_all(transport));
    }
}

#[test]
fn each_byte_goes_to_each_other_host_once() {
    for (kind, ways) in KINDS.into_iter().zip([1, 1, 2]) {
        let collective = ragged(kind, 6, 1);
        let crossed = on_hosts(&[0, 0, 0, 3, 3, 5], |transport| {
            check(&mut Communicator::new(transport), &collective, &[0, 1, 2, 3, 4, 5])
        });
        assert_eq!(crossed, ways * 2 * collective.total_bytes());
    }
}
