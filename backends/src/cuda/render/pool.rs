//! Pooling and its gradient, with a thread for each element of the result.

use hetr_graph::program::{Call, View};
use hetr_graph::{DType, Reduction};

use super::function::{Function, emit};
use super::scalar::literal;
use super::{Renderer, THREADS};
use crate::codegen::windows::{TAPS, pool_axes};
use crate::window::{Pool, SPACE_AXES, Space};

/// Repeats `statements` for each tap for which `find` finds something. `tap` is its number.
fn for_each_tap(
    function: &mut Function,
    pool: &Pool,
    find: fn(&mut Function, usize, &Space, &str),
    statements: &[String],
) {
    let mut tap = "0".to_owned();
    for (axis, (space, t)) in pool.space.iter().zip(TAPS).enumerate() {
        emit!(function, "for (Index {t} = 0; {t} < {}; ++{t}) {{", space.size);
        find(function, axis, space, "continue");
        tap = format!("({tap}) * {} + {t}", space.size);
    }
    function.counts_to(pool.space.iter().fold(1, |all, space| all.saturating_mul(space.size)));
    emit!(function, "const Index tap = {tap};");
    statements.iter().for_each(|statement| function.push_line(statement));
    (0..SPACE_AXES).for_each(|_| emit!(function, "}}"));
}

impl Renderer<'_> {
    pub(super) fn pool(&mut self, call: &Call) {
        match Pool::of(call) {
            _ if call.output().shape.contains(&0) => {}
            (pool, None) => self.pool_forward(&pool),
            (pool, Some(grad)) => self.pool_gradient(&pool, &grad),
        }
    }

    fn pool_forward(&mut self, pool @ Pool { reduction, .. }: &Pool) {
        let (mut function, [input, pooled]) = (Function::default(), pool_axes(pool));
        let count = function.spread_over(&pooled);
        emit!(function, "f32 total = {};", literal(DType::F32, reduction.identity(DType::F32)));
        if !pool.shapes()[0].contains(&0) {
            let x = function.element(&pool.input, &input);
            let statement = format!("total = {reduction:?}::of(total, {x});");
            for_each_tap(&mut function, pool, Function::find_place, &[statement]);
        }
        emit!(function, "{} = total;", function.element(&pool.pooled, &pooled));
        self.launch(function, count, THREADS);
    }

    /// Each window first notes which of its taps wins, so that each input need only ask.
    fn pool_gradient(&mut self, pool: &Pool, grad: &View) {
        let [input, pooled] = pool_axes(pool);
        let winners = (pool.reduction != Reduction::Sum).then(|| {
            let taps = pool.space.iter().fold(1usize, |all, space| all.saturating_mul(space.size));
            let dtype = if taps <= 256 { DType::U8 } else { DType::U64 };
            let (mut function, winners) = (Function::default(), self.scratch(dtype, &pool.shapes()[1]));
            let count = function.spread_over(&pooled);
            emit!(function, "f32 best = 0; Index winner = 0; bool is_first = true;");
            let beats = if pool.reduction == Reduction::Max { '>' } else { '<' };
            let statements = [
                format!("const f32 x = {};", function.element(&pool.input, &input)),
                format!("if (is_first || x {beats} best || (x != x && best == best)) best = x, winner = tap;"),
                "is_first = false;".into(),
            ];
            for_each_tap(&mut function, pool, Function::find_place, &statements);
            emit!(function, "{} = winner;", function.element(&winners, &pooled));
            self.launch(function, count, THREADS);
            winners
        });
        let mut function = Function::default();
        let count = function.spread_over(&input);
        let wins = winners.map_or("true".into(), |all| function.element(&all, &pooled) + " == tap");
        let statement =
            format!("if ({wins}) total += {};", function.element(&pool.pooled, &pooled));
        emit!(function, "f32 total = 0;");
        for_each_tap(&mut function, pool, Function::find_window, &[statement]);
        emit!(function, "{} = total;", function.element(grad, &input));
        self.launch(function, count, THREADS);
    }
}
