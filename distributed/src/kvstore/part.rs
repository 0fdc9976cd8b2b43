//! One server's rows of one key, and how pushes change them.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use hetr_graph::{Array, Kind};
use hetr_runtime::{DType, Number};
use ndarray::{ArrayViewD, ArrayViewMutD};
use serde::{Deserialize, Serialize};

use super::Key;
use super::contribution::{Contribution, cast, distinct, gather, scatter, total, wide};
use super::key::KeyExt;
use super::protocol::{Answer, OptimizerConfig, Packing, Rows};
use super::stepper::{States, Stepper};
use super::tensor_type::TensorType;

/// How many row-sparse updates a part remembers the rows of.
const MAX_CHANGES: usize = 256;

type Update = dyn FnMut(&Key, &Array, &mut Array) -> Result<(), String> + Send;

/// A user's function of a key, a sum and the stored value.
pub struct Updater {
    /// The only one that it takes, if it does not take all.
    dtype: Option<DType>,
    update: Box<Update>,
}

impl Updater {
    pub fn new<T: Number>(
        mut update: impl FnMut(&Key, ArrayViewD<'_, T>, ArrayViewMutD<'_, T>) + Send + 'static,
    ) -> Self {
        let update = move |key: &Key, sum: &Array, stored: &mut Array| {
            let elements = bytemuck::cast_slice_mut(stored.bytes_mut());
            let stored = ArrayViewMutD::from_shape(sum.shape(), elements).expect("they are alike");
            update(key, sum.view().expect("a push of another dtype is refused"), stored);
            Ok(())
        };
        Self { dtype: Some(T::DTYPE), update: Box::new(update) }
    }

    /// For values of any dtype. After an error the key is of no more use.
    pub fn untyped(
        update: impl FnMut(&Key, &Array, &mut Array) -> Result<(), String> + Send + 'static,
    ) -> Self {
        Self { dtype: None, update: Box::new(update) }
    }
}

/// What a table can update with.
#[derive(Default)]
pub struct Updaters {
    pub updater: Option<Updater>,
    stepper: Stepper,
}

/// What is done with a sum.
#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    /// It goes to the updater, or without one is stored.
    Default,
    Optimize(OptimizerConfig),
    Replace,
}

impl Action {
    /// Where the workers of a round differ, the greatest prevails.
    pub fn precedence(&self) -> (u8, u64) {
        match self {
            Self::Default => (0, 0),
            Self::Optimize(rule) => (1, rule.revision),
            Self::Replace => (2, 0),
        }
    }
}

/// The pushes of one round, by rank.
pub type Round<A = Arc<Array>> = BTreeMap<usize, (Contribution<A>, Action)>;

pub struct Part {
    /// A pull shares it, and only an update during the pull copies it.
    pub value: Arc<Array>,
    pub states: States,
    /// How many pushes each rank has made.
    pub pushes: Vec<u64>,
    /// The rounds that wait for some worker, by number.
    pub rounds: BTreeMap<u64, Round>,
    /// Whether it still has the value that it was created with.
    pub is_new: bool,
    /// Why an update broke off, after which the value is of no use.
    pub damage: Option<String>,
    /// Counts updates from a random start, so that a restarted server's mean nothing to a worker.
    version: u64,
    /// The rows of the latest updates, as far back as those were row-sparse. The newest is first.
    changes: VecDeque<Vec<usize>>,
}

impl Part {
    pub fn new(value: Arc<Array>, workers: usize) -> Self {
        Self {
            value,
            states: States::new(),
            pushes: vec![0; workers],
            rounds: BTreeMap::new(),
            is_new: true,
            damage: None,
            version: RandomState::new().hash_one(()) / 2 + 1,
            changes: VecDeque::new(),
        }
    }

    /// Refuses a push that could not be applied.
    pub fn check(
        &self,
        contribution: &Contribution,
        action: &Action,
        updaters: &Updaters,
    ) -> Result<(), String> {
        let ty = TensorType::of(&self.value);
        check_contribution(&ty, contribution.rows.as_deref(), &contribution.values)?;
        let is_float = ty.dtype.kind() == Kind::Float;
        match (action, &updaters.updater) {
            _ if contribution.weight.is_some() && !is_float => {
                Err(format!("is {ty}, which has no mean"))
            }
            (Action::Optimize(_), _) if !is_float => {
                Err(format!("is {ty}, and an optimizer needs floats"))
            }
            (Action::Default, Some(Updater { dtype: Some(dtype), .. })) if *dtype != ty.dtype => {
                Err(format!("is {ty}, and the updater takes {dtype}"))
            }
            _ => Ok(()),
        }
    }

