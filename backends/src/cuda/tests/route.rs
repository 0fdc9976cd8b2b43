use std::ops::Range;

use hetr_graph::program::{Fused, Instr, Kernel, Program, Step, Storage, View};
use hetr_graph::{DType, Device};

use super::{device, view};
use crate::cpu::tests::check_index;
use crate::cuda::render::{Command, Libraries, Problem};
use crate::cuda::route::{Route, Segment, SyncPoint, Target};

struct NoLibraries;

impl Libraries for NoLibraries {
    fn plan(&mut self, _: &Problem) -> Option<[usize; 2]> {
        None
    }
}

fn route(steps: Vec<Step>, shares_process: bool, linked: &[Device]) -> Vec<SyncPoint> {
    let program = Program { steps, arena_bytes: 1024, ..Program::default() };
    let target = Target { device: &device(0), architecture: 90, shares_process, linked };
    Route::new(&program, target, &mut NoLibraries).points
}

/// The numbers of the kernels in each launch.
fn launches(commands: &[Command]) -> Vec<Vec<usize>> {
    commands.iter().map(|command| command.kernels.iter().map(|own| own.0).collect()).collect()
}

/// What is queued from each sync point on.
fn outline(points: &[SyncPoint]) -> String {
    let segment = |segment: &Segment| match segment {
        Segment::Kernels(commands) => format!(" {:?}", launches(commands)),
        Segment::Transfer(number, _) => format!(" start {number}"),
        Segment::Await(number) => format!(" await {number}"),
    };
    let point = |point: &SyncPoint| {
        format!(
            "{:?}{}",
            launches(&point.ahead),
            String::from_iter(point.after.iter().map(segment))
        )
    };
    Vec::from_iter(points.iter().map(point)).join(" | ")
}

fn bytes(at: usize) -> View {
    view(at, DType::U8, &[1])
}

fn copy(from: usize, to: View) -> Step {
    Step::Kernel(Kernel::Fused(Fused::writing(&[64], Instr::Load(bytes(from)), &to)))
}

/// For each sync point after the inputs: the kernels ahead, whether they wait, and the kernels after.
fn division(steps: Vec<Step>, shares_process: bool) -> Vec<(usize, bool, usize)> {
    let (points, count) =
        (route(steps, shares_process, &[]), |all: &[_]| launches(all).concat().len());
    let after =
        |segment: &Segment| if let Segment::Kernels(all) = segment { count(all) } else { 0 };
    let divided = |point: &SyncPoint| {
        (count(&point.ahead), point.overwrites, point.after.iter().map(after).sum())
    };
    points[1..points.len() - 1].iter().map(divided).collect()
}

fn exchange(peer: Device, sent: Range<usize>, received: Range<usize>) -> Step {
    Step::exchange(vec![(peer.clone(), sent)], vec![(peer, received)])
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
    let commit = Step::Commit { group: [device(0), device(1)].into() };
    let steps = vec![commit, copy(0, bytes(64)), copy(0, variable), copy(0, bytes(128))];
    assert_eq!(division(steps, true), [(1, false, 2)]);
}

#[test]
fn a_gpu_alone_commits_without_the_host() {
    let variable = View { storage: Storage::Variable(0), ..bytes(0) };
    let check = Step::Kernel(check_index(&view(0, DType::I64, &[1]), 4, 9, 0));
    let steps = vec![
        copy(0, bytes(64)),
        check,
        Step::Commit { group: [device(0)].into() },
        copy(0, variable),
    ];
    // The write waits for the check, or it would join the first copy.
    assert_eq!(outline(&route(steps, true, &[])), "[[0], [1], [2]] | []");
}

#[test]
fn independent_kernels_share_a_launch() {
    let kernels = [(0, 64), (64, 128), (0, 192), (192, 256), (320, 64), (512, 576)];
    let steps = kernels.map(|(from, to)| copy(from, bytes(to))).into();
    // The fifth overwrites what the second reads.
    assert_eq!(outline(&route(steps, true, &[])), "[[0, 2, 5], [1, 3], [4]] | []");
}

#[test]
fn nccl_runs_beside_the_kernels_until_a_wait_or_a_transfer_of_the_host() {
    let linked = [device(0), device(1)];
    let [first, second] = [0, 128].map(|at| exchange(device(1), at..at + 64, at + 64..at + 128));
    let (kernel, to_cpu) = (copy(512, bytes(576)), exchange(Device::cpu(0), 768..832, 832..896));
    let plain = vec![first.clone(), kernel.clone()];
    assert_eq!(outline(&route(plain, true, &linked)), "[] start 0 await 0 [[0]] | []");
    let waits = [1, 0].map(|pending| Step::Wait { pending });
    let steps = [first, kernel.clone(), second, waits[0].clone(), kernel, to_cpu, waits[1].clone()];
    let expected = "[] start 0 [[0]] start 1 await 0 [[1]] await 1 | [] | []";
    assert_eq!(outline(&route(steps.into(), true, &linked)), expected);
}
