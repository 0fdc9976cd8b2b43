//! The facts about a [`Program`] that kernels rely on without looking.
//!
//! Once [`program`] has passed, every element that a kernel names is aligned and inside its
//! storage, every dtype is one that the kernel handles, no constant is written, and no kernel races
//! with a transfer. Whether views overlap is not checked: an overlap gives wrong numbers, but no
//! access outside a storage.

use hetr_graph::program::{
    Call, Capabilities, Cursor, Fused, FusionKind, InFlight, Instr, Kernel, Operand, Program,
    Repeat, Step, Storage, View,
};
use hetr_graph::{DType, Elementwise, Kind, ensure};

use crate::Error;

/// Leaves room to pad a count of elements and turn it into bytes without overflow.
const MAX_ELEMENTS: usize = usize::MAX >> 10;

const MAX_CURSORS: usize = 1 << 22;

type Checked = Result<(), String>;

/// Checks every kernel of `program` for a back end with these capabilities.
pub fn program(program: &Program, capabilities: &Capabilities) -> Result<(), Error> {
    if let Some(dtype) = program.dtypes().find(|dtype| !capabilities.dtypes.contains(dtype)) {
        return Err(Error::Lacks(dtype.to_string()));
    }
    let (mut checker, overlaps) = (
        Checker { program, capabilities, in_flight: InFlight::default(), loops: Vec::new() },
        program.overlaps(),
    );
    let mut steps = program.steps.iter().enumerate();
    let checked = steps.try_for_each(|(position, step)| {
        checker.step(step).map_err(|reason| format!("step {position}: {reason}"))?;
        if overlaps {
            checker.in_flight.pass(step);
        }
        Ok(())
    });
    checked.and_then(|()| checker.at_rest()).map_err(Error::InvalidProgram)
}

struct Checker<'a> {
    program: &'a Program,
    capabilities: &'a Capabilities,
    in_flight: InFlight,
    /// Those around the present kernel.
    loops: Vec<&'a Repeat>,
}

impl<'a> Checker<'a> {
    fn step(&mut self, step: &'a Step) -> Checked {
        match step {
            Step::Kernel(kernel) => self.kernel(kernel),
            Step::Commit { .. } => self.at_rest(),
            Step::Wait { .. } if !self.capabilities.overlaps => {
                Err("overlap is not claimed".into())
            }
            _ => Ok(()),
        }
    }

    fn kernel(&mut self, kernel: &'a Kernel) -> Checked {
        match kernel {
            Kernel::Fused(fused) => self.fused(fused),
            Kernel::Call(call) => {
                self.call(call).map_err(|reason| format!("{}: {reason}", call.op))
            }
            Kernel::Repeat(lanes) => {
                let are_apart = lanes.is_sorted_by(|a, b| {
                    a.first_cursor.saturating_add(a.cursors.len()) <= b.first_cursor
                });
                let mut kernels = lanes.iter().flat_map(|lane| &lane.kernels);
                let nests = lanes.len() > 1 && kernels.any(|own| matches!(own, Kernel::Repeat(_)));
                ensure!(are_apart && !nests, "the lanes of a loop share cursors");
                lanes
                    .iter()
                    .try_for_each(|lane| self.repeat(lane))
                    .map_err(|reason| format!("loop: {reason}"))
            }
        }
    }

    fn repeat(&mut self, repeat: &'a Repeat) -> Checked {
        let count = repeat.first_cursor.saturating_add(repeat.cursors.len());
        let free = self.loops.last().map_or(MAX_CURSORS, |outer| outer.first_cursor);
        ensure!(count <= free, "the numbers of its cursors are taken");
        repeat.condition.iter().try_for_each(|view| self.read(view, DType::Bool, &[]))?;
        for Cursor { slices: Operand { shape, view }, writes } in &repeat.cursors {
            ensure!(
                shape.first() == Some(&repeat.rounds),
                "{shape:?} lacks a slice for each round"
            );
            if *writes {
                self.written(view, view.dtype, shape)
            } else {
                self.read(view, view.dtype, shape)
            }?;
        }
        let checks = |kernel: &Kernel| matches!(kernel, Kernel::Call(call) if !call.op.has_value());
        ensure!(!repeat.kernels.iter().any(checks), "it checks indices");
        self.loops.push(repeat);
        repeat.kernels.iter().try_for_each(|kernel| self.kernel(kernel))?;
        self.loops.pop();
        Ok(())
    }

