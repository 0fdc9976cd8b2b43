//! Attention of many queries, by FlashAttention's method.

use hetr_graph::program::{Call, Epilogue, View};
use hetr_graph::{DType, Reduction};

use crate::codegen::rewrite;
use crate::problem::{Heads, MatMul, results};
use crate::wgpu::render::Renderer;
use crate::wgpu::render::matmul::TILE;
use crate::wgpu::render::shader::{Shader, emit};

/// The threads along a side of a tile.
const SIDE: usize = 16;

/// A matrix of each head, with its rows and its width.
type Matrix<'a> = (&'a View, usize, usize);

/// One dispatch, which adds weighted rows of a matrix.
struct Pass<'a> {
    is_by_keys: bool,
    /// The matrix, and where the sums go.
    mixed: Option<(Matrix<'a>, &'a View)>,
    /// The result's gradient, if the weights are the gradients of the scores.
    out_grad: Option<&'a View>,
}

impl Heads {
    /// Declares the product `name` of the rows of two matrices.
    fn define_dots(&self, shader: &mut Shader, name: &str, [left, right]: [Matrix; 2]) {
        for (side, own, (view, len, width)) in [("left", "row", left), ("right", "column", right)] {
            shader.operand(&format!("{side}_{name}"), len, &|shader| {
                let at = self.at(&[(own, len), ("term", width)]);
                emit!(
                    shader,
                    "return {};",
                    if width == 0 { "0.0".into() } else { shader.float(view, &at) }
                )
            });
        }
        shader
            .product(name, [left, right].map(|(view, ..)| view.strides[self.batch.len() + 1] == 1));
    }
}

impl Renderer {
    /// Each of `notes` gets an expression of a query's greatest score and its total.
    pub(super) fn by_tiles(&mut self, heads: &Heads, out: Option<&View>, notes: &[(&View, &str)]) {
        let mut shader = self.shader();
        shader.combiner("max_of_lanes", Reduction::Max, None, [SIDE, 1]);
        shader.combiner("sum_of_lanes", Reduction::Sum, None, [SIDE, 1]);
        emit!(shader, "fn note(query: u32, most: f32, total: f32) {{");
        notes.iter().for_each(|(view, value)| {
            shader.store(view, &heads.at(&[("query", heads.queries)]), value)
        });
        emit!(shader, "}}");
        shader.flags([("IS_GRADIENT", false)]);
        let mixed = out
            .filter(|_| heads.value_dim > 0)
            .map(|out| ((&heads.v, heads.keys, heads.value_dim), out));
        self.pass(shader, heads, &Pass { is_by_keys: false, mixed, out_grad: None });
    }

    pub(super) fn gradient_by_tiles(&mut self, heads: &Heads, call: &Call) {
        let &Heads { queries, keys, head_dim, value_dim, .. } = heads;
        let [out_grad, out, log_sum_exp] = [3, 4, 5].map(|at| &call.inputs[at].view);
        let shape = [&heads.batch[..], &[queries]].concat();
        let [means, most, shares] = [(); 3].map(|()| self.room.take(DType::F32, &shape));
        // The dot product of each query's result and that result's gradient.
        let with = |view: &View, strides: [usize; 2]| View {
            strides: [&view.strides[..shape.len()], &strides].concat(),
            ..view.clone()
        };
        let [lhs, rhs] = [
            with(out, [0, out.strides[shape.len()]]),
            with(out_grad, [out_grad.strides[shape.len()], 0]),
        ];
        self.fused(&rewrite::matmul(&MatMul {
            batch: shape.clone(),
            m: 1,
            n: 1,
            k: value_dim,
            lhs,
            rhs,
            out: with(&means, [0, 0]),
        }));
        // A huge bias may have swallowed the logarithm of a query's total.
        let rescales = heads.bias.is_some() && heads.totals.is_none();
        if rescales {
            self.by_tiles(heads, None, &[(&most, "most"), (&shares, "share_of(total)")]);
        }

        let matrices = [
            (&heads.k, keys, head_dim),
            (&heads.q, queries, head_dim),
            (out_grad, queries, value_dim),
        ];
        for (at, (matrix, grad)) in matrices.into_iter().zip(results::<3>(call)).enumerate() {
            let Some(grad) = grad.filter(|_| matrix.2 > 0) else { continue };
            let mut shader = self.shader();
            let [most, share] = match rescales {
                true => [&most, &shares].map(|view| heads.of_query(&mut shader, view)),
                false => [
                    format!("max_f32({}, LOWEST)", heads.of_query(&mut shader, log_sum_exp)),
                    "1.0".into(),
                ],
            };
            shader.function(
                "weight(query: u32, x: f32) -> f32",
                format!("weight_of(x - {most}) * {share}"),
            );
            let mean = heads.of_query(&mut shader, &means);
            shader.function("mean(query: u32) -> f32", mean);
            shader.flags([("IS_GRADIENT", true)]);
            let (mixed, out_grad) = (Some((matrix, &grad)), Some(out_grad).filter(|_| at < 2));
            self.pass(shader, heads, &Pass { is_by_keys: at > 0, mixed, out_grad });
        }
    }

