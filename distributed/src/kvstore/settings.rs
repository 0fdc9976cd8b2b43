//! What a store does with its pushes: compression, an updater, an optimizer and its state.

use std::collections::BTreeMap;
use std::path::Path;

use hetr_runtime::internal::errors;
use hetr_runtime::{Codec, DType, Number, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;
use hetr_train::optim::Optimizer;
use ndarray::{ArrayViewD, ArrayViewMutD};

use super::Key;
use super::key::KeyExt;
use super::kind::Kind;
use super::part::Updater;
use super::protocol::{Op, OptimizerConfig, Request, Rows};
use super::store::{Backing, KvStore};
use super::tensor_type::TensorType;
use crate::setting;

/// What the store does with pushes.
///
/// ```
/// use hetr::kvstore::KvStore;
/// use hetr::{Codec, ndarray::array, optim::Sgd};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let mut store = KvStore::create("device")?;
/// let mut w = array![0f32];
/// store.init("w", &w)?;
/// store.set_compression(Codec::Bf16)?;
/// store.set_optimizer(&Sgd::new(1.0).momentum(0.9))?;
/// store.set_learning_rate(0.5)?;
/// store.set_gradient_scale(0.25)?;
/// store.pushpull("w", &array![8f32], &mut w)?;
/// assert_eq!(w[0], -1.0);
/// store.save_optimizer_states(folder.join("state.safetensors"))?;
/// store.load_optimizer_states(folder.join("state.safetensors"))?;
///
/// store.set_updater::<f32>(|_key, sum, mut stored| stored += &sum)?;
/// store.pushpull("w", &array![8f32], &mut w)?;
/// assert_eq!(w[0], 7.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl KvStore {
    /// Compresses the dense f32 pushes that follow, and carries what each loses over to the next.
    /// It needs a distributed store or the type `device`.
    pub fn set_compression(&mut self, codec: Codec) -> Result<()> {
        codec.check().map_err(setting)?;
        let codec = Some(codec).filter(|codec| *codec != Codec::None);
        if codec.is_some() && self.kind == Kind::Local {
            return Err(setting(format!("a {} store does not compress; use device", self.kind())));
        } else if std::mem::replace(&mut self.codec, codec) != codec {
            self.entries.values_mut().for_each(|entry| entry.encoders.clear());
        }
        Ok(())
    }

    /// Has `updater(key, sum, stored)` called once for each sum, in place of any optimizer. Of a
    /// row-sparse sum it sees only the rows that were pushed.
    ///
    /// Code cannot travel, so a distributed store needs [`Server::updater`](super::Server::updater).
    pub fn set_updater<T: Number>(
        &mut self,
        updater: impl FnMut(&Key, ArrayViewD<'_, T>, ArrayViewMutD<'_, T>) + Send + 'static,
    ) -> Result<()> {
        self.install(Updater::new(updater))
    }

    pub(super) fn install(&mut self, updater: Updater) -> Result<()> {
        let Backing::Table(table) = &mut self.backing else {
            return Err(setting("a distributed store has its updater from `Server::updater`"));
        };
        table.updaters.updater = Some(updater);
        (table.workers[0].state.rule, self.worker_state.rule) = (None, None);
        Ok(())
    }

    /// Has the store treat the sums of later pushes as gradients. The optimizer's patterns match
    /// keys. A row-sparse gradient moves only its own rows and their state.
    ///
    /// One worker or all may call this, [`set_learning_rate`](Self::set_learning_rate) and
    /// [`set_gradient_scale`](Self::set_gradient_scale). Where workers differ, the one that has made
    /// most such calls prevails, and then the lowest rank.
    pub fn set_optimizer(&mut self, optimizer: &(impl Optimizer + ?Sized)) -> Result<()> {
        let optimizer = optimizer.portable().ok_or_else(|| {
            setting(
                "a store runs Sgd, Adam and AdamW, without `clip_norm` or `Schedule::scaled_by`",
            )
        })?;
        optimizer.check(&[]).map_err(setting)?;
        let revision = self.worker_state.rule.as_ref().map_or(0, |rule| rule.revision);
        self.worker_state.rule =
            Some(OptimizerConfig { revision, optimizer, rate: None, gradient_scale: 1.0 });
        self.revise(0.0, |_| {})
    }

    /// Replaces the optimizer's rate or schedule for later pushes. Its state stays.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.revise(rate, |rule| rule.rate = Some(rate))
    }

    /// Multiplies the sums of later pushes before the optimizer sees them, as by one over the batch.
    pub fn set_gradient_scale(&mut self, scale: f64) -> Result<()> {
        self.revise(scale, |rule| rule.gradient_scale = scale)
    }

    fn revise(&mut self, number: f64, change: impl FnOnce(&mut OptimizerConfig)) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&number) {
            return Err(setting(format!("a rate or a scale cannot be {number}")));
        }
        let rule = self.worker_state.rule.as_mut();
        let rule = rule.ok_or_else(|| setting("this worker has not called `set_optimizer`"))?;
        rule.revision = rule.revision.max(self.least_revision) + 1;
        change(rule);
        self.send_worker_state(None)
    }

    /// Writes the optimizer's state, as it is after this worker's pushes, to a `.safetensors` or
    /// `.npz` file. The arrays are whole, under names such as `w/adam.m`.
    pub fn save_optimizer_states(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let mut arrays = Arrays::new();
        for key in Vec::from_iter(self.entries.keys().cloned()) {
            let entry = &self.entries[&key];
            let wait = self.pull_op(&key, entry.pushes, Rows::None);
            let requests =
                entry.parts.iter().map(|(server, _)| (*server, Request::new(wait.clone())));
            self.call(requests.collect())?;
            for (name, state) in self.state_of(&key, None)?.0 {
                arrays.insert(&format!("{}/{name}", key.name()), state);
            }
        }
        arrays.write(path)
    }

    /// Replaces the optimizer's state by that in such a file, with any number of servers. One
    /// worker calls it, after `init` and before anyone pushes. If it does so again when it rejoins,
    /// nothing happens.
    pub fn load_optimizer_states(&mut self, path: impl AsRef<Path>) -> Result<()> {
        if self.is_repeating() {
            return Ok(());
        }
        let (arrays, mut requests) = (Arrays::read(&path)?, Vec::new());
        let misfit = |problem| errors::file(path.as_ref().into(), problem);
        for (key, entry) in &self.entries {
            let clear =
                |(server, _): &(usize, _)| (*server, Request::new(Op::SetState(key.clone(), None)));
            requests.extend(entry.parts.iter().map(clear));
        }
        let by_name = BTreeMap::from_iter(self.entries.iter().map(|named| (named.0.name(), named)));
        for (label, array) in arrays.iter() {
            let found =
                label.rsplit_once('/').and_then(|(key, name)| Some((by_name.get(key)?, name)));
            let (&(key, entry), name) =
                found.ok_or_else(|| misfit(format!("{label:?} is the state of no key")))?;
            let (ty, is_count) = (TensorType::of(array), name.ends_with(".step"));
            let expected = match is_count {
                true => TensorType { dtype: DType::I64, shape: Vec::new() },
                false => TensorType { dtype: entry.ty.dtype.widened(), ..entry.ty.clone() },
            };
            if ty != expected {
                return Err(misfit(format!("{label:?} is {ty}, and key {key} needs {expected}")));
            }
            for (server, range) in &entry.parts {
                let rows = if is_count { &(0..1) } else { range };
                let (op, bytes) = (Op::SetState(key.clone(), Some(name.into())), ty.bytes_of(rows));
                requests.push((
                    *server,
                    Request::with(op, ty.with_height(rows.len()), &array.bytes()[bytes]),
                ));
            }
        }
        self.call(requests).map(drop)
    }
}
