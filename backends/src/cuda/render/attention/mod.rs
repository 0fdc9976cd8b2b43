//! Attention and its gradient. No method holds the whole matrix of scores.

mod decode;
mod flash;
mod tiles;

use hetr_graph::program::{Call, Instr, Operand, View};
use hetr_graph::{DType, Op, Scalar};

use super::Renderer;
use super::function::{Function, emit};
use super::scalar::literal;
use crate::problem::{Heads, results};

impl Renderer<'_> {
    pub(super) fn attention(&mut self, call: &Call) {
        let (heads, is_gradient) = (&Heads::of(call), matches!(call.op, Op::AttentionGrad(_)));
        let has_scores = heads.count() * heads.queries * heads.keys > 0;
        if !has_scores || is_gradient && heads.value_dim == 0 {
            for (at, output) in call.outputs.iter().enumerate() {
                let Some(Operand { shape, view }) = output else { continue };
                let value = if at == 1 && !is_gradient { f64::NEG_INFINITY } else { 0.0 };
                self.write(shape, Instr::Constant(Scalar::Float(value)), view);
            }
        } else if let ([Some(out), None], false) = (results(call), is_gradient)
            && decode::suits(heads)
        {
            self.decode(heads, &out);
        } else if flash::suits(heads, self.architecture) {
            self.staged(
                call,
                flash::is_fit,
                |dtype| dtype,
                if is_gradient { Self::flash_gradient } else { Self::flash },
            );
        } else {
            let is_fit = |operand: &Operand| !operand.view.dtype.is_low_precision();
            self.staged(
                call,
                is_fit,
                DType::widened,
                if is_gradient { Self::gradient_by_tiles } else { Self::by_tiles },
            );
        }
    }

    /// Has `method` work on copies, in another `dtype`, of the matrices that are not fit for it.
    fn staged(
        &mut self,
        call: &Call,
        is_fit: fn(&Operand) -> bool,
        dtype: fn(DType) -> DType,
        method: fn(&mut Self, &Call),
    ) {
        let (mut staged, rank) = (call.clone(), call.inputs[0].shape.len());
        let is_unfit = |operand: &&mut Operand| operand.shape.len() == rank && !is_fit(operand);
        let inputs = staged.inputs[..call.op.rules().multiplicands()].iter_mut();
        for Operand { shape, view } in inputs.filter(is_unfit) {
            *view = self.copied(view, shape, dtype(view.dtype));
        }
        for Operand { shape, view } in staged.outputs.iter_mut().flatten().filter(is_unfit) {
            *view = self.scratch(dtype(view.dtype), shape);
        }
        method(self, &staged);
        for (from, to) in staged.outputs.iter().flatten().zip(call.outputs.iter().flatten()) {
            self.copy(&to.shape, &from.view, &to.view);
        }
    }
}

impl Heads {
    /// The `Rows` of the head called `head` in a view that has `len` of them, or else none of `dtype`.
    fn rows(
        &self,
        function: &mut Function,
        view: Option<&View>,
        len: usize,
        dtype: DType,
    ) -> String {
        view.map_or(format!("Rows<{dtype}>{{}}"), |view| {
            let stride = if len == 1 { 0 } else { view.strides[self.batch.len()] };
            format!(
                "Rows<{}>{{{}, {stride}}}",
                view.dtype,
                function.start(view, "head", &self.batch)
            )
        })
    }

    /// Those of `q`, `k` and `v`.
    fn operands(&self, function: &mut Function) -> [String; 3] {
        [(&self.q, self.queries), (&self.k, self.keys), (&self.v, self.keys)]
            .map(|(view, len)| self.rows(function, Some(view), len, view.dtype))
    }

    /// Defines the `masks` of that head.
    fn define_masks(&self, function: &mut Function) {
        let Self { queries, keys, causal, last, bias, dropout, .. } = self;
        let dtype = self.q.dtype.widened();
        let rate = dropout.as_ref().map_or(0.0, |dropout| dropout.rate);
        let [scale, rate, kept] =
            [(dtype, self.scale), (DType::F32, rate), (dtype, 1.0 / (1.0 - rate))]
                .map(|(dtype, value)| literal(dtype, Scalar::Float(value)));
        let flags =
            format!("{causal}, {}, {}, {}", last.is_some(), bias.is_some(), self.totals.is_some());
        let step = bias
            .as_ref()
            .filter(|_| *keys > 1)
            .map_or(0, |bias| bias.strides[self.batch.len() + 1]);
        let bias = self.rows(function, bias.as_ref(), *queries, dtype);
        let draws = [0, 1].map(|at| dropout.as_ref().map(|dropout| &dropout.draws[at]));
        let [last, key, counter] = [last.as_ref(), draws[0], draws[1]]
            .map(|view| self.rows(function, view, *queries, DType::I64));
        emit!(
            function,
            "const Masks<{dtype}> masks = {{{queries}, {keys}, {scale}, {flags}, {last}, {bias}, \
             {step}, {rate}, {kept}, {key}, {counter}}};"
        );
    }
}
