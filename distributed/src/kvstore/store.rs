//! A worker's store: its keys, and the calls that concern all workers.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hetr_comm::codec::Encoder;
use hetr_comm::lock;
use hetr_runtime::internal::Batch;
use hetr_runtime::{Codec, DType, Result};
use indexmap::IndexMap;

use super::Outcome;
use super::key::KeyExt;
use super::kind::Kind;
use super::link::Links;
use super::protocol::{Answer, Op, Reply, Request, WorkerState};
use super::table::{Progress, Table};
use super::tensor_type::TensorType;
use super::transfer::{reduce, slice};
use super::{Key, Keys, Values};
use crate::setting;

pub(super) enum Backing {
    Table(Box<Table>),
    Servers(Links),
}

/// What a worker knows of a key.
pub(super) struct Entry {
    pub ty: TensorType,
    /// Each server that has rows of it, with those rows.
    pub parts: Vec<(usize, Range<usize>)>,
    /// How many this worker has made.
    pub pushes: u64,
    /// By part, or in a local store by device.
    pub encoders: Vec<Encoder>,
}

/// Tensors by key, which workers push to and pull from.
///
/// Every worker [`init`](Self::init)s every key, and ends with [`finish`](Self::finish). A call
/// with a list of keys takes one trip to each server, and serves the keys in their order.
///
/// ```
/// use hetr::kvstore::{Key, Keys, KvStore, StoreError};
/// use hetr::{Error, ndarray::array, optim::Sgd};
///
/// fn first_step(store: &mut KvStore, keys: impl Keys) -> hetr::Result<u64> {
///     store.resume(keys) // 0, unless this worker has rejoined
/// }
///
/// let mut store = KvStore::create("local")?; // or "dist_sync" under `hetr launch --servers 2`
/// assert_eq!((store.kind(), store.rank(), store.num_workers()), ("local", 0, 1));
/// let mut w = array![8f32];
/// store.init("w", &w)?;
/// store.set_optimizer(&Sgd::new(0.5))?;
/// store.barrier()?;
/// for _ in first_step(&mut store, "w")?..3 {
///     store.pushpull("w", &w.clone(), &mut w)?;
/// }
/// assert_eq!((w[0], store.bytes_pushed()), (1.0, 0));
///
/// // As after loading a checkpoint of step 2.
/// store.rewind("w", 2)?;
///
/// let Err(Error::Store(StoreError::Key { key, .. })) = store.pull("b", &mut w) else { panic!() };
/// assert_eq!(key, Key::from("b"));
/// store.finish()?;
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct KvStore {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) rank: usize,
    pub(super) workers: usize,
    pub(super) servers: usize,
    pub(super) staleness: Option<u64>,
    pub(super) backing: Backing,
    pub(super) entries: IndexMap<Key, Entry>,
    pub(super) worker_state: WorkerState,
    pub(super) codec: Option<Codec>,
    /// What the next change of the optimizer must exceed to prevail.
    pub(super) least_revision: u64,
    pub(super) gatherings: u64,
}

/// Requests, each with its server.
pub(super) type Requests<'a> = Vec<(usize, Request<'a>)>;

impl KvStore {
    /// A store of this type: `local`, `device`, `dist_sync`, `dist_async` or one of their aliases.
    pub fn create(kind: &str) -> Result<Self> {
        Self::builder(kind).build()
    }

