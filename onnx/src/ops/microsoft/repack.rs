//! Repacks 2-, 4- and 8-bit weights into the [blocks](BlockFormat) that kernels read. That happens as a
//! device loads its slice, and changes no weight: a zero point that a format lacks is made up for by a
//! small matmul of its own.

use std::sync::Arc;

use hetr_graph::half::f16;
use hetr_graph::{BlockFormat, Contents, DType, Stored};

use super::blocks::{REPACKED, bits};
use crate::Result;
use crate::data::{Content, Data};
use crate::program::{Attribute, Node};
use crate::tensors::Tensors;

/// The elements of a block of both formats.
const BLOCK: usize = 32;

/// The weights of a layer, as a file has them.
struct Weights {
    quants: Data,
    scales: Data,
    zeros: Option<Data>,
    /// The outputs, the inputs, and the inputs of a group that shares a scale.
    lengths: [usize; 3],
    bits: usize,
    /// Whether all three tensors are `[input, output]`, with a byte for each number. Otherwise they are
    /// `[output, input]` and packed.
    is_by_input: bool,
}

/// The numbers of some outputs.
struct Rows {
    /// Without a sign.
    quants: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<f32>,
}

impl Weights {
    fn groups(&self) -> usize {
        self.lengths[1].div_ceil(self.lengths[2])
    }

    fn format(&self) -> BlockFormat {
        if self.bits == 8 { BlockFormat::Q8_F } else { BlockFormat::Q4_F }
    }

    /// Whether the tensors have these sizes, and dtypes that can be repacked.
    fn fit(&self) -> bool {
        let ([outputs, inputs, group], groups) = (self.lengths, self.groups());
        let has =
            |data: &Data, per_row: usize| Some(data.elements()) == outputs.checked_mul(per_row);
        let bytes =
            |count: usize| if self.is_by_input { count } else { (count * self.bits).div_ceil(8) };
        let is_float =
            |data: &Data| [DType::F32, DType::F16].contains(&data.dtype) && has(data, groups);
        let is_packed = |data: &Data, count| data.dtype.size() == 1 && has(data, bytes(count));
        outputs * inputs > 0
            && group.is_multiple_of(BLOCK)
            && is_packed(&self.quants, if self.is_by_input { inputs } else { groups * group })
            && is_float(&self.scales)
            && self.zeros.iter().all(|zeros| is_float(zeros) || is_packed(zeros, groups))
    }

    /// The bytes of `count` outputs from the `first` on, output by output.
    fn bytes(&self, data: &Data, first: usize, count: usize) -> Result<Vec<u8>> {
        let (size, outputs) = (data.dtype.size(), self.lengths[0]);
        let row = data.elements() / outputs * size;
        let mut bytes = vec![0; count * row];
        if !self.is_by_input {
            return data.read_bytes(first * row, &mut bytes).map(|()| bytes);
        }
        let mut across = vec![0; count * size];
        for at in (0..row).step_by(size) {
            data.read_bytes(at * outputs + first * size, &mut across)?;
            bytes
                .chunks_mut(row)
                .zip(across.chunks(size))
                .for_each(|(to, from)| to[at..][..size].copy_from_slice(from));
        }
        Ok(bytes)
    }

    /// `len` numbers for each output.
    fn integers(&self, data: &Data, [first, count, len]: [usize; 3]) -> Result<Vec<u8>> {
        let (bytes, mut numbers) = (self.bytes(data, first, count)?, vec![0; count * len]);
        let (bits, sign) = (
            if self.is_by_input { 8 } else { self.bits },
            u8::from(data.dtype == DType::I8) << (self.bits - 1),
        );
        for (numbers, bytes) in numbers.chunks_mut(len).zip(bytes.chunks(bytes.len() / count)) {
            for (numbers, byte) in numbers.chunks_mut(8 / bits).zip(bytes) {
                for (at, number) in numbers.iter_mut().enumerate() {
                    *number = (byte >> (at * bits) & (u8::MAX >> (8 - bits))).wrapping_add(sign);
                }
            }
        }
        Ok(numbers)
    }

