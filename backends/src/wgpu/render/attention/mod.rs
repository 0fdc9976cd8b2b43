//! Attention and its gradient. `attention.wgsl` has the kernels, and none stores a score.

mod decode;
mod tiles;

use hetr_graph::program::{Call, Operand, View};
use hetr_graph::{DType, Op, Scalar};

use super::Renderer;
use super::scalar::literal;
use super::shader::{Group, Shader, emit};
use crate::problem::{Heads, results};

/// No band reaches further, and positions within it fit an i32.
const MAX_REACH: i64 = (1 << 30) - 1;

fn number(value: f64) -> String {
    literal(DType::F32, Scalar::Float(value))
}

impl Renderer {
    pub(super) fn attention(&mut self, call: &Call) {
        let (heads, is_gradient) = (&Heads::of(call), matches!(call.op, Op::AttentionGrad(_)));
        if heads.count() * heads.queries * heads.keys == 0 || is_gradient && heads.value_dim == 0 {
            for (at, output) in call.outputs.iter().enumerate() {
                let Some(Operand { shape, view }) = output else { continue };
                self.fill(
                    shape,
                    if at == 1 && !is_gradient { f64::NEG_INFINITY } else { 0.0 },
                    view,
                );
            }
        } else if is_gradient {
            self.gradient_by_tiles(heads, call);
        } else if decode::suits(heads) {
            self.decode(heads, results(call));
        } else {
            let [out, log_sum_exp] = results(call);
            let notes =
                Vec::from_iter(log_sum_exp.iter().map(|view| (view, "most + log_f32(total)")));
            self.by_tiles(heads, out.as_ref(), &notes);
        }
    }
}

impl Heads {
    /// The axes of a view of the head `batch`.
    fn at<'a>(&self, own: &[(&'a str, usize)]) -> Vec<Group<'a>> {
        let own = own.iter().map(|&(name, len)| (name, vec![len]));
        [("batch", self.batch.clone())].into_iter().chain(own).collect()
    }

    /// The element of the `query` in a view that has one for each.
    fn of_query(&self, shader: &mut Shader, view: &View) -> String {
        shader.load(view, &self.at(&[("query", self.queries)]))
    }

    /// How far a query sees before and after itself.
    fn reach(&self) -> [i64; 2] {
        [self.band.before, self.band.after]
            .map(|reach| reach.unwrap_or(MAX_REACH).clamp(-MAX_REACH, MAX_REACH))
    }

    /// Declares all that decides the weights besides the queries and keys.
    fn declare_masks(&self, shader: &mut Shader) {
        let (&Self { queries, keys, .. }, [before, after]) = (self, self.reach());
        shader.constants([("QUERIES", queries), ("KEYS", keys)]);
        shader.counts_to(2 * queries.max(keys));
        let seen =
            self.last.as_ref().map_or(format!("band(query, {before}, {after}, KEYS)"), |last| {
                format!(
                    "vec2(0u, u32(clamp({}, -1li, {}li) + 1li))",
                    self.of_query(shader, last),
                    keys - 1
                )
            });
        shader.function("seen(query: u32) -> vec2<u32>", seen);
        shader.function("scale() -> f32", number(self.scale));
        let bias = self
            .bias
            .iter()
            .map(|bias| shader.float(bias, &self.at(&[("query", queries), ("key", keys)])));
        let score = bias
            .fold("product * scale()".into(), |score: String, bias| format!("{score} + {bias}"));
        shader.function(
            "score(query: u32, key: u32, product: f32) -> f32",
            format!("exact({score})"),
        );
        let kept = self.dropout.as_ref().map_or("1.0".into(), |dropout| {
            let [key, counter] = dropout.draws.each_ref().map(|view| self.of_query(shader, view));
            let [rate, kept] = [dropout.rate, 1.0 / (1.0 - dropout.rate)].map(number);
            format!("select(0.0, {kept}, random_f32({key}, {counter} + i64(key)) >= {rate})")
        });
        emit!(shader, "fn dropout(query: u32, key: u32) -> f32 {{ return {kept}; }}");
    }
}
