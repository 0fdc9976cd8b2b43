//! `hetr node`, and jobs on nodes.

mod hosts;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use hetr::language::{LanguageModel, Sampling};
use hetr::ndarray::{Array1, Array2};
use hetr::{Builder, Device, Feed, Graph, Init, Transformer};
use hetr_comm::channel::{Credentials, Secret, connect};

use super::*;
use crate::common::assert_fails_with;

pub const KEY: &str = "the key of the test's nodes";

pub struct Node {
    process: Child,
    pub address: String,
    folder: TempDir,
}

impl Node {
    /// `starter` comes before the command, and may be empty.
    fn spawn(starter: &str, listen: &str, flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (log, mut command) =
            (File::create(folder.path().join("log")).unwrap(), Command::new("env"));
        command.args(starter.split_whitespace()).args([HETR, "node", "--listen", listen]);
        command.args(flags.split_whitespace()).current_dir(&folder);
        command.env("HETR_CLUSTER_KEY", KEY).env("HETR_CACHE", folder.path());
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut node = Self { process, address: String::new(), folder };
        node.address = node.await_word_after("listening at ");
        node
    }

    pub fn start(flags: &str) -> Self {
        Self::spawn("", "127.0.0.1:0", flags)
    }

    /// On one of the hosts.
    pub fn on(host: usize, flags: &str) -> Self {
        let mut node =
            Self::spawn(&super::hosts::entering(&format!("host{host}")), "0.0.0.0:7000", flags);
        node.address = format!("host{host}:7000");
        node
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    #[track_caller]
    fn await_word_after(&self, text: &str) -> String {
        let word = || Some(self.log().split_once(text)?.1.split_once([' ', '\n'])?.0.to_owned());
        within(PROMPTLY, word).unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.log()))
    }

    pub fn id(&self) -> i32 {
        self.process.id() as i32
    }

    /// Waits until only the threads of an idle node are left: its own, and those for signals, its
    /// port and its clock.
    #[track_caller]
    pub fn becomes_idle(&self) {
        let threads = || fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().count();
        let is_idle = within(2 * PROMPTLY, || (threads() <= 4).then_some(()));
        let status = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        assert!(is_running(self.id()), "{} has ended: {status}{}", self.address, self.log());
        assert!(is_idle.is_some(), "{} has {} threads:\n{}", self.address, threads(), self.log());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
    }
}

pub fn list(nodes: &[Node]) -> String {
    Vec::from_iter(nodes.iter().map(|node| &*node.address)).join(",")
}

pub fn on_nodes(nodes: &[Node]) -> Builder {
    Transformer::builder().nodes(nodes.iter().map(|node| &node.address)).cluster_key(KEY)
}

pub fn client() -> Job {
    let job = Job::new().with("HETR_CLUSTER_KEY", KEY).with("HETR_HEARTBEAT_TIMEOUT", "2");
    let cache = job.path("cache");
    job.with("HETR_CACHE", cache.to_str().unwrap())
}

/// A chain of `layers` matrices of 1 MiB each, whose result is known: each shifts a row by one.
fn shift_by(layers: usize, settings: Builder) -> hetr::Result<Transformer> {
    shift_on(layers, settings.build()?)
}

fn shift_on(layers: usize, hetr: Transformer) -> hetr::Result<Transformer> {
    let g = Graph::new();
    let (row, [a, b]) = (g.axis("row", 2), ["a", "b"].map(|name| g.axis(name, 512)));
    let (mut x, mut weights) = (g.input::<f32>("x", [row, a]), Vec::new());
    for layer in 0..layers {
        weights.push(g.variable::<f32>(&format!("w{layer}"), [a, b], Init::Zeros));
        x = x.dot(weights[layer]).rename(b, a).relu();
    }
    let computation = hetr.computation([x])?;
    for (layer, &weight) in weights.iter().enumerate() {
        // Two rows meet only zeros, and make all halves of the matrices differ.
        let value =
            |(from, to)| if from % 256 == 255 { layer as f32 } else { f32::from(to == from + 1) };
        hetr.set(weight, &Array2::from_shape_fn((512, 512), value))?;
    }
    let one_at = |place| Array2::from_shape_fn((2, 512), |(_, at)| f32::from(at == place));
    assert!(
        computation.run([Feed::new("x", &one_at(0))])?.get::<f32>(x)? == one_at(layers).into_dyn()
    );
    Ok(hetr)
}

