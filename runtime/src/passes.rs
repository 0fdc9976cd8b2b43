//! The compiler's passes, one at a time. Each result prints as text and converts to DOT. The example
//! of each pass is a step of this one, a sum over a batch that two devices split.
//!
//! ```
//! use hetr::passes::{AxesUpdate, Bound, Communication, DeviceAssign, Distributed};
//! use hetr::{Devices, Graph, Transformer};
//!
//! let g = Graph::new();
//! let batch = g.axis("batch", 5);
//! let x = g.input::<f32>("x", [batch]);
//! let total = g.on(Devices::cpu([1, 2]).parallel(batch), || x.sum(batch));
//!
//! let assigned = DeviceAssign.run(&Bound::new(&Transformer::new(), [total], &[])?);
//! assert_eq!(assigned.assignment(total).unwrap().transformer(), ["cpu1", "cpu2"]);
//! let connected = Communication.run(&assigned);
//! assert!(connected.to_string().contains("all-reduce"));
//! let local = AxesUpdate.run(&Distributed.run(&connected));
//! for program in local.split() {
//!     println!("{}:\n{program}", program.device());
//! }
//! # Ok::<(), hetr::Error>(())
//! ```

use std::fmt;
use std::sync::Arc;

use hetr_graph::{Binding, Function, Hint, Listing, Module};
use hetr_passes::{Homes, Local, Placed};

use crate::compile::capabilities;
use crate::computation::binding;
use crate::{Assignment, Device, DeviceCost, Result, Tensor, Transformer};

/// What the passes start from: a graph with integer lengths that has been differentiated and
/// simplified, and in which recomputation and micro-batches are spelled out.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// println!("{bound}\n{}", bound.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Bound {
    function: Arc<Function>,
    module: Module,
    hints: Vec<Hint>,
    default_device: Device,
    homes: Homes,
}

impl Bound {
    /// Binds `outputs` with these `lengths` for the open axes. `transformer` supplies the default
    /// device, any strategy or placement file, and the homes of its variables. It is not changed,
    /// except that `auto` makes its choice.
    #[track_caller]
    pub fn new<'g>(
        transformer: &Transformer,
        outputs: impl IntoIterator<Item = Tensor<'g>>,
        lengths: &[(&str, usize)],
    ) -> Result<Self> {
        let function = Function::of(&outputs.into_iter().collect::<Vec<_>>())?;
        let binding = binding(&function, lengths)?;
        Self::of(transformer, function, &binding)
    }

    pub(crate) fn of(
        transformer: &Transformer,
        function: Function,
        binding: &Binding,
    ) -> Result<Self> {
        let mut session = transformer.shared.session()?;
        let module = session.bind(&function, binding)?;
        let (hints, homes) = (module.hints(), session.homes.clone());
        let default_device = session.config.default_device.clone();
        Ok(Self {
            function: Arc::new(function),
            module: hetr_passes::prepare(&module, &hints),
            hints,
            default_device,
            homes,
        })
    }

    fn listing(&self) -> Listing {
        self.module.listing(|id| self.hints[self.module[id].origin.source_op.index()].to_string())
    }
}

/// Gives every op its devices, from its hint or the default, and derives how each value is split.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// let assigned = DeviceAssign.run(&bound);
/// assert_eq!(assigned.transformers(), ["cpu0", "cpu1"]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeviceAssign;

impl DeviceAssign {
    /// Runs the pass.
    pub fn run(self, Bound { function, module, hints, default_device, homes }: &Bound) -> Assigned {
        Assigned {
            function: function.clone(),
            placed: hetr_passes::device_assign(
                module,
                hints,
                default_device,
                homes,
                &crate::compile::of_kind,
            ),
            default_device: default_device.clone(),
        }
    }
}

/// The graph after [`DeviceAssign`].
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// let assigned = DeviceAssign.run(&bound);
/// assert_eq!(assigned.assignment(total).unwrap().device_id(), [0, 1]);
/// assert_eq!(assigned.transformers(), ["cpu0", "cpu1"]);
/// println!("{assigned}\n{}", assigned.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Assigned {
    function: Arc<Function>,
    placed: Placed,
    default_device: Device,
}

impl Assigned {
    /// Where `op` runs, if the outputs need it.
    pub fn assignment(&self, op: Tensor<'_>) -> Option<Assignment> {
        Assignment::of(op, &self.function, &self.placed, &self.default_device)
    }

    /// The names of the child transformers in use.
    pub fn transformers(&self) -> Vec<String> {
        self.placed.devices().iter().map(Device::transformer).collect()
    }

