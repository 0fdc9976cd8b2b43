//! A client that trains on three nodes.

use super::super::nodes::{Node, client, list};
use super::*;

#[test]
#[ignore = "needs network namespaces"]
fn training_on_nodes_loses_no_checkpoint() {
    if !is_among_hosts() {
        return;
    }
    let (alone, mut random) = (on_one_device("train --steps 20"), Rng::with_seed(21));
    let mut nodes = Vec::from_iter((0..3).map(|host| Node::on(host, "")));
    for fault in 0..fault_count(5) {
        let split = random.choice(["data", "tensor", "pipeline", "fsdp"]).unwrap();
        let line =
            format!("train --steps 20 --pause 18 --saves --split {split} --nodes {}", list(&nodes));
        let mut job = client().with("HETR_HEARTBEAT_TIMEOUT", "1.5").start("", &line);
        let (victim, step) = (random.usize(1..3), random.u64(2..16));
        let (host, other) = (format!("host{victim}"), format!("10.77.0.{} dev eth0", 4 - victim));
        job.await_text(&format!("step {step} is done"), 1);
        thread::sleep(Duration::from_micros(random.u64(..20_000)));
        match fault % 5 {
            0 => _ = signal(nodes[victim].id(), "KILL"),
            1 => _ = signal(nodes[victim].id(), "STOP"),
            2 => on(&host, "ip link set eth0 down"),
            // Packets to an address that no card has vanish without a word.
            3 => on(&host, &format!("ip neighbour replace {other} lladdr 02:00:00:00:00:01")),
            _ => {
                assert!(signal(job.starter(), "KILL") && !job.ends(PROMPTLY));
                job = job.start("", &line);
            }
        }
        fs::write(job.path("go"), "").unwrap();
        let job = job.succeeds();
        let resumed = numbers_after(&job.log(), "resuming after step ").first().copied();
        assert!(resumed >= Some((step - 1) / 2 * 2), "fault {fault}:\n{}", job.log());
        job.has_trained_like(&alone);

        // Even a node that is still cut off has ended its part.
        match fault % 5 {
            0 => nodes[victim] = Node::on(victim, ""),
            1 => _ = signal(nodes[victim].id(), "CONT"),
            _ => {}
        }
        nodes.iter().for_each(Node::becomes_idle);
        reconnect(&host);
    }
}