#[test]
fn a_node_makes_its_key_and_both_ends_name_a_wrong_key_or_version() {
    let node = Node::spawn("-u HETR_CLUSTER_KEY", "127.0.0.1:0", "");
    let (key, nodes) = (node.await_word_after("export HETR_CLUSTER_KEY="), [node]);
    shift_by(1, on_nodes(&nodes).cluster_key(&key).split("data".parse().unwrap())).unwrap();

    assert_fails_with(on_nodes(&nodes).build(), &[&nodes[0].address, "different keys"]);
    nodes[0].await_word_after("refused 127.0.0.1: the two ends have different keys");
    let old = Credentials::new(&Secret::new(&key).unwrap(), "hetr 0.0.9+1 node");
    assert_fails_with(connect(&nodes[0].address, &old, PROMPTLY).map(drop), &["use one version"]);
    nodes[0].await_word_after("the other end speaks \"hetr 0.0.9+1 node\"");
    Job::new()
        .with("HETR_CLUSTER_KEY", "")
        .start("", &format!("sum --nodes {}", list(&nodes)))
        .fails(PROMPTLY, &["nodes need their key"]);
}

#[test]
fn mistaken_nodes_and_devices_are_named() {
    let nodes = [Node::start("")];
    let twin = nodes[0].address.replace("127.0.0.1", "localhost");
    assert_fails_with(
        on_nodes(&nodes).nodes([&nodes[0].address, &twin]).build(),
        &["are one node"],
    );
    assert_fails_with(on_nodes(&nodes).nodes(["desktop"]).build(), &["\"desktop\" is no node"]);
    assert_fails_with(on_nodes(&nodes).hostfile("hosts").build(), &["a launcher of their own"]);
    for device in ["gpu:63", "cpu:0@elsewhere"] {
        let built = on_nodes(&nodes).devices(device.parse().unwrap()).build();
        assert_fails_with(built, &[&format!("no node has {device}; they offer cpu:0")]);
    }
}