    fn floats(&self, data: &Data, first: usize, count: usize) -> Result<Vec<f32>> {
        let bytes = self.bytes(data, first, count)?;
        Ok(match data.dtype {
            DType::F32 => {
                bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
            }
            DType::F16 => {
                bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).into()).collect()
            }
            _ => self
                .integers(data, [first, count, self.groups()])?
                .into_iter()
                .map(f32::from)
                .collect(),
        })
    }

    /// The zero point where the file gives none.
    fn usual_zero(&self) -> f32 {
        if self.is_by_input && self.quants.dtype == DType::U8 {
            0.0
        } else {
            (1 << (self.bits - 1)) as f32
        }
    }

    /// What the format takes from a quant.
    fn format_zero(&self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    fn rows(&self, first: usize, count: usize, with_quants: bool) -> Result<Rows> {
        let len = if with_quants { self.groups() * self.lengths[2] } else { 0 };
        let zeros = self.zeros.as_ref().map(|zeros| self.floats(zeros, first, count));
        Ok(Rows {
            quants: if with_quants {
                self.integers(&self.quants, [first, count, len])?
            } else {
                Vec::new()
            },
            scales: self.floats(&self.scales, first, count)?,
            zeros: zeros.unwrap_or_else(|| Ok(vec![self.usual_zero(); count * self.groups()]))?,
        })
    }

    fn blocks(&self, Rows { quants, scales, .. }: Rows) -> Vec<u8> {
        let mut blocks = Vec::with_capacity(quants.len() / BLOCK * self.format().layout().bytes);
        // Two bits go to the middle of four, and eight get their sign.
        let shift = if self.bits == 2 { 6 } else { 0 };
        for (at, quants) in quants.as_chunks::<BLOCK>().0.iter().enumerate() {
            blocks.extend(scales[at * BLOCK / self.lengths[2]].to_le_bytes());
            match self.bits {
                8 => blocks.extend(quants.map(|quant| quant ^ 128)),
                _ => blocks.extend(
                    (0..BLOCK / 2)
                        .map(|at| (quants[at] + shift) | (quants[at + BLOCK / 2] + shift) << 4),
                ),
            }
        }
        blocks
    }

    fn offsets(&self, Rows { scales, zeros, .. }: Rows) -> Vec<u8> {
        scales
            .iter()
            .zip(zeros)
            .flat_map(|(scale, zero)| (scale * (zero - self.format_zero())).to_le_bytes())
            .collect()
    }

    /// Makes `node` the matmul of `x` by these.
    fn replace(
        self,
        node: &mut Node,
        [x, name, bias]: [String; 3],
        tensors: &mut Tensors,
    ) -> Result<()> {
        let ([outputs, inputs, group], weights) = (self.lengths, Arc::new(self));
        let mut add = |is_blocks, dtype, shape: Vec<usize>| {
            let row_bytes = shape[1..].iter().product::<usize>() * DType::size(dtype);
            let contents = Arc::new(Repacked { weights: weights.clone(), is_blocks, row_bytes });
            let data = Data {
                dtype,
                shape,
                bits: None,
                content: Content::Stored(Stored { file: None, contents }),
            };
            tensors.add(&format!("{name}.{}", if is_blocks { "blocks" } else { "offsets" }), data)
        };
        let blocks = add(
            true,
            DType::U8,
            vec![outputs, weights.groups() * group / BLOCK, weights.format().layout().bytes],
        );
        let is_symmetric = match &weights.zeros {
            Some(zeros) => {
                weights.floats(zeros, 0, outputs)?.iter().all(|&zero| zero == weights.format_zero())
            }
            None => weights.usual_zero() == weights.format_zero(),
        };
        let offsets = if is_symmetric {
            String::new()
        } else {
            add(false, DType::F32, vec![outputs, weights.groups()])
        };
        (node.operator, node.inputs) = (REPACKED, vec![x, blocks, offsets, bias]);
        node.attributes.insert("K".into(), Attribute::Ints(vec![inputs as i64]));
        Ok(())
    }
}

