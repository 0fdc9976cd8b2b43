//! Convolution as a matmul over windows, pooling with a thread for each result, and their gradients.

use hetr_graph::op::WindowAxis;
use hetr_graph::program::{Call, View};
use hetr_graph::{DType, Reduction};

use super::Renderer;
use super::matmul::Product;
use super::scalar::{binary, literal};
use super::shader::{Shader, emit, groups};
use crate::codegen::index::count;
use crate::codegen::windows::{PLACES, TAPS, Unfolded, WINDOWS, pool_axes};
use crate::window::{Convolution, Pool, SPACE_AXES, Space};

type Find = fn(&mut Shader, usize, &Space, &str);

impl Shader {
    /// The stride, the dilation and the padding ahead. One that has no effect may be of any size.
    fn steps(&mut self, &Space { len, size, windows, window_axis }: &Space) -> [usize; 3] {
        let WindowAxis { stride, dilation, padding: [before, after] } = window_axis;
        self.counts_to(len.saturating_add(before).saturating_add(after));
        [if windows > 1 { stride } else { 1 }, if size > 1 { dilation } else { 1 }, before]
    }

    /// Defines the place of a tap of a window. In the padding it does `otherwise`.
    fn find_place(&mut self, axis: usize, space: &Space, otherwise: &str) {
        let ([stride, dilation, before], [x, t, w]) =
            (self.steps(space), [PLACES, TAPS, WINDOWS].map(|names| names[axis]));
        emit!(self, "let {x} = {w} * {stride}u + {t} * {dilation}u - {before}u;");
        emit!(self, "if {x} >= {}u {{ {otherwise}; }}", space.len);
    }

    /// Defines the window that has a tap at a place. If there is none it does `otherwise`.
    fn find_window(&mut self, axis: usize, space: &Space, otherwise: &str) {
        let ([stride, dilation, before], [x, t, w]) =
            (self.steps(space), [PLACES, TAPS, WINDOWS].map(|names| names[axis]));
        // Before the first window it wraps, to a number that is too large.
        emit!(self, "let {w}_start = {x} + {before}u - {t} * {dilation}u;");
        emit!(self, "let {w} = {w}_start / {stride}u;");
        emit!(
            self,
            "if ({w}_start % {stride}u != 0u) | ({w} >= {}u) {{ {otherwise}; }}",
            space.windows
        );
    }

    /// Repeats `statement` for each tap for which `find` finds something. `tap` is its number.
    fn for_each_tap(&mut self, pool: &Pool, find: Find, statement: &str) {
        let mut tap = "0u".to_owned();
        for (axis, (space, t)) in pool.space.iter().zip(TAPS).enumerate() {
            emit!(self, "for (var {t} = 0u; {t} < {}u; {t}++) {{", space.size);
            find(self, axis, space, "continue");
            tap = format!("({tap}) * {}u + {t}", space.size);
        }
        let taps = pool.space.iter().fold(1usize, |all, space| all.saturating_mul(space.size));
        self.counts_to(taps);
        self.rounds = pool.space.iter().rev().fold(0, |inner, space| {
            space.size.saturating_mul(inner).saturating_add(space.size + 1)
        });
        emit!(self, "let tap = {tap};");
        emit!(self, "{statement}");
        (0..SPACE_AXES).for_each(|_| emit!(self, "}}"));
    }
}

