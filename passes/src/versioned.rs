//! The TOML files that users write, whose mistakes are named with their line.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::PlacementError;

#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<u64>>,
}

/// Where the lines of a text break.
pub struct Lines(Vec<usize>);

impl Lines {
    pub fn of(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    /// The line that byte `offset` is on.
    pub fn at(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|&at| at < offset)
    }
}

/// Another version is refused as that, rather than for its keys.
pub fn parse<T: DeserializeOwned>(text: &str, version: u64) -> Result<T, PlacementError> {
    let error = |offset, problem| PlacementError { line: Lines::of(text).at(offset), problem };
    let explain = |cause: toml::de::Error| {
        error(cause.span().map_or(0, |span| span.start), cause.message().into())
    };
    match toml::from_str::<Header>(text).map_err(explain)?.version {
        Some(found) if *found.get_ref() != version => {
            let problem =
                format!("this hetr reads only version {version}, not {}", found.get_ref());
            Err(error(found.span().start, problem))
        }
        _ => toml::from_str(text).map_err(explain),
    }
}