/// The blocks of some weights, or their offsets.
struct Repacked {
    weights: Arc<Weights>,
    is_blocks: bool,
    row_bytes: usize,
}

impl Contents for Repacked {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        /// So many outputs at a time stay in cache.
        const ROWS: usize = 64;
        let (weights, mut done) = (&self.weights, 0);
        while done < bytes.len() {
            let (first, skipped) =
                ((offset + done) / self.row_bytes, (offset + done) % self.row_bytes);
            let rows = weights.rows(
                first,
                (skipped + bytes.len() - done).div_ceil(self.row_bytes).min(ROWS),
                self.is_blocks,
            )?;
            let made = if self.is_blocks { weights.blocks(rows) } else { weights.offsets(rows) };
            let len = (made.len() - skipped).min(bytes.len() - done);
            bytes[done..][..len].copy_from_slice(&made[skipped..][..len]);
            done += len;
        }
        Ok(())
    }
}

fn input(node: &Node, position: usize) -> String {
    node.inputs.get(position).cloned().unwrap_or_default()
}

/// The quants, the scales and any zero points, if they are stored and `node` reads them from `first` on.
fn stored(node: &Node, first: usize, tensors: &Tensors) -> Option<(Data, Data, Option<Data>)> {
    let find = |position| tensors.visible.get(&input(node, first + position)).cloned();
    Some((
        find(0)?,
        find(1)?,
        if input(node, first + 2).is_empty() { None } else { Some(find(2)?) },
    ))
}

fn length(node: &Node, name: &str) -> Option<usize> {
    u32::try_from(node.int(name)?)
        .ok()
        .filter(|len| (1..1 << 30).contains(len))
        .map(|len| len as usize)
}

/// For `MatMulNBits`. One that cannot be repacked stays as it is.
pub fn matmul(node: &mut Node, tensors: &mut Tensors) -> Result<()> {
    let weights = || {
        let (quants, scales, zeros) =
            stored(node, 1, tensors).filter(|all| all.0.dtype == DType::U8)?;
        let lengths = [length(node, "N")?, length(node, "K")?, length(node, "block_size")?];
        let weights = Weights {
            quants,
            scales,
            zeros,
            lengths,
            bits: bits(node.int("bits").unwrap_or(4)).ok()?,
            is_by_input: false,
        };
        Some(weights).filter(|own| {
            own.fit() && input(node, 4).is_empty() && node.int("weight_prepacked").unwrap_or(0) == 0
        })
    };
    weights().map_or(Ok(()), |weights| {
        weights.replace(node, [0, 1, 5].map(|at| input(node, at)), tensors)
    })
}

/// Makes one op of a `MatMul` and the node that makes its weights, if that dequantizes blocks of int4.
pub fn fuse_dequantize(node: &mut Node, producer: &Node, tensors: &mut Tensors) -> Result<()> {
    let weights = || {
        let is_by_blocks = producer.operator.name == "DequantizeLinear"
            && matches!(producer.int("axis"), Some(0 | -2));
        let (quants, scales, zeros) = stored(producer, 0, tensors).filter(|_| is_by_blocks)?;
        let &[inputs, outputs] = &quants.shape[..] else { return None };
        let (lengths, bits) =
            ([outputs, inputs, length(producer, "block_size")?], quants.bits?.into());
        let is_alike =
            zeros.iter().all(|zeros| (zeros.dtype, zeros.bits) == (quants.dtype, quants.bits));
        Some(Weights { quants, scales, zeros, lengths, bits, is_by_input: true })
            .filter(|own| is_alike && own.fit())
    };
    weights().map_or(Ok(()), |weights| {
        weights.replace(node, [input(node, 0), input(producer, 0), String::new()], tensors)
    })
}
