//! A mixture of experts. A *route* is one choice of one token. Each reads its expert's weights itself,
//! so the dispatches never depend on the data.

use hetr_graph::op::Activation;
use hetr_graph::program::{Call, Epilogue, View};
use hetr_graph::{DType, Op};

use super::Renderer;
use super::matvec::Weights;
use super::scalar::cast;
use super::shader::{Shader, emit, groups};
use crate::problem::{Mixture, views};

impl Renderer {
    pub(super) fn experts(&mut self, call: &Call) {
        let Op::Experts(op) = &call.op else { unreachable!("{} has no experts", call.op) };
        let Mixture { tokens, choices, experts, width, hidden } = Mixture::of(call);
        let ([x, chosen, shares], out, routes) = (views(call), call.output(), tokens * choices);
        if [routes, experts, width, hidden].contains(&0) {
            return self.fill(&out.shape, 0.0, &out.view);
        }
        let by_route = [("route", vec![tokens, choices])];
        // It is `experts` for one on another device.
        let define_expert = |shader: &mut Shader| {
            let own = cast(chosen.dtype, &shader.load(&chosen, &by_route), DType::U64);
            shader.function(
                "expert_of(route: u32) -> u32",
                format!("u32(min({own} - {}lu, {experts}lu))", op.start),
            );
        };
        // A row of `x` serves this many routes.
        let project = |to: &mut Self, at: usize, x: &View, serves: usize| {
            let [outputs, inputs] = if at < 2 { [hidden, width] } else { [width, hidden] };
            let (mut shader, out) = (to.shader(), to.room.take(DType::F32, &[routes, 1, outputs]));
            define_expert(&mut shader);
            shader.function(
                "matrix_of(band: u32) -> u32",
                format!("min(expert_of(band), {}u)", experts - 1),
            );
            shader.function("source_of(band: u32) -> u32", format!("band / {serves}u"));
            shader.reader(
                "rows",
                &View { strides: vec![inputs, 0, 1], ..x.clone() },
                &[routes / serves],
                [1, inputs],
            );
            shader.writer(&out, &[routes], [1, outputs], &Epilogue::default(), 1);
            let (view, format) = (call.inputs[3 + at].view.clone(), op.formats[at]);
            to.by_bands(
                shader,
                &Weights { view, format, matrices: &[experts], outputs, inputs },
                [routes, 1],
            );
            out
        };
        let [gates, ups] = [0, 1].map(|at| project(self, at, &x, choices));

        let (mut shader, all) = (self.shader(), [("element", vec![routes, 1, hidden])]);
        let count = shader.spread_over(&[("element", routes * hidden)]);
        let gate = match op.activation {
            Activation::GeluNew => "gelu_f32(x)",
            Activation::Gelu => "x * 0.5 * (erf_f32(x * 0.70710678) + 1.0)",
            Activation::Relu => "max_f32(x, 0.0)",
            Activation::Silu => "x * sigmoid_f32(x)",
        };
        emit!(shader, "let x = {};", shader.load(&gates, &all));
        let product = format!("{} * ({gate})", shader.load(&ups, &all));
        shader.store(&ups, &all, &product);
        emit!(shader, "}}");
        self.dispatch(shader, "run", count);

        let (results, mut shader) = (project(self, 2, &ups, 1), self.shader());
        let axes = [("token", tokens), ("column", width)];
        define_expert(&mut shader);
        let count = shader.spread_over(&axes);
        emit!(shader, "var sum = 0.0;");
        emit!(
            shader,
            "for (var route = token * {choices}u; route < (token + 1u) * {choices}u; route++) {{"
        );
        let result = shader.load(&results, &[("route", vec![routes, 1]), ("column", vec![width])]);
        emit!(
            shader,
            "if expert_of(route) < {experts}u {{ sum += {} * {result}; }}",
            shader.load(&shares, &by_route)
        );
        emit!(shader, "}}");
        shader.store(&out.view, &groups(&axes), "sum");
        emit!(shader, "}}");
        self.dispatch(shader, "run", count);
    }
}
