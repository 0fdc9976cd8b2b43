//! The progress bars on stderr, which all share so that none draws over another or over a message.

use std::env;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressDrawTarget};

/// It is hidden unless stderr is a terminal, and by `HETR_PROGRESS=0`.
pub static SCREEN: LazyLock<MultiProgress> = LazyLock::new(|| match env::var("HETR_PROGRESS") {
    Ok(value) if value == "0" => MultiProgress::with_draw_target(ProgressDrawTarget::hidden()),
    _ => MultiProgress::new(),
});

/// Stderr, which takes the bars away for each write. Write whole lines.
pub struct Stderr;

impl std::io::Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let write = || std::io::stderr().write_all(bytes).map(|()| bytes.len());
        if SCREEN.is_hidden() { write() } else { SCREEN.suspend(write) }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
