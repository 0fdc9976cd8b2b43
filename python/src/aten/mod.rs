//! PyTorch's ops in terms of the graph's own: a table over Core ATen, and the few larger ops that
//! are worth keeping whole. Tracing decomposes all others.

mod call;
mod indexed;
mod linear;
mod loss;
mod normalise;
mod pointwise;
mod reduce;
mod shape;
mod source;
mod window;

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

pub use call::Argument;
use call::Call;
use hetr_graph::{DType, Emitter, Head, ImportedOp, Mode, Val};

/// A result may have a wider dtype than PyTorch's, other axes of length one, or lack repeats.
#[derive(Clone, Copy)]
enum Lower {
    /// Of the argument `self`, in the dtype that the op computes in.
    Map(for<'a> fn(&Call<'a>, Val<'a>) -> Val<'a>),
    One(for<'a> fn(&Call<'a>) -> Val<'a>),
    Many(for<'a> fn(&Call<'a>) -> Vec<Val<'a>>),
}

/// The overloads that it serves, with spaces between them, and how.
type Operator = (&'static str, Lower);

static TABLE: LazyLock<HashMap<&str, Lower>> = LazyLock::new(|| {
    let tables = [
        indexed::TABLE,
        linear::TABLE,
        loss::TABLE,
        normalise::TABLE,
        pointwise::TABLE,
        reduce::TABLE,
        shape::TABLE,
        source::TABLE,
        window::TABLE,
    ];
    let rows = tables.into_iter().flatten();
    rows.flat_map(|&(names, lower)| names.split(' ').map(move |name| (name, lower))).collect()
});

/// The names of all ops in the table, such as `add.Tensor`.
pub fn names() -> Vec<&'static str> {
    TABLE.keys().copied().collect()
}

/// One op of a trace. Its operands are its tensors, and then the seed if it draws.
pub struct Node {
    pub op: String,
    pub arguments: HashMap<String, Argument>,
    pub results: Vec<(DType, Vec<usize>)>,
    /// Whether it ran with gradients turned off.
    pub is_detached: bool,
    /// Tells its draws from those of other ops.
    pub number: usize,
}

impl ImportedOp for Node {
    fn lower<'e>(
        &'e self,
        emitter: &'e Emitter,
        operands: &[Val<'e>],
        mode: Mode,
    ) -> Result<Vec<Val<'e>>, String> {
        let call =
            Call { emitter, node: self, operands: operands.into(), trains: mode == Mode::Train };
        let values = match TABLE.get(&*self.op).ok_or("it is not in the table")? {
            _ if self.results.iter().all(|(_, shape)| shape.contains(&0)) => {
                vec![emitter.scalar(DType::F32, 0); self.results.len()]
            }
            Lower::Map(lower) => vec![lower(&call, call.value("self"))],
            Lower::One(lower) => vec![lower(&call)],
            Lower::Many(lower) => lower(&call),
        };
        let finish = |(value, (dtype, shape)): (Val<'e>, &(DType, Vec<usize>))| {
            let value = match value.cast(*dtype) {
                value if value.elements() == shape.iter().product::<usize>() => {
                    value.reshape(shape)
                }
                value if shape.contains(&0) => value.like(0).expand(&emitter.dims(shape)),
                value => value.expand(&emitter.broadcast_dims([value.dims(), emitter.dims(shape)])),
            };
            if self.is_detached && call.trains && value.is_float() { value.detach() } else { value }
        };
        Ok(values.into_iter().zip(&self.results).map(finish).collect())
    }

    fn head(&self) -> Option<Head> {
        None
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.op)
    }
}
