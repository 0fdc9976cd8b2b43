//! Works out values while a module is being emitted, for imported ops whose shapes depend on them.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::op::Meaning;
use crate::{Array, Binding, Kind, Module, NodeId, Op, ensure, reference};

/// The most work, in elements and arithmetic operations, for all the values of one module.
const MAX_WORK: u64 = 1 << 26;
/// The most work for a value that devices could compute instead.
const MAX_DEMAND: u64 = 1 << 22;
/// The most prefixes that one call may run.
const MAX_PREFIXES: usize = 256;

/// A hash of a node and all that it is computed from.
pub type Digest = u128;

/// Evaluates nodes of one growing module on demand, with the reference interpreter.
#[derive(Default)]
pub struct Folder {
    /// Whether the module will be thrown away, so that only its types matter.
    pub is_probe: bool,
    values: RefCell<HashMap<NodeId, Arc<Array>>>,
    /// For each node so far, whether it depends on a variable or on an input that was not given.
    varies: RefCell<Vec<bool>>,
    /// The same for a placeholder of a loop.
    is_of_round: RefCell<Vec<bool>>,
    digests: RefCell<Vec<Digest>>,
    work_done: Cell<u64>,
    /// What prefixes have computed, and how many those were.
    computed: BTreeMap<Digest, Arc<Array>>,
    stages: usize,
    wanted: RefCell<Vec<NodeId>>,
    kept: RefCell<Vec<NodeId>>,
}

impl Folder {
    pub(crate) fn new(binding: &Binding, is_probe: bool) -> Self {
        Self {
            is_probe,
            computed: binding.computed.clone(),
            stages: binding.stages,
            ..Self::default()
        }
    }

    /// Gives the value of a node.
    pub fn give(&self, id: NodeId, value: Arc<Array>) {
        self.values.borrow_mut().insert(id, value);
        self.varies.borrow_mut().truncate(id.index());
    }

    /// How often a value was demanded in vain.
    pub(crate) fn misses(&self) -> usize {
        self.wanted.borrow().len()
    }

    /// The nodes of those values.
    pub(crate) fn wanted(&self) -> Vec<NodeId> {
        BTreeSet::from_iter(self.wanted.borrow().iter().copied()).into_iter().collect()
    }

    /// Notes nodes that are read once a wanted value is known.
    pub(crate) fn keep(&self, nodes: impl IntoIterator<Item = NodeId>) {
        self.kept.borrow_mut().extend(nodes);
    }

    pub(crate) fn kept(&self) -> Vec<NodeId> {
        self.kept.borrow().clone()
    }

    /// That of each node.
    pub(crate) fn digests(&self, module: &Module) -> Ref<'_, Vec<Digest>> {
        let mut digests = self.digests.borrow_mut();
        for node in &module.nodes[digests.len()..] {
            let mut hasher = DefaultHasher::new();
            (&node.op, &node.ty).hash(&mut hasher);
            node.inputs.iter().for_each(|input| digests[input.index()].hash(&mut hasher));
            let high = hasher.finish();
            hasher.write_u8(0);
            digests.push(Digest::from(high) << 64 | Digest::from(hasher.finish()));
        }
        drop(digests);
        self.digests.borrow()
    }

    /// The value of `id`, without which an op cannot be emitted. If only devices can compute it, that
    /// op and its readers wait for the next stage of the call.
    pub fn demand(&self, module: &Module, id: NodeId) -> Result<Arc<Array>, String> {
        if let Some(value) = self.value(module, id, MAX_DEMAND) {
            return Ok(value);
        }
        ensure!(
            !self.is_of_round(module, id),
            "a shape changes from one round of a loop to the next"
        );
        // Many shapes tend to stem from one number, which then costs one prefix.
        let source = std::iter::successors(Some(id), |&id| self.only_source(module, id)).last();
        let source = source.filter(|source| !self.values.borrow().contains_key(source));
        let source = source.unwrap_or(id);
        let digest = (!self.computed.is_empty()).then(|| self.digests(module)[source.index()]);
        let Some(value) = digest.and_then(|digest| self.computed.get(&digest)) else {
            ensure!(
                self.stages < MAX_PREFIXES,
                "more than {MAX_PREFIXES} computed values in a row decide shapes"
            );
            self.wanted.borrow_mut().push(source);
            return Err("a value that decides a shape is not known before the call".into());
        };
        // A float stays a variable to later ops, or its gradient would be lost.
        if value.dtype().kind() != Kind::Float {
            self.give(source, value.clone());
        }
        if source == id { Ok(value.clone()) } else { self.demand(module, id) }
    }

    /// Whether `id` depends on the placeholders of a loop that is being traced.
    pub fn is_of_round(&self, module: &Module, id: NodeId) -> bool {
        let mut known = self.is_of_round.borrow_mut();
        for node in &module.nodes[known.len()..] {
            let reads_one = node.inputs.iter().any(|input| known[input.index()]);
            known.push(reads_one || matches!(node.op, Op::Parameter(_)));
        }
        known[id.index()]
    }

    /// The one operand of `id` that varies, if it is no float and no larger.
    fn only_source(&self, module: &Module, id: NodeId) -> Option<NodeId> {
        let mut varying =
            module[id].inputs.iter().copied().filter(|&input| self.varies(module, input));
        let only = varying.next().filter(|&first| varying.all(|other| other == first))?;
        let ty = &module[only].ty;
        (ty.dtype.kind() != Kind::Float && ty.elements() <= module[id].ty.elements())
            .then_some(only)
    }

    /// Whether the value of `id` can differ between calls of one module.
    fn varies(&self, module: &Module, id: NodeId) -> bool {
        let mut varies = self.varies.borrow_mut();
        for index in varies.len()..=id.index() {
            let node = &module.nodes[index];
            let differs = match node.op.meaning() {
                _ if self.values.borrow().contains_key(&NodeId::new(index)) => false,
                Meaning::External => true,
                _ => node.inputs.iter().any(|input| varies[input.index()]),
            };
            varies.push(differs);
        }
        varies[id.index()]
    }

    /// The value of `id`, unless it varies or takes more than `budget` work.
    pub fn value(&self, module: &Module, id: NodeId, budget: u64) -> Option<Arc<Array>> {
        if self.varies(module, id) {
            return None;
        }
        let mut values = self.values.borrow_mut();
        let (mut missing, mut waiting, mut work) = (BTreeSet::new(), vec![id], 0u64);
        while let Some(id) = waiting.pop() {
            let node = &module[id];
            if let Op::Constant(constant) = &node.op {
                values.insert(id, constant.value.clone());
            } else if !values.contains_key(&id) && missing.insert(id) {
                let (elements, flops) =
                    (node.ty.elements() as u64, node.op.rules().flops(&module.signature(node)));
                work = work.saturating_add(match node.op {
                    // Each entry of its table looks at every row.
                    Op::Scatter(_) | Op::ScatterAdd(_) => elements.saturating_mul(flops.max(1)),
                    // Its ops tend to be tiny, and cost far more than their arithmetic.
                    Op::Loop(_) => elements.max(flops.saturating_mul(64)),
                    _ => elements.max(flops).max(1),
                });
                if work > budget.min(MAX_WORK - self.work_done.get()) {
                    return None;
                }
                waiting.extend(&node.inputs);
            }
        }
        self.work_done.set(self.work_done.get() + work);
        for id in missing {
            let operands: Vec<_> = module[id].inputs.iter().map(|input| &*values[input]).collect();
            let value = reference::evaluate(module, &module[id], &operands);
            values.insert(id, Arc::new(value));
        }
        values.get(&id).cloned()
    }
}
