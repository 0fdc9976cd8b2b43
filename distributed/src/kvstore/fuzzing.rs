//! What a server does with calls and with a snapshot, without its network.

use std::path::Path;
use std::sync::Arc;

use hetr_runtime::DType;
use hetr_train::optim::{Adam, Optimizer};

use super::Key;
use super::protocol::{Op, OptimizerConfig, Packing, Push, Restore, Rows, WorkerState};
use super::snapshot::Snapshot;
use super::table::Table;
use super::tensor_type::TensorType;

/// A worker may rightly ask for larger tensors, which would only look like a fault.
const MOST_ELEMENTS: usize = 1 << 12;

/// Which of two workers calls, its op, and how the tensor is packed that follows.
type Call = (bool, Op, Option<Packing>);

fn is_large(ty: &TensorType) -> bool {
    let elements = ty.shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)));
    elements.is_some_and(|count| (MOST_ELEMENTS..1 << 44).contains(&count))
}

/// Returns whether all were carried out.
fn apply(table: &mut Table, mut bytes: &[u8]) -> Option<bool> {
    let mut are_done = true;
    while !bytes.is_empty() {
        let ((is_second, op, packing), rest) = postcard::take_from_bytes::<Call>(bytes).ok()?;
        let made = if let Op::Create(_, ty, _) = &op { Some(ty) } else { None };
        if made.into_iter().chain(packing.iter().map(|packing| &packing.ty)).any(is_large) {
            return None;
        }
        let len = packing.as_ref().map_or(Ok(0), Packing::len).ok()?;
        let body;
        (body, bytes) = rest.split_at_checked(len)?;
        let body = packing.map(|packing| packing.unpack(body.into()).map(Arc::new));
        let rank = usize::from(is_second) % table.workers.len();
        are_done &= table.apply(rank, &op, &mut body.transpose().ok()?).is_ok();
    }
    Some(are_done)
}

/// The first byte makes the job asynchronous if it is odd.
pub fn store_calls(bytes: &[u8]) -> bool {
    let (mut table, Some((mode, calls))) = (Table::default(), bytes.split_first()) else {
        return false;
    };
    table.begin(2, mode % 2 == 1);
    apply(&mut table, calls) == Some(true)
}

fn push(key: &Key, number: u64, rows: Option<Vec<usize>>) -> Op {
    Op::Push(key.clone(), Push { number, rows, weight: None, replaces: false })
}

/// Each worker in turn makes each call, with a tensor of halves.
fn encode(calls: impl IntoIterator<Item = (Op, Option<TensorType>)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (op, ty) in calls {
        for is_second in [false, true] {
            let packing = ty.clone().map(|ty| Packing { ty, codec: None });
            let len = packing.as_ref().map_or(0, |packing| packing.len().unwrap_or(0));
            bytes.extend(postcard::to_stdvec(&(is_second, &op, packing)).expect("it encodes"));
            bytes.extend(0.5f32.to_le_bytes().iter().cycle().take(len));
        }
    }
    bytes
}

pub fn store_calls_seeds() -> Vec<Vec<u8>> {
    let (key, ty) = (Key::Int(0), TensorType { dtype: DType::F32, shape: vec![3, 2] });
    let optimizer = Adam::new(0.1).portable().expect("it travels");
    let rule = Some(OptimizerConfig { revision: 1, optimizer, rate: None, gradient_scale: 1.0 });
    let calls = encode([
        (Op::SetWorkerState(Box::new(WorkerState { rule, ..WorkerState::default() })), None),
        (Op::Declare(key.clone(), ty.clone()), None),
        (Op::Create(key.clone(), ty.clone(), None), Some(ty.clone())),
        (push(&key, 1, None), Some(ty.clone())),
        (push(&key, 2, Some(vec![1])), Some(ty.with_height(1))),
        (Op::Pull { key: key.clone(), pushes: 2, floor: 0, rows: Rows::These(vec![2]) }, None),
        (Op::Pull { key: key.clone(), pushes: 2, floor: 0, rows: Rows::Changed(0) }, None),
        (Op::States(key.clone(), None), None),
        (Op::SetState(key.clone(), None), None),
        (Op::Offer(1), Some(ty.clone())),
        (Op::Gather(1), None),
        (
            Op::Restore(key, Restore { pushes: 2, states: None }),
            Some(TensorType { dtype: DType::U8, shape: vec![24] }),
        ),
    ]);
    Vec::from([0, 1].map(|mode| [&[mode], &calls[..]].concat()))
}

/// Starts from a snapshot, and has a new job push to each key.
pub fn resume(snapshot: &Path) -> bool {
    let mut table = Table::default();
    let Ok(job) = Snapshot::restore(snapshot, &mut table) else { return false };
    if job.workers != 2 || table.workers.len() != 2 {
        table.begin(2, job.is_async);
    }
    let pushes = table.parts.iter().map(|(key, part)| {
        (push(key, part.pushes[0].wrapping_add(1), None), Some(TensorType::of(&part.value)))
    });
    let calls = encode(pushes);
    apply(&mut table, &calls);
    true
}
