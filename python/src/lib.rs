//! `hetr._hetr`, the private module under the Python package. `hetr/_hetr.pyi` has its types.

mod aten;
mod collective;
mod error;
mod federated;
mod interrupt;
mod kvstore;
mod language;
mod layouts;
mod session;
mod snapshot;
mod tensor;
mod trace;
mod update;

#[pyo3::pymodule]
mod _hetr {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::collective::Group;
    #[pymodule_export]
    use crate::federated::{partition, run_clients, run_server};
    #[pymodule_export]
    use crate::kvstore::{KvStore, serve_store};
    #[pymodule_export]
    use crate::language::{Answer, Engine};
    #[pymodule_export]
    use crate::layouts::Layouts;
    #[pymodule_export]
    use crate::session::{Program, Transformer};
    #[pymodule_export]
    use crate::snapshot::Snapshot;
    #[pymodule_export]
    use crate::tensor::Output;
    use crate::tensor::Shared;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        hetr_launcher::world::environment::accept_torch_variables();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("OPS", crate::aten::names())?;
        module.add("DTYPES", crate::tensor::dtype_names())
    }

    /// Says which file is the `hetr` command, for the processes that hetr starts.
    #[pyfunction]
    fn set_command(path: PathBuf) {
        hetr_launcher::launch::set_command(path);
    }

    /// Runs the `hetr` command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| hetr::cli::main(["hetr".into()].into_iter().chain(arguments)))
    }

    /// Calls `work`, with a line of progress if that takes long.
    #[pyfunction]
    fn show_tracing<'py>(work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let _task = hetr_runtime::internal::Task::start("tracing the module");
        work.call0()
    }

    #[pyfunction]
    fn place() -> (usize, usize) {
        (hetr::rank(), hetr::ranks())
    }

    #[pyfunction]
    fn checksum(py: Python<'_>, tensor: Shared) -> u64 {
        py.detach(|| twox_hash::XxHash3_64::oneshot(tensor.bytes()))
    }
}
