//! Warnings that are not lost in a program without a `tracing` subscriber.
//!
//! A global subscriber can be set only once, so hetr sets none, and asks at each warning instead.

use std::fmt::Arguments;
use std::io::{self, Write};

use tracing::subscriber::NoSubscriber;
#[doc(hidden)]
pub use tracing::{Level, event};

/// A `tracing` warning, which goes to stderr if the program has no subscriber.
#[macro_export]
macro_rules! warn {
    ($($message:tt)*) => { $crate::report!(WARN, $($message)*) };
}

/// The same for an error that cannot be returned.
#[macro_export]
macro_rules! error {
    ($($message:tt)*) => { $crate::report!(ERROR, $($message)*) };
}

#[doc(hidden)]
#[macro_export]
macro_rules! report {
    ($level:ident, target: $target:expr, $($message:tt)*) => {
        match format_args!($($message)*) {
            message => {
                $crate::log::event!(target: $target, $crate::log::Level::$level, "{message}");
                $crate::log::print_if_unheard($crate::log::Level::$level, message);
            }
        }
    };
    ($level:ident, $($message:tt)*) => {
        $crate::report!($level, target: module_path!(), $($message)*)
    };
}

#[doc(hidden)]
pub fn print_if_unheard(level: Level, message: Arguments<'_>) {
    let chosen = std::env::var("HETR_LOG").ok().and_then(|text| text.parse().ok());
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>())
        && level <= chosen.unwrap_or(tracing::level_filters::LevelFilter::WARN)
    {
        let kind = if level == Level::WARN { "warning" } else { "error" };
        // Names from a file must not steer the terminal.
        let text = message.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
        // In one write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("hetr: {kind}: {text}\n").as_bytes());
    }
}