#[test]
fn training_and_generation_on_three_unequal_nodes_give_the_one_device_answer() {
    let nodes = ["--threads 1 --memory 40MiB", "--threads 2", "--cache-size 0"].map(Node::start);
    let alone = on_one_device("train");
    for flags in
        ["--split data", "--split pipeline", "--split tensor --shares 1,2,1", "--split auto"]
    {
        let job = client()
            .start("", &format!("train --saves --nodes {} {flags}", list(&nodes)))
            .succeeds();
        assert!(flags.ends_with("auto") || job.log().contains(r#"["cpu0", "cpu1", "cpu2"]"#));
        job.has_trained_like(&alone);
    }
    let mixed = format!("train --nodes local,{} --devices cpu:0,cpu:1,cpu:3", nodes[1].address);
    client().start("", &mixed).succeeds().has_trained_like(&alone);

    let (folder, (prompt, text)) =
        (crate::language::copy("llama", &serde_json::json!({})), crate::language::llama_example());
    for split in ["tensor", "pipeline"] {
        let settings = on_nodes(&nodes).split(split.parse().unwrap());
        let mut generator = LanguageModel::open(&folder).unwrap().start(settings).unwrap();
        let generation = generator.generate(&[&prompt], &Sampling::new(12)).unwrap();
        assert_eq!(generation.continuations[0].text, text);
    }
    nodes.iter().for_each(Node::becomes_idle);
}

#[test]
fn a_model_that_fits_no_node_runs_across_them_and_one_that_fits_none_is_refused() {
    let nodes = ["--memory 12MiB", "--memory 20MiB", "--memory 16MiB"].map(Node::start);
    let alone = || on_nodes(&nodes[1..2]).split("data".parse().unwrap());
    assert_fails_with(shift_by(28, alone()), &["cpu:0", "over the budget of 17.5 MiB"]);
    assert_eq!(shift_by(34, on_nodes(&nodes)).unwrap().transformers().len(), 3);
    assert_fails_with(shift_by(50, on_nodes(&nodes)), &["no placement fits"]);
    // The limit is for all jobs together, and one that ends gives its part back.
    let (late, first) = (alone().build().unwrap(), shift_by(12, alone()).unwrap());
    assert_fails_with(shift_on(12, late), &["cpu:0", "of the node's 20.0 MiB are in use"]);
    drop(first);
    shift_by(12, alone()).unwrap();
}

#[test]
fn a_node_gives_the_memory_of_each_job_back() {
    let nodes = [Node::start("--memory 64MiB --cache-size 0")];
    let mebibytes = |key| {
        let status = fs::read_to_string(format!("/proc/{}/status", nodes[0].id())).unwrap();
        status.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap()
            >> 10
    };
    // What the machine's GPU drivers take on being listed is no job's.
    let at_first = mebibytes("RssAnon:");
    for layers in [40, 20, 45, 40] {
        shift_by(layers, on_nodes(&nodes)).unwrap();
    }
    nodes[0].becomes_idle();
    assert!(mebibytes("RssAnon:") < at_first + 8, "{} after {at_first}", mebibytes("RssAnon:"));
}

#[test]
fn a_single_node_gets_a_plan_that_fits_it() {
    let (nodes, g) = ([Node::start("--memory 16MiB")], Graph::new());
    let (row, [a, b]) = (g.axis("row", 8192), [g.axis("a", 4), g.axis("b", 1024)]);
    let [w, v] = ["w", "v"].map(|name| g.variable::<f32>(name, [a, b], Init::Constant(0.5)));
    let y = g.input::<f32>("x", [row, a]).dot(w).relu().dot(v);
    let x = Array2::<f32>::ones((8192, 4));
    let results =
        on_nodes(&nodes).build().and_then(|hetr| hetr.computation([y])?.run([Feed::new("x", &x)]));
    assert!(results.unwrap().get::<f32>(y).unwrap().iter().all(|&value| value == 1024.0));
}

#[test]
fn training_outlasts_a_node_that_is_lost_while_it_restarts() {
    let nodes = [""; 3].map(Node::start);
    let job = client()
        .start("", &format!("train --steps 20 --saves --pause 18 --nodes {}", list(&nodes)));
    job.await_text("step 3 is done", 1);
    // The client waits seconds for a node that is stopped, which leaves time for the second fault.
    signal(nodes[0].id(), "STOP");
    fs::write(job.path("go"), "").unwrap();
    job.await_text("starting the nodes' devices again", 1);
    signal(nodes[1].id(), "KILL");
    job.succeeds().has_trained_like(&on_one_device("train --steps 20"));
}

#[test]
fn checkpoints_pass_through_the_client() {
    let (nodes, g, folder) =
        ([Node::start(""), Node::start("")], Graph::new(), tempfile::tempdir().unwrap());
    let axis = g.axis("element", 1001);
    let w =
        g.on(hetr::Devices::cpu(0..2).parallel(axis), || g.variable::<f32>("w", axis, Init::Zeros));
    let (value, path) = (Array1::linspace(0f32, 1.0, 1001), folder.path().join("w.safetensors"));
    let started = || {
        let hetr = on_nodes(&nodes).split("data".parse().unwrap()).build().unwrap();
        hetr.computation([w.sum(axis)]).unwrap().run([]).unwrap();
        hetr
    };
    let (first, second) = (started(), started());
    first.set(w, &value).unwrap();
    first.save([w], &path).unwrap();
    assert!(Arrays::read(&path).unwrap().get::<f32>("w").unwrap() == value.view().into_dyn());
    second.load([w], &path).unwrap();
    assert!(second.get::<f32>(w).unwrap() == value.into_dyn());
}

/// Forwards a port to `address`, as `ssh -L` would, and returns it and the bytes that have gone there.
fn forward(address: String) -> (String, std::sync::mpsc::Receiver<u64>) {
    let (socket, (counts, counted)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), std::sync::mpsc::channel());
    let own = socket.local_addr().unwrap().to_string();
    let copy =
        |mut from: TcpStream, mut to: TcpStream, counts: Option<std::sync::mpsc::Sender<u64>>| {
            thread::spawn(move || {
                let mut room = vec![0; 1 << 16];
                while let Ok(len @ 1..) = from.read(&mut room) {
                    counts.iter().for_each(|counts| _ = counts.send(len as u64));
                    _ = to.write_all(&room[..len]);
                }
                _ = to.shutdown(std::net::Shutdown::Write);
            })
        };
    thread::spawn(move || {
        for near in socket.incoming().flatten() {
            let far = TcpStream::connect(&address).unwrap();
            copy(near.try_clone().unwrap(), far.try_clone().unwrap(), Some(counts.clone()));
            copy(far, near, None);
        }
    });
    (own, counted)
}

#[test]
fn a_second_start_sends_almost_nothing_even_through_a_forwarded_port() {
    let nodes = ["--cache-size 0", "--cache-size 7MiB"].map(Node::start);
    let ((forwarded, counted), cache) =
        (forward(nodes[1].address.clone()), nodes[1].folder.path().join("weights"));
    let mebibytes_for = |layers| {
        let settings = on_nodes(&nodes).nodes([&forwarded, &nodes[0].address]);
        shift_by(layers, settings.split("tensor".parse().unwrap())).unwrap();
        counted.try_iter().sum::<u64>() as f64 / f64::from(1 << 20)
    };
    let sent = [8, 8].map(mebibytes_for);
    assert!(sent[0] > 4.0 && sent[1] < 0.2, "{sent:?}");
    let files = || fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path());
    let damaged = files().next().unwrap();
    fs::write(&damaged, vec![1; 1 << 19]).unwrap();
    assert!((0.5..0.7).contains(&mebibytes_for(8)));
    mebibytes_for(20);
    assert_eq!(files().map(|file| file.metadata().unwrap().len()).sum::<u64>(), 7 << 20);
}

