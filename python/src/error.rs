//! Failures as Python's exceptions.

use hetr::{Error, InputError};
use pyo3::PyErr;

mod class {
    pyo3::import_exception!(hetr.errors, Error);
    pyo3::import_exception!(hetr.errors, UsageError);
    pyo3::import_exception!(hetr.errors, OutOfRangeError);
    pyo3::import_exception!(hetr.errors, LaunchError);
}

/// What `?` turns either side's errors into.
pub struct Failure(pub PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

/// A mistake of the caller's.
pub fn misuse(problem: impl ToString) -> Failure {
    Failure(class::UsageError::new_err(problem.to_string()))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Input(InputError::Index { .. }) => class::OutOfRangeError::new_err(message),
            Error::Input(_)
            | Error::Device(_)
            | Error::Setting(_)
            | Error::Codec(_)
            | Error::Strategy(_)
            | Error::Request { .. }
            | Error::PromptTooLong { .. }
            | Error::Placement { .. } => class::UsageError::new_err(message),
            Error::Launch(_) | Error::Rank { .. } => class::LaunchError::new_err(message),
            Error::Closed => class::Error::new_err("the devices have been closed"),
            _ => class::Error::new_err(message),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}
