//! Pushing and pulling.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use hetr_comm::codec::Encoder;
use hetr_graph::Array;
use hetr_runtime::{Codec, DType, Number, Result};

use super::Outcome;
use super::contribution::{Contribution, cast, distinct, scatter, total, wide};
use super::key::KeyExt;
use super::kind::Kind;
use super::part::check_rows;
use super::protocol::{Op, Packing, Push, Request, Rows};
use super::store::{Entry, KvStore, Requests, paired};
use super::tensor_type::TensorType;
use super::values::{Output, Value};
use super::{Key, Keys, Outputs, RowSparse, Values};
use crate::setting;

/// What becomes of the values of a push.
#[derive(Clone, Copy, Default)]
pub(super) struct PushOptions {
    /// What they count for in a mean over the workers.
    pub weight: Option<f64>,
    pub replaces: bool,
}

/// Pushing and pulling.
///
/// ```
/// use hetr::kvstore::KvStore;
/// use hetr::ndarray::array;
///
/// let mut store = KvStore::builder("local").build()?;
/// let mut w = array![[0f32], [0.]];
/// store.init("w", &w)?;
///
/// // The values of two devices.
/// store.push("w", [&array![[1f32], [2.]], &array![[10f32], [20.]]])?;
/// store.pull("w", &mut w)?;
/// assert_eq!(w, array![[11.], [22.]]);
///
/// store.push_mean("w", &array![[3f32], [4.]], 32.0)?;
/// assert_eq!(store.row_sparse_pull::<f32>("w", [1])?.values(), &array![[4.]].into_dyn());
/// # Ok::<(), hetr::Error>(())
/// ```
impl KvStore {
    /// Sums each key's values over the devices, and in a synchronous store over the workers, once
    /// all have pushed. The sum goes to the optimizer or the updater, or else replaces the value.
    ///
    /// It returns when the servers have the values, and does not wait for other workers unless it
    /// is 16 pushes ahead of one.
    pub fn push<'a>(&mut self, keys: impl Keys, values: impl Values<'a>) -> Result<()> {
        self.transfer(paired(keys.batch(), values.batch())?, PushOptions::default(), Vec::new())
    }

    /// The same with a mean in place of the sum, in which this worker counts by `weight`, such as
    /// its number of samples. Workers that have finished do not count. It takes floats only.
    pub fn push_mean<'a>(
        &mut self,
        keys: impl Keys,
        values: impl Values<'a>,
        weight: f64,
    ) -> Result<()> {
        if !(weight > 0.0 && weight.is_finite()) {
            return Err(setting(format!("the weight of a mean must be positive, not {weight}")));
        }
        let options = PushOptions { weight: Some(weight), replaces: false };
        self.transfer(paired(keys.batch(), values.batch())?, options, Vec::new())
    }

    /// Fills `outputs` with the keys' values, once this worker's pushes have been applied.
    pub fn pull<'a>(&mut self, keys: impl Keys, outputs: impl Outputs<'a>) -> Result<()> {
        self.transfer(Vec::new(), PushOptions::default(), paired(keys.batch(), outputs.batch())?)
    }

    /// [`push`](Self::push) and [`pull`](Self::pull) in one trip.
    pub fn pushpull<'a, 'b>(
        &mut self,
        keys: impl Keys + Clone,
        values: impl Values<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        let values = paired(keys.clone().batch(), values.batch())?;
        self.transfer(values, PushOptions::default(), paired(keys.batch(), outputs.batch())?)
    }

    /// Pulls only these rows, which may be unsorted, repeated or none. They come back ascending and
    /// once each.
    pub fn row_sparse_pull<T: Number>(
        &mut self,
        key: impl Into<Key>,
        rows: impl IntoIterator<Item = usize>,
    ) -> Result<RowSparse<T>> {
        let (key, rows) = (key.into(), distinct(rows.into_iter().collect()));
        let entry = self.entry(&key)?;
        let ty = entry.ty.clone();
        check_rows(&ty, &rows).map_err(|problem| key.error(problem))?;
        check_type(&key, &ty, &TensorType { dtype: T::DTYPE, ..ty.clone() })?;
        let mut values = ndarray::ArrayD::from_elem(ty.with_height(rows.len()).shape, T::zeroed());
        let mut rest = bytemuck::cast_slice_mut(values.as_slice_mut().expect("it is row-major"));
        let mut requests = Vec::new();
        for (server, range) in &entry.parts {
            let own =
                Vec::from_iter(rows[within(&rows, range)].iter().map(|row| row - range.start));
            let sink = rest.split_off_mut(..own.len() * ty.row_bytes());
            if !own.is_empty() {
                let op = self.pull_op(&key, entry.pushes, Rows::These(own));
                requests.push((*server, Request { sink, ..Request::new(op) }));
            }
        }
        self.call(requests)?;
        RowSparse::new(ty.height(), rows, values)
    }

    /// Brings `copy` up to date by pulling the rows that have changed since the last such call,
    /// which left its `versions`. They are empty at first.
    pub(super) fn pull_changes(
        &mut self,
        key: &Key,
        copy: &mut Array,
        versions: &mut Vec<u64>,
    ) -> Result<()> {
        let Entry { parts, pushes, ty, .. } = self.entry(key)?;
        let (parts, ty) = (parts.clone(), ty.clone());
        versions.resize(parts.len(), 0);
        let request = |((server, _), &since): (&(usize, _), _)| {
            (*server, Request::new(self.pull_op(key, *pushes, Rows::Changed(since))))
        };
        let answers = self.call(parts.iter().zip(&*versions).map(request).collect())?;
        for (((_, range), version), answer) in parts.iter().zip(versions).zip(answers) {
            let array = &answer.arrays[0].1;
            match answer.rows {
                Some(rows) => {
                    scatter(copy, &Vec::from_iter(rows.iter().map(|row| row + range.start)), array)
                }
                None => copy.bytes_mut()[ty.bytes_of(range)].copy_from_slice(array.bytes()),
            }
            *version = answer.number;
        }
        Ok(())
    }

    pub(super) fn pull_op(&self, key: &Key, pushes: u64, rows: Rows) -> Op {
        let lead =
            if self.kind == Kind::Asynchronous { self.staleness.unwrap_or(u64::MAX) } else { 0 };
        Op::Pull { key: key.clone(), pushes, floor: pushes.saturating_sub(lead), rows }
    }

    /// Nothing is sent unless all arrays fit their keys.
    pub(super) fn transfer(
        &mut self,
        pushes: Vec<(Key, Vec<Value<'_>>)>,
        options: PushOptions,
        mut pulls: Vec<(Key, Vec<Output<'_>>)>,
    ) -> Result<()> {
        for (key, values) in &pushes {
            let ty = &self.entry(key)?.ty;
            values.iter().try_for_each(|value| check_type(key, ty, &value.ty))?;
            if self.worker_state.has_finished {
                return Err(key.error("cannot be pushed after `finish`").into());
            } else if options.weight.is_some() && ty.dtype.kind() != hetr_graph::Kind::Float {
                return Err(key.error(format!("is {ty}, which has no mean")).into());
            }
        }
        for (key, outputs) in &pulls {
            let ty = &self.entry(key)?.ty;
            outputs.iter().try_for_each(|output| check_type(key, ty, &output.ty()))?;
        }
        if let Some(welcome) =
            self.links().map(|links| links.welcome).filter(|_| !pushes.is_empty())
        {
            // A worker that has rejoined repeats its start, and from here on is where the others are.
            self.worker_state.barriers = self.worker_state.barriers.max(welcome.barriers);
            self.least_revision = welcome.revision;
        }

        let mut sums = indexmap::IndexMap::new();
        for (key, values) in pushes {
            let sum = self.sum(&key, values, options.weight.is_some());
            sums.insert(key, sum);
        }
        let mut requests = Vec::new();
        sums.iter().for_each(|(key, sum)| self.request_push(key, sum, options, &mut requests));
        // The first output is filled in place, if its memory allows.
        let mut spares = vec![Vec::new(); pulls.len()];
        for ((key, outputs), spare) in pulls.iter_mut().zip(&mut spares) {
            let Entry { ty, parts, pushes, .. } = &self.entries[&*key];
            let mut rest = outputs[0].dense().unwrap_or_else(|| {
                spare.resize(ty.height() * ty.row_bytes(), 0);
                spare
            });
            for (server, range) in parts {
                let op = self.pull_op(key, pushes + u64::from(sums.contains_key(&*key)), Rows::All);
                let sink = rest.split_off_mut(..ty.bytes_of(range).len());
                requests.push((*server, Request { sink, ..Request::new(op) }));
            }
        }
        self.call(requests)?;
        for ((_, outputs), spare) in pulls.iter_mut().zip(&spares) {
            let (first, others) = outputs.split_first_mut().expect("each key has an output");
            if first.dense().is_none() {
                first.fill(spare);
            }
            let bytes = first.dense().map_or(&spare[..], |dense| dense);
            others.iter_mut().for_each(|output| output.fill(bytes));
        }
        Ok(())
    }

    fn codec_for(&self, key: &Key, value: &Value<'_>) -> Option<Codec> {
        self.codec.filter(|_| value.rows.is_none() && self.entries[key].ty.dtype == DType::F32)
    }

    /// The encoding of one part, or of one device's value, with that one's error feedback.
    fn encode(&mut self, key: &Key, at: usize, codec: Codec, bytes: &[u8]) -> Vec<u8> {
        let seed = (self.rank() as u64) << 32 | u64::from(crc32fast::hash(key.name().as_bytes()));
        let encoders = &mut self.entries[key].encoders;
        encoders
            .extend((encoders.len()..=at).map(|at| Encoder::new(codec, seed ^ (at as u64) << 48)));
        match bytemuck::try_cast_slice(bytes) {
            Ok(values) => encoders[at].encode(values),
            Err(_) => encoders[at].encode(&bytemuck::pod_collect_to_vec(bytes)),
        }
    }

    /// Over the devices.
    fn sum<'a>(&mut self, key: &Key, mut values: Vec<Value<'a>>, is_mean: bool) -> Value<'a> {
        for (device, value) in values.iter_mut().enumerate() {
            if let Some(codec) = self.codec_for(key, value).filter(|_| self.kind == Kind::Device) {
                let packing = Packing { ty: value.ty.clone(), codec: Some(codec) };
                let decoded = packing.unpack(self.encode(key, device, codec, &value.bytes));
                value.bytes = decoded.expect("a codec reads its own work").bytes().to_vec().into();
            }
        }
        reduce(values, &self.entries[key].ty, is_mean)
    }

    /// Every part gets a request, even without rows, so that all count the same pushes.
    fn request_push<'a>(
        &mut self,
        key: &Key,
        sum: &'a Value<'_>,
        options: PushOptions,
        requests: &mut Requests<'a>,
    ) {
        let (parts, number) = (self.entries[key].parts.clone(), self.entries[key].pushes + 1);
        let codec = self.codec_for(key, sum).filter(|_| self.kind.is_distributed());
        for (at, (server, range)) in parts.into_iter().enumerate() {
            let ((rows, ty, bytes), PushOptions { weight, replaces }) =
                (slice(sum, &range), options);
            let bytes =
                codec.map_or(Cow::from(bytes), |codec| self.encode(key, at, codec, bytes).into());
            let op = Op::Push(key.clone(), Push { number, rows, weight, replaces });
            requests.push((
                server,
                Request { op, body: Some((Packing { ty, codec }, bytes)), sink: None },
            ));
        }
    }
}