    /// The size of a slice of the cursor that `view` is of, if there is one that allows its use.
    fn slice_bytes(&self, view: &View, writes: bool) -> Option<usize> {
        let cursor = self.loops.iter().find_map(|repeat| repeat.cursor(view.storage))?;
        let Operand { shape, view: all } = &cursor.slices;
        let one = [&[1], &shape[1..]].concat();
        (all.dtype == view.dtype && (cursor.writes || !writes)).then(|| all.span(&one).len())
    }

    fn at_rest(&self) -> Checked {
        ensure!(self.in_flight.is_empty(), "a transfer is not waited for");
        Ok(())
    }

    fn call(&self, call: &Call) -> Checked {
        let terms = call.epilogue.bias.iter().chain(&call.epilogue.residual);
        for Operand { shape, view } in call.inputs.iter().chain(terms) {
            self.read(view, view.dtype, shape)?;
        }
        for Operand { shape, view } in call.outputs.iter().flatten() {
            self.written(view, view.dtype, shape)?;
        }
        call.check()?;
        call.then.iter().try_for_each(|map| self.fused(map))?;
        let is_claimed = self.capabilities.claims.iter().any(|claim| call.fits(claim));
        ensure!(is_claimed, "no kernel takes these dtypes and ranks");
        Ok(())
    }

    fn read(&self, view: &View, dtype: DType, shape: &[usize]) -> Checked {
        self.used(view, dtype, shape, false)
    }

    fn used(&self, view: &View, dtype: DType, shape: &[usize], writes: bool) -> Checked {
        ensure!(view.dtype == dtype, "{view:?} should hold {dtype}");
        ensure!(view.strides.len() == shape.len(), "{view:?} lacks the rank of {shape:?}");
        countable(shape)?;
        let bytes = match view.storage {
            Storage::Arena => Some(self.program.arena_bytes),
            Storage::Constant(index) => self.program.constants.get(index).map(|data| data.len()),
            Storage::Variable(index) => self.program.variables.get(index).map(|slot| slot.bytes),
            Storage::Cursor(_) => self.slice_bytes(view, writes),
        };
        let bytes = bytes.ok_or_else(|| format!("there is no {:?}", view.storage))?;
        if shape.contains(&0) {
            return Ok(());
        }
        ensure!(view.offset.is_multiple_of(dtype.size()), "{view:?} is misaligned");
        let span = shape.iter().zip(&view.strides).try_fold(1usize, |span, (length, &stride)| {
            span.checked_add((length - 1).checked_mul(stride)?)
        });
        let end = span.and_then(|span| span.checked_mul(dtype.size())?.checked_add(view.offset));
        ensure!(
            end.is_some_and(|end| end <= bytes),
            "{view:?} of shape {shape:?} leaves its {bytes} bytes of storage"
        );
        let races = view.storage == Storage::Arena
            && self.in_flight.races(view.offset..end.unwrap_or(bytes), writes);
        ensure!(!races, "{view:?} of shape {shape:?} races with a transfer");
        Ok(())
    }

    fn written(&self, view: &View, dtype: DType, shape: &[usize]) -> Checked {
        self.used(view, dtype, shape, true)?;
        ensure!(!matches!(view.storage, Storage::Constant(_)), "{view:?} writes a constant");
        let repeats = shape.iter().zip(&view.strides).any(|(&n, &stride)| n > 1 && stride == 0);
        ensure!(!repeats || shape.contains(&0), "{view:?} writes an element more than once");
        Ok(())
    }

