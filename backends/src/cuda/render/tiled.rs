//! The matmul that needs no library and no tensor cores, on operands that are expressions.

use hetr_graph::program::{Epilogue, View};

use super::function::{Function, emit};
use super::{Renderer, THREADS};
use crate::codegen::index::Axes;
use crate::codegen::rewrite;

const TILE: usize = 64;
/// A sum is cut into parts of at least this many terms, until there are so many blocks.
const MIN_TERMS: usize = if cfg!(test) { 64 } else { 1024 };
const ENOUGH_BLOCKS: usize = 256;

/// `out[batch, m, n] = scale * sum over k of a[batch, m, k] * b[batch, k, n]`, where each of those
/// four letters stands for several axes.
pub struct Product<'a> {
    /// The axes of `batch`, `m`, `n` and `k`. None is empty.
    pub axes: [Axes<'a>; 4],
    /// Each writes the statements that return one element, once its axes have their positions.
    pub operands: [&'a dyn Fn(&mut Function); 2],
    /// Whether the neighbours in memory of each operand lie along `k`.
    pub lie_along: [bool; 2],
    pub scale: f64,
    /// The result, with the names of its axes.
    pub out: (&'a View, Axes<'a>),
    pub epilogue: &'a Epilogue,
}

impl Renderer<'_> {
    pub(super) fn tiled(&mut self, product: &Product) {
        let Product { axes, operands, lie_along: [a_along, b_along], scale, epilogue, .. } =
            product;
        let [batch, m, n, k] =
            axes.each_ref().map(|axes| axes.iter().map(|axis| axis.1).product::<usize>());
        let ((out, out_axes), tiles) = (&product.out, m.div_ceil(TILE) * n.div_ceil(TILE));
        let (dtype, shape) =
            (out.dtype.widened(), Vec::from_iter(out_axes.iter().map(|axis| axis.1)));
        let terms = k.div_ceil(ENOUGH_BLOCKS.div_ceil(batch * tiles)).max(MIN_TERMS);
        let parts = k.div_ceil(terms);
        let partials = (parts > 1).then(|| self.scratch(dtype, &[&[parts], &shape[..]].concat()));

        let mut function = Function::default();
        function.counts_to(k + terms);
        function.unravel("block", &[("part", parts), ("batch", batch), ("tile", tiles)]);
        function.unravel("batch", &axes[0]);
        let lambda = |function: &mut Function, head: String, own: [(&str, &Axes); 2]| {
            emit!(function, "const auto {head} {{");
            own.into_iter().for_each(|(flat, axes)| function.unravel(flat, axes));
        };
        let [rows, columns, depth] = [("m", &axes[1]), ("n", &axes[2]), ("k", &axes[3])];
        for (name, own, read) in
            [("a", [rows, depth], operands[0]), ("b", [depth, columns], operands[1])]
        {
            let [(first, _), (second, _)] = own;
            let head = format!("read_{name} = [&](Index {first}, Index {second}) -> {dtype}");
            lambda(&mut function, head, own);
            read(&mut function);
            emit!(function, "}};");
        }
        lambda(
            &mut function,
            format!("store = [&](Index m, Index n, {dtype} sum)"),
            [rows, columns],
        );
        let sum = (&*format!("sum * ({dtype}){scale:?}"), dtype);
        match &partials {
            Some(partials) => {
                let axes = [&[("part", parts)], &out_axes[..]].concat();
                function
                    .store(sum, &Epilogue::default(), partials, |to, view| to.element(view, &axes));
            }
            None => function.store(sum, epilogue, out, |to, view| to.element(view, out_axes)),
        }
        emit!(function, "}};");
        emit!(
            function,
            "tile_product<{dtype}, {a_along}, {b_along}, Index>(tile, {m}, {n}, part * {terms}, \
             smaller<Index>((part + 1) * {terms}, {k}), read_a, read_b, store);"
        );
        self.launch(function, parts * batch * tiles * THREADS, THREADS);
        if let Some(partials) = partials {
            let total = self.scratch(dtype, &shape);
            self.fused(&rewrite::sum_of_parts(parts, &shape, partials, &total));
            self.finish(&shape, &total, epilogue, out);
        }
    }
}