fn check_type(key: &Key, known: &TensorType, given: &TensorType) -> Outcome<()> {
    if known == given { Ok(()) } else { Err(key.error(format!("is {known}, not {given}"))) }
}

/// Which of the ascending `rows` lie in `range`.
fn within(rows: &[usize], range: &Range<usize>) -> Range<usize> {
    rows.partition_point(|&row| row < range.start)..rows.partition_point(|&row| row < range.end)
}

/// The sum or mean of `values`, with its rows ascending. A single dense one is not copied. That of
/// several 16-bit floats stays in f32, since the server goes on adding to it.
pub(super) fn reduce<'a>(mut values: Vec<Value<'a>>, ty: &TensorType, is_mean: bool) -> Value<'a> {
    if let [Value { rows: None, .. }] = values[..] {
        return values.remove(0);
    }
    let contribution = |Value { ty, rows, bytes }: Value<'_>| {
        let shape = ty.with_height(rows.as_ref().map_or(ty.height(), Vec::len)).shape;
        let values = Arc::new(Array::from_buffer(ty.dtype, shape, bytes.into_owned()));
        Contribution { rows, values, weight: is_mean.then_some(1.0) }
    };
    let dtype = if values.len() > 1 { wide(ty.dtype) } else { ty.dtype };
    let (rows, sum) = total(values.into_iter().map(contribution).collect(), ty);
    let ty = TensorType { dtype, shape: ty.shape.clone() };
    Value { ty, rows, bytes: cast(sum, dtype).bytes().to_vec().into() }
}

/// What `value` has in `range`: its rows there if it is sparse, their type and their bytes.
pub(super) fn slice<'a>(
    value: &'a Value<'_>,
    range: &Range<usize>,
) -> (Option<Vec<usize>>, TensorType, &'a [u8]) {
    let held = value.rows.as_ref().map_or(range.clone(), |rows| within(rows, range));
    let rows = value
        .rows
        .as_ref()
        .map(|rows| rows[held.clone()].iter().map(|row| row - range.start).collect());
    (rows, value.ty.with_height(held.len()), &value.bytes[value.ty.bytes_of(&held)])
}
