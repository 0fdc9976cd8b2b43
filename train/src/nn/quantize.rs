//! Weights that are rounded to integers as they are read, a chunk at a time.

use std::sync::{Arc, OnceLock};

use half::slice::HalfFloatSliceExt;
use hetr_graph::{BlockFormat, Contents, Stored};
use hetr_runtime::{DType, bf16, f16};

/// The elements that are converted at a time.
const CHUNK: usize = 1 << 16;
const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A smaller form of weights, which changes results a little.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Quantize {
    /// Integers from -127 to 127, with one factor for each output
    Int8,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub inputs: usize,
    pub outputs: usize,
    pub outputs_first: bool,
    /// A table has a factor for each input too. It meets a model's last vectors, of which a few
    /// elements are huge, and its small columns for those would otherwise keep few digits.
    pub is_table: bool,
}

struct Matrix {
    floats: Stored,
    dtype: DType,
    layout: Layout,
    /// Those of the outputs, and those of the inputs.
    factors: OnceLock<Result<[Vec<f32>; 2], String>>,
}

struct Integers(Arc<Matrix>);
struct Factors(Arc<Matrix>, usize);

/// The integers, and the f32 factors of the outputs and of the inputs.
pub fn to_int8(floats: Stored, dtype: DType, layout: Layout) -> Result<[Stored; 3], String> {
    if !FLOATS.contains(&dtype) {
        return Err(format!("only f32, f16 and bf16 can be quantised, not {dtype}"));
    }
    let matrix = Arc::new(Matrix { floats, dtype, layout, factors: OnceLock::new() });
    let factors = |side| Arc::new(Factors(matrix.clone(), side));
    let all: [Arc<dyn Contents>; 3] = [Arc::new(Integers(matrix.clone())), factors(0), factors(1)];
    Ok(all.map(|contents| Stored { file: None, contents }))
}

/// The same floats in blocks of bytes, if they are floats.
pub fn to_blocks(floats: Stored, dtype: DType) -> Option<(Stored, BlockFormat)> {
    let stored = Stored { file: None, contents: Arc::new(Blocks { floats, dtype }) };
    FLOATS.contains(&dtype).then_some((stored, Blocks::FORMAT))
}

/// Fills `floats` from the element `start` on.
fn read(stored: &Stored, dtype: DType, start: usize, floats: &mut [f32]) -> Result<(), String> {
    let offset = start * dtype.size();
    if dtype == DType::F32 {
        return stored.contents.read(offset, bytemuck::cast_slice_mut(floats));
    }
    let mut bits = vec![0u16; floats.len()];
    stored.contents.read(offset, bytemuck::cast_slice_mut(&mut bits))?;
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(&bits).convert_to_f32_slice(floats),
        _ => bytemuck::cast_slice::<_, bf16>(&bits).convert_to_f32_slice(floats),
    }
    Ok(())
}

/// The nearest byte. `round` is a call of the C library on a plain x86-64.
fn nearest(value: f32) -> u8 {
    ((value + 0.5f32.copysign(value)) as i8).cast_unsigned()
}

impl Matrix {
    /// Calls `visit` with the output, the input and the value of `count` elements from `start` on.
    fn for_each(
        &self,
        start: usize,
        count: usize,
        mut visit: impl FnMut([usize; 2], f32),
    ) -> Result<(), String> {
        let Layout { inputs, outputs, outputs_first, .. } = self.layout;
        let width = if outputs_first { inputs } else { outputs }.max(1);
        let (mut row, mut column, mut floats) =
            (start / width, start % width, vec![0.0; count.min(CHUNK)]);
        for done in (0..count).step_by(CHUNK) {
            let floats = &mut floats[..CHUNK.min(count - done)];
            read(&self.floats, self.dtype, start + done, floats)?;
            for &value in &*floats {
                visit(if outputs_first { [row, column] } else { [column, row] }, value);
                (row, column) = if column + 1 == width { (row + 1, 0) } else { (row, column + 1) };
            }
        }
        Ok(())
    }

    /// The largest size for each output or input, once the other side's `factors` are taken out.
    fn largest(&self, side: usize, factors: &[f32]) -> Result<Vec<f32>, String> {
        let Layout { inputs, outputs, .. } = self.layout;
        // A factor of zero would make NaNs of zeros.
        let (mut largest, mut is_finite) = (vec![1e-12; [outputs, inputs][side]], true);
        self.for_each(0, inputs * outputs, |at, value| {
            let size = value.abs() / factors[at[1 - side]];
            is_finite &= size.is_finite();
            if size > largest[at[side]] {
                largest[at[side]] = size;
            }
        })?;
        is_finite.then_some(largest).ok_or("a weight is not finite".into())
    }

    fn factors(&self) -> Result<&[Vec<f32>; 2], String> {
        let measure = || {
            let Layout { inputs, outputs, is_table, .. } = self.layout;
            let inputs =
                if is_table { self.largest(1, &vec![1.0; outputs])? } else { vec![1.0; inputs] };
            Ok([
                self.largest(0, &inputs)?
                    .iter()
                    .map(|largest| largest / f32::from(i8::MAX))
                    .collect(),
                inputs,
            ])
        };
        self.factors.get_or_init(measure).as_ref().map_err(String::clone)
    }
}

impl Contents for Integers {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        let ([outputs, inputs], mut done) = (self.0.factors()?, 0);
        self.0.for_each(offset, bytes.len(), |[output, input], value| {
            (bytes[done], done) = (nearest(value / (outputs[output] * inputs[input])), done + 1);
        })
    }
}

impl Contents for Factors {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        bytes.copy_from_slice(
            &bytemuck::cast_slice(&self.0.factors()?[self.1])[offset..][..bytes.len()],
        );
        Ok(())
    }
}

struct Blocks {
    floats: Stored,
    dtype: DType,
}

impl Blocks {
    const FORMAT: BlockFormat = BlockFormat::Q8_0;
}

impl Contents for Blocks {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        let layout = Self::FORMAT.layout();
        let (mut floats, mut blocks) = (Vec::new(), Vec::new());
        for (start, bytes) in (offset..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK)) {
            let (first, end) = (start / layout.bytes, (start + bytes.len()).div_ceil(layout.bytes));
            floats.resize((end - first) * layout.elements, 0.0);
            read(&self.floats, self.dtype, first * layout.elements, &mut floats)?;
            if !floats.iter().all(|value| value.is_finite()) {
                return Err("a weight is not finite".into());
            }
            blocks.clear();
            for block in floats.chunks(layout.elements) {
                let factor = block.iter().fold(1e-12, |most, value| value.abs().max(most)) / 127.0;
                blocks.extend(f16::from_f32(factor).to_le_bytes());
                blocks.extend(block.iter().map(|value| nearest(value / factor)));
            }
            bytes.copy_from_slice(&blocks[start % layout.bytes..][..bytes.len()]);
        }
        Ok(())
    }
}
