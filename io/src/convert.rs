//! Giving an array another dtype without changing a value beyond rounding.

use hetr_graph::{Array, DType, Kind, Scalar};

/// The first value of `array` that `dtype` cannot hold, in words. Floats may round, but not
/// overflow.
pub fn misfit(array: &Array, dtype: DType) -> Option<String> {
    let fits = |value: &Scalar| match (*value, dtype.cast(*value)) {
        (Scalar::Float(given), Scalar::Float(cast)) => cast.is_finite() == given.is_finite(),
        (_, Scalar::Float(cast)) => cast.is_finite(),
        (given, cast) => {
            array.dtype().cast(cast) == given && is_negative(cast) == is_negative(given)
        }
    };
    let widens = [array.dtype().kind(), dtype.kind()] == [Kind::Float; 2]
        && array.dtype().size() < dtype.size();
    if widens || array.dtype() == dtype {
        return None;
    }
    let value = match array.scalars().find(|value| !fits(value))? {
        // With no more digits than the file has.
        Scalar::Float(value) if array.dtype() != DType::F64 => format!("{:?}", value as f32),
        value => value.to_string(),
    };
    Some(format!("the value {value}, which does not fit {dtype}"))
}

fn is_negative(value: Scalar) -> bool {
    <f64 as hetr_graph::Element>::from_scalar(value) < 0.0
}

/// The array called `name` as `dtype`, or else which value does not fit that.
pub fn convert(name: &str, array: Array, dtype: DType) -> Result<Array, String> {
    match misfit(&array, dtype) {
        Some(value) => Err(format!("{name:?} has {value}")),
        None if array.dtype() == dtype => Ok(array),
        None => Ok(array.cast(dtype)),
    }
}