    fn listing(&self) -> Listing {
        self.placed.listing()
    }
}

/// Puts a transfer on each edge whose two ends disagree, and fixes the order in which all of it
/// runs.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let assigned = DeviceAssign.run(&bound);
/// let connected = Communication.run(&assigned);
/// assert!(connected.to_string().contains("all-reduce"));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Communication;

impl Communication {
    /// Runs the pass.
    pub fn run(self, graph: &Assigned) -> Connected {
        Connected(Arc::new(hetr_passes::schedule(hetr_passes::communication(&graph.placed))))
    }
}

/// The graph after [`Communication`].
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let assigned = DeviceAssign.run(&bound);
/// let connected = Communication.run(&assigned);
/// assert!(connected.to_dot().contains("all-reduce"));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Connected(Arc<Placed>);

impl Connected {
    fn listing(&self) -> Listing {
        self.0.listing()
    }
}

/// Clones each op once per member of its group.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let connected = Communication.run(&DeviceAssign.run(&bound));
/// let all = Distributed.run(&connected);
/// let one = Distributed.run_for(&connected, Device::cpu(1));
/// assert_eq!([all, one].map(|cloned| AxesUpdate.run(&cloned).split().len()), [2, 1]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Distributed;

impl Distributed {
    /// Runs the pass.
    pub fn run(self, graph: &Connected) -> Cloned {
        Cloned(hetr_passes::distributed(graph.0.clone(), graph.0.devices()))
    }

    /// Makes the clones of one device alone, in a time that does not grow with the cluster.
    pub fn run_for(self, graph: &Connected, device: Device) -> Cloned {
        Cloned(hetr_passes::distributed(graph.0.clone(), [device]))
    }
}

/// The graph after [`Distributed`].
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let connected = Communication.run(&DeviceAssign.run(&bound));
/// let cloned = Distributed.run(&connected);
/// println!("{cloned}\n{}", cloned.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cloned(hetr_passes::Distributed);

impl Cloned {
    fn listing(&self) -> Listing {
        self.0.listing()
    }
}

/// Gives each clone its local lengths and offsets.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let connected = Communication.run(&DeviceAssign.run(&bound));
/// let localised = AxesUpdate.run(&Distributed.run(&connected));
/// println!("{localised}");
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AxesUpdate;

impl AxesUpdate {
    /// Runs the pass.
    pub fn run(self, graph: &Cloned) -> Localised {
        Localised(hetr_passes::axes_update(graph.0.clone()))
    }
}

/// The graph after [`AxesUpdate`].
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let connected = Communication.run(&DeviceAssign.run(&bound));
/// let localised = AxesUpdate.run(&Distributed.run(&connected));
/// assert_eq!(localised.split().len(), 2);
/// println!("{localised}\n{}", localised.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Localised(hetr_passes::Distributed);

impl Localised {
    /// Cuts the graph into one program per child transformer.
    pub fn split(&self) -> Vec<ChildProgram> {
        hetr_passes::split(&self.0).into_iter().map(ChildProgram).collect()
    }

    fn listing(&self) -> Listing {
        self.0.listing()
    }
}

/// All that one child transformer does.
///
/// ```
/// # use hetr::{Device, Devices, passes::*};
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let x = g.input::<f32>("x", g.open_axis("batch"));
/// # let total = g.on(Devices::cpu(0..2).parallel("batch"), || x.sum(x.axes()));
/// # let bound = Bound::new(&hetr, [total], &[("batch", 5)])?;
/// # let connected = Communication.run(&DeviceAssign.run(&bound));
/// let program = &AxesUpdate.run(&Distributed.run(&connected)).split()[1];
/// assert_eq!((program.device(), program.cost()?.variable_bytes), (&Device::cpu(1), 0));
/// println!("{program}\n{}", program.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ChildProgram(Local);

impl ChildProgram {
    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Fuses it into kernels and plans its memory, and says what it then costs.
    pub fn cost(&self) -> Result<DeviceCost> {
        Ok(hetr_passes::lower(self.0.clone(), &capabilities(&self.0.device)?, false).cost())
    }

    fn listing(&self) -> Listing {
        self.0.listing()
    }
}

macro_rules! printable {
    ($($stage:ident),*) => {$(
        impl $stage {
            /// The graph in Graphviz's language.
            pub fn to_dot(&self) -> String {
                self.listing().to_dot()
            }
        }

        impl fmt::Display for $stage {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.listing().fmt(f)
            }
        }
    )*};
}

printable!(Bound, Assigned, Connected, Cloned, Localised, ChildProgram);
