//! Showing the `tracing` events of hetr without a subscriber of one's own. Warnings need none: see
//! `hetr_comm::warn`.

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Prints log events on stderr, each with its rank. `HETR_LOG` chooses them, as in `debug` or
/// `hetr_comm=trace`; the default is `warn`. It does nothing if the program has a subscriber.
///
/// ```
/// hetr::init_logging();
/// ```
pub fn init_logging() {
    let chosen =
        hetr_launcher::world::environment::variable("HETR_LOG").and_then(|text| text.parse().ok());
    let chosen = chosen.unwrap_or_else(|| Targets::new().with_default(tracing::Level::WARN));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| hetr_io::screen::Stderr)
        .with_timer(RankTag);
    let _ = tracing_subscriber::registry().with(lines).with(chosen).try_init();
}

/// What starts a line: the rank, and the time.
struct RankTag;

impl tracing_subscriber::fmt::time::FormatTime for RankTag {
    fn format_time(
        &self,
        line: &mut tracing_subscriber::fmt::format::Writer<'_>,
    ) -> std::fmt::Result {
        if let Ok(Some((rank, _))) = hetr_launcher::world::place() {
            write!(line, "[rank {rank}] ")?;
        }
        tracing_subscriber::fmt::time::SystemTime.format_time(line)
    }
}
