//! The map that follows a matmul or a convolution, applied to each tile while that is in cache.
//!
//! It is compiled for a machine with one accumulator, a whole tile of registers. An instruction
//! then costs one dispatch for up to 24 vectors, and nothing goes through memory between two.
#![allow(unsafe_code)]

mod compile;
mod machine;

use hetr_graph::DType;
use hetr_graph::program::{Call, Fused, Instr, View};

use self::compile::{Code, Place, Source};
use self::machine::{Frame, Loops, Work};
use super::fused;
use super::kernel::{Context, Prepared, Sequence, Target};
use super::matmul::{MAX_TILE_VECTORS, TILE_ROWS};
use super::matrix::Matrix;
use super::simd::{CACHE_LINE, MAX_LANES, Word, prefetch};

/// With so many rows at a time, the sums stay in the first-level cache and a call costs little.
pub const ROWS_AT_ONCE: usize = 4 * TILE_ROWS;
/// The most columns of a tile.
const WIDTH: usize = MAX_TILE_VECTORS * MAX_LANES;

pub struct Epilogue {
    code: Code,
    loops: Loops,
    result: View,
    /// The last axis of the map.
    channels: usize,
}

impl Epilogue {
    /// What runs the map of `call` on its `sums`, if it has one that the machine can run.
    pub fn of(call: &Call, sums: DType, target: Target) -> Option<Self> {
        Self::new(call.then.as_ref()?, &call.output().view, sums, target)
    }

    /// What only stores the sums.
    pub fn store(call: &Call, sums: DType, target: Target) -> Self {
        let result = View { strides: vec![1, 1], ..call.output().view.clone() };
        let map = Fused::writing(&[1, 1], Instr::Load(result.clone()), &result);
        Self::new(&map, &result, sums, target).expect("the machine stores any claimed result")
    }

    fn new(map: &Fused, result: &View, sums: DType, target: Target) -> Option<Self> {
        let code = compile::compile(map, result, sums, &target.instructions.specialise())?;
        Some(Self {
            code,
            loops: target.instructions.specialise(),
            result: result.clone(),
            channels: map.shape[1],
        })
    }

    /// The scratch that a thread needs.
    pub fn bytes(&self) -> usize {
        self.code.sources.iter().map(Source::words).sum::<usize>() * size_of::<Word>()
    }

    /// # Safety
    ///
    /// The call was checked for `context`, and `scratch` is aligned and has room.
    pub unsafe fn bind(&self, context: &Context, scratch: *mut u8) -> Bound<'_> {
        let (mut frame, mut next) = (Frame::default(), scratch.cast::<Word>());
        for (base, source) in frame.bases.iter_mut().zip(&self.code.sources) {
            *base = next.cast();
            // SAFETY: the views were checked, and the scratch has these words.
            unsafe {
                let fill = |word| std::slice::from_raw_parts_mut(next, WIDTH).fill(word);
                match source {
                    Source::Literal(word) => fill(*word),
                    Source::Scalar(view) => fill(*context.address(view)),
                    Source::Memory(view) => *base = context.address(view),
                    Source::Sums | Source::Slot => {}
                }
                next = next.add(source.words());
            }
        }
        Bound { epilogue: self, frame, result: context.address(&self.result) }
    }
}

/// An epilogue with the addresses of one run, for one thread.
pub struct Bound<'a> {
    epilogue: &'a Epilogue,
    frame: Frame,
    pub result: *mut u8,
}

/// Rows of the result, each of contiguous elements that start at the same channel.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// They start at `first + offsets[row]`, in elements from the start of the result.
    pub first: usize,
    pub offsets: &'a [usize],
    pub columns: usize,
}

impl Bound<'_> {
    /// Asks for the memory that [`apply`](Self::apply) will read and write.
    #[inline]
    pub fn prefetch(&self, Rows { first, offsets, columns }: Rows) {
        for &(Place { source, .. }, size) in &self.epilogue.code.streams {
            let start = self.frame.bases[source].wrapping_add(first.wrapping_mul(size));
            for line in (0..columns * size).step_by(CACHE_LINE) {
                for offset in offsets {
                    prefetch(start.wrapping_add(offset.wrapping_mul(size)).wrapping_add(line));
                }
            }
        }
    }

    /// Finishes `rows` from their sums, which have rows of their own or else are in the result.
    ///
    /// # Safety
    ///
    /// The rows are within the result, no other thread uses them, and their sums are readable.
    #[inline]
    pub unsafe fn apply(&mut self, rows: Rows, sums: Option<Matrix<Word>>) {
        let (Epilogue { code, loops, channels, .. }, frame) = (self.epilogue, &mut self.frame);
        let Some(&top) = rows.offsets.first() else { return };
        let channel = rows.first.wrapping_add(top) % channels;
        frame.bases[Code::SUMS] = sums.map_or(self.result, |sums| sums.start.cast());
        let work = Work { rows, stride: sums.map(|sums| sums.row_stride), channel };
        // SAFETY: the contract is the same.
        unsafe { (loops.run)(&code.instructions, frame, work) };
    }
}

/// `kernel`, and then the map of `call`, unless the kernel `has_applied` that.
pub fn finished(
    kernel: Box<dyn Prepared>,
    has_applied: bool,
    call: &Call,
    target: Target,
) -> Box<dyn Prepared> {
    match call.then.as_ref().filter(|_| !has_applied) {
        Some(map) => Box::new(Sequence(vec![kernel, fused::prepare(map, target)])),
        None => kernel,
    }
}