    /// The name of its type.
    pub fn kind(&self) -> &'static str {
        self.name
    }

    /// This worker's rank, which is 0 in a local store.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many workers there are.
    pub fn num_workers(&self) -> usize {
        self.workers
    }

    /// The bytes that this worker's pushes have sent to servers, with all that announces them.
    pub fn bytes_pushed(&self) -> u64 {
        self.links().map_or(0, |links| links.shared.pushed.load(Ordering::Relaxed))
    }

    /// Creates keys with the values of rank 0, and waits until all workers have given the same
    /// types. Of several devices' values the first counts. A key that the servers have from a
    /// snapshot, or from before this worker died, keeps its value.
    pub fn init<'a>(&mut self, keys: impl Keys, values: impl Values<'a>) -> Result<()> {
        let mut new = Vec::new();
        for (key, mut values) in paired(keys.batch(), values.batch())? {
            let first = self.entries.keys().chain(new.iter().map(|(key, _)| key)).next();
            if let Some(other) =
                first.filter(|other| matches!(other, Key::Int(_)) != matches!(key, Key::Int(_)))
            {
                return Err(key
                    .error(format!("cannot join key {other}: use integers or strings"))
                    .into());
            } else if self.entries.contains_key(&key) {
                return Err(key.error("is initialised already").into());
            }
            values.truncate(1);
            let ty = values[0].ty.clone();
            hetr_graph::Type::check_shape(ty.shape.iter().copied())
                .map_err(|problem| key.error(format!("cannot be {ty}: {problem}")))?;
            new.push((key, reduce(values, &ty, false)));
        }
        let declare = new.iter().map(|(key, value)| Op::Declare(key.clone(), value.ty.clone()));
        let agree = new.iter().map(|(key, _)| Op::Agree(key.clone()));
        self.call(declare.chain(agree).map(|op| (0, Request::new(op))).collect())?;

        let (mut creations, mut counts) = (Vec::new(), Vec::new());
        for (key, value) in &new {
            for (server, range) in key.spread(&value.ty, self.servers) {
                if self.rank == 0 {
                    let (rows, ty, bytes) = slice(value, &range);
                    let op = Op::Create(key.clone(), value.ty.with_height(range.len()), rows);
                    creations.push((server, Request::with(op, ty, bytes)));
                }
                counts.push((server, Request::new(Op::Count(key.clone()))));
            }
        }
        self.call(creations)?;
        let mut counts = self.call(counts)?.into_iter().map(|answer| answer.number);
        for (key, value) in new {
            let parts = key.spread(&value.ty, self.servers);
            // A push that reached only some servers is made again.
            let pushes = counts.by_ref().take(parts.len()).min().unwrap_or(0);
            self.entries.insert(key, Entry { ty: value.ty, parts, pushes, encoders: Vec::new() });
        }
        Ok(())
    }

    /// How many pushes this worker has made of each of `keys`, at least. After a restart it counts
    /// those that the servers had received, and so is the step to go on from.
    ///
    /// Those of the keys that are further on are [rewound](Self::rewind) to it.
    pub fn resume(&mut self, keys: impl Keys) -> Result<u64> {
        let keys = keys.batch().items;
        let counts = keys.iter().map(|key| Ok(self.entry(key)?.pushes));
        let least = counts.collect::<Outcome<Vec<_>>>()?.into_iter().min().unwrap_or(0);
        self.rewind(keys, least).map(|()| least)
    }

    /// Goes back to when this worker had made `pushes` of these keys, as after loading a checkpoint
    /// of its own. The pushes that it then repeats count once.
    pub fn rewind(&mut self, keys: impl Keys, pushes: u64) -> Result<()> {
        let keys = keys.batch().items;
        for key in &keys {
            let made = self.entry(key)?.pushes;
            if made < pushes {
                return Err(key.error(format!("has had {made} pushes, not {pushes}")).into());
            }
        }
        keys.iter().for_each(|key| self.entries[key].pushes = pushes);
        Ok(())
    }

    /// Waits until every worker that has not finished is here too.
    pub fn barrier(&mut self) -> Result<()> {
        self.worker_state.barriers += 1;
        self.send_worker_state(Some(Op::Barrier(self.worker_state.barriers)))
    }

    /// Says that this worker will push no more, so that the others go on without it, and waits
    /// until all have said so. A pull then gives every worker the final values.
    pub fn finish(&mut self) -> Result<()> {
        self.worker_state.has_finished = true;
        self.send_worker_state(Some(Op::Finish))
    }

    /// What each worker passes.
    pub(super) fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.gatherings += 1;
        let ty = TensorType { dtype: DType::U8, shape: vec![own.len()] };
        let offer = Request::with(Op::Offer(self.gatherings), ty, own);
        let answers =
            self.call(vec![(0, offer), (0, Request::new(Op::Gather(self.gatherings)))])?;
        Ok(answers[1].arrays.iter().map(|(_, array)| array.bytes().to_vec()).collect())
    }

    pub(super) fn links(&self) -> Option<&Links> {
        match &self.backing {
            Backing::Table(_) => None,
            Backing::Servers(links) => Some(links),
        }
    }

    pub(super) fn entry(&self, key: &Key) -> Outcome<&Entry> {
        self.entries.get(key).ok_or_else(|| key.error("is not initialised"))
    }

    /// Tells all servers this worker's state, and `then` has them do that.
    pub(super) fn send_worker_state(&mut self, then: Option<Op>) -> Result<()> {
        if let Some(links) = self.links() {
            lock(&links.shared.hello).worker_state = self.worker_state.clone();
        }
        let ops = [Some(Op::SetWorkerState(Box::new(self.worker_state.clone()))), then];
        let requests =
            |server| ops.iter().flatten().map(move |op| (server, Request::new(op.clone())));
        self.call((0..self.servers).flat_map(requests).collect()).map(drop)
    }

    /// Whether a worker that fails is waited for.
    pub(super) fn may_rejoin(&self) -> bool {
        self.links().is_some_and(|links| !lock(&links.shared.hello).timeouts.rejoin.is_zero())
    }

    /// Whether this worker has rejoined, and is still repeating the start of its program.
    pub(super) fn is_repeating(&self) -> bool {
        let has_pushed =
            self.links().is_some_and(|links| !lock(&links.shared.hello).pushes.is_empty());
        self.may_rejoin() && !has_pushed && self.entries.values().any(|entry| entry.pushes > 0)
    }

    /// The answers, in the order of `requests`.
    pub(super) fn call(&mut self, requests: Requests<'_>) -> Result<Vec<Answer>> {
        let (mut by_server, mut route) =
            (Vec::from_iter((0..self.servers).map(|_| Vec::new())), Vec::new());
        for (server, request) in requests {
            let push = if let Op::Push(key, push) = &request.op {
                Some((key.clone(), push.number))
            } else {
                None
            };
            route.push((server, by_server[server].len(), push));
            by_server[server].push(request);
        }
        let replies = match &mut self.backing {
            Backing::Servers(links) => links.call(by_server)?,
            Backing::Table(table) => {
                vec![Reply::of(
                    by_server.into_iter().flatten().map(|request| carry_out(table, request)),
                )]
            }
        };
        for (server, at, push) in &route {
            if let Some((key, number)) =
                push.as_ref().filter(|_| *at < replies[*server].answers.len())
            {
                self.entries[key].pushes = *number;
                if let Some(links) = self.links() {
                    let pushes = &mut lock(&links.shared.hello).pushes;
                    let acknowledged = pushes.entry((*server, key.clone())).or_default();
                    *acknowledged = *number.max(acknowledged);
                }
            }
        }
        let (mut answers, mut errors) = (Vec::new(), Vec::new());
        for reply in replies {
            answers.push(reply.answers.into_iter());
            errors.extend(reply.error);
        }
        errors.into_iter().next().map_or(Ok(()), Err)?;
        let all = route.iter().map(|(server, ..)| answers[*server].next()).collect::<Option<_>>();
        all.ok_or_else(|| {
            hetr_runtime::Error::Internal("a server has left an op unanswered".into())
        })
    }
}

