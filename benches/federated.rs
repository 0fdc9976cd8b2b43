//! A federated server under load, for `benches/federated.py`.
//!
//! `federated CLIENTS` serves three rounds of a model of 0.8 MB to that many clients, each on a
//! connection of its own and all in every round, and prints its peak memory. The clients are in a
//! second process, and answer at once.

use std::error::Error;
use std::ops::ControlFlow;
use std::process::Command;
use std::time::{Duration, Instant};

use hetr::data::Arrays;
use hetr::federated::{Clients, Network, Server, Trainer};
use hetr::ndarray::Array2;
use hetr_comm::channel::Secret;

const ROUNDS: u64 = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let args = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let clients: usize = args.first().map_or(Ok(1000), |count| count.parse())?;
    let connect = |address: &str, rank, secret: &Secret| {
        let builder = Network::builder(address, clients + 1, rank, secret.expose());
        builder.timeout(Duration::from_secs(60)).connect()
    };
    if let Some(address) = args.get(1) {
        let secret = Secret::from_environment()?;
        return std::thread::scope(|scope| {
            for client in 0..clients {
                let network = connect(address, client + 1, &secret)?;
                let echo = Trainer::new(|_, _, model| Ok((model.clone(), 1)));
                scope.spawn(move || {
                    Clients::new(client..client + 1, [echo]).join(&network).unwrap()
                });
            }
            Ok(())
        });
    }

    let secret = Secret::random();
    let network = connect("127.0.0.1:0", 0, &secret)?;
    let mut others = Command::new(std::env::current_exe()?);
    others.args([clients.to_string(), network.address().to_string()]);
    let mut others = others.env(Secret::VARIABLE, secret.expose()).spawn()?;
    let (model, mut ends) =
        (Arrays::new().with("w", &Array2::<f32>::ones((1000, 200))), Vec::new());
    let server = Server::new(model, clients).rounds(ROUNDS).on_round(|round, _| {
        assert_eq!(round.accepted.len(), clients, "{round:?}");
        ends.push(Instant::now());
        Ok(ControlFlow::Continue(()))
    });
    server.serve(&network)?;
    others.wait()?;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak_mb = peak.ok_or("no peak memory")?.trim().parse::<f64>()? * 1024.0 / 1e6;
    let round_ms = (ends[ends.len() - 1] - ends[0]).as_secs_f64() * 1e3 / (ROUNDS - 1) as f64;
    println!(r#"{{"clients": {clients}, "peak_mb": {peak_mb:.1}, "round_ms": {round_ms:.1}}}"#);
    Ok(())
}
