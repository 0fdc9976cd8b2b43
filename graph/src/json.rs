//! The JSON form of a model. `docs/reference/graphs.md` describes it.

use std::sync::Arc;

use indexmap::IndexSet;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Number, Value};

use crate::length::AxisDef;
use crate::model::{Action, Entry};
use crate::{
    Array, AxisId, DType, Devices, GraphError, Hint, Kind, MicroBatches, Model, Scalar, SourceOp,
    SourceOpId, Type,
};

const FORMAT: &str = "hetr-graph";
const VERSION: u64 = 1;

/// What every version starts with.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: String,
    version: u64,
    seed: u64,
    streams: u64,
    axes: Vec<AxisDef>,
    devices: Vec<Arc<Devices>>,
    ops: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    name: String,
    is: Action,
    operands: Vec<SourceOpId>,
    dtype: DType,
    axes: Vec<AxisId>,
    /// A position in [`File::devices`].
    #[serde(skip_serializing_if = "Option::is_none")]
    on: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    micro_batches: Option<Arc<MicroBatches>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    recompute: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    follows: Option<SourceOpId>,
}

impl Model {
    pub(crate) fn to_json(&self) -> String {
        let mut devices = IndexSet::new();
        let record = |(entry, source_op): (&Entry, &SourceOp)| Record {
            name: source_op.name.clone(),
            is: entry.action.clone(),
            operands: entry.operands.clone(),
            dtype: entry.dtype,
            axes: entry.axes.clone(),
            on: source_op.hint.devices.clone().map(|on| devices.insert_full(on).0),
            micro_batches: source_op.hint.micro_batches.clone(),
            recompute: source_op.hint.recompute,
            follows: source_op.follows,
        };
        let file = File {
            format: FORMAT.into(),
            version: VERSION,
            seed: self.seed,
            streams: self.streams,
            axes: self.axes.iter().cloned().collect(),
            ops: self.entries.iter().zip(&self.source_ops).map(record).collect(),
            devices: devices.into_iter().collect(),
        };
        serde_json::to_string(&file).expect("a model has only string keys")
    }

    pub(crate) fn from_json(text: &str) -> Result<Self, GraphError> {
        let text = text.trim_start_matches('\u{feff}');
        let syntax = |error: serde_json::Error| GraphError::Json(error.to_string());
        let header: Header = serde_json::from_str(text).map_err(syntax)?;
        if header.format != FORMAT {
            return Err(GraphError::Json(format!(
                "its format is {:?}, not {FORMAT:?}",
                header.format
            )));
        } else if header.version != VERSION {
            return Err(GraphError::Version { found: header.version, supported: VERSION });
        }
        let file: File = serde_json::from_str(text).map_err(syntax)?;

        let damaged = |what: &str, number: usize, problem: String| {
            GraphError::Json(format!("{what} number {number}: {problem}"))
        };
        let mut model = Self { seed: file.seed, streams: file.streams, ..Self::default() };
        for (number, axis) in file.axes.into_iter().enumerate() {
            let id = model.add_axis(axis).map_err(|problem| damaged("axis", number, problem))?;
            if id.index() != number {
                return Err(damaged("axis", number, "it repeats an earlier one".into()));
            }
        }
        for (number, devices) in file.devices.iter().enumerate() {
            let named = devices.splits().try_for_each(|(axis, _)| model.check_axis_name(axis));
            devices.check().and(named).map_err(|problem| damaged("devices", number, problem))?;
        }
        for (number, record) in file.ops.into_iter().enumerate() {
            let Record { name, is, operands, dtype, axes, on, micro_batches, recompute, follows } =
                record;
            let damaged = |problem| damaged("op", number, problem);
            let find = |on| {
                file.devices.get(on).cloned().ok_or(format!("there are no devices number {on}"))
            };
            let devices = on.map(find).transpose().map_err(damaged)?;
            if let Some(micro_batches) = &micro_batches {
                micro_batches
                    .check()
                    .and(model.check_axis_name(&micro_batches.axis))
                    .map_err(damaged)?;
            }
            if matches!(&is, Action::Op(op) if op.is_internal()) {
                return Err(damaged(format!("{is} is no op of this format")));
            }
            let source_op = SourceOp {
                name,
                location: None,
                hint: Hint { devices, micro_batches, recompute },
                follows,
            };
            let entry = Entry { action: is, operands, dtype, axes };
            model.push(entry, source_op).map_err(|error| damaged(error.to_string()))?;
        }
        Ok(model)
    }
}

/// An array in JSON. Floats that JSON lacks are the strings `"NaN"`, `"inf"` and `"-inf"`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Elements {
    dtype: DType,
    shape: Vec<usize>,
    values: Vec<Value>,
}

impl Serialize for Array {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = |scalar| match scalar {
            Scalar::Bool(value) => Value::from(value),
            Scalar::Int(value @ ..0) => (value as i64).into(),
            Scalar::Int(value) => (value as u64).into(),
            Scalar::Float(value) if value.is_finite() => value.into(),
            Scalar::Float(value) => value.to_string().into(),
        };
        let values = self.scalars().map(value).collect();
        Elements { dtype: self.dtype(), shape: self.shape().into(), values }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Array {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Elements { dtype, shape, values } = Elements::deserialize(deserializer)?;
        Type::check_shape(shape.iter().copied()).map_err(D::Error::custom)?;
        if shape.iter().product::<usize>() != values.len() {
            return Err(D::Error::custom(format!("{} values do not fill {shape:?}", values.len())));
        }
        let scalar = |value: &Value| {
            let scalar = match dtype.kind() {
                Kind::Bool => value.as_bool().map(Scalar::Bool),
                Kind::Int => value
                    .as_number()
                    .and_then(Number::as_i128)
                    .map(Scalar::Int)
                    .filter(|&int| dtype.cast(int) == int),
                Kind::Float => {
                    value.as_f64().or_else(|| value.as_str()?.parse().ok()).map(Scalar::Float)
                }
            };
            scalar.ok_or_else(|| D::Error::custom(format!("{value} is not a value of {dtype}")))
        };
        let mut scalars = values.iter().map(scalar).collect::<Result<Vec<_>, _>>()?.into_iter();
        Ok(Self::from_fn(dtype, shape, |_| scalars.next().expect("the count was checked")))
    }
}
