//! Pushing and pulling.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use hetr_comm::codec::Encoder;
use hetr_graph::Array;
use hetr_runtime::{Codec, DType, Number, Result};

use super::Outcome;
use super::builder::setting;
use super::form::Form;
use super::key::KeyExt;
use super::kind::Kind;
use super::part::check_rows;
use super::protocol::{Op, Order, Packing, Push, Rows};
use super::store::{Entry, KvStore, Orders, paired};
use super::term::{Term, cast, distinct, scatter, total, wide};
use super::values::{Output, Value};
use super::{Key, Keys, Outputs, RowSparse, Values};

/// What becomes of the values of a push.
#[derive(Clone, Copy, Default)]
pub(super) struct Manner {
    /// What they count for in a mean over the workers.
    pub weight: Option<f64>,
    pub replaces: bool,
}

impl KvStore {
    /// Sums each key's values over the devices, and in a synchronous store over the workers, once
    /// all have pushed. The sum goes to the optimizer or the updater, or else replaces the value.
    ///
    /// It returns when the servers have the values, and does not wait for other workers unless it
    /// is 16 pushes ahead of one.
    pub fn push<'a>(&mut self, keys: impl Keys, values: impl Values<'a>) -> Result<()> {
        self.transfer(paired(keys.batch(), values.batch())?, Manner::default(), Vec::new())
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
        let manner = Manner { weight: Some(weight), replaces: false };
        self.transfer(paired(keys.batch(), values.batch())?, manner, Vec::new())
    }

    /// Fills `outputs` with the keys' values, once this worker's pushes have been applied.
    pub fn pull<'a>(&mut self, keys: impl Keys, outputs: impl Outputs<'a>) -> Result<()> {
        self.transfer(Vec::new(), Manner::default(), paired(keys.batch(), outputs.batch())?)
    }

    /// [`push`](Self::push) and [`pull`](Self::pull) in one trip.
    pub fn pushpull<'a, 'b>(
        &mut self,
        keys: impl Keys + Clone,
        values: impl Values<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        let values = paired(keys.clone().batch(), values.batch())?;
        self.transfer(values, Manner::default(), paired(keys.batch(), outputs.batch())?)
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
        let form = entry.form.clone();
        check_rows(&form, &rows).map_err(|problem| key.error(problem))?;
        check_form(&key, &form, &Form { dtype: T::DTYPE, ..form.clone() })?;
        let mut values =
            ndarray::ArrayD::from_elem(form.with_height(rows.len()).shape, T::zeroed());
        let mut rest = bytemuck::cast_slice_mut(values.as_slice_mut().expect("it is row-major"));
        let mut orders = Vec::new();
        for (server, range) in &entry.parts {
            let own =
                Vec::from_iter(rows[within(&rows, range)].iter().map(|row| row - range.start));
            let sink = rest.split_off_mut(..own.len() * form.row_bytes());
            if !own.is_empty() {
                let op = self.pull_op(&key, entry.pushes, Rows::These(own));
                orders.push((*server, Order { sink, ..Order::new(op) }));
            }
        }
        self.call(orders)?;
        RowSparse::new(form.height(), rows, values)
    }

    /// Brings `copy` up to date by pulling the rows that have changed since the last such call,
    /// which left its `versions`. They are empty at first.
    pub(super) fn pull_changes(
        &mut self,
        key: &Key,
        copy: &mut Array,
        versions: &mut Vec<u64>,
    ) -> Result<()> {
        let Entry { parts, pushes, form, .. } = self.entry(key)?;
        let (parts, form) = (parts.clone(), form.clone());
        versions.resize(parts.len(), 0);
        let order = |((server, _), &since): (&(usize, _), _)| {
            (*server, Order::new(self.pull_op(key, *pushes, Rows::Changed(since))))
        };
        let answers = self.call(parts.iter().zip(&*versions).map(order).collect())?;
        for (((_, range), version), answer) in parts.iter().zip(versions).zip(answers) {
            let array = &answer.arrays[0].1;
            match answer.rows {
                Some(rows) => {
                    scatter(copy, &Vec::from_iter(rows.iter().map(|it| it + range.start)), array)
                }
                None => copy.bytes_mut()[form.bytes_of(range)].copy_from_slice(array.bytes()),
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
        manner: Manner,
        mut pulls: Vec<(Key, Vec<Output<'_>>)>,
    ) -> Result<()> {
        for (key, values) in &pushes {
            let form = &self.entry(key)?.form;
            values.iter().try_for_each(|value| check_form(key, form, &value.form))?;
            if self.standing.has_finished {
                return Err(key.error("cannot be pushed after `finish`").into());
            } else if manner.weight.is_some() && form.dtype.kind() != hetr_graph::Kind::Float {
                return Err(key.error(format!("is {form}, which has no mean")).into());
            }
        }
        for (key, outputs) in &pulls {
            let form = &self.entry(key)?.form;
            outputs.iter().try_for_each(|output| check_form(key, form, &output.form()))?;
        }
        if let Some(welcome) = self.links().map(|it| it.welcome).filter(|_| !pushes.is_empty()) {
            // A worker that has rejoined repeats its start, and from here on is where the others are.
            self.standing.barriers = self.standing.barriers.max(welcome.barriers);
            self.least_revision = welcome.revision;
        }

        let mut sums = indexmap::IndexMap::new();
        for (key, values) in pushes {
            let sum = self.sum(&key, values, manner.weight.is_some());
            sums.insert(key, sum);
        }
        let mut orders = Vec::new();
        sums.iter().for_each(|(key, sum)| self.order_push(key, sum, manner, &mut orders));
        // The first output is filled in place, if its memory allows.
        let mut spares = vec![Vec::new(); pulls.len()];
        for ((key, outputs), spare) in pulls.iter_mut().zip(&mut spares) {
            let Entry { form, parts, pushes, .. } = &self.entries[&*key];
            let mut rest = outputs[0].dense().unwrap_or_else(|| {
                spare.resize(form.height() * form.row_bytes(), 0);
                spare
            });
            for (server, range) in parts {
                let op = self.pull_op(key, pushes + u64::from(sums.contains_key(&*key)), Rows::All);
                let sink = rest.split_off_mut(..form.bytes_of(range).len());
                orders.push((*server, Order { sink, ..Order::new(op) }));
            }
        }
        self.call(orders)?;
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
        self.codec.filter(|_| value.rows.is_none() && self.entries[key].form.dtype == DType::F32)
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
                let packing = Packing { form: value.form.clone(), codec: Some(codec) };
                let decoded = packing.unpack(self.encode(key, device, codec, &value.bytes));
                value.bytes = decoded.expect("a codec reads its own work").bytes().to_vec().into();
            }
        }
        reduce(values, &self.entries[key].form, is_mean)
    }

    /// Every part gets an order, even without rows, so that all count the same pushes.
    fn order_push<'a>(
        &mut self,
        key: &Key,
        sum: &'a Value<'_>,
        manner: Manner,
        orders: &mut Orders<'a>,
    ) {
        let (parts, number) = (self.entries[key].parts.clone(), self.entries[key].pushes + 1);
        let codec = self.codec_for(key, sum).filter(|_| self.kind.is_distributed());
        for (at, (server, range)) in parts.into_iter().enumerate() {
            let ((rows, form, bytes), Manner { weight, replaces }) = (slice(sum, &range), manner);
            let bytes = codec.map_or(Cow::from(bytes), |it| self.encode(key, at, it, bytes).into());
            let op = Op::Push(key.clone(), Push { number, rows, weight, replaces });
            orders.push((
                server,
                Order { op, body: Some((Packing { form, codec }, bytes)), sink: None },
            ));
        }
    }
}

