//! A mixture of experts. A *route* is one choice of one token, and the routes to an expert meet its
//! weights in bands. Which those are is found on the GPU, so the launches never depend on the data.

use hetr_graph::op::Activation;
use hetr_graph::program::{Call, View};
use hetr_graph::{DType, GELU_CUBIC, GELU_LINEAR, Op};

use super::band_rows;
use crate::cuda::render::function::{Function, emit};
use crate::cuda::render::{Renderer, THREADS};
use crate::problem::{Mixture, views};

impl Renderer<'_> {
    pub(in crate::cuda::render) fn experts(&mut self, call: &Call) {
        let Op::Experts(op) = &call.op else { unreachable!("{} has no experts", call.op) };
        let Mixture { tokens, choices, experts, width, hidden } = Mixture::of(call);
        let ([x, chosen, shares], out, routes) = (views(call), call.output(), tokens * choices);
        if [routes, experts, width, hidden].contains(&0) {
            return self.clear(&out.shape, &out.view);
        }
        let expert_of = |function: &mut Function| {
            format!("((u64){}[route] - {})", function.pointer(&chosen), op.start)
        };

        let each = band_rows(routes / experts, tokens);
        let (bands, mut function) =
            (self.scratch(DType::I32, &[routes, each + 1]), Function::default());
        function.spread_over(&[("route", routes)]);
        let (all, own, expert) =
            (function.pointer(&chosen), function.pointer(&bands), expert_of(&mut function));
        emit!(
            function,
            "find_band({all}, {routes}, route, {expert} < {experts}, {each}, {own} + (u64)route * {});",
            each + 1
        );
        self.launch(function, routes, THREADS);

        // A row of `x` serves this many routes.
        let project = |to: &mut Self, at: usize, x: &View, serves: usize| {
            let sides @ [outputs, inputs] = if at < 2 { [hidden, width] } else { [width, hidden] };
            let weights = to.weights(&call.inputs[3 + at], op.formats[at], sides);
            let x = weights
                .format
                .map_or_else(|| x.clone(), |_| to.rounded(x, routes / serves * inputs));
            let out = to.scratch(DType::F32, &[routes, outputs]);
            to.project(&weights, [&x, &out], [routes, each], |function| {
                emit!(
                    function,
                    "const i32* own = {} + (u64)band * {};",
                    function.pointer(&bands),
                    each + 1
                );
                emit!(
                    function,
                    "const u32 route = band, rows = own[0], matrix = {};",
                    expert_of(function)
                );
                emit!(function, "const auto to = [&](u32 m) {{ return (u64)own[1 + m]; }};");
                emit!(function, "const auto from = [&](u32 m) {{ return to(m) / {serves}; }};");
            });
            out
        };
        let [gates, ups] = [0, 1].map(|at| project(self, at, &x, choices));

        let mut function = Function::default();
        let count = function.spread_over(&[("element", routes * hidden)]);
        let gelu = format!("x * sigmoid(x * ({GELU_LINEAR}f + {GELU_CUBIC}f * x * x))");
        let gate = match op.activation {
            Activation::GeluNew => &gelu,
            Activation::Gelu => "x * 0.5f * (erff(x * 0.7071067812f) + 1)",
            Activation::Relu => "larger(x, 0.f)",
            Activation::Silu => "x * sigmoid(x)",
        };
        emit!(function, "const f32 x = {}[element];", function.pointer(&gates));
        emit!(function, "{}[element] *= {gate};", function.pointer(&ups));
        self.launch(function, count, THREADS);

        let (results, mut function) = (project(self, 2, &ups, 1), Function::default());
        let count = function.spread_over(&[("token", tokens), ("column", width)]);
        emit!(function, "f32 sum = 0;");
        emit!(
            function,
            "for (u64 route = (u64)token * {choices}; route < ((u64)token + 1) * {choices}; ++route) {{"
        );
        let (shares, results) = (function.pointer(&shares), function.pointer(&results));
        emit!(
            function,
            "if ({} < {experts}) sum += {shares}[route] * {results}[route * {width} + column];",
            expert_of(&mut function)
        );
        emit!(function, "}}");
        emit!(function, "{}[i] = sum;", function.pointer(&out.view));
        self.launch(function, count, THREADS);
    }
}
