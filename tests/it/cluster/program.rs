//! What the tests start as a user's program. It works in the current folder.

use std::convert::Infallible;
use std::io::Write;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs, process, thread};

use clap::Parser;
use hetr::data::{Arrays, Dataset};
use hetr::ndarray::{Array1, Array2};
use hetr::optim::Sgd;
use hetr::train::{Checkpoints, Fit};
use hetr::{Device, Devices, Error, Feed, Flags, Graph, Init, Transformer, rank, ranks};

use crate::gpt::{Size, TOKENS, gpt};

pub const ARGUMENTS: &str = "HETR_TEST_ARGUMENTS";
const SIZE: Size = Size { layers: 2, width: 16, heads: 4, context: 8 };

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Args {
    /// `train`, or what rank 1 does at step 2 of a loop of sums.
    scenario: String,
    #[arg(long, default_value_t = 4)]
    steps: u64,
    /// Save every other step, and restart servers this often.
    #[arg(long)]
    restarts: Option<u32>,
    /// Save every other step, and leave restarts to the default.
    #[arg(long)]
    saves: bool,
    /// Wait after this step until there is a file called `go`.
    #[arg(long)]
    pause: Option<u64>,
    #[command(flatten)]
    placement: Flags,
}

fn say(line: String) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

#[test]
#[ignore = "is started by other tests"]
fn main() {
    let Ok(arguments) = env::var(ARGUMENTS) else { return };
    if ranks() > 1 {
        super::note_process(&rank().to_string());
    }
    if !arguments.starts_with("unheard") {
        hetr::init_logging();
    }
    // Left to itself, so small a model would stay on one device.
    let split = if arguments.contains("--split") { "" } else { "--split data" };
    let args = Args::parse_from(format!("{arguments} {split}").split_whitespace());
    let outcome = match args.scenario.strip_prefix("collective:") {
        Some(scenario) => super::collective::program(scenario),
        None if args.scenario.starts_with("kvstore:") => {
            super::kvstore::program(&args.scenario[8..])
        }
        None if args.scenario.starts_with("train") => train(&args),
        None if args.scenario == "absent" && rank() == 1 => Ok(()),
        None if args.scenario == "by-name" => super::hosts::meet_by_name(),
        None if args.scenario == "marked" => super::capture::pass_on(&args.placement),
        None if args.scenario == "marked-systems" => super::capture::use_all_systems(),
        None if args.scenario == "soak:store" => super::soak::store::program(),
        None if args.scenario == "soak:federation" => super::soak::federation::program(),
        None if args.scenario == "random" => {
            crate::random_graphs::run_cases(560..580, Transformer::builder(), 0);
            Ok(())
        }
        None if args.scenario == "astray" => astray(),
        None if args.scenario == "replicas" => replicas(),
        None if args.scenario == "unheard" => unheard(),
        None => sums(&args),
    };
    if args.scenario.ends_with("-early") {
        thread::sleep(Duration::from_millis(500));
    }
    process::exit(
        outcome.map_or_else(|error| (say(format!("[{}] error: {error}", rank())), 1).1, |()| 0),
    );
}

fn pause(args: &Args, step: u64) {
    say(format!("[{}] step {step} is done", rank()));
    while args.pause == Some(step) && !fs::exists("go").unwrap() {
        thread::sleep(Duration::from_millis(20));
    }
}

struct Tokens {
    read: AtomicUsize,
    /// How many rows can be read.
    limit: usize,
}

impl Dataset for Tokens {
    fn len(&self) -> usize {
        600
    }

    fn batch(&self, rows: &[usize]) -> hetr::Result<Arrays> {
        if self.read.fetch_add(rows.len(), Ordering::SeqCst) > self.limit {
            return Err(Error::data("the disk is on fire"));
        }
        let token = |shift| {
            Array2::from_shape_fn((rows.len(), SIZE.context), |(row, at)| {
                (rows[row] * (at + shift + 3) % TOKENS) as i64
            })
        };
        Ok(Arrays::new().with("tokens", &token(0)).with("targets", &token(1)))
    }
}

