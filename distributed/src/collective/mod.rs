//! Collectives on arrays, for programs that run once per rank and keep their own loop.
//!
//! ```
//! use hetr::collective::{Group, Reduce};
//! use hetr::ndarray::array;
//!
//! // Under `hetr launch`, mpirun or srun this is one of many. Alone, it is a group of one.
//! let group = Group::init()?;
//! let mut gradient = array![1f32, 2.] * (group.rank() + 1) as f32;
//! group.push_pull_in_place("gradient", &mut gradient, Reduce::Mean)?;
//! assert_eq!(gradient[1], (group.size() + 1) as f32);
//! # Ok::<(), hetr::Error>(())
//! ```
//!
//! [`Group::builder`] forms a group in other ways, and [`DistributedOptimizer`] trains over one.

mod arrays;
mod builder;
mod optimizer;
#[doc(hidden)]
pub mod untyped;

use std::cell::RefCell;
use std::collections::HashMap;

pub use arrays::{Handle, Reduce};
pub use builder::GroupBuilder;
use hetr_comm::engine::{Call, Done, Engine, Fault, Kind};
use hetr_graph::Array;
use hetr_runtime::internal::{TransformerExt, errors};
use hetr_runtime::{Codec, DType, Error, LaunchError, Result, Tensor, Transformer};
pub use optimizer::{DistributedOptimizer, DistributedStep};

/// One worker's end of a group.
///
/// Calls meet by name: the nth of a name on this rank meets the nth on the others. If they do not
/// fit, or if the ranks all wait for different names, each gets [`Error::Collective`] and the group
/// goes on. If a rank fails or leaves, every call gives [`Error::Launch`] from then on.
///
/// Dropping it finishes its open calls, and waits until each other worker makes a call or drops its
/// own.
///
/// ```
/// use hetr::collective::{Group, Reduce};
/// use hetr::{Codec, Graph, Init, Transformer};
///
/// // Under `hetr launch`, mpirun or srun this is one of many. Alone, it is a group of one.
/// let group = Group::init()?;
/// assert!(group.local_rank() < group.local_size());
///
/// Group::builder().on_threads(2, |group| {
///     let (g, hetr) = (Graph::new(), Transformer::new());
///     let w = g.variable::<f32>("w", [], Init::Constant(group.rank() as f64));
///     group.broadcast_parameters(&hetr, [w], group.size() - 1)?;
///     assert_eq!(hetr.get::<f32>(w)?[[]], 1.0);
///
///     group.declare("gradient", 1, Codec::Bf16)?;
///     group.barrier()?;
///     // Rank 0 has no data, so the mean is that of rank 1 alone.
///     if group.rank() == 1 {
///         assert_eq!(group.push_pull("gradient", &[4f32], Reduce::Mean)?[0], 4.0);
///     }
///     assert_eq!(group.join()?, 1);
///     println!("pushed {} bytes", group.bytes_pushed());
///     Ok(())
/// })?.into_iter().collect::<hetr::Result<()>>()?;
///
/// let settings = group.suspend();
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Group {
    engine: Engine,
    place: (usize, usize),
    local_place: (usize, usize),
    /// What [`suspend`](Self::suspend) returns.
    settings: RefCell<GroupBuilder>,
}

/// The priority and codec of each declared name.
type Declared = HashMap<String, (i32, Codec)>;

impl Group {
    /// Joins all ranks of this program, which `hetr launch`, mpirun or srun has started. A process
    /// that none has started is a group of one.
    ///
    /// Transformers that are made afterwards stay inside their rank.
    pub fn init() -> Result<Self> {
        Ok(Self::builder().init()?.expect("without servers every rank is a worker"))
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.place.0
    }

    /// The number of workers.
    pub fn size(&self) -> usize {
        self.place.1
    }

    /// Its number among the workers on its host, by which it can choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.local_place.0
    }

    /// The number of workers on its host.
    pub fn local_size(&self) -> usize {
        self.local_place.1
    }

    /// Says how the tensor called `name` travels from now on. Of the calls that are ready, those of
    /// higher `priority` go first. `codec` compresses its push-pulls, and must be the same on all
    /// ranks. A name that is not declared has priority 0 and no codec.
    pub fn declare(&self, name: &str, priority: i32, codec: Codec) -> Result<()> {
        codec.check()?;
        self.settings.borrow_mut().declared.insert(name.into(), (priority, codec));
        Ok(())
    }

    /// Gives `variables` of `hetr`, such as [`Graph::variables`](hetr_runtime::Graph::variables),
    /// the values that they have on rank `root`. They meet by their names, in any order.
    pub fn broadcast_parameters<'g>(
        &self,
        hetr: &Transformer,
        variables: impl IntoIterator<Item = Tensor<'g>>,
        root: usize,
    ) -> Result<()> {
        let mut variables = Vec::from_iter(variables);
        variables.sort_by_cached_key(|variable| variable.name());
        variables.into_iter().try_for_each(|variable| {
            let name = variable.name();
            let value = self.run(&name, Kind::Broadcast { root }, hetr.array(variable)?)?.array;
            hetr.session()?.set(&name, value)
        })
    }

    /// Waits until all workers have called it, or have joined.
    pub fn barrier(&self) -> Result<()> {
        self.run("barrier", Kind::Barrier, Array::zeros(DType::U8, vec![0])).map(drop)
    }

    /// Says that this worker has run out of data, and waits until all have. Meanwhile the others'
    /// sums, means and gathers leave it out. Returns the last rank to join, which has seen every
    /// result, and so is the one to [broadcast](Self::broadcast_parameters) from.
    pub fn join(&self) -> Result<usize> {
        self.engine.join().map_err(|fault| error("join", fault))
    }

    /// The bytes that it has sent to other ranks to be summed, after compression.
    pub fn bytes_pushed(&self) -> u64 {
        self.engine.bytes_pushed()
    }

    /// Leaves the group, even one that has failed, and keeps the settings and declarations with which
    /// to [`resume`](GroupBuilder::resume). What codecs have held back is lost.
    pub fn suspend(self) -> GroupBuilder {
        self.settings.into_inner()
    }

    fn declared(&self, name: &str) -> (i32, Codec) {
        self.settings.borrow().declared.get(name).copied().unwrap_or_default()
    }

    fn call(&self, name: &str, kind: Kind, dtype: DType, shape: &[usize]) -> Call {
        Call {
            name: name.into(),
            kind,
            dtype,
            shape: shape.into(),
            priority: self.declared(name).0,
        }
    }

    fn submit(&self, name: &str, kind: Kind, array: Array) -> u64 {
        self.engine.submit(self.call(name, kind, array.dtype(), array.shape()), array)
    }

    fn run(&self, name: &str, kind: Kind, array: Array) -> Result<Done> {
        self.engine.wait(self.submit(name, kind, array)).map_err(|fault| error(name, fault))
    }
}

fn error(name: &str, fault: Fault) -> Error {
    match fault {
        Fault::Refused(problem) => errors::collective(name.into(), problem),
        Fault::Ended(cause) => LaunchError::Ranks(format!("collective {name:?}: {cause}")).into(),
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Group");
        fields.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
