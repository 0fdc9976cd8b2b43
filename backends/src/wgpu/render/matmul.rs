//! Matmuls of many rows, on operands that are expressions. Each thread adds its terms in order, so
//! the size of a tile does not change the bits.

use hetr_graph::program::{Call, Epilogue, View};
use hetr_graph::{DType, Kind};

use super::Renderer;
use super::shader::{Group, Shader, emit};
use crate::codegen::{THREADS, rewrite};
use crate::problem::MatMul;

/// The side of the smallest tile.
pub const TILE: usize = 64;
/// A sum is cut into parts until there are so many workgroups. The parts have so many terms: few
/// enough that rounding errors stay small, and that no driver takes a workgroup for stuck.
const ENOUGH_GROUPS: usize = 256;
const TERMS: [usize; 2] = if cfg!(test) { [64, 512] } else { [512, 16384] };
/// With no more columns, each thread works alone.
const MAX_NARROW: usize = 4;

/// `out[batch, m, n] = sum over k of left[batch, m, k] * right[batch, k, n]`. None is empty.
pub struct Product<'a> {
    /// `batch`, `m`, `n` and `k`.
    pub sizes: [usize; 4],
    /// Each writes the statements that return one element as an f32, from `batch`, `term` and its
    /// `row` or `column`.
    pub operands: [&'a dyn Fn(&mut Shader); 2],
    /// Whether the neighbours in memory of each operand lie along `k`.
    pub lie_along: [bool; 2],
    /// Whether both are f16, and so take half the room.
    pub are_f16: bool,
    pub out: &'a View,
    /// Its axes, of which the last is the `column`.
    pub out_axes: Vec<Group<'a>>,
    /// Defines the positions along those from `batch` and `row`.
    pub locate: &'a dyn Fn(&mut Shader),
    pub epilogue: &'a Epilogue,
}

impl Shader {
    /// Declares `product_NAME`, for the operands `left_NAME` and `right_NAME`.
    pub fn product(&mut self, name: &str, [left, right]: [bool; 2]) {
        self.flags([
            (&*format!("LEFT_ALONG_{name}"), left),
            (&format!("RIGHT_ALONG_{name}"), right),
        ]);
        self.helpers.insert(include_str!("../wgsl/product.wgsl").replace("NAME", name));
    }

    /// Declares an operand of a product, which is zero from `len` on.
    pub fn operand(&mut self, name: &str, len: usize, read: &dyn Fn(&mut Self)) {
        let (own, parameters) = match name.starts_with("left") {
            true => ("row", "row: u32, term: u32"),
            false => ("column", "term: u32, column: u32"),
        };
        emit!(self, "fn {name}({parameters}) -> f32 {{");
        emit!(self, "if {own} >= {len}u {{ return 0.0; }}");
        read(self);
        emit!(self, "}}");
    }
}

impl Renderer {
    pub(super) fn matmul(&mut self, call: &Call) {
        let (kernel, epilogue) = (&MatMul::of(call), &call.epilogue);
        let &MatMul { ref batch, m, n, k, ref lhs, ref out, .. } = kernel;
        let is_plain =
            out.dtype.kind() == Kind::Float && k > 1 && !call.output().shape.contains(&0);
        if is_plain && self.matvec(kernel, epilogue) {
            return;
        }
        // A few rows on weights that lie by rows, or a few columns on rows, are a plain reduction.
        if !is_plain || m.min(n) <= MAX_NARROW {
            let (wide, shape) = (out.dtype.widened(), &call.output().shape);
            let sums = if wide == out.dtype { out.clone() } else { self.room.take(wide, shape) };
            self.fused(&rewrite::matmul(&MatMul { out: sums.clone(), ..kernel.clone() }));
            return self.finish(shape, &sums, epilogue, out);
        }
        let at = |first: (&'static str, usize), second: (&'static str, usize)| {
            vec![("batch", batch.clone()), (first.0, vec![first.1]), (second.0, vec![second.1])]
        };
        let ([row, column, term], rhs) = ([("row", m), ("column", n), ("term", k)], &kernel.rhs);
        self.tiled(&Product {
            sizes: [batch.iter().product(), m, n, k],
            operands: [
                &|shader| emit!(shader, "return {};", shader.float(lhs, &at(row, term))),
                &|shader| emit!(shader, "return {};", shader.float(rhs, &at(term, column))),
            ],
            lie_along: [lhs.strides[batch.len() + 1] == 1, rhs.strides[batch.len()] == 1],
            are_f16: [lhs.dtype, rhs.dtype] == [DType::F16; 2],
            out,
            out_axes: at(row, column),
            locate: &|_| {},
            epilogue,
        });
    }