fn train(args: &Args) -> hetr::Result<()> {
    let (g, hetr) = (Graph::with_seed(3), args.placement.builder().build()?);
    let limit = if args.scenario == "train-on-fire" && rank() == 1 { 25 } else { usize::MAX };
    let (loss, data) = (gpt(&g, SIZE).loss(), Tokens { read: 0.into(), limit });
    let mut last = f64::NAN;
    let fit = Fit::new(loss, Sgd::new(0.05).momentum(0.9)).batch(6).steps(args.steps).on_step(
        |progress| {
            pause(args, progress.step);
            last = progress.metrics["loss"];
            Ok(ControlFlow::Continue(()))
        },
    );
    let saves = args.saves || args.restarts.is_some();
    let fit = if saves { fit.checkpoints(Checkpoints::new("saved").every(2)) } else { fit };
    let fit = args.restarts.into_iter().fold(fit, Fit::restarts);
    fit.run(&hetr, &data)?;
    if rank() == 0 && last.is_finite() {
        fs::write("loss", last.to_string()).unwrap();
    }
    hetr.save(g.variables(), "weights")?;
    say(format!("[{}] read {:?} rows for {:?}", rank(), data.read, hetr.transformers()));
    Ok(())
}

/// Each rank provides its own row of four numbers, and all get the sum of the rows.
fn sums(args: &Args) -> hetr::Result<()> {
    let (g, hetr) = (Graph::new(), args.placement.builder().build()?);
    let (row, column) = (g.open_axis("row"), g.axis("column", 4));
    let scale = if args.scenario == "differ" && rank() == 1 { 2.0 } else { 1.0 };
    let bias = g.variable::<f32>("bias", column, Init::Zeros);
    let sum = g.input::<f32>("x", [row, column]).sum(row) * scale + bias;
    let computation = hetr.computation([sum])?;
    let rows = ranks().max(3);
    for step in 1..=args.steps {
        let event = if (rank(), step) == (1, 2) { &*args.scenario } else { "" };
        match event {
            "panic" | "panic-early" => panic!("on purpose"),
            "error" => return Err(Error::data("on purpose")),
            "exit" | "exit-early" => process::exit(0),
            "kill" => _ = super::signal(process::id() as i32, "KILL"),
            "stop" => _ = super::signal(process::id() as i32, "STOP"),
            "get" => drop(hetr.get::<f32>(bias)?),
            _ => {}
        }
        if step == 2 && args.scenario == "set" {
            hetr.set(bias, &Array1::from_elem(4, rank() as f32))?;
        }
        let provide = |region: &[Range<usize>]| {
            assert!(ranks() == 1 || region[0] == (rank()..rank() + 1), "{region:?}");
            let shape = (region[0].len(), if event == "misfeed" { 5 } else { 4 });
            Ok::<_, Infallible>(Array2::from_shape_fn(shape, |(row, at)| {
                ((region[0].start + row) * (at + 1)) as f32
            }))
        };
        match computation.run([Feed::from_fn("x", &[rows, 4], provide)]) {
            Ok(results) => say(format!("[{}] sum {}", rank(), results.get::<f32>(sum)?)),
            Err(error @ (Error::Rank { .. } | Error::Input(_))) => {
                say(format!("[{}] refused: {error}", rank()))
            }
            Err(error) => return Err(error),
        }
        if ranks() == 1 || rank() == 1 {
            pause(args, step);
        }
    }
    Ok(())
}