impl Renderer {
    pub(super) fn convolution(&mut self, call: &Call) {
        let mut kernel = Convolution::of(call);
        let (shapes, result) = (kernel.shapes(), kernel.result as usize);
        let (shape, out) = (&shapes[result], kernel.views[result].clone());
        if let Some(residual) = &mut kernel.epilogue.residual {
            (residual.shape, residual.view.strides) = (shape.to_vec(), out.strides.clone());
        }
        let Convolution { space, views, epilogue, .. } = &kernel;
        if shapes.as_flattened().contains(&0) {
            self.fill(shape, 0.0, &out);
            return self.finish(shape, &out, epilogue, &out);
        }

        let Unfolded { axes, operands: [left, right], product, lie_along } = Unfolded::of(&kernel);
        let [family, rows, columns, terms] = &product;
        let find = if left == 0 { Shader::find_place } else { Shader::find_window };
        let read = |shader: &mut Shader, role: usize| {
            shader.unravel("batch", family);
            shader.unravel("term", terms);
            if role == left {
                shader.unravel("row", rows);
                (0..SPACE_AXES).for_each(|axis| find(shader, axis, &space[axis], "return 0.0"));
            } else {
                shader.unravel("column", columns);
            }
            emit!(shader, "return {};", shader.float(&views[role], &groups(&axes[role])));
        };
        self.tiled(&Product {
            sizes: product.each_ref().map(|axes| count(axes)),
            operands: [&|shader| read(shader, left), &|shader| read(shader, right)],
            lie_along,
            are_f16: views[left].dtype == DType::F16,
            out: &out,
            out_axes: groups(&axes[result]),
            locate: &|shader| {
                [("batch", family), ("row", rows)]
                    .iter()
                    .for_each(|(flat, axes)| shader.unravel(flat, axes))
            },
            epilogue,
        });
    }

    pub(super) fn pool(&mut self, call: &Call) {
        match Pool::of(call) {
            _ if call.output().shape.contains(&0) => {}
            (pool, None) => self.pool_forward(&pool),
            (pool, Some(grad)) => self.pool_gradient(&pool, &grad),
        }
    }

    fn pool_forward(&mut self, pool @ Pool { reduction, .. }: &Pool) {
        let (mut shader, [input, pooled]) = (self.shader(), pool_axes(pool));
        let count = shader.spread_over(&pooled);
        emit!(shader, "var total = {};", literal(DType::F32, reduction.identity(DType::F32)));
        if !pool.shapes()[0].contains(&0) {
            let total = binary(
                reduction.binary(),
                DType::F32,
                "total",
                &shader.load(&pool.input, &groups(&input)),
            );
            shader.for_each_tap(pool, Shader::find_place, &format!("total = {total};"));
        }
        shader.store(&pool.pooled, &groups(&pooled), "total");
        emit!(shader, "}}");
        self.dispatch(shader, "run", count);
    }

    /// Each window first notes which of its taps wins, so that each input need only ask.
    fn pool_gradient(&mut self, pool: &Pool, grad: &View) {
        let [input, pooled] = pool_axes(pool);
        let winners = (pool.reduction != Reduction::Sum).then(|| {
            let (mut shader, winners) = (self.shader(), self.room.take(DType::U32, &pool.shapes()[1]));
            let count = shader.spread_over(&pooled);
            emit!(shader, "var best = 0.0;");
            emit!(shader, "var winner = ~0u;");
            let beats = if pool.reduction == Reduction::Max { "lt_f32(best, x)" } else { "lt_f32(x, best)" };
            let statement = format!(
                "let x = {}; if (winner == ~0u) | {beats} | (is_nan(x) & !is_nan(best)) {{ best = x; winner = tap; }}",
                shader.load(&pool.input, &groups(&input))
            );
            shader.for_each_tap(pool, Shader::find_place, &statement);
            shader.store(&winners, &groups(&pooled), "winner");
            emit!(shader, "}}");
            self.dispatch(shader, "run", count);
            winners
        });
        let (mut shader, pooled) = (self.shader(), groups(&pooled));
        let count = shader.spread_over(&input);
        let wins = winners.map_or("true".into(), |all| shader.load(&all, &pooled) + " == tap");
        let statement = format!("if {wins} {{ total += {}; }}", shader.load(&pool.pooled, &pooled));
        emit!(shader, "var total = 0.0;");
        shader.for_each_tap(pool, Shader::find_window, &statement);
        shader.store(grad, &groups(&input), "total");
        emit!(shader, "}}");
        self.dispatch(shader, "run", count);
    }
}