    pub(super) fn tiled(&mut self, product: &Product) {
        let &Product { sizes: [batch, m, n, k], out, epilogue, .. } = product;
        let is_narrow = n <= MAX_NARROW;
        let count = |[rows, columns]: [usize; 2]| [m.div_ceil(rows), n.div_ceil(columns)];
        let groups = |[down, across]: [usize; 2], parts: usize| match is_narrow {
            true => (parts * batch * down * across).div_ceil(THREADS),
            false => parts * batch * down * across,
        };
        let mut tiles = count(if is_narrow { [1, MAX_NARROW] } else { [TILE; 2] });
        let terms = k.div_ceil(ENOUGH_GROUPS.div_ceil(groups(tiles, 1))).clamp(TERMS[0], TERMS[1]);
        let parts = k.div_ceil(terms);
        let is_large = m.min(n) >= 2 * TILE && groups(tiles, parts) >= 4 * ENOUGH_GROUPS
            || cfg!(test) && m.min(n) > TILE;
        let [rows, columns] = if is_large { self.target.tile } else { [1, 1] };
        if is_large {
            (self.uses_tile, tiles) = (true, count([rows * TILE, columns * TILE]));
        }

        let (mut shader, [down, across]) = (self.shader(), tiles);
        shader.constants([
            ("BATCH", batch),
            ("DOWN", down),
            ("ACROSS", across),
            ("K", k),
            ("TERMS", terms),
        ]);
        shader.constants([
            ("PARTS", parts),
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("WIDTH", n.min(MAX_NARROW)),
        ]);
        shader.products = [batch, m, n, k].into_iter().fold(1, usize::saturating_mul);
        shader.counts_to(parts * batch * down * across);
        emit!(
            shader,
            "alias Kept = {};",
            if product.are_f16 && self.target.has_f16 { "f16" } else { "f32" }
        );
        shader.operand("left_all", m, product.operands[0]);
        shader.operand("right_all", n, product.operands[1]);
        shader.product("all", product.lie_along);

        let shape =
            Vec::from_iter(product.out_axes.iter().flat_map(|(_, lengths)| lengths).copied());
        let partials =
            (parts > 1).then(|| self.room.take(DType::F32, &[&[parts], &shape[..]].concat()));
        emit!(shader, "fn put(matrix: u32, row: u32, first: u32, sums: vec4<f32>) {{");
        emit!(shader, "if row >= {m}u {{ return; }}");
        (product.locate)(&mut shader);
        match &partials {
            Some(partials) => {
                let axes = [&[("part", vec![parts])], &product.out_axes[..]].concat();
                shader.store_sums(partials, &axes, &Epilogue::default(), 4);
            }
            None => shader.store_sums(out, &product.out_axes, epilogue, 4),
        }
        emit!(shader, "}}");
        self.dispatch(
            shader,
            if is_narrow { "matmul_by_threads" } else { "matmul_by_tiles" },
            groups(tiles, parts),
        );
        if let Some(partials) = partials {
            let is_final = out.dtype == DType::F32 && *epilogue == Epilogue::default();
            let total = if is_final { out.clone() } else { self.room.take(DType::F32, &shape) };
            self.fused(&rewrite::sum_of_parts(parts, &shape, partials, &total));
            self.finish(&shape, &total, epilogue, out);
        }
    }
}
