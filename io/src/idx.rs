//! IDX, the format of MNIST: two zeros, the element type, the number of axes, their lengths and the
//! elements, all big-endian.

use std::io::{self, Read};

use hetr_graph::DType;

use super::elements::{Layout, bytes};
use super::refuse;

pub fn header(mut reader: impl Read) -> io::Result<Layout> {
    let [_, _, code, rank] = bytes(&mut reader)?;
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0b => DType::I16,
        0x0c => DType::I32,
        0x0d => DType::F32,
        0x0e => DType::F64,
        _ => return refuse(format!("IDX has no element type {code:#04x}")),
    };
    let shape = (0..rank)
        .map(|_| Ok(u32::from_be_bytes(bytes(&mut reader)?) as usize))
        .collect::<io::Result<_>>()?;
    Ok(Layout { dtype, shape, big_endian: true, is_fortran: false })
}
