//! Nodes on three hosts, which are network namespaces. `HETR_KILLS=100` makes more faults.

use super::super::hosts::{entering, is_among_hosts, on};
use super::*;

#[test]
#[ignore = "needs network namespaces"]
fn nodes_are_reached_by_ipv6() {
    if is_among_hosts() {
        let _nodes = ["host1", "host2"].map(|host| Node::spawn(&entering(host), "[::]:7000", ""));
        let job = client().start("", "train --nodes local,[fd77::2]:7000,[fd77::3]:7000");
        job.succeeds().has_trained_like(&on_one_device("train"));
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn auto_leaves_out_a_node_whose_link_is_slow() {
    if is_among_hosts() {
        let nodes = [1, 2].map(|host| Node::on(host, ""));
        on("host1", "tc qdisc add dev eth0 root tbf rate 10mbit burst 16kb latency 50ms");
        let (g, hetr) = (Graph::new(), on_nodes(&nodes).build().unwrap());
        // Much arithmetic for a row, but the rows are still too long for that link.
        let (row, [a, b]) = (g.axis("row", 512), ["a", "b"].map(|name| g.axis(name, 1024)));
        let w = g.variable::<f32>("w", [a, b], Init::Zeros);
        let y = (0..4).fold(g.input::<f32>("x", [row, a]), |x, _| x.dot(w).rename(b, a));
        let prediction = hetr.computation([y]).unwrap().plan().unwrap().predict().unwrap();
        assert_eq!(hetr.transformers(), ["cpu1"], "{prediction}");
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn auto_sends_no_weights_that_would_take_longer_than_they_save() {
    if is_among_hosts() {
        let nodes = [Node::on(1, "")];
        on("host0", "tc qdisc add dev eth0 root tbf rate 10mbit burst 256kb latency 50ms");
        let hetr = shift_by(48, on_nodes(&nodes).nodes(["local", &nodes[0].address]).threads(1));
        assert_eq!(hetr.unwrap().transformers(), ["cpu0"]);
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn kills_stops_and_cut_links_leave_no_hang_no_stray_thread_and_no_lost_checkpoint() {
    if !is_among_hosts() {
        return;
    }
    let faults = env::var("HETR_KILLS").map_or(5, |count| count.parse().unwrap());
    let (alone, mut random) = (on_one_device("train --steps 20"), fastrand::Rng::with_seed(21));
    let mut nodes = Vec::from_iter((0..3).map(|host| Node::on(host, "")));
    for fault in 0..faults {
        let split = random.choice(["data", "tensor", "pipeline", "fsdp"]).unwrap();
        let line =
            format!("train --steps 20 --pause 18 --saves --split {split} --nodes {}", list(&nodes));
        let mut job = client().with("HETR_HEARTBEAT_TIMEOUT", "1.5").start("", &line);
        let (victim, step) = (random.usize(1..3), random.usize(2..16));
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
        let resumed = job.log().split_once("resuming after step ").map(|(_, rest)| {
            rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<usize>().unwrap()
        });
        assert!(resumed >= Some((step - 1) / 2 * 2), "fault {fault}:\n{}", job.log());
        job.has_trained_like(&alone);

        // Even a node that is still cut off has ended its part.
        match fault % 5 {
            0 => nodes[victim] = Node::on(victim, ""),
            1 => _ = signal(nodes[victim].id(), "CONT"),
            _ => {}
        }
        nodes.iter().for_each(Node::becomes_idle);
        let mend = format!("{} ip -batch -", entering(&host));
        let lines = "link set eth0 up\nneighbour flush dev eth0 nud all";
        assert!(
            Command::new("sh")
                .args(["-c", &format!("echo '{lines}' | {mend}")])
                .status()
                .unwrap()
                .success()
        );
    }
}