#[test]
fn a_node_outlives_bad_bytes_idle_connections_and_a_client_that_dies() {
    let nodes = [Node::start("--memory 16MiB"), Node::start("")];
    let (call, mut random) =
        (|| TcpStream::connect(&nodes[0].address).unwrap(), fastrand::Rng::with_seed(1));
    let idle = Vec::from_iter((0..200).map(|_| call()));
    for start in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", b"hetr\0\0\0\0", b"\x16\x03\x01\x02\x00"] {
        _ = call().write_all(&[start, &Vec::from_iter((0..4096).map(|_| random.u8(..)))].concat());
    }
    // Whoever has the key can send nonsense too.
    let credentials = hetr_comm::group::credentials(&Secret::new(KEY).unwrap(), "node");
    for kind in (0..5u8).cycle().take(50) {
        let nonsense: [u8; 32] = std::array::from_fn(|_| random.u8(..4));
        let channel = connect(&nodes[0].address, &credentials, PROMPTLY).unwrap();
        channel.send(&(kind, nonsense), &[]).unwrap();
    }
    let mut job = client().start("", &format!("train --steps 1000000 --nodes {}", list(&nodes)));
    job.await_text("step 3 is done", 1);
    assert!(signal(job.starter(), "KILL") && !job.ends(PROMPTLY));
    drop(idle);
    nodes.iter().for_each(Node::becomes_idle);
    shift_by(12, on_nodes(&nodes).devices(Device::cpu(0).into())).unwrap();
}

#[test]
fn a_lost_node_is_named_and_training_goes_on_without_it() {
    for (name, saying) in [("KILL", "its process died"), ("STOP", "no heartbeat for 2s")] {
        let nodes = [""; 2].map(Node::start);
        let job = client().start("", &format!("train --steps 1000000 --nodes {}", list(&nodes)));
        job.await_text("step 3 is done", 1);
        signal(nodes[1].id(), name);
        job.fails(PROMPTLY, &[&format!("error: cpu:1 on {} failed", nodes[1].address), saying]);
        nodes[0].becomes_idle();
    }

    let nodes = [""; 3].map(Node::start);
    let job =
        client().start("", &format!("train --steps 6 --saves --pause 3 --nodes {}", list(&nodes)));
    job.await_text("step 3 is done", 1);
    signal(nodes[0].id(), "KILL");
    fs::write(job.path("go"), "").unwrap();
    let (job, without) = (job.succeeds(), format!("going on without {}", nodes[0].address));
    for text in [&without, "resuming after step 2", r#"["cpu1", "cpu2"]"#] {
        assert!(job.log().contains(text), "{}", job.log());
    }
    job.has_trained_like(&on_one_device("train --steps 6"));
}

#[test]
fn any_placement_on_nodes_gives_the_reference_answer() {
    let nodes = ["--cache-size 0"; 2].map(Node::start);
    crate::random_graphs::run_cases(540..560, on_nodes(&nodes), 0);
}
