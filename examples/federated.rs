//! Federated averaging on Fashion-MNIST, in one process or across many.

#[path = "models/mnist_files.rs"]
mod mnist_files;

use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use hetr::data::Arrays;
use hetr::federated::{Clients, Network, Partition, Server, Training};
use hetr::nn::Linear;
use hetr::optim::Sgd;
use hetr::train::{Metric, evaluate};
use hetr::{Codec, DType, Flags, Graph};
use mnist_files::load;

/// A command line would show the secret to other users.
const SECRET: &str = "HETR_FEDERATION_SECRET";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    /// The server and all the clients in this process
    Standalone,
    /// Rank 0
    Server,
    /// Another rank, with its share of the clients
    Client,
}

/// Federated averaging on Fashion-MNIST. The roles server and client need a shared secret in
/// HETR_FEDERATION_SECRET, and the same --clients, --world-size, --dirichlet and --seed.
#[derive(Parser)]
#[command(mut_arg("threads", |flag| flag.default_value("1").help("Threads per CPU device")))]
struct Args {
    /// What this process is
    #[arg(long, value_enum, default_value = "standalone")]
    role: Role,
    /// The number of clients in all
    #[arg(long, default_value_t = 100)]
    clients: usize,
    /// The number of rounds
    #[arg(long, default_value_t = 100)]
    rounds: u64,
    /// The part of the clients that trains in a round
    #[arg(long, default_value_t = 0.1)]
    sample: f64,
    /// The smaller, the fewer classes each client has
    #[arg(long, default_value_t = 0.5)]
    dirichlet: f64,
    /// How uploads are compressed, such as topk:0.05 or qsgd:4
    #[arg(long, value_name = "CODEC", default_value = "none")]
    upload: Codec,
    /// FedProx's pull towards the server's model
    #[arg(long, value_name = "MU", default_value_t = 0.0)]
    proximal: f64,
    /// Seconds that a client has for its update
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    deadline: u64,
    /// Save each round in this file, and resume from it
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// How many clients this process trains at once [default: one for each core]
    #[arg(long, value_name = "N")]
    trainers: Option<NonZeroUsize>,
    /// The folder of train-images-idx3-ubyte and its three companions, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// The seed of the weights, the partition and the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    link: Link,
    #[command(flatten)]
    placement: Flags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
struct Link {
    /// Where the server listens
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:3002")]
    address: String,
    /// The number of processes, the server included
    #[arg(long, default_value_t = 2)]
    world_size: usize,
    /// Which of the clients' processes this is, from 1
    #[arg(long, default_value = "1")]
    rank: NonZeroUsize,
    /// Seconds to wait for the other end to come, or to come back
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u64,
    /// The server's certificate chain, or for a client the certificates to trust
    #[arg(long, value_name = "PEM")]
    certificate: Option<PathBuf>,
    /// The server's private key
    #[arg(long, value_name = "PEM", requires = "certificate")]
    key: Option<PathBuf>,
    /// Do not encrypt where the other end says so too
    #[arg(long)]
    allow_plaintext: bool,
}

impl Link {
    fn connect(&self, rank: usize) -> Result<Network, Box<dyn Error>> {
        let secret = std::env::var(SECRET)
            .map_err(|_| format!("set {SECRET}; `openssl rand -hex 16` makes a secret"))?;
        let builder = Network::builder(&self.address, self.world_size, rank, &secret)
            .timeout(Duration::from_secs(self.timeout));
        let builder = match (&self.certificate, &self.key) {
            (Some(chain), Some(key)) => builder.tls_identity(chain, key),
            (Some(authorities), None) => builder.tls_trust(authorities),
            (None, _) => builder,
        };
        Ok(if self.allow_plaintext { builder.allow_plaintext() } else { builder }.connect()?)
    }

    /// The clients of this rank. They run consecutively by rank.
    fn share(&self, clients: usize) -> Range<usize> {
        let start = |rank: usize| clients * (rank - 1) / (self.world_size - 1);
        start(self.rank.get())..start(self.rank.get() + 1)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    hetr::init_logging();
    let args = Args::parse();

    let g = Graph::with_seed(args.seed);
    let (batch, class) = (g.open_axis("batch"), g.axis("class", 10));
    let pixels = [g.axis("y", 28), g.axis("x", 28)];
    let (first, second) = (g.axis("first", 200), g.axis("second", 200));
    let images = g.input::<u8>("images", [batch, pixels[0], pixels[1]]);
    let labels = g.input::<u8>("labels", batch);
    let h = Linear::new("dense0", pixels, first).apply(images.cast(DType::F32) / 255.0).relu();
    let h = Linear::new("dense1", first, second).apply(h).relu();
    let logits = Linear::new("out", second, class).apply(h);
    let loss = logits.cross_entropy(labels, class).mean(batch);
    let training = Training::new(loss, Sgd::new(0.1)).batch(50).epochs(2).proximal(args.proximal);

    let hetr = args.placement.builder().build()?;
    let server = server(&args, training.model(&hetr)?);
    let model = if args.role == Role::Server {
        server.serve(&args.link.connect(0)?)?
    } else {
        let data = load(&args.data, "train")?;
        let partition = Partition::Dirichlet(args.dirichlet);
        let parts = partition.split(data.get::<u8>("labels")?, args.clients, args.seed)?;
        let count = args.trainers.map_or_else(std::thread::available_parallelism, Ok)?;
        let transformers = (0..count.get()).map(|_| args.placement.builder().build());
        let transformers = transformers.collect::<Result<Vec<_>, _>>()?;
        let trainer = |hetr| training.trainer(hetr, &data, |client| parts[client].clone());
        let trainers = transformers.iter().map(trainer).collect::<Result<Vec<_>, _>>()?;
        if args.role == Role::Client {
            let network = args.link.connect(args.link.rank.get())?;
            return Ok(Clients::new(args.link.share(args.clients), trainers).join(&network)?);
        }
        server.simulate(Clients::new(0..args.clients, trainers))?
    };

    training.set_model(&hetr, &model)?;
    let test = load(&args.data, "t10k")?;
    let tested = evaluate(&hetr, &[Metric::accuracy(logits, labels, class)], &test, 500)?;
    Ok(writeln!(io::stdout(), "accuracy {}", tested["accuracy"])?)
}

fn server(args: &Args, model: Arrays) -> Server<'_> {
    let (mut uploaded, mut start) = (0, None);
    let server = Server::new(model, args.clients)
        .rounds(args.rounds)
        .sample(args.sample, args.seed)
        .deadline(Duration::from_secs(args.deadline))
        .compress(args.upload)
        .on_round(move |round, _| {
            uploaded += round.uploaded;
            let seconds = start.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
            if round.number % 10 == 0 || round.number == args.rounds || !round.lost.is_empty() {
                let (accepted, lost) = (round.accepted.len(), round.lost.len());
                _ = writeln!(
                    io::stderr(),
                    "round {}: {accepted} updates, {lost} lost; {:.1} MB so far in {seconds:.2} s",
                    round.number,
                    uploaded as f64 / 1e6
                );
            }
            Ok(ControlFlow::Continue(()))
        });
    args.checkpoint.iter().fold(server, Server::checkpoint)
}
