//! Moves work from after the gradient of a max or min pool to before it, where tensors are smaller.
//!
//! That gradient only hands each window's gradient to an element that equals the window's result.
//! So a mask that tests the elements, as a ReLU's gradient does, may test the results, and a sum
//! over space, as a bias's gradient is, may add up the windows.

use std::collections::HashMap;

use hetr_graph::op::{Broadcast, Pool, Reduce};
use hetr_graph::{DType, Elementwise, Emitter, Module, Node, NodeId, Op, Reduction, Scalar, Val};

pub fn hoist(module: Module) -> Module {
    if !module.nodes.iter().any(|node| matches!(node.op, Op::PoolGrad(_))) {
        return module;
    }
    let module = Rewriter::run(&module, |rewriter, node| rewriter.mask(node));
    Rewriter::run(&module, |rewriter, node| rewriter.sum(node))
}

struct Rewriter<'a> {
    module: &'a Module,
    emitter: &'a Emitter,
    /// The new value of each node so far.
    values: Vec<Val<'a>>,
    readers: Vec<usize>,
    /// Each pool so far, by its operand.
    pools: HashMap<(NodeId, &'a Pool), NodeId>,
}

/// A value under all the transposes that were applied to it.
struct Transposed {
    base: NodeId,
    /// Where each of its axes has gone.
    axes: Vec<usize>,
    /// Whether it and each of the transposes has just one reader.
    is_private: bool,
}

impl<'a> Rewriter<'a> {
    fn run(module: &Module, rule: for<'e> fn(&Rewriter<'e>, &Node) -> Option<Val<'e>>) -> Module {
        let (emitter, mut readers) = (Emitter::new(module.blank()), vec![0; module.nodes.len()]);
        let reads = module.nodes.iter().flat_map(|node| &node.inputs).chain(&module.results);
        reads.for_each(|id| readers[id.index()] += 1);
        let (values, pools) = (Vec::new(), HashMap::new());
        let mut this = Rewriter { module, emitter: &emitter, values, readers, pools };
        for (id, node) in module.iter() {
            emitter.set_origin(node.origin);
            let value = rule(&this, node).unwrap_or_else(|| {
                let operands: Vec<_> = node.inputs.iter().map(|&id| this.value(id)).collect();
                emitter.push(node.op.clone(), &operands, node.ty.clone())
            });
            this.values.push(value);
            if let Op::Pool(pool) = &node.op {
                this.pools.insert((node.inputs[0], pool), id);
            }
        }
        let results = module.results.iter().map(|&id| this.value(id).id).collect();
        emitter.finish(results).pruned()
    }

    fn value(&self, id: NodeId) -> Val<'a> {
        self.values[id.index()]
    }

    fn transposed(&self, mut base: NodeId) -> Transposed {
        let mut axes: Vec<_> = (0..self.module[base].ty.rank()).collect();
        let mut is_private = self.readers[base.index()] == 1;
        while let Op::Broadcast(broadcast) = &self.module[base].op
            && broadcast.axes.len() == axes.len()
        {
            axes = broadcast.axes.iter().map(|&axis| axes[axis]).collect();
            base = self.module[base].inputs[0];
            is_private &= self.readers[base.index()] == 1;
        }
        Transposed { base, axes, is_private }
    }

    /// The pool and the node, if `id` is the gradient of an extreme.
    fn unpooling(&self, id: NodeId) -> Option<(&'a Pool, &'a Node)> {
        let node = &self.module[id];
        let Op::PoolGrad(grad) = &node.op else { return None };
        (grad.forward.reduction != Reduction::Sum).then_some((&grad.forward, node))
    }

    /// The value of all elements of `id`, if it is one constant.
    fn constant(&self, mut id: NodeId) -> Option<Scalar> {
        while let Op::Broadcast(_) = self.module[id].op {
            id = self.module[id].inputs[0];
        }
        let Op::Constant(constant) = &self.module[id].op else { return None };
        constant.value.scalars().next().filter(|_| constant.value.elements() == 1)
    }

    /// `select(compare(x, constant), unpool(x, grad), 0)`
    fn mask(&self, node: &Node) -> Option<Val<'a>> {
        let (Op::Elementwise(Elementwise::Select), &[test, grad, zero]) =
            (&node.op, &node.inputs[..])
        else {
            return None;
        };
        let (test, grad) = (&self.module[test], self.transposed(grad));
        let (pool, unpool) = self.unpooling(grad.base).filter(|_| grad.is_private)?;
        let Op::Elementwise(compare @ Elementwise::Compare(_)) = test.op else { return None };
        let [x, tested] = [unpool.inputs[0], test.inputs[0]].map(|id| self.transposed(id));
        let is_same = x.base == tested.base && x.axes.iter().map(|&a| grad.axes[a]).eq(tested.axes);
        if !is_same || self.constant(zero)? != Scalar::Float(0.0) {
            return None;
        }

        let (emitter, bound) = (self.emitter, self.constant(test.inputs[1])?);
        let pooled = self.value(*self.pools.get(&(unpool.inputs[0], pool))?);
        let ty = pooled.ty();
        let operands = [pooled, emitter.full(&ty, bound)];
        let test = emitter.push(compare, &operands, ty.with_dtype(DType::Bool));
        let operands = [test, self.value(unpool.inputs[1]), emitter.full(&ty, Scalar::Float(0.0))];
        let operands =
            [self.value(unpool.inputs[0]), emitter.push(Elementwise::Select, &operands, ty)];
        let unpooled = emitter.push(unpool.op.clone(), &operands, unpool.ty.clone());
        Some(emitter.push(Broadcast { axes: grad.axes }, &[unpooled], node.ty.clone()))
    }

    /// `sum(unpool(x, grad))` over all of space, and perhaps more.
    fn sum(&self, node: &Node) -> Option<Val<'a>> {
        let Op::Reduce(reduce @ Reduce { reduction: Reduction::Sum, .. }) = &node.op else {
            return None;
        };
        let Transposed { base, axes, .. } = self.transposed(node.inputs[0]);
        let (pool, unpool) = self.unpooling(base)?;
        let space = axes.len() - 1 - pool.windows.len()..;
        // The gradient of a window that is all padding goes nowhere.
        let is_summed = space.zip(&pool.windows).all(|(axis, (size, window_axis))| {
            let is_small = window_axis.padding.iter().all(|padding| padding < size);
            let has_element = is_small && window_axis.dilation == 1 && unpool.ty.dims[axis].len > 0;
            has_element && reduce.axes.contains(&axes[axis])
        });
        is_summed.then(|| {
            let grad = self.value(unpool.inputs[1]);
            let mut ty = grad.ty();
            axes.iter().zip(grad.ty().dims).for_each(|(&axis, dim)| ty.dims[axis] = dim);
            let grad = self.emitter.push(Broadcast { axes }, &[grad], ty);
            self.emitter.push(reduce.clone(), &[grad], node.ty.clone())
        })
    }
}
