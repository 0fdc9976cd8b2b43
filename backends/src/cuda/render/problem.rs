//! What is asked of NVIDIA's libraries. Addresses are left out, so equal layers share one plan.

use hetr_graph::DType;
use hetr_graph::op::{Real, Role};

/// cuBLASLt and cuDNN, as far as they are there.
pub trait Libraries {
    /// The number of a new plan for `problem` and the bytes of its workspace, unless it cannot be
    /// done with the same bits on every run.
    fn plan(&mut self, problem: &Problem) -> Option<[usize; 2]>;
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    Gemm(Gemm),
    Convolution(Convolution),
}

/// `d = activation(scale * a * b + c + bias)`, in cuBLAS's column-major terms. The tensors are `a`,
/// `b`, `c`, `d` and any bias, which runs down each column and has the dtype of `d`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// `a`, `b`, `c` and `d`. The last two are not transposed, and differ only in alignment.
    pub matrices: [Matrices; 4],
    pub scale: Real,
    /// Whether `c` is read. It may be `d`.
    pub adds: bool,
    pub has_bias: bool,
    pub activation: Option<Activation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Relu,
    Gelu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    pub dtype: DType,
    /// Whether they lie in memory by rows.
    pub is_transposed: bool,
    /// Elements from one column in memory to the next.
    pub leading: usize,
    /// Elements from one matrix to the next. Zero shares an operand.
    pub step: usize,
    /// The power of two, up to 256, that divides the address of each.
    pub alignment: usize,
}

/// In cuDNN's terms, with two or three axes of space. The tensors are in the order of [`Role`]. Each
/// is dense and aligned to 16 bytes, and its channels are the innermost axis.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub result: Role,
    pub dtype: DType,
    /// `[batch, channels, space..]` for the images, and `[out, in of one group, space..]` for the
    /// filter.
    pub shapes: [Vec<i32>; 3],
    pub groups: i32,
    /// On both sides.
    pub padding: Vec<i32>,
    pub strides: Vec<i32>,
    pub dilations: Vec<i32>,
}
