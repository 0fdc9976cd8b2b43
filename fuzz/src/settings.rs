//! What users type: placement files, cluster files, hostfiles and the values of flags.

use std::path::Path;

use hetr::nn::Linear;
use hetr::optim::{AdamW, Optimizer};
use hetr::{Builder, Codec, Devices, Graph, Plan, Split, Tensor, Transformer};
use hetr_io::huggingface::Name;
use hetr_launcher::Hostfile;
use hetr_launcher::nodes::parse_list;

use crate::{file, fixtures, is_accepted};

/// A loss, with the names that the seeds of placement files use.
pub fn mlp(g: &Graph) -> Tensor<'_> {
    let (batch, head, hidden) = (g.axis("batch", 8), g.axis("head", 4), g.axis("hidden", 6));
    let block = |x, name| {
        let h = g.scope(name, || Linear::new("mlp", head, hidden).apply(x));
        g.scope(name, || Linear::new("out", hidden, head).apply(h.tanh()))
    };
    let x = ["block2", "block3"].into_iter().fold(g.input::<f32>("x", [batch, head]), block);
    g.scope("head", || (x * x).mean([batch, head]))
}

fn plan<T>(settings: Builder, look: fn(Plan) -> hetr::Result<T>) -> bool {
    let g = Graph::new();
    let loss = mlp(&g);
    is_accepted(
        settings.build().and_then(|hetr| {
            look(hetr.computation([loss, AdamW::new(0.1).minimize(loss)])?.plan()?)
        }),
    )
}

pub fn placement_file(bytes: &[u8]) -> bool {
    let (_folder, path) = file("placement.toml", bytes);
    // `auto` would measure the devices, which may be on other hosts.
    !bytes.windows(4).any(|word| word.eq_ignore_ascii_case(b"auto"))
        && plan(Transformer::builder().placement(path), Ok)
}

pub fn placement_file_seeds() -> Vec<Vec<u8>> {
    fixtures(["placement-v1.toml", "placement-v1-strategy.toml"])
}

pub fn cluster_file(bytes: &[u8]) -> bool {
    let (_folder, path) = file("cluster.toml", bytes);
    plan(Transformer::builder().cluster(path), |plan| Ok(plan.predict()?.to_string()))
}

pub fn cluster_file_seeds() -> Vec<Vec<u8>> {
    fixtures(["cluster-v1.toml"])
}

pub fn flags_and_hostfile(bytes: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(bytes);
    let dealt = |hosts: Hostfile| hosts.slots() == 0 || hosts.deal(5).len() == 5;
    let planned = |split: Split| {
        let settings = Transformer::builder().devices(Devices::cpu(0..4));
        split.is_auto() || plan(settings.split(split), Ok)
    };
    let accepted = [
        text.parse::<Devices>().is_ok_and(|devices| !devices.to_string().is_empty()),
        text.parse::<Split>().is_ok_and(planned),
        text.parse::<Codec>().is_ok_and(|codec| codec.to_string().parse() == Ok(codec)),
        text.parse::<Hostfile>().is_ok_and(dealt),
        parse_list(text).is_ok(),
        Name::of(Path::new(text)).is_ok_and(|name| name.is_some()),
    ];
    accepted.contains(&true)
}

pub fn flags_and_hostfile_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "cpu:0,gpu1@node2, wgpu:3",
        "data=2,tensor",
        "zero2,pipeline=2",
        "two-bit:0.5",
        "qsgd:4",
        "node1 slots=2 # first\nme@node2:4\n",
        "local,[::1]:7000,desktop:7000",
        "hf:owner/model@v1/onnx/model.onnx",
    ];
    seeds.map(Vec::from).into()
}
