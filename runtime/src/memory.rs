//! Refusing a call that needs more memory than there is.

use bytesize::ByteSize;
use hetr_graph::{Module, Op};
pub use hetr_system::memory::{limit, shared_limit};

use crate::{Device, Error};

/// Refuses to run `module` on `devices` if the bytes `needed` for that are over `limit`.
pub fn check(module: &Module, devices: &[Device], needed: u64, limit: u64) -> Result<(), Error> {
    if needed <= limit {
        return Ok(());
    }
    // Of equals a variable or an input, or else the first, since the others tend to stem from it.
    let is_source = |op: &Op| matches!(op, Op::Variable(_) | Op::Input(_));
    let largest =
        module.nodes.iter().rev().max_by_key(|node| (node.ty.bytes(), is_source(&node.op)));
    let largest = largest.map_or(String::new(), |node| {
        let name = match &node.op {
            Op::Variable(variable) => format!("{:?}", variable.name),
            Op::Input(input) => format!("{:?}", input.name),
            _ => format!("that of {}", module.source_op(node)),
        };
        let (ty, size) = (&node.ty, ByteSize(node.ty.bytes() as u64));
        format!("{name}, {}{:?} in {size}", ty.dtype, ty.shape())
    });
    Err(Error::TooLarge { devices: devices.into(), needed, limit, largest })
}
