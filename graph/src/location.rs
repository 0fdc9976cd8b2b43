//! The line of the user's program that made an op.

use std::panic::Location;
use std::path::Path;

/// The caller's line, unless it is one of hetr or of the standard library, which tells a user
/// nothing.
#[track_caller]
pub(crate) fn users_line() -> Option<&'static Location<'static>> {
    Some(Location::caller()).filter(|at| !is_library(Path::new(at.file()), Path::new(file!())))
}

/// Finds hetr's crates by where `this_file` is: beside each other in a registry or a vendor folder,
/// and otherwise as in the repository.
fn is_library(file: &Path, this_file: &Path) -> bool {
    // A method that is passed to `map` is called from there.
    if file.ancestors().any(|folder| folder.ends_with("library/core/src")) {
        return true;
    }
    let Some(own) = this_file.ancestors().nth(2) else { return false };
    let (Some(root), Some(name)) = (own.parent(), own.file_name()) else { return false };
    let is_in = |folder: &str| file.starts_with(root.join(folder).join("src"));
    let mut crates = ["graph", "onnx", "runtime", "train", "language", "distributed"].into_iter();
    match name.to_string_lossy().strip_prefix("hetr-graph") {
        Some(version) => {
            is_in(&format!("hetr{version}"))
                || crates.any(|name| is_in(&format!("hetr-{name}{version}")))
        }
        None => is_in("") || crates.any(is_in),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hetrs_files_are_told_from_the_users_however_it_is_fetched() {
        for (this_crate, own, users) in [
            ("graph", ["src/cli/train.rs", "onnx/src/build.rs"], "examples/gpt.rs"),
            (
                "/a/hetr/graph",
                ["/a/hetr/train/src/nn/mod.rs", "/a/hetr/graph/src/lib.rs"],
                "src/main.rs",
            ),
            (
                "/r/hetr-graph-0.1.0",
                ["/r/hetr-train-0.1.0/src/nn/mod.rs", "/r/hetr-onnx-0.1.0/src/build.rs"],
                "/r/hetr-zoo-0.1.0/src/lib.rs",
            ),
            (
                "vendor/hetr-graph",
                ["vendor/hetr/src/lib.rs", "/rustc/f2d3/library/core/src/ops/function.rs"],
                "src/main.rs",
            ),
        ] {
            let this_file = Path::new(this_crate).join("src/location.rs");
            assert!(own.iter().all(|file| is_library(Path::new(file), &this_file)), "{own:?}");
            assert!(!is_library(Path::new(users), &this_file), "{users}");
        }
    }
}
