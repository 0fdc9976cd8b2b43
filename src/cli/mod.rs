//! The `hetr` command.

#[cfg(feature = "language")]
mod chat;
mod devices;
#[cfg(feature = "language")]
mod generate;
mod inputs;
#[cfg(feature = "language")]
mod language;
mod launch;
mod model;
mod node;
mod output;
mod plan;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod train;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use clap::{CommandFactory, Parser, ValueHint};
use hetr_launcher::signal;
use serde_json::json;

#[cfg(not(feature = "serve"))]
use self::LeftOut as Serve;
use self::output::{Format, remark};
#[cfg(feature = "serve")]
use self::serve::Serve;
#[cfg(not(feature = "language"))]
use self::{LeftOut as Chat, LeftOut as Generate};
#[cfg(feature = "language")]
use self::{chat::Chat, generate::Generate};
use crate::{Error, Result};

const ABOUT_FILES: &str = "\
A MODEL is an .onnx file, a graph in hetr's JSON, or OWNER/REPO[@REVISION][/FILE] on Hugging Face.
Tensors are .npz or .safetensors files, read by name, or NAME=FILE.npy.
Exit status: 0 when done, 1 after a failure, 2 for wrong usage, 128 + N after signal N.";

/// Runs, explains and trains a model on any devices, with the answer that one device would give.
#[derive(Parser)]
#[command(name = "hetr", version, after_help = ABOUT_FILES)]
struct Line {
    #[command(subcommand)]
    command: Command,
    /// Print results and errors as JSON, an object on each line
    #[arg(long, global = true, display_order = 500)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Compute a model's outputs
    #[command(after_help = "Examples:
  hetr run model.onnx --inputs batch.npz --output out.npz
  hetr run model.onnx --inputs pixels=cat.npy --devices cpu:0,cpu:1 --split tensor
  hetr run hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx --inputs tokens.npz")]
    Run(run::Run),
    /// Show how a model would be divided and what that costs, without running it
    #[command(after_help = "Examples:
  hetr plan model.onnx --axis batch=8 --devices cpu:0,cpu:1 --split pipeline
  hetr plan model.onnx --inputs batch.npz --after communication --dot plan.dot")]
    Plan(plan::Plan),
    /// Compare a placement with one device, and name the first op that differs
    #[command(after_help = "Example:
  hetr check model.onnx --inputs batch.npz --devices cpu:0,cpu:1 --shard fc.weight:0")]
    Check(run::Check),
    /// Time loading, the first call and later calls
    #[command(after_help = "Example:
  hetr bench model.onnx --inputs batch.npz --threads 4 --json")]
    Bench(run::Bench),
    /// Train or fine-tune a model's weights
    #[command(after_help = "Example:
  hetr train cnn.onnx --data train.npz --label y --loss cross-entropy --optimizer adamw \\
    --lr 1e-3 --batch 64 --epochs 3 --checkpoint saved --output weights.safetensors
  hetr run cnn.onnx --weights weights.safetensors --inputs test.npz --output out.npz
  hetr train bert.onnx --data train.npz --hold-out 0.1 --keep-best --label y --loss cross-entropy \\
    --lr 2e-5 --warm-up 0.1 --schedule linear --clip-norm 1 --batch 8 --accumulate 4 --epochs 3 \\
    --log metrics.jsonl --output tuned.onnx

To train the very parameters that a PyTorch module has, export it with optimize=False, or with
do_constant_folding=False in the older exporter.")]
    Train(Box<train::Train>),
    /// Continue a text with a language model
    #[command(after_help = "Examples:
  hetr generate openai-community/gpt2 --prompt 'The history of computing'
  hetr generate model.gguf --prompt 'Once' --nodes local,desktop:7000
  hetr generate ./llama --prompt 'Once' --temperature 0.8 --hostfile hosts --memory 4GiB")]
    Generate(Generate),
    /// Talk with a language model
    #[command(after_help = "Examples:
  hetr chat HuggingFaceTB/SmolLM2-360M-Instruct --system 'Answer in one sentence.'
  hetr chat model.gguf --nodes local,desktop:7000")]
    Chat(Chat),
    /// Offer a language model through the OpenAI API
    #[command(
        after_help = "The API key is in HETR_API_KEY. Where one is needed and none is set, it makes one and prints it.
Ctrl-C or SIGTERM lets running requests finish, and the exit status is then 0.

Examples:
  hetr serve model.gguf
  hetr serve model.gguf --listen 0.0.0.0:8000 --context 32768 --nodes local,desktop:7000"
    )]
    Serve(Serve),
    /// List the devices and launchers of this machine, and say why any is missing
    #[command(after_help = "Examples:
  hetr devices --test
  hetr devices --test attention --devices gpu:1")]
    Devices(devices::Devices),
    /// Print a script that completes this command in a shell
    #[command(after_help = "Example:
  source <(hetr completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Offer this machine's devices to those who have its key
    #[command(
        after_help = "The key is in HETR_CLUSTER_KEY. Without one, it makes one and prints the line to paste.

Example:
  hetr node --listen 0.0.0.0:7000
  HETR_CLUSTER_KEY=... hetr run model.onnx --inputs batch.npz --nodes local,desktop:7000"
    )]
    Node(node::Node),
    /// Start a program many times, as the ranks of one job. Needs no MPI
    #[command(after_help = "Examples:
  hetr launch -n 4 -- ./train --checkpoint saved
  hetr launch --hostfile hosts --restarts 3 -- ./train --checkpoint /shared/saved
  hetr launch -n 4 --servers 2 -- ./train-with-kvstore")]
    Launch(launch::Launch),
    /// Hold the keys of a distributed store, until its workers have left
    #[command(after_help = "Example, with the same HETR_JOB_SECRET set for all:
  hetr parameter-server --listen node1:7000 --snapshot server.safetensors
  HETR_KVSTORE_SERVERS=node1:7000 HETR_RANK=0 HETR_SIZE=2 ./train")]
    ParameterServer(launch::ParameterServer),
    /// Be one device of an MPI job. The library starts this through mpirun, or you do, for --attach
    #[command(
        after_help = "Example, with the driver's secret in the file that HETR_JOB_SECRET_FILE names:
  mpirun -n 4 --bind-to none -x HETR_JOB_SECRET_FILE hetr server --driver node1:7000"
    )]
    Server {
        /// Where the program that drives the job listens
        #[arg(long, value_name = "HOST:PORT")]
        driver: String,
        /// How long to wait for it to listen
        #[arg(long, value_name = "SECONDS", default_value_t = 600)]
        wait: u32,
        #[arg(long, hide = true)]
        key: Option<String>,
    },
    #[command(hide = true)]
    Agent,
}

