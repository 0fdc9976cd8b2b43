//! From a map to instructions for the accumulator.
//!
//! A lane holds an f32 or an i32. A byte is the i32 of its value, and a bf16 is the f32 that it will
//! be rounded from.

use hetr_graph::program::{Fused, Instr, Value, View};
use hetr_graph::{Binary, DType, Element, Elementwise, Reduction, Scalar, Unary};

use super::{TILE_ROWS, WIDTH};
use crate::cpu::fused::{Function, Library, Routine};
use crate::cpu::simd::Word;

pub const MAX_SOURCES: usize = 48;

/// Memory that instructions use.
pub enum Source {
    Sums,
    /// Both are repeated to fill a row of scratch.
    Literal(Word),
    Scalar(View),
    Memory(View),
    /// A tile of scratch.
    Slot,
}

impl Source {
    /// Its scratch.
    pub fn words(&self) -> usize {
        match self {
            Self::Literal(_) | Self::Scalar(_) => WIDTH,
            Self::Slot => TILE_ROWS * WIDTH,
            Self::Sums | Self::Memory(_) => 0,
        }
    }
}

/// How the rows of a tile lie in a source.
#[derive(Clone, Copy, PartialEq)]
pub enum Addressing {
    Sums,
    LikeResult,
    ByChannel,
    Repeated,
    Dense,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub source: usize,
    pub addressing: Addressing,
}

/// What is done to the accumulator, `x`.
#[derive(Clone, Copy)]
// A tag of its own is quicker to read.
#[repr(u8)]
pub enum Instruction {
    Load(Place),
    /// Bytes are loaded as floats, since that is what most become.
    LoadNarrow(Place, DType),
    Store(Place),
    StoreBf16(Place),
    StoreBytes(Place),
    Add(Place),
    Sub(Place),
    /// `place - x`
    SubFrom(Place),
    Mul(Place),
    Div(Place),
    MulAdd(Place, Place),
    /// NaN stays, unless the floor takes it.
    Clamp {
        floor: f32,
        ceiling: f32,
        takes_nan: bool,
    },
    ZeroForNan,
    AddInt(Place),
    SubInt(Place),
    Round,
    RoundToBf16,
    IntToFloat,
    /// For numbers that are in range.
    FloatToInt,
    /// By way of a slot.
    Call(Routine, Place),
}

pub struct Code {
    pub instructions: Vec<Instruction>,
    pub sources: Vec<Source>,
    /// The places that are like the result, each with the bytes of an element.
    pub streams: Vec<(Place, usize)>,
}

impl Code {
    /// The source that is [`Source::Sums`].
    pub const SUMS: usize = 0;
}

struct Compiler<'a> {
    map: &'a Fused,
    library: &'a Library,
    code: Code,
    /// Where each value can be read, if anywhere.
    places: Vec<Option<Place>>,
    /// The value in the accumulator, and bounds that it is known to be within.
    held: Option<usize>,
    bounds: [f64; 2],
    /// Those of the last [`Instruction::Clamp`].
    last_bounds: [f64; 2],
    /// Whether it is whole numbers, or was when it last became an i32.
    is_whole: bool,
}

const UNBOUNDED: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