    fn fused(&self, fused: &Fused) -> Checked {
        let Fused { shape, kind, values, stores } = fused;
        countable(shape)?;
        let reduced = self.reduced_axes(fused)?;
        let spans = |axis: usize| reduced.contains(&axis) && shape[axis] > 1;
        let moves = |view: &View| view.strides.iter().enumerate().any(|(a, &s)| s != 0 && spans(a));

        // Whether each value can vary along the reduced axes.
        let mut varies = Vec::with_capacity(values.len());
        for (position, value) in values.iter().enumerate() {
            let earlier = |&operand: &usize| match values[..position].get(operand) {
                Some(operand) => Ok(operand.dtype),
                None => Err(format!("value {position} uses {operand}, which is not before it")),
            };
            let (valid, can_vary) = match &value.instr {
                Instr::Load(view) => {
                    self.read(view, value.dtype, shape)?;
                    (true, moves(view))
                }
                Instr::Constant(_) => (true, false),
                Instr::Index { axis, .. } => {
                    (*axis < shape.len() && value.dtype == DType::I64, spans(*axis))
                }
                Instr::Apply(function, operands) => {
                    let dtypes = operands.iter().map(earlier).collect::<Result<Vec<_>, _>>()?;
                    let applies = self.capabilities.applies(*function, value.dtype);
                    (
                        applies && accepts(*function, &dtypes, value.dtype),
                        operands.iter().any(|&o| varies[o]),
                    )
                }
                Instr::Reduce(reduction, operand) => {
                    let allowed = match kind {
                        FusionKind::Map => false,
                        FusionKind::Rows { .. } => true,
                        FusionKind::Reduce { .. } => position + 1 == values.len(),
                    };
                    let combine = Elementwise::Binary(reduction.binary());
                    (allowed && accepts(combine, &[earlier(operand)?; 2], value.dtype), false)
                }
            };
            ensure!(valid, "value {position} is ill-formed: {value:?}");
            varies.push(can_vary);
        }

        for store in stores {
            let value = values.get(store.value).ok_or("a store names no value")?;
            let collapsed = match kind {
                FusionKind::Map => false,
                FusionKind::Rows { .. } => !varies[store.value] && !moves(&store.view),
                FusionKind::Reduce { .. } => matches!(value.instr, Instr::Reduce(..)),
            };
            let mut shape = shape.clone();
            if collapsed {
                ensure!(!moves(&store.view), "{:?} moves along a reduced axis", store.view);
                reduced.iter().for_each(|&axis| shape[axis] = 1);
            }
            self.written(&store.view, value.dtype, &shape)?;
        }
        Ok(())
    }

    fn reduced_axes(&self, fused: &Fused) -> Result<Vec<usize>, String> {
        let Fused { shape, kind, values, .. } = fused;
        match kind {
            FusionKind::Map => Ok(Vec::new()),
            FusionKind::Rows { first } => {
                let row = shape.get(*first..).map_or(0, |row| row.iter().product());
                let fits = (1..=self.capabilities.max_row).contains(&row);
                ensure!(fits, "{kind:?} of {shape:?} has rows of {row} elements");
                Ok((*first..shape.len()).collect())
            }
            FusionKind::Reduce { axes } => {
                let valid = axes.is_sorted_by(|a, b| a < b) && axes.last() < Some(&shape.len());
                ensure!(valid, "{kind:?} does not fit {shape:?}");
                let reduces = values.last().is_some_and(|v| matches!(v.instr, Instr::Reduce(..)));
                ensure!(reduces, "the last value is not a reduction");
                Ok(axes.clone())
            }
        }
    }
}

/// Zero strides let a shape be larger than memory, so its products need a bound of their own.
fn countable(shape: &[usize]) -> Checked {
    let count = shape.iter().try_fold(1usize, |count, &length| count.checked_mul(length.max(1)));
    ensure!(count.is_some_and(|count| count <= MAX_ELEMENTS), "{shape:?} is too large");
    Ok(())
}

fn accepts(function: Elementwise, operands: &[DType], result: DType) -> bool {
    match (function, operands) {
        (Elementwise::Cast, &[_]) => true,
        _ if result.is_low_precision() || operands.iter().any(|dtype| dtype.is_low_precision()) => {
            false
        }
        (Elementwise::Unary(op), &[x]) => x == result && op.accepts(x.kind()),
        (Elementwise::Binary(op), &[a, b]) => a == result && b == result && op.accepts(a.kind()),
        (Elementwise::Compare(_), &[a, b]) => a == b && result == DType::Bool,
        (Elementwise::Select, &[DType::Bool, a, b]) => a == result && b == result,
        (Elementwise::Random, &[DType::I64, DType::I64]) => result.kind() == Kind::Float,
        _ => false,
    }
}