/// All ranks read all of `shift`, which in the second call differs on one of them.
fn replicas() -> hetr::Result<()> {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let row = g.axis("row", ranks());
    let sum = g.on(Devices::cpu(0..ranks() as u32).parallel(row), || {
        (g.input::<f32>("x", row) + g.input::<f32>("shift", [])).sum(row)
    });
    // No other rank reads this one's element of `x`, so the rest may be anything.
    let x = Array1::from_elem(ranks(), rank() as f32);
    for shift in [1f32, 1.0 + f32::from(rank() == 2), 2.0] {
        let shift = hetr::ndarray::arr0(shift);
        match hetr.computation([sum])?.run([Feed::new("x", &x), Feed::new("shift", &shift)]) {
            Ok(results) => say(format!("sum {}", results.scalar::<f32>(sum)?)),
            Err(error) => say(format!("refused: {error}")),
        }
    }
    Ok(())
}

/// Causes a warning in a program without a subscriber: a worker has the wrong secret.
fn unheard() -> hetr::Result<()> {
    let server = hetr::kvstore::Server::bind("127.0.0.1:0")?.secret("the secret of this job");
    let worker = hetr::kvstore::KvStore::builder("dist_sync").rank(0, 1);
    let worker = worker.servers([server.address().to_string()]).secret("that of another job");
    thread::spawn(|| server.run());
    assert!(worker.build().is_err());
    while !fs::exists("go").unwrap() {
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Calls in which one of three ranks differs from the others, and says how each ends.
fn astray() -> hetr::Result<()> {
    let (g, hetr) = (Graph::new(), Transformer::builder().memory(1 << 20).build()?);
    let tell = |what: &str, outcome: hetr::Result<f32>| say(format!("{what}: {outcome:?}"));
    let total_on = |id, len| {
        let axis = g.axis(&format!("of {len}"), len);
        let sum = g.on(Device::cpu(id), || {
            g.variable::<f32>(&format!("v{id}"), axis, Init::Constant(1.0)).sum(axis)
        });
        hetr.computation([sum])?.run([])?.scalar::<f32>(sum)
    };
    // The plan that is refused has taken the rank of the spare `cpu:1`.
    total_on(0, 2)?;
    assert!(matches!(total_on(7, 1 << 20), Err(Error::OverBudget { .. })));
    tell("remapped", total_on(1, 5));

    let (row, hetr) = (g.axis("row", 3), Transformer::new());
    let (w, sum) = g.on(Devices::cpu(0..3).parallel(row), || {
        let w = g.variable::<f32>("w", [], Init::Constant(1.0));
        (w, (g.input::<f32>("x", row) * w).sum(row))
    });
    let (x, computation) = (Array1::from_iter([1f32, 2.0, 3.0]), hetr.computation([sum])?);
    let feeds = || [Feed::new("x", &x)];
    let misfit = || Array1::<f32>::zeros(2).into_dyn();
    let nine = if rank() == 1 { misfit() } else { hetr::ndarray::arr0(9.0).into_dyn() };
    for _before_and_after_the_first_run in 0..2 {
        tell("set", hetr.set(w, &nine).map(|()| 0.0));
        tell("sum", computation.run(feeds())?.scalar(sum));
    }
    tell("get", hetr.get::<f32>(if rank() == 1 { sum } else { w }).map(|_| 0.0));
    tell("save", hetr.save([w], if rank() == 1 { "w.npz" } else { "w" }).map(|()| 0.0));
    let own = || feeds().into_iter().filter(|_| rank() != 1);
    tell("check", computation.check(own(), 1e-4).map(|_| 0.0));
    tell("profile", computation.profile(own(), 1).map(|_| 0.0));
    // As if one host had a stale copy.
    let path = format!("{}.safetensors", rank());
    Arrays::new().with("w", &hetr::ndarray::arr0(rank().max(1) as f32)).write(&path)?;
    tell("load", hetr.load([w], path).map(|()| 0.0));
    tell("sum", computation.run(feeds())?.scalar(sum));

    let other = Transformer::new();
    let twin = other.computation([sum])?;
    twin.run(feeds())?;
    (if rank() == 1 { twin } else { computation }).run(feeds()).map(drop)
}
