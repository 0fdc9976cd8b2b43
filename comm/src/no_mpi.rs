//! What stands for MPI in a build without it.

use std::sync::Arc;

use crate::AbortSignal;
use crate::tcp::TcpTransport;

/// There is no value of this type.
pub enum Mpi {}

#[allow(missing_docs)]
impl Mpi {
    pub fn transport(&self, _: Arc<AbortSignal>) -> TcpTransport {
        match *self {}
    }

    pub fn place(&self) -> (usize, usize) {
        match *self {}
    }

    pub fn leave(&self) {
        match *self {}
    }
}
