use std::ops::Range;

use hetr_graph::program::{Fused, Instr, Kernel, Program, Step, Storage, View};
use hetr_graph::{DType, Device};

use super::{device, view};
use crate::cuda::route::Route;

fn bytes(at: usize) -> View {
    view(at, DType::U8, &[1])
}

fn copy(from: usize, to: View) -> Step {
    Step::Kernel(Kernel::Fused(Fused::writing(&[64], Instr::Load(bytes(from)), &to)))
}

/// For each sync point after the inputs: the kernels ahead, whether they wait, and the kernels after.
fn division(steps: Vec<Step>, shares_process: bool) -> Vec<(usize, bool, usize)> {
    let program = Program { steps, arena_bytes: 1024, ..Program::default() };
    let Route { points, .. } = Route::new(&program, &device(0), shares_process);
    let host_steps = &points[1..points.len() - 1];
    host_steps
        .iter()
        .map(|point| (point.ahead.len(), point.overwrites, point.after.len()))
        .collect()
}

fn exchange(peer: Device, sent: Range<usize>, received: Range<usize>) -> Step {
    Step::Exchange { sends: vec![(peer.clone(), sent)], receives: vec![(peer, received)] }
}

#[test]
fn kernels_run_during_a_transfer_until_one_needs_it() {
    let steps = |peer| {
        let kernels = [(128, 512), (512, 65), (193, 512), (512, 640)];
        let kernels = kernels.map(|(from, to)| copy(from, bytes(to)));
        [exchange(peer, 128..192, 256..320)].into_iter().chain(kernels).collect()
    };
    // The second kernel writes the first byte that is sent, and the third reads the first received.
    assert_eq!(division(steps(Device::cpu(0)), true), [(2, true, 2)]);
    assert_eq!(division(steps(device(1)), false), [(2, true, 2)]);
    // What a peer copies for itself stays until its receipt has come.
    assert_eq!(division(steps(device(1)), true), [(1, false, 0), (0, false, 3)]);
}

#[test]
fn no_variable_is_written_ahead_of_a_commit() {
    let variable = View { storage: Storage::Variable(0), ..bytes(0) };
    let commit = Step::Commit { group: [device(0)].into() };
    let steps = vec![commit, copy(0, bytes(64)), copy(0, variable), copy(0, bytes(128))];
    assert_eq!(division(steps, true), [(1, false, 2)]);
}
