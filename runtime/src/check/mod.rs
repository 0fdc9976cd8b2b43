//! Compares a placed computation with one device, op by op.
//!
//! The one device computes each op from the operands that the placed run had. Rounding therefore
//! does not pile up, and the op that is named is the one that went wrong.
//!
//! All values together take many times the memory of a call. So the ops are checked in batches, and
//! for each the placed computation runs again as far as it must.

mod batches;
mod verdict;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use hetr_graph::op::{Constant, Input, Slice};
use hetr_graph::{Array, Function, Hint, Module, Node, NodeId, Op, Phase};
use hetr_passes::{Homes, Placed};

use crate::config::Config;
use crate::progress::Task;
use crate::session::Session;
use crate::{Computation, Feed, Result};
use batches::{Batch, Piece, batches, is_free};
use verdict::{Mismatch, Verdict};

/// A batch's values may take this part of a call's memory. They are held about six times over.
const BATCHES_PER_PEAK: usize = 5;
/// Below this, memory matters less than the number of runs.
const LEAST_BATCH_BYTES: usize = 1 << 20;

/// An op whose placed result is not the one-device result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Difference {
    /// The op's name, and the line of your program that made it, if one did.
    pub op: String,
    /// Whether the difference is in the op's gradient rather than its value.
    pub in_gradient: bool,
    /// The row-major position of the element that differs most.
    pub position: usize,
    /// That element in the placed run.
    pub placed: f64,
    /// That element on one device.
    pub expected: f64,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, in_gradient, position, placed, expected } = self;
        let part = if *in_gradient { "the gradient of " } else { "" };
        write!(
            f,
            "{part}{op}: element {position} is {placed:?} as placed, and {expected:?} on one device"
        )
    }
}

impl Computation {
    /// Runs as placed and on one device, and returns the first op that differs. No variable
    /// changes.
    ///
    /// Integers and bools must be equal. A float may be off by `tolerance` times the largest
    /// magnitude in the op's result, or for a sum in its terms; `1e-4` suits f32, and `2e-2` bf16.
    /// Every intermediate value is fetched, a few at a time, so this takes the time of many calls and up to
    /// three times the memory of one.
    ///
    /// ```
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let row = g.axis("row", 3);
    /// let x = g.input::<f32>("x", row);
    /// let y = g.on(hetr::Devices::cpu(0..2).parallel(row), || x.softmax(row));
    /// let difference = hetr.computation([y])?.check([x.feed(&[1f32, 2., 3.])], 1e-4)?;
    /// assert_eq!(difference, None::<hetr::Difference>);
    /// # Ok::<(), hetr::Error>(())
    /// ```
    pub fn check<'a>(
        &self,
        feeds: impl IntoIterator<Item = Feed<'a>>,
        tolerance: f64,
    ) -> Result<Option<Difference>> {
        let feeds: Vec<_> = feeds.into_iter().collect();
        self.shared.session()?.together("checking", |session| {
            let mut staged = self.compiled_for(session, &feeds)?;
            session.check_room(&staged.last)?;
            let parts = staged.stages().flat_map(|stage| stage.shown_parts());
            let peak: usize = parts.map(|part| part.peak_bytes()).sum();
            staged.binding.forget_handed();
            let module = session.bind(&self.function, &staged.binding)?;
            let mut checker = Checker::new(module, &self.function, &feeds, tolerance);
            let batches =
                checker.batches(session, (peak / BATCHES_PER_PEAK).max(LEAST_BATCH_BYTES));
            let task = Task::of("checking", batches.len());
            for batch in batches {
                let values = checker.run_placed(session, &batch)?;
                let found =
                    session.on_first_rank("comparing", || checker.compare(&batch, &values))?;
                if let Some(found) = found {
                    return Ok(Some(checker.difference(found)));
                }
                task.advance(1);
            }
            Ok(None)
        })
    }
}

struct Checker<'a> {
    /// Its results are all values that are checked, so that each batch is placed alike.
    module: Module,
    function: &'a Function,
    feeds: &'a [Feed<'a>],
    tolerance: f64,
    alone: Session,
    /// On the op whose last piece is still to come.
    verdict: Verdict,
}

/// The fetched pieces of a batch, and for each of its assignments what the variable then held.
type Values = HashMap<Piece, Array>;

