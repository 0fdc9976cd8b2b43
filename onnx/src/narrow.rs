//! Integers of four or two bits. Each is read into a byte of its own, and keeps its range.

use std::ops::RangeInclusive;

use hetr_graph::{Contents, DType};

use crate::Result;
use crate::data::Data;
use crate::program::{Attribute, Node};
use crate::tensors::Tensors;

/// The number that ONNX gives each such type, the dtype that holds it, and its bits.
const TYPES: [(i64, DType, u8); 4] =
    [(21, DType::U8, 4), (22, DType::I8, 4), (25, DType::U8, 2), (26, DType::I8, 2)];

/// The dtype and the bits of the type with this `number`, if it is one of them.
pub fn of(number: i64) -> Option<(DType, u8)> {
    TYPES.iter().find(|own| own.0 == number).map(|&(_, dtype, bits)| (dtype, bits))
}

pub fn range((dtype, bits): (DType, u8)) -> RangeInclusive<i32> {
    if dtype == DType::I8 {
        -(1 << (bits - 1))..=(1 << (bits - 1)) - 1
    } else {
        0..=(1 << bits) - 1
    }
}

/// The elements of `packed` bytes, from their lowest bits on.
pub struct Unpacked {
    pub packed: Data,
    pub dtype: DType,
    pub bits: u8,
}

impl Contents for Unpacked {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (bits, per_byte) = (usize::from(self.bits), usize::from(8 / self.bits));
        let mut packed = vec![0; (offset % per_byte + bytes.len()).div_ceil(per_byte)];
        self.packed.read_bytes(offset / per_byte, &mut packed)?;
        for (byte, bit) in bytes.iter_mut().zip((offset % per_byte * bits..).step_by(bits)) {
            let highest = packed[bit / 8] << (8 - bits - bit % 8);
            *byte = if self.dtype == DType::I8 {
                (highest as i8 >> (8 - bits)) as u8
            } else {
                highest >> (8 - bits)
            };
        }
        Ok(())
    }
}

/// Tells an op in an attribute if the stored tensor that it reads at `POSITION` is of such a type.
pub fn note<const POSITION: usize>(node: &mut Node, tensors: &mut Tensors) -> Result<()> {
    let data = node.inputs.get(POSITION).and_then(|name| tensors.visible.get(name));
    let number = data
        .and_then(|data| TYPES.iter().find(|own| (own.1, Some(own.2)) == (data.dtype, data.bits)));
    node.attributes.extend(number.map(|own| ("narrow_type".into(), Attribute::Ints(vec![own.0]))));
    Ok(())
}