/// `map` has passed the check as the epilogue of a call that writes `result`. Its sums may be floats
/// even if the result is an i32.
pub fn compile(map: &Fused, result: &View, sums: DType, library: &Library) -> Option<Code> {
    use DType::{BF16, F32, I8, I32, U8};
    let code = Code { instructions: Vec::new(), sources: vec![Source::Sums], streams: Vec::new() };
    let places = vec![None; map.values.len()];
    let mut compiler = Compiler {
        map,
        library,
        code,
        places,
        held: None,
        bounds: UNBOUNDED,
        last_bounds: UNBOUNDED,
        is_whole: false,
    };
    let is_result = |view: &View| (view.storage, view.offset) == (result.storage, result.offset);
    let readers = |value: usize| {
        let reads = move |at: &usize| matches!(&map.values[*at].instr, Instr::Apply(_, all) if all.contains(&value));
        (value..map.values.len()).filter(reads)
    };
    let mut last_read_of_sums = 0;
    for (at, value) in map.values.iter().enumerate() {
        [F32, I32, BF16, U8, I8].contains(&value.dtype).then_some(())?;
        match &value.instr {
            Instr::Load(view) if is_result(view) => {
                compiler.places[at] =
                    Some(Place { source: Code::SUMS, addressing: Addressing::Sums });
                last_read_of_sums = readers(at).fold(last_read_of_sums, usize::max);
                if sums != value.dtype.widened() {
                    compiler.load(at);
                    compiler.is_whole = true;
                    compiler.emit(Instruction::FloatToInt);
                    compiler.places[at] = None;
                }
            }
            Instr::Load(view) if view.strides == [0, 0] => {
                (value.dtype.size() == size_of::<Word>()).then_some(())?;
                compiler.places[at] = Some(compiler.place(Source::Scalar(view.clone())));
            }
            Instr::Load(view) => compiler.places[at] = Some(compiler.memory(view)),
            Instr::Constant(scalar) => {
                compiler.places[at] = Some(compiler.literal(value.dtype.cast(*scalar)))
            }
            Instr::Apply(function, operands) => {
                compiler.apply(*function, operands, value.dtype)?;
                compiler.held = Some(at);
            }
            Instr::Index { .. } | Instr::Reduce(..) => return None,
        }
        for store in map.stores.iter().filter(|store| store.value == at) {
            compiler.load(at);
            let place = compiler.memory(&store.view);
            compiler.emit(match value.dtype {
                BF16 => Instruction::StoreBf16(place),
                U8 | I8 => Instruction::StoreBytes(place),
                _ => Instruction::Store(place),
            });
        }
        let next =
            (at + 1..map.values.len()).find(|&at| matches!(map.values[at].instr, Instr::Apply(..)));
        if compiler.places[at].is_none()
            && readers(at).any(|reader| !compiler.takes_held(reader, next, at))
        {
            let slot = compiler.place(Source::Slot);
            compiler.emit(Instruction::Store(slot));
            compiler.places[at] = Some(slot);
        }
    }
    // The sums may lie in the result itself.
    let overwrites =
        map.stores.iter().any(|store| is_result(&store.view) && store.value < last_read_of_sums);
    let copies = map.stores.iter().any(|store| {
        map.values.len() > 1 && !matches!(map.values[store.value].instr, Instr::Apply(..))
    });
    (!overwrites && !copies && compiler.code.sources.len() <= MAX_SOURCES).then_some(compiler.code)
}

