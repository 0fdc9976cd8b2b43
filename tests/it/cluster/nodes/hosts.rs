//! Nodes on three hosts, which are network namespaces.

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