    pub fn update(
        &mut self,
        key: &Key,
        contributions: Vec<Contribution>,
        action: &Action,
        updaters: &mut Updaters,
    ) {
        let ty = TensorType::of(&self.value);
        let (mut rows, sum) = total(contributions, &ty);
        let outcome = match (action, &mut updaters.updater) {
            (Action::Optimize(rule), _) => {
                let stored = (Arc::make_mut(&mut self.value), &mut self.states);
                let step =
                    updaters.stepper.step(rule, &key.name(), stored, (rows.as_deref(), &sum));
                step.map_err(|error| error.to_string())
            }
            (Action::Default, Some(Updater { update, .. })) => {
                let (sum, value) = (cast(sum, ty.dtype), Arc::make_mut(&mut self.value));
                let run = AssertUnwindSafe(|| match &rows {
                    None => update(key, &sum, value),
                    Some(rows) => {
                        let mut stored = gather(value, rows);
                        update(key, &sum, &mut stored).map(|()| scatter(value, rows, &stored))
                    }
                });
                catch_unwind(run).unwrap_or_else(|_| Err("the updater panicked".into()))
            }
            _ => whole(&ty, rows.take().as_deref(), cast(sum, ty.dtype))
                .map(|value| self.value = Arc::new(value)),
        };
        self.damage = self.damage.take().or(outcome.err());
        self.note_change(rows);
    }

    /// Takes the value from the start of `bytes`, and any `states` from the rest.
    pub fn replace(
        &mut self,
        states: Option<&[(String, TensorType)]>,
        mut bytes: &[u8],
    ) -> Result<(), String> {
        let mut take = |ty: &TensorType| {
            let packing = Packing { ty: ty.clone(), codec: None };
            let own = bytes.split_off(..packing.len()?).ok_or("came with too few bytes")?;
            packing.unpack(own.to_vec()).map(Arc::new)
        };
        let value = take(&TensorType::of(&self.value))?;
        if let Some(states) = states {
            let states = states.iter().map(|(name, ty)| Ok((name.clone(), take(ty)?)));
            self.states = states.collect::<Result<_, String>>()?;
        }
        self.value = value;
        self.note_change(None);
        Ok(())
    }

    /// Of these `rows`, or else of all.
    fn note_change(&mut self, rows: Option<Vec<usize>>) {
        (self.version, self.is_new) = (self.version + 1, false);
        self.changes.truncate(if rows.is_some() { MAX_CHANGES } else { 0 });
        rows.into_iter().for_each(|rows| self.changes.push_front(rows));
    }

    pub fn read(&self, wanted: &Rows) -> Result<Answer, String> {
        let mut answer = Answer::number(self.version);
        let rows = match wanted {
            Rows::None => return Ok(answer),
            Rows::All => None,
            Rows::These(rows) => {
                check_rows(&TensorType::of(&self.value), rows).map(|()| Some(rows))?
            }
            Rows::Changed(since) => {
                let missed = self.version.wrapping_sub(*since);
                let changes = self.changes.iter().take(missed as usize).flatten().copied();
                answer.rows =
                    (missed <= self.changes.len() as u64).then(|| distinct(changes.collect()));
                answer.rows.as_ref()
            }
        };
        let array =
            rows.map_or_else(|| self.value.clone(), |rows| Arc::new(gather(&self.value, rows)));
        answer.arrays.push((String::new(), array));
        Ok(answer)
    }
}

/// The tensor that has `values` in these `rows`, and zeros in any others.
pub fn whole(ty: &TensorType, rows: Option<&[usize]>, values: Array) -> Result<Array, String> {
    let Some(rows) = rows else { return Ok(values) };
    let mut array = ty.zeros()?;
    scatter(&mut array, rows, &values);
    Ok(array)
}

pub fn check_rows(ty: &TensorType, rows: &[usize]) -> Result<(), String> {
    match rows.iter().find(|&&row| row >= ty.height()) {
        _ if ty.shape.is_empty() => Err(format!("is {ty}, which has no rows")),
        Some(row) => Err(format!("is {ty}, which has no row {row}")),
        None => Ok(()),
    }
}

/// Whether `values` can be these `rows` of a tensor of this `ty`, or else all of it.
pub fn check_fit(ty: &TensorType, rows: Option<&[usize]>, values: &Array) -> Result<(), String> {
    rows.map_or(Ok(()), |rows| check_rows(ty, rows))?;
    match TensorType::of(values) {
        given if given == ty.with_height(rows.map_or(ty.height(), <[_]>::len)) => Ok(()),
        given => Err(format!("is {ty} on its server, not {given}")),
    }
}

/// The same for a push, which may be a sum that is still [`wide`].
pub fn check_contribution(
    ty: &TensorType,
    rows: Option<&[usize]>,
    values: &Array,
) -> Result<(), String> {
    let dtype = Some(values.dtype()).filter(|&dtype| dtype == wide(ty.dtype));
    check_fit(&TensorType { dtype: dtype.unwrap_or(ty.dtype), ..ty.clone() }, rows, values)
}