impl Compiler<'_> {
    /// Whether `reader` needs `value` nowhere but in the accumulator. `next` is computed after it.
    fn takes_held(&self, reader: usize, next: Option<usize>, value: usize) -> bool {
        next == Some(reader)
            && match &self.map.values[reader].instr {
                Instr::Apply(Elementwise::Binary(op), operands) => {
                    let swaps = matches!(op, Binary::Add | Binary::Mul | Binary::Max | Binary::Min)
                        || *op == Binary::Sub && self.map.values[reader].dtype == DType::F32;
                    operands[1] != value || swaps && operands[0] != value
                }
                _ => true,
            }
    }

    fn place(&mut self, source: Source) -> Place {
        let addressing = match &source {
            Source::Sums => Addressing::Sums,
            Source::Literal(_) | Source::Scalar(_) => Addressing::Repeated,
            Source::Memory(view) if view.strides[0] == 0 => Addressing::ByChannel,
            Source::Memory(_) => Addressing::LikeResult,
            Source::Slot => Addressing::Dense,
        };
        self.code.sources.push(source);
        Place { source: self.code.sources.len() - 1, addressing }
    }

    fn memory(&mut self, view: &View) -> Place {
        let place = self.place(Source::Memory(view.clone()));
        if place.addressing == Addressing::LikeResult {
            self.code.streams.push((place, view.dtype.size()));
        }
        place
    }

    fn literal(&mut self, value: Scalar) -> Place {
        self.place(Source::Literal(match value {
            Scalar::Int(value) => Word::from_bits(value as u32),
            other => Word::from_scalar(other),
        }))
    }

    fn emit(&mut self, instruction: Instruction) {
        use Instruction::{Add, FloatToInt, IntToFloat, Mul, MulAdd};
        match (&mut self.code.instructions[..], instruction) {
            ([.., last @ Mul(_)], Add(term)) => {
                let Mul(factor) = *last else { unreachable!() };
                *last = MulAdd(factor, term);
            }
            ([.., FloatToInt], IntToFloat) if self.is_whole => _ = self.code.instructions.pop(),
            _ => self.code.instructions.push(instruction),
        }
    }

    /// Brings `value` into the accumulator.
    fn load(&mut self, value: usize) {
        if self.held.replace(value) == Some(value) {
            return;
        }
        let place = self.places[value].expect("a value that is read later was saved");
        let (dtype, source) = (self.map.values[value].dtype, &self.code.sources[place.source]);
        let is_narrow = dtype.is_low_precision() && matches!(source, Source::Memory(_));
        (self.bounds, self.is_whole) = (UNBOUNDED, is_narrow && dtype != DType::BF16);
        if is_narrow {
            self.emit(Instruction::LoadNarrow(place, dtype));
            if dtype != DType::BF16 {
                self.emit(Instruction::FloatToInt);
            }
        } else {
            self.emit(Instruction::Load(place));
        }
    }

    fn apply(&mut self, function: Elementwise, operands: &[usize], dtype: DType) -> Option<()> {
        use DType::{BF16, F32, I8, I32, U8};
        use Instruction as I;
        let Value { dtype: from, ref instr } = self.map.values[operands[0]];
        let place = self.places[operands[0]].filter(|_| !matches!(instr, Instr::Apply(..)));
        let is_rounded = place.is_some_and(|place| place.source != Code::SUMS);
        if let (Elementwise::Binary(op), &[a, b]) = (function, operands) {
            return self.binary(op, [a, b], dtype);
        }
        self.load(operands[0]);
        match (function, from, dtype) {
            (Elementwise::Cast, BF16, F32) if !is_rounded => self.emit(I::RoundToBf16),
            (Elementwise::Cast, F32 | BF16, F32 | BF16) | (Elementwise::Cast, U8 | I8, I32) => {}
            (Elementwise::Cast, U8 | I8 | I32, F32) => self.emit(I::IntToFloat),
            (Elementwise::Cast, F32, U8 | I8) => {
                let [low, high] = [Reduction::Max, Reduction::Min]
                    .map(|reduction| f64::from_scalar(reduction.identity(dtype)));
                if self.bounds[0] < low {
                    self.bound(Binary::Max, low);
                }
                if self.bounds[1] > high {
                    self.bound(Binary::Min, high);
                }
                // NaN becomes zero, which a floor of zero can see to.
                match &mut self.code.instructions[..] {
                    [.., I::Clamp { takes_nan, .. }]
                        if self.bounds[0] == 0.0 && self.last_bounds[0] == 0.0 =>
                    {
                        *takes_nan = true
                    }
                    _ => self.emit(I::ZeroForNan),
                }
                self.emit(I::FloatToInt);
            }
            (Elementwise::Unary(Unary::Round), F32, _) => self.emit(I::Round),
            (Elementwise::Unary(_), F32, _) => {
                let routine = (self.library.vector)(Function::Plain(function), F32)?;
                let slot = self.place(Source::Slot);
                self.emit(I::Call(routine, slot));
            }
            _ => return None,
        }
        self.is_whole = function == Elementwise::Unary(Unary::Round)
            || function == Elementwise::Cast && self.is_whole;
        self.bounds = UNBOUNDED;
        Some(())
    }

    fn binary(&mut self, op: Binary, [a, b]: [usize; 2], dtype: DType) -> Option<()> {
        use Instruction as I;
        let constant = |value: usize| match self.map.values[value].instr {
            Instr::Constant(Scalar::Float(number)) if !number.is_nan() => Some(number),
            _ => None,
        };
        if matches!(op, Binary::Max | Binary::Min) {
            let (value, bound) =
                constant(b).map(|bound| (a, bound)).or(constant(a).map(|bound| (b, bound)))?;
            self.load(value);
            self.bound(op, bound);
            return Some(());
        }
        let is_swapped = self.places[b].is_none()
            || self.held == Some(b) && matches!(op, Binary::Add | Binary::Mul);
        let (own, other) = if is_swapped { (b, self.places[a]?) } else { (a, self.places[b]?) };
        self.load(own);
        self.emit(match (op, dtype, is_swapped) {
            (Binary::Add, DType::F32, _) => I::Add(other),
            (Binary::Mul, DType::F32, _) => I::Mul(other),
            (Binary::Sub, DType::F32, false) => I::Sub(other),
            (Binary::Sub, DType::F32, true) => I::SubFrom(other),
            (Binary::Div, DType::F32, false) => I::Div(other),
            (Binary::Add, DType::I32, _) => I::AddInt(other),
            (Binary::Sub, DType::I32, false) => I::SubInt(other),
            _ => return None,
        });
        self.is_whole &= op == Binary::Add && constant(b).is_some_and(|term| term.fract() == 0.0);
        self.bounds = UNBOUNDED;
        Some(())
    }

    fn bound(&mut self, op: Binary, bound: f64) {
        let bounded = |end: f64| if op == Binary::Max { end.max(bound) } else { end.min(bound) };
        // Two clamps in a row are one.
        if let [.., Instruction::Clamp { takes_nan: false, .. }] = self.code.instructions[..] {
            self.code.instructions.pop();
        } else {
            self.last_bounds = UNBOUNDED;
        }
        (self.bounds, self.last_bounds) = (self.bounds.map(bounded), self.last_bounds.map(bounded));
        self.is_whole &= bound.fract() == 0.0;
        let [floor, ceiling] = self.last_bounds.map(|end| end as f32);
        self.emit(Instruction::Clamp { floor, ceiling, takes_nan: false });
    }
}
