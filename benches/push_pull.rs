//! Times `push_pull` at each size in bytes that is given, as one rank of a job. Rank 0 prints the
//! median microseconds of each. `collective.py` runs it.

use std::time::Instant;

use hetr::collective::{Group, Reduce};
use hetr::ndarray::Array1;

fn main() -> hetr::Result<()> {
    let group = Group::init()?;
    for bytes in std::env::args().filter_map(|argument| argument.parse::<usize>().ok()) {
        let (name, mut tensor) = (bytes.to_string(), Array1::<f32>::ones(bytes / 4));
        let mut times = Vec::new();
        for _ in 0..((1 << 28) / bytes.max(1)).clamp(9, 1000) {
            let since = Instant::now();
            group.push_pull_in_place(&name, &mut tensor, Reduce::Mean)?;
            times.push(since.elapsed());
        }
        times.sort();
        if group.rank() == 0 {
            println!("{}", times[times.len() / 2].as_secs_f64() * 1e6);
        }
    }
    Ok(())
}
