//! What someone who reads all packets between three hosts gets to see. On a trusted network the
//! tensor must be among it, which shows that the search would find it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use hetr::collective::{Group, Reduce};
use hetr::federated::{Network, Package};
use hetr::kvstore::{KvStore, Server};
use hetr::ndarray::Array1;
use hetr::{Device, Flags, Graph, Init, rank};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, sockopt};
use rustix::thread::move_into_link_name_space;

use super::hosts::{entering, is_among_hosts};
use super::nodes::{KEY, Node, list};
use super::*;

/// Each system sends its own, so each is seen to be in the clear or not.
const MARKS: [&[u8; 4]; 4] = [b"graB", b"colB", b"stoB", b"fedB"];

fn marked(mark: usize) -> Array1<f32> {
    Array1::from_elem(4096, f32::from_le_bytes(*MARKS[mark]))
}

/// Sends a tensor through three devices.
pub fn pass_on(flags: &Flags) -> hetr::Result<()> {
    let (g, hetr) = (Graph::new(), flags.builder().build()?);
    let axis = g.axis("element", 4096);
    let last = (0..3).fold(g.input::<f32>("x", axis), |x, id| {
        g.on(Device::cpu(id), || x + g.variable::<f32>(&format!("zero {id}"), axis, Init::Zeros))
    });
    let results = hetr.computation([last])?.run([hetr::Feed::new("x", &marked(0))])?;
    assert!(results.get::<f32>(last)? == marked(0).into_dyn());
    Ok(())
}

/// Each of three ranks uses the collectives, and a store and a federation on host0.
pub fn use_all_systems() -> hetr::Result<()> {
    let server = (rank() == 0).then(|| thread::spawn(|| Server::bind("host0:7001")?.run()));
    let group = Group::init()?;
    group.push_pull("x", &marked(1), Reduce::Sum)?;
    let mut store = KvStore::builder("dist_sync").servers(["host0:7001"]).build()?;
    store.init("w", &marked(2))?;
    store.push("w", &marked(2))?;
    store.finish()?;
    drop(store);
    let network = Network::builder("host0:7002", 3, rank(), KEY).connect()?;
    match rank() {
        0 => (1..3).for_each(|from| drop(network.receive(Some(from), PROMPTLY).unwrap().unwrap())),
        _ => network.send(0, &Package::new(7, Arrays::new().with("w", &marked(3))))?,
    }
    group.barrier()?;
    server.map_or(Ok(()), |server| server.join().unwrap())
}

/// All packets that reach the switch during `work`.
fn capture(work: impl FnOnce()) -> Vec<u8> {
    let open = || {
        move_into_link_name_space(File::open("/proc/1/ns/net").unwrap().as_fd(), None).unwrap();
        net::socket(AddressFamily::PACKET, SocketType::RAW, Some(net::eth::ALL)).unwrap()
    };
    let (socket, is_over) = (thread::spawn(open).join().unwrap(), AtomicBool::new(false));
    sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, 64 << 20))
        .unwrap();
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(Duration::from_millis(50)))
        .unwrap();
    let listen = || {
        let (mut all, mut packet) = (Vec::new(), vec![0; 1 << 17]);
        loop {
            match net::recv(&socket, &mut packet, RecvFlags::empty()) {
                Ok((len, _)) => all.extend(&packet[..len]),
                Err(_) if is_over.load(Ordering::SeqCst) => return all,
                Err(_) => {}
            }
        }
    };
    thread::scope(|scope| {
        let listener = scope.spawn(listen);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::SeqCst);
        outcome.map(|()| listener.join().unwrap()).unwrap()
    })
}