impl<'a> Checker<'a> {
    fn new(module: Module, function: &'a Function, feeds: &'a [Feed<'a>], tolerance: f64) -> Self {
        let mut module = module.pruned();
        let observed = module.iter().filter(|(_, node)| node.op.has_value() && !is_free(node));
        module.results = observed.map(|(id, _)| id).collect();
        let (alone, verdict) = (Session::new(Config::default()), Verdict::default());
        Self { module, function, feeds, tolerance, alone, verdict }
    }

    fn assign(session: &Session, module: &Module) -> Placed {
        session.config.assign(module, &module.hints(), &session.homes)
    }

    fn batches(&self, session: &Session, budget: usize) -> Vec<Batch> {
        let placed = Self::assign(session, &self.module);
        batches(&self.module, budget, |id, axis| {
            let result = self.module.results.binary_search(&id).map(|at| placed.module.results[at]);
            result.is_ok_and(|id| !placed.placement(id).cuts[axis].is_whole())
        })
    }

    /// Leaves every variable as it was.
    fn run_placed(&self, session: &mut Session, batch: &Batch) -> Result<Values> {
        let mut module = self.module.clone();
        let fetch = |piece: &Piece| match &piece.part {
            None => piece.node,
            Some((axis, range)) => module.push(Node {
                op: Slice { axis: *axis, start: range.start }.into(),
                inputs: vec![piece.node],
                ty: piece.ty(&self.module),
                origin: self.module[piece.node].origin,
            }),
        };
        let fetched = Vec::from_iter(batch.fetched.iter().map(fetch));
        module.results.splice(..0, fetched);
        let written = batch
            .checked
            .iter()
            .filter_map(|piece| Some((piece, assigned(&self.module, &self.module[piece.node])?)));
        let written = Vec::from_iter(written);
        let part = Self::assign(session, &module).part(0..batch.fetched.len(), |module, node| {
            assigned(module, node).is_none_or(|name| written.iter().any(|(_, own)| *own == name))
        });
        let compiled = Arc::new(session.config.compile_assigned(&part)?);
        session.homes.extend(compiled.homes.clone());
        let results = session.run(&compiled, self.function, self.feeds)?;
        let mut values: Values = batch.fetched.iter().cloned().zip(results).collect();
        for (piece, name) in written {
            let old = values[&Piece::whole(self.module[piece.node].inputs[0])].clone();
            values.extend(session.get(name)?.map(|new| (piece.clone(), new)));
            session.set(name, old)?;
        }
        Ok(values)
    }

    /// The position of the first node that differs, among those that end in `batch`.
    fn compare(&mut self, batch: &Batch, values: &Values) -> Result<Option<(usize, Mismatch)>> {
        let mut isolated =
            Isolated { from: &self.module, module: self.module.blank(), given: HashMap::new() };
        for piece in &batch.checked {
            let result = isolated.expected(piece, self.feeds)?;
            isolated.module.results.push(result);
        }
        let Isolated { module, given, .. } = isolated;
        let feeds = given.iter().map(|(piece, id)| Feed::of_array(&id.to_string(), &values[piece]));
        let unhinted = vec![Hint::default(); module.source_ops.len()];
        let compiled = Arc::new(self.alone.config.compile(&module, &unhinted, &Homes::new())?);
        let expected = self.alone.run(&compiled, self.function, &Vec::from_iter(feeds))?;

        for (piece, expected) in batch.checked.iter().zip(&expected) {
            let operands = piece.recipe(&self.module).1;
            let operands =
                Vec::from_iter(operands.iter().filter_map(|operand| values.get(operand)));
            self.verdict.add(&self.module, piece, [&values[piece], expected], &operands);
            if piece.is_last(&self.module)
                && let Some(mismatch) = std::mem::take(&mut self.verdict).mismatch(self.tolerance)
            {
                return Ok(Some((piece.node.index(), mismatch)));
            }
        }
        Ok(None)
    }

    fn difference(&self, (node, (position, placed, expected)): (usize, Mismatch)) -> Difference {
        let node = &self.module.nodes[node];
        let (op, in_gradient) =
            (self.module.source_op(node).to_string(), node.origin.phase == Phase::Backward);
        Difference { op, in_gradient, position, placed, expected }
    }
}

/// The variable that `node` assigns to, if it is an assignment.
fn assigned<'m>(module: &'m Module, node: &Node) -> Option<&'m str> {
    match (&node.op, &module[*node.inputs.first()?].op) {
        (Op::Assign(_), Op::Variable(variable)) => Some(&variable.name),
        _ => None,
    }
}

/// A module in which ops read the values of the placed run instead of the ops before them.
struct Isolated<'a> {
    from: &'a Module,
    module: Module,
    /// Its inputs, which are named after their nodes.
    given: HashMap<Piece, NodeId>,
}

impl Isolated<'_> {
    /// A node whose value is what `piece` should be.
    fn expected(&mut self, piece: &Piece, feeds: &[Feed<'_>]) -> Result<NodeId> {
        let (op, operands) = match &self.from[piece.node].op {
            Op::Assign(_) => return Ok(self.operand(&piece.recipe(self.from).1[1])),
            Op::Input(input) => {
                let feed = feeds.iter().find(|feed| feed.name() == input.name);
                let bytes =
                    feed.expect("the feeds were checked").bytes(&piece.region(self.from))?;
                let (ty, bytes) = (piece.ty(self.from), bytes.into_owned());
                let value = Arc::new(Array::from_buffer(ty.dtype, ty.shape(), bytes));
                (Constant { value }.into(), Vec::new())
            }
            _ => piece.recipe(self.from),
        };
        let inputs = operands.iter().map(|operand| self.operand(operand)).collect();
        Ok(self.push(piece, op, inputs))
    }

    fn operand(&mut self, piece: &Piece) -> NodeId {
        // A free op has at most one operand, and a chain of them may be long.
        let (mut chain, mut source) = (Vec::new(), Some(piece.clone()));
        while let Some(piece) = source.take_if(|piece| is_free(&self.from[piece.node])) {
            let (op, mut operands) = piece.recipe(self.from);
            chain.push((piece, op));
            source = operands.pop();
        }
        let mut last = source.map(|piece| self.input(piece));
        for (piece, op) in chain.into_iter().rev() {
            last = Some(self.push(&piece, op, last.into_iter().collect()));
        }
        last.expect("a piece is free or given")
    }

    fn input(&mut self, piece: Piece) -> NodeId {
        if let Some(&id) = self.given.get(&piece) {
            return id;
        }
        let name = NodeId::new(self.module.nodes.len()).to_string();
        let id = self.push(&piece, Input { name, start: Vec::new() }.into(), Vec::new());
        self.given.insert(piece, id);
        id
    }

    fn push(&mut self, piece: &Piece, op: Op, inputs: Vec<NodeId>) -> NodeId {
        let (ty, origin) = (piece.ty(self.from), self.from[piece.node].origin);
        self.module.push(Node { op, inputs, ty, origin })
    }
}

#[cfg(test)]
mod tests;