/// Takes any arguments, so that the error can name the feature.
#[cfg(not(feature = "serve"))]
#[derive(clap::Args)]
struct LeftOut {
    #[arg(hide = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

/// Refuses `what`, which this build has left out.
#[cfg(not(all(feature = "distributed", feature = "onnx", feature = "serve")))]
fn needs_feature<T>(what: &str, feature: &str) -> Result<T> {
    Err(Error::Setting(format!(
        "{what} needs the cargo feature `{feature}`, which this hetr was built without"
    )))
}

/// Runs a command line, which starts with the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    crate::init_logging();
    let Line { command, json } = Line::parse_from(arguments);
    let format = if json { Format::Json } else { Format::Text };
    if matches!(command, Command::Run(_) | Command::Plan(_) | Command::Train(_)) {
        signal::clean_up_before_ending();
    }
    let outcome = match command {
        Command::Run(command) => command.carry_out(format),
        Command::Plan(command) => command.carry_out(format),
        Command::Check(command) => command.carry_out(format),
        Command::Bench(command) => command.carry_out(format),
        Command::Train(command) => command.carry_out(format),
        #[cfg(feature = "language")]
        Command::Generate(command) => command.carry_out(format),
        #[cfg(not(feature = "language"))]
        Command::Generate(_) => needs_feature("generating text", "language"),
        #[cfg(feature = "language")]
        Command::Chat(command) => command.carry_out(format),
        #[cfg(not(feature = "language"))]
        Command::Chat(_) => needs_feature("a chat", "language"),
        #[cfg(feature = "serve")]
        Command::Serve(command) => command.carry_out(format),
        #[cfg(not(feature = "serve"))]
        Command::Serve(_) => needs_feature("serving a model", "serve"),
        Command::Devices(command) => command.carry_out(format),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Line::command().mut_subcommands(with_hints),
                "hetr",
                &mut script,
            );
            let script = String::from_utf8_lossy(&script);
            format.show(script.trim_end(), json!({ "script": script }))
        }
        Command::Node(command) => command.carry_out(format),
        Command::Launch(command) => command.carry_out(format),
        #[cfg(feature = "distributed")]
        Command::ParameterServer(command) => command.carry_out(format),
        #[cfg(not(feature = "distributed"))]
        Command::ParameterServer(_) => needs_feature("a parameter server", "distributed"),
        Command::Server { driver, wait, key } => {
            hetr_launcher::serve(&driver, Duration::from_secs(wait.into()), key.as_deref())
                .map_err(Error::from)
                .and_then(|()| format.json(json!({ "driver": driver })))
        }
        Command::Agent => match hetr_launcher::launch::agent() {
            Ok(status) => return status,
            Err(problem) => Err(Error::Setting(problem)),
        },
    };
    let Err(error) = outcome else { return 0 };
    let Error::Interrupted { signal, checkpoint, .. } = &error else {
        remark(format!("error: {error}"));
        _ = format.json(json!({ "error": error.to_string() }));
        return 1;
    };
    let saved = checkpoint.as_ref().map(|path| path.to_string_lossy());
    _ = format.json(json!({ "error": error.to_string(), "checkpoint": saved }));
    let folder = checkpoint.as_deref().and_then(Path::parent).filter(|_| crate::rank() == 0);
    if let Some(folder) = folder {
        let flag = format!("--checkpoint {}", folder.display());
        remark(format!("{error}\nTo resume, run the same command with {flag}"));
    }
    signal::exit_status(*signal)
}

/// Shells offer file names for any value that has no hint.
fn with_hints(command: clap::Command) -> clap::Command {
    command.mut_args(|flag| match flag.get_value_hint() {
        ValueHint::Unknown if flag.get_action().takes_values() => flag.value_hint(ValueHint::Other),
        _ => flag,
    })
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("write a number that is not negative, such as 1e-3")
}