/// Runs `job` by default and then on a trusted network. It sends the tensors of `marks`.
fn check(marks: std::ops::Range<usize>, job: impl Fn(bool)) {
    for is_trusted in [false, true] {
        let packets = capture(|| job(is_trusted));
        let holds = |text: &[u8]| packets.windows(text.len()).any(|window| window == text);
        for mark in marks.clone() {
            assert_eq!(
                holds(&MARKS[mark].repeat(4)),
                is_trusted,
                "mark {mark} in {} bytes",
                packets.len()
            );
        }
        // The secrets that hetr makes are 32 hexadecimal digits.
        let mut words = packets.split(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        assert_eq!(words.find(|word| word.len() == 32).map(String::from_utf8_lossy), None);
        assert!(!holds(KEY.as_bytes()));
    }
}

/// A job with secrets in its environment.
fn job(is_trusted: bool) -> Job {
    let job = Job::new().with("HETR_CLUSTER_KEY", KEY).with("HF_TOKEN", KEY);
    job.with("HETR_TRUSTED_NETWORK", if is_trusted { "1" } else { "0" })
}

fn flag(is_trusted: bool) -> &'static str {
    if is_trusted { "--trusted-network" } else { "" }
}

#[test]
#[ignore = "needs network namespaces"]
fn nodes_show_no_tensor_and_no_key() {
    if is_among_hosts() {
        // A node that trusts the network still encrypts for a client that does not.
        let nodes = [0, 1, 2].map(|host| Node::on(host, "--trusted-network"));
        check(0..1, |is_trusted| {
            job(false)
                .start("", &format!("marked --nodes {} {}", list(&nodes), flag(is_trusted)))
                .succeeds();
        });
        // The flag overrides the variable.
        check(0..1, |is_trusted| {
            let flags = format!("marked --nodes {} --trusted-network={is_trusted}", list(&nodes));
            job(true).start("", &flags).succeeds();
        });
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn ranks_collectives_stores_and_federations_show_no_tensor_and_no_secret() {
    if is_among_hosts() {
        check(0..4, |is_trusted| {
            let starter = launch(&format!("--hostfile /run/hostfile {}", flag(is_trusted)));
            for scenario in ["marked", "marked-systems"] {
                Job::new().start(&starter, scenario).succeeds();
            }
        });
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn ranks_of_srun_and_torchrun_show_no_tensor_and_no_secret() {
    if !is_among_hosts() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    for variables in [
        "SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=7 SLURM_PROCID",
        "TORCHELASTIC_RUN_ID=x MASTER_ADDR=host0 MASTER_PORT=7000 WORLD_SIZE=3 HETR_JOB_SECRET=0123456789abcdef0123456789abcdef RANK",
    ] {
        check(0..1, |is_trusted| {
            let start = |rank| {
                let starter =
                    format!("{} env {variables}={rank}", entering(&format!("host{rank}")));
                job(is_trusted)
                    .with("HETR_CACHE", cache.path().to_str().unwrap())
                    .start(&starter, "marked")
            };
            drop([0, 1, 2].map(start).map(Job::succeeds));
        });
    }
}

#[test]
#[ignore = "needs --features mpi, and network namespaces"]
fn servers_show_no_tensor_and_no_secret_mpi() {
    if is_among_hosts() {
        check(0..1, |is_trusted| {
            let job = job(false).with("HETR_JOB_SECRET", KEY);
            job.start("", &format!("marked --hostfile /run/hostfile {}", flag(is_trusted)))
                .succeeds();
        });
    }
}

#[test]
#[ignore = "needs --features mpi, and network namespaces"]
fn ranks_of_mpirun_show_no_tensor_and_no_secret_mpi() {
    if !is_among_hosts() {
        return;
    }
    let starter = match own_mpirun() {
        (program, true) => {
            format!("{program} -launcher rsh -launcher-exec /run/rsh -f /run/hostfile -n 3")
        }
        (program, false) => format!(
            "env OMPI_MCA_plm_rsh_agent=/run/rsh PRTE_MCA_plm_ssh_agent=/run/rsh {program} --allow-run-as-root \
             --host host0,host1,host2 --bind-to none -x {} -x LD_LIBRARY_PATH -n 3",
            program::ARGUMENTS
        ),
    };
    check(0..1, |is_trusted| {
        drop(Job::new().start(&starter, &format!("marked {}", flag(is_trusted))).succeeds())
    });
}