    fn pass(
        &mut self,
        mut shader: Shader,
        heads: &Heads,
        &Pass { is_by_keys, mixed, out_grad }: &Pass,
    ) {
        let &Heads { queries, keys, head_dim, value_dim, .. } = heads;
        fn ordered<T>(mut pair: [T; 2], is_swapped: bool) -> [T; 2] {
            pair.rotate_left(is_swapped.into());
            pair
        }
        let ([rows, columns], [before, after]) =
            (ordered([queries, keys], is_by_keys), ordered(heads.reach(), is_by_keys));
        heads.declare_masks(&mut shader);
        emit!(shader, "alias Kept = f32;");
        emit!(shader, "fn columns_for(top: u32) -> vec2<u32> {{");
        emit!(shader, "let last = min(top + {TILE}u, {rows}u) - 1u;");
        if heads.last.is_some() {
            emit!(shader, "var end = 0u;");
            emit!(
                shader,
                "for (var query = top; query <= last; query++) {{ end = max(end, seen(query).y); }}"
            );
            emit!(shader, "return vec2(0u, end);");
        } else {
            let band = |row| format!("band({row}, {before}, {after}, {columns}u)");
            emit!(shader, "return vec2({}.x, {}.y);", band("top"), band("last"));
        }
        emit!(shader, "}}");

        let dots = [(&heads.q, queries, head_dim), (&heads.k, keys, head_dim)];
        heads.define_dots(&mut shader, "scores", ordered(dots, is_by_keys));
        if let Some(out_grad) = out_grad {
            let dots = [(out_grad, queries, value_dim), (&heads.v, keys, value_dim)];
            heads.define_dots(&mut shader, "slopes", ordered(dots, is_by_keys));
        }
        if let Some(((view, len, width), to)) = mixed {
            let at = heads.at(&[("term", len), ("column", width)]);
            shader.operand("right_mixed", width, &|shader| {
                emit!(shader, "return {};", shader.float(view, &at))
            });
            shader.product("mixed", [true, view.strides[heads.batch.len()] == 1]);
            shader.writer(to, &heads.batch, [rows, width], &Epilogue::default(), 4);
        }
        let (down, across) =
            (rows.div_ceil(TILE), mixed.map_or(1, |((.., width), _)| width.div_ceil(TILE)));
        shader.constants([("DOWN", down), ("ACROSS", across), ("ROWS", 1), ("COLUMNS", 1)]);
        shader.constants([("HEAD_DIM", head_dim), ("VALUE_DIM", value_dim)]);
        shader.flags([
            ("BY_KEYS", is_by_keys),
            ("HAS_SLOPES", out_grad.is_some()),
            ("HAS_RESULT", mixed.is_some()),
        ]);
        let terms = head_dim + out_grad.map_or(0, |_| value_dim) + 2 * TILE;
        shader.products = [heads.count(), rows, columns, across * terms]
            .into_iter()
            .fold(1, usize::saturating_mul);
        shader.rounds = columns.div_ceil(TILE) * (terms + terms / 8);
        self.dispatch(shader, "attend_by_tiles", heads.count() * down * across);
    }
}