fn check_form(key: &Key, known: &Form, given: &Form) -> Outcome<()> {
    if known == given { Ok(()) } else { Err(key.error(format!("is {known}, not {given}"))) }
}

/// Which of the ascending `rows` lie in `range`.
fn within(rows: &[usize], range: &Range<usize>) -> Range<usize> {
    rows.partition_point(|&row| row < range.start)..rows.partition_point(|&row| row < range.end)
}

/// The sum or mean of `values`, with its rows ascending. A single dense one is not copied. That of
/// several 16-bit floats stays in f32, since the server goes on adding to it.
pub(super) fn reduce<'a>(mut values: Vec<Value<'a>>, form: &Form, is_mean: bool) -> Value<'a> {
    if let [Value { rows: None, .. }] = values[..] {
        return values.remove(0);
    }
    let term = |Value { form, rows, bytes }: Value<'_>| {
        let shape = form.with_height(rows.as_ref().map_or(form.height(), Vec::len)).shape;
        let values = Arc::new(Array::from_buffer(form.dtype, shape, bytes.into_owned()));
        Term { rows, values, weight: is_mean.then_some(1.0) }
    };
    let dtype = if values.len() > 1 { wide(form.dtype) } else { form.dtype };
    let (rows, sum) = total(values.into_iter().map(term).collect(), form);
    let form = Form { dtype, shape: form.shape.clone() };
    Value { form, rows, bytes: cast(sum, dtype).bytes().to_vec().into() }
}

/// What `value` has in `range`: its rows there if it is sparse, their form and their bytes.
pub(super) fn slice<'a>(
    value: &'a Value<'_>,
    range: &Range<usize>,
) -> (Option<Vec<usize>>, Form, &'a [u8]) {
    let held = value.rows.as_ref().map_or(range.clone(), |rows| within(rows, range));
    let rows = value
        .rows
        .as_ref()
        .map(|it| it[held.clone()].iter().map(|row| row - range.start).collect());
    (rows, value.form.with_height(held.len()), &value.bytes[value.form.bytes_of(&held)])
}
