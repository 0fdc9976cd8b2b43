//! The line of the user's program that made an op.

use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The caller's line, unless it is one of hetr or of the standard library, which tells a user
/// nothing.
#[track_caller]
pub(crate) fn users_line() -> Option<&'static Location<'static>> {
    static OWN: LazyLock<Vec<PathBuf>> = LazyLock::new(|| own_folders(Path::new(file!())));
    Some(Location::caller()).filter(|at| !is_library(at.file(), &OWN))
}

fn is_library(file: &str, own_folders: &[PathBuf]) -> bool {
    // A method that is passed to `map` is called from the standard library.
    file.contains("library/core/src/")
        || own_folders.iter().any(|folder| Path::new(file).starts_with(folder))
}

/// Finds hetr's crates by where `this_file` is: beside each other in a registry or a vendor folder,
/// and otherwise as in the repository.
fn own_folders(this_file: &Path) -> Vec<PathBuf> {
    let Some(own) = this_file.ancestors().nth(2) else { return Vec::new() };
    let (Some(root), Some(name)) = (own.parent(), own.file_name()) else { return Vec::new() };
    let folder = |own: &str| match name.to_string_lossy().strip_prefix("hetr-graph") {
        Some(version) if own.is_empty() => format!("hetr{version}"),
        Some(version) => format!("hetr-{own}{version}"),
        None => own.into(),
    };
    let crates = ["", "graph", "onnx", "runtime", "train", "language", "distributed"];
    crates.map(|own| root.join(folder(own)).join("src")).into()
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
            let folders = own_folders(&Path::new(this_crate).join("src/location.rs"));
            assert!(own.iter().all(|file| is_library(file, &folders)), "{own:?}");
            assert!(!is_library(users, &folders), "{users}");
        }
    }
}
