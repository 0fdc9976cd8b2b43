//! Tensor files, and what hetr stores in them.

use std::fs::{self, File};
use std::path::Path;

use hetr::data::Arrays;
use hetr::federated::{Clients, Server, Trainer};
use hetr::optim::AdamW;
use hetr::train::{Best, Checkpoints, Fit};
use hetr::{Graph, Init, Transformer};
use hetr_io::checksums::Format;
use hetr_io::safetensors::Reader;
use hetr_io::{Archive, Rows};

use crate::{file, fixtures, is_accepted};

fn reads(rows: Rows) -> bool {
    let last = rows.shape().first().and_then(|len| len.checked_sub(1));
    rows.pieces().take(4).all(|piece| piece.is_ok())
        && last.is_none_or(|last| rows.read(&[last, 0]).is_ok())
}

pub fn npy_or_idx(bytes: &[u8]) -> bool {
    let (_folder, path) = file("array", bytes);
    hetr_io::read_one(&path).is_ok() & hetr_io::rows_of_one(&path).is_ok_and(reads)
}

pub fn npy_or_idx_seeds() -> Vec<Vec<u8>> {
    let idx = b"\0\0\x0b\x02\0\0\0\x02\0\0\0\x01\0\x01\0\x02".to_vec();
    let npy = ["fortran", "loose-bools", "version-2", "version-3"];
    let npy = npy.map(|name| fixtures([&format!("arrays/{name}.npy")]));
    [npy.concat(), vec![idx]].concat()
}

pub fn npz_or_safetensors(bytes: &[u8]) -> bool {
    let (_folder, path) = file("arrays", bytes);
    Archive::open(&path).is_ok_and(|mut archive| {
        let names = archive.names();
        let is_whole =
            |name: &&String| archive.read(name).is_ok() & archive.rows(name).is_ok_and(reads);
        names.iter().filter(is_whole).count() > 0
    })
}

pub fn npz_or_safetensors_seeds() -> Vec<Vec<u8>> {
    fixtures([
        "arrays/plain.npz",
        "arrays/with-strings.npz",
        "arrays/compressed-fortran-big-endian.npz",
        "arrays/plain.safetensors",
        "checkpoint-v1.safetensors",
    ])
}

/// Gives a safetensors file the right checksums, so that what lies behind them is reached.
fn stamp(format: Format, path: &Path) -> std::io::Result<()> {
    let metadata = Reader::new(File::open(path)?)?.header.metadata.unwrap_or_default();
    let mut archive = Archive::open(path)?;
    let arrays = archive.names().into_iter().map(|name| Ok((archive.read(&name)?, name)));
    let arrays = arrays.collect::<std::io::Result<Vec<_>>>()?;
    format.write(
        path,
        metadata,
        &Vec::from_iter(arrays.iter().map(|(array, name)| (&**name, array))),
    )
}

/// Trains one weight for two epochs, of which the folder may have some.
fn fit(folder: &Path, epochs: u64) -> hetr::Result<()> {
    let (g, data) = (Graph::new(), Arrays::new().with("x", &[1f32, 2., 3.]));
    let x = g.input::<f32>("x", g.open_axis("batch"));
    let loss = (x * g.variable::<f32>("w", [], Init::Zeros)).mean(x.axes());
    let fit = Fit::new(loss, AdamW::new(0.1)).batch(2).epochs(epochs).quiet();
    let fit = fit.validate(&data).keep_best(Best::lowest("loss"));
    let hetr = Transformer::builder().threads(1).build()?;
    fit.checkpoints(Checkpoints::new(folder)).run(&hetr, &data).map(drop)
}

fn federate(path: &Path, rounds: u64) -> hetr::Result<Arrays> {
    let server = Server::new(Arrays::new().with("w", &[1f32, 2.]), 1).rounds(rounds);
    let echo = Trainer::new(|_, _, model| Ok((model.clone(), 1)));
    server.checkpoint(path).simulate(Clients::new(0..1, [echo]))
}

const FIRST_EPOCH: &str = "step-00000002.safetensors";

/// One of training, or of a federation.
pub fn checkpoint(bytes: &[u8]) -> bool {
    let (folder, path) = file(FIRST_EPOCH, bytes);
    if stamp(Format::Checkpoint, &path).is_err() {
        return false;
    }
    fs::copy(&path, folder.path().join("best-00000002.safetensors")).unwrap();
    is_accepted(fit(folder.path(), 2)) || is_accepted(federate(&path, 2))
}

pub fn checkpoint_seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    fit(folder.path(), 1).unwrap();
    federate(&folder.path().join("server"), 1).unwrap();
    [FIRST_EPOCH, "server"].map(|name| fs::read(folder.path().join(name)).unwrap()).into()
}

pub fn snapshot(bytes: &[u8]) -> bool {
    let (_folder, path) = file("snapshot", bytes);
    stamp(Format::Snapshot, &path).is_ok() && hetr_distributed::kvstore::fuzzing::resume(&path)
}

pub fn snapshot_seeds() -> Vec<Vec<u8>> {
    fixtures(["kvstore-v1.safetensors", "kvstore-trainer-v1.safetensors"])
}