/// In a table whose only worker this is.
fn carry_out(table: &mut Table, Request { op, body, sink }: Request<'_>) -> Outcome<Answer> {
    let unpack = |(packing, bytes): (super::protocol::Packing, std::borrow::Cow<'_, [u8]>)| {
        Arc::new(packing.unpack(bytes.into_owned()).expect("only a link packs with a codec"))
    };
    let Progress::Done(mut answer) = table.apply(0, &op, &mut body.map(unpack))? else {
        unreachable!("there is no one to wait for")
    };
    if let Some(sink) = sink {
        answer.arrays.drain(..).for_each(|(_, array)| sink.copy_from_slice(array.bytes()));
    }
    Ok(answer)
}

/// Each key with its items, of which there is one for each device.
pub(super) fn paired<T>(keys: Batch<Key>, items: Batch<Vec<T>>) -> Result<Vec<(Key, Vec<T>)>> {
    let items = match keys.is_list && items.is_list {
        true => items.items,
        false => vec![items.items.into_iter().flatten().collect()],
    };
    if keys.items.len() != items.len() {
        return Err(setting(format!("{} keys came with {} arrays", keys.items.len(), items.len())));
    }
    let mut seen = HashSet::new();
    for (key, items) in keys.items.iter().zip(&items) {
        if items.is_empty() {
            return Err(key.error("came without an array").into());
        } else if !seen.insert(key) {
            return Err(key.error("is twice in one call").into());
        }
    }
    Ok(keys.items.into_iter().zip(items).collect())
}

impl std::fmt::Debug for KvStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("KvStore");
        fields.field("kind", &self.name).field("rank", &self.rank).finish_non_exhaustive()
    }
}
