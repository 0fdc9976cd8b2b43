use ndarray::{arr0, array};

use super::*;
use crate::{Devices, Graph, Init};

const POSITION: Position =
    Position { step: 120, epoch: 2, row: 12, rows: 20, seed: u64::MAX, shuffle: Some(7) };

/// `w` is split over two devices, and `count` waits in the driver.
fn model(g: &Graph) -> (Transformer, [Tensor<'_>; 2]) {
    let (hetr, row) = (Transformer::new(), g.axis("row", 3));
    let w = g.on(Devices::cpu(0..2).parallel(row), || g.variable::<f32>("w", row, Init::Zeros));
    hetr.computation([w]).unwrap().run([]).unwrap();
    (hetr, [w, g.variable_from("count", g.scalar(0i64))])
}

fn resume(
    store: &mut Store,
    hetr: &Transformer,
    variables: &[Tensor<'_>],
) -> Result<Option<Position>> {
    store.newest(hetr)?.map(|newest| store.resume(hetr, variables, &newest, None)).transpose()
}

fn at_step(step: u64) -> Position {
    Position { step, ..Position::default() }
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names = names_in(folder).unwrap();
    names.sort();
    names
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

/// Every release must open this file. Never write it anew.
#[test]
fn the_stored_checkpoint_of_version_1_resumes() {
    let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let (hetr, [w, count]) = model(&g);
    let stored = include_bytes!("../../../../tests/it/fixtures/checkpoint-v1.safetensors");
    fs::write(folder.path().join("step-00000120.safetensors"), stored).unwrap();
    let mut store = Checkpoints::new(folder.path()).open().unwrap();
    assert_eq!(resume(&mut store, &hetr, &[w, count]), Ok(Some(POSITION)));
    assert_eq!(hetr.get(w), Ok(array![1.5f32, -2.0, 3.0].into_dyn()));
    assert_eq!(hetr.get(count), Ok(arr0(120i64).into_dyn()));

    // While the version stays, so do the bytes.
    assert_eq!(fs::read(store.save(&hetr, &[w, count], &[], &POSITION).unwrap()).unwrap(), stored);
}

#[test]
fn only_its_own_old_files_and_leftovers_are_removed() {
    let (g, parent) = (Graph::new(), tempfile::tempdir().unwrap());
    let ((hetr, variables), folder) = (model(&g), parent.path().join("new/run"));
    let checkpoints = Checkpoints::new(&folder).keep(2);
    assert_eq!(checkpoints.latest(), Ok(None));
    assert_eq!(resume(&mut checkpoints.open().unwrap(), &hetr, &variables), Ok(None));

    let others =
        [".best.safetensors.a1B2c3.partial", "step-00000001.safetensors", "step-2.safetensors"];
    others.iter().for_each(|name| hetr.save(variables, folder.join(name)).unwrap());
    std::mem::forget(AtomicFile::new(&folder.join(file_name(4)), true).unwrap());
    let mut store = checkpoints.open().unwrap();
    for step in [8, 9, 99_999_999, 100_000_000] {
        let path = store.save(&hetr, &variables, &[], &at_step(step)).unwrap();
        assert_eq!(checkpoints.latest(), Ok(Some(path)));
    }
    let mut expected = [&others[..], &[LOCK, "step-99999999.safetensors"]].concat();
    expected.push("step-100000000.safetensors");
    expected.sort();
    assert_eq!(listing(&folder), expected);
    assert_eq!(resume(&mut store, &hetr, &variables), Ok(Some(at_step(100_000_000))));
}

#[test]
fn a_folder_serves_one_job_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = Checkpoints::new(folder.path());
    let first = checkpoints.open().unwrap();
    let unfinished = AtomicFile::new(&first.path(1), true).unwrap();
    assert!(message(checkpoints.open()).contains("another job"));
    assert!(unfinished.path().exists());
    drop(first);
    checkpoints.open().unwrap();
    assert!(message(checkpoints.clone().keep(0).open()).contains("at least 1"));
    assert!(message(checkpoints.every(0).open()).contains("at least 1"));
}

#[test]
fn a_trained_variable_that_is_not_finite_is_never_published() {
    let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let (hetr, [w, _]) = model(&g);
    let mask = g.variable_from("mask", g.scalar(crate::bf16::NEG_INFINITY));
    let store = Checkpoints::new(folder.path()).keep(1).open().unwrap();
    store.save(&hetr, &[w, mask], &[w], &at_step(1)).unwrap();
    assert!(
        message(store.save(&hetr, &[w, mask], &[mask], &at_step(2))).contains("\"mask\" is no")
    );
    for spoilt in [f32::NAN, f32::INFINITY] {
        hetr.set(w, &array![0.0, 0.0, spoilt]).unwrap();
        assert!(
            message(store.save(&hetr, &[w], &[w], &at_step(2)))
                .contains("\"w\" is no longer finite")
        );
    }
    assert_eq!(listing(folder.path()), [LOCK, "step-00000001.safetensors"]);
}

#[test]
fn resuming_needs_the_same_variables_and_a_sound_file() {
    let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
    let (hetr, variables) = model(&g);
    let mut store = Checkpoints::new(folder.path()).open().unwrap();
    let paths = [1, 2, 3].map(|step| store.save(&hetr, &variables, &[], &at_step(step)).unwrap());
    let refusal = message(resume(&mut store, &hetr, &variables[..1]));
    assert!(refusal.contains("\"count\" is no variable") && refusal.contains("use another folder"));
    let other = Graph::new();
    let wider = other.variable::<f64>("w", other.axis("row", 3), Init::Zeros);
    let refusal = message(resume(&mut store, &Transformer::new(), &[wider]));
    assert!(refusal.contains("\"w\" is f64[3], but the file has f32[3]"), "{refusal}");

    let mut bytes = fs::read(&paths[2]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&paths[2], bytes).unwrap();
    assert!(message(resume(&mut store, &hetr, &variables)).ends_with(
        "step-00000003.safetensors: it is damaged: \"w\" does not match its checksum. Move it \
         away to fall back on the older step-00000002.safetensors, step-00000001.safetensors"
    ));
    hetr.save(variables, &paths[2]).unwrap();
    assert!(message(resume(&mut store, &hetr, &variables)).contains("no position"));
    assert!(paths.iter().all(|path| path.exists()));
}

/// A descriptor that only names a file cannot be locked, as none can on a file system without locks.
#[cfg(target_os = "linux")]
#[test]
fn a_lock_that_cannot_be_taken_is_an_error() {
    use rustix::fs::{Mode, OFlags};

    let file = tempfile::NamedTempFile::new().unwrap();
    let unlockable =
        File::from(rustix::fs::open(file.path(), OFlags::PATH, Mode::empty()).unwrap());
    assert!(take(&unlockable).unwrap_err().to_string().contains("cannot be locked"));
}

#[test]
fn a_low_precision_weight_resumes_without_its_residual() {
    use hetr_train::optim::{Optimizer, Sgd};

    let (g, hetr, folder) = (Graph::new(), Transformer::new(), tempfile::tempdir().unwrap());
    let w = g.variable::<crate::bf16>("layer.w", [], crate::Init::Constant(2.0));
    Sgd::new(0.1).minimize(w * w);
    assert_eq!(g.variables().len(), 2);
    let mut store = Checkpoints::new(folder.path()).open().unwrap();
    store.save(&hetr, &[w], &[], &at_step(1)).unwrap();
    assert_eq!(resume(&mut store, &hetr, &g.variables()), Ok(Some(at_step(1))));
}
