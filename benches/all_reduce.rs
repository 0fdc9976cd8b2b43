//! Times the all-reduce that a graph's devices use, as `peers/all_reduce.c` times MPI's. Start it
//! with `mpirun` or `hetr launch`, and give it sizes in bytes.

use std::time::Instant;

use hetr::{DType, Device};
use hetr_comm::Communicator;
use hetr_graph::program::{Collective, CollectiveKind};
use hetr_graph::{Reduction, apportion};
use hetr_launcher::world::World;

const LAPS: usize = 9;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let link = World::join()?
        .link(hetr_comm::net::is_trusted(None)?)
        .map_err(|failure| failure.to_string())?;
    let (mut communicator, ranks) = (Communicator::new(link), Vec::from_iter(0..hetr::ranks()));
    for bytes in std::env::args().filter_map(|argument| argument.parse::<usize>().ok()) {
        let collective = Collective {
            kind: CollectiveKind::AllReduce(Reduction::Sum),
            group: ranks.iter().map(|&rank| Device::cpu(rank as u32)).collect(),
            dtype: DType::F32,
            rows: 1,
            bounds: apportion(bytes / 4, &vec![1; ranks.len()]).into(),
            width: 1,
            compression: None,
        };
        let filled = |value: usize| (value as f32).to_ne_bytes().repeat(bytes / 4);
        let (input, mut output) = (filled(1), filled(0));
        let repeats = ((16 << 20) / bytes).clamp(1, 2000);
        let mut laps = Vec::new();
        for _ in 0..LAPS {
            communicator.any(&ranks, false)?;
            let since = Instant::now();
            for _ in 0..repeats {
                communicator.collective(&collective, &ranks, &input, &mut output)?;
            }
            laps.push(since.elapsed().as_secs_f64() * 1e6 / repeats as f64);
        }
        assert!(output == filled(ranks.len()), "the sum is wrong");
        laps.sort_by(f64::total_cmp);
        if hetr::rank() == 0 {
            println!(r#"{{"bytes": {bytes}, "us": {:.3}}}"#, laps[LAPS / 2]);
        }
    }
    Ok(())
}
