//! A fuzz target for each parser. It hands any bytes to the parser, and uses what that accepts as
//! the product would. Any error is fine but an internal one; a panic, a hang or a large allocation
//! is a fault.

mod gguf;
mod language;
mod messages;
mod models;
mod settings;
mod stored;

use std::fs;
use std::path::{Path, PathBuf};

use hetr::{Error, LaunchError};
use tempfile::TempDir;

/// One parser.
pub struct Target {
    /// For `scripts/fuzz`, and of its folder in `regressions`.
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($module:ident::$name:ident $seeds:ident,)*) => {
        &[$(Target { name: stringify!($name), run: $module::$name, seeds: $module::$seeds }),*]
    };
}

/// All of them.
pub const TARGETS: &[Target] = targets![
    stored::npy_or_idx npy_or_idx_seeds,
    stored::npz_or_safetensors npz_or_safetensors_seeds,
    stored::checkpoint checkpoint_seeds,
    stored::snapshot snapshot_seeds,
    models::onnx onnx_seeds,
    models::graph_json graph_json_seeds,
    gguf::gguf gguf_seeds,
    language::model_config model_config_seeds,
    language::openai_request openai_request_seeds,
    language::tool_calls tool_calls_seeds,
    settings::placement_file placement_file_seeds,
    settings::cluster_file cluster_file_seeds,
    settings::flags_and_hostfile flags_and_hostfile_seeds,
    messages::channel channel_seeds,
    messages::codec codec_seeds,
    messages::program program_seeds,
    messages::store_calls store_calls_seeds,
    messages::package package_seeds,
];

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/it/fixtures").join(path)
}

fn fixtures<const N: usize>(paths: [&str; N]) -> Vec<Vec<u8>> {
    paths.map(|path| fs::read(fixture(path)).unwrap()).into()
}

/// A file with these contents, for as long as its folder is kept.
fn file(name: &str, bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn is_accepted<T>(outcome: hetr::Result<T>) -> bool {
    if let Err(error @ (Error::Internal(_) | Error::Launch(LaunchError::Failed { .. }))) = &outcome
    {
        panic!("{error}");
    }
    outcome.inspect_err(|error| _ = cfg!(test).then(|| println!("{error}"))).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fuzzer that starts from refused inputs would not get far.
    #[test]
    fn each_target_accepts_its_seeds_and_not_everything() {
        let mut refused = Vec::new();
        for Target { name, run, seeds } in TARGETS {
            let numbers = (0..).zip(seeds()).filter(|(_, seed)| !run(seed));
            refused.extend(numbers.map(|(number, _)| (name, number)));
            assert!(!run(b"\xff\xff\xff"), "{name}");
        }
        assert!(refused.is_empty(), "{refused:?}");
    }

    #[test]
    fn inputs_that_have_shown_faults_no_longer_do() {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("regressions");
        for folder in fs::read_dir(folders).unwrap().map(Result::unwrap) {
            let target = TARGETS.iter().find(|target| folder.file_name() == target.name).unwrap();
            for input in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
                println!("{}", input.path().display());
                (target.run)(&fs::read(input.path()).unwrap());
            }
        }
    }
}
