//! Which server holds which rows of a key.

use std::ops::Range;

use hetr_runtime::internal::errors;
use hetr_runtime::{Key, StoreError};

use super::tensor_type::TensorType;

/// Keys of this many elements are spread over all servers.
const LARGE: usize = 1_000_000;
/// A prime, which scatters neighbouring keys.
const SCATTER: i128 = 9973;

pub(super) trait KeyExt {
    /// What an optimizer's patterns are matched with.
    fn name(&self) -> String;

    /// Each server that holds rows of this key, with those rows. Snapshots rely on it.
    fn spread(&self, ty: &TensorType, servers: usize) -> Vec<(usize, Range<usize>)>;

    fn error(&self, problem: impl ToString) -> StoreError;
}

impl KeyExt for Key {
    fn error(&self, problem: impl ToString) -> StoreError {
        errors::store_key(self.clone(), problem.to_string())
    }

    fn name(&self) -> String {
        match self {
            Self::Int(number) => number.to_string(),
            Self::Name(name) => name.clone(),
            _ => self.to_string(),
        }
    }

    fn spread(&self, ty: &TensorType, servers: usize) -> Vec<(usize, Range<usize>)> {
        let (height, count) = (ty.height(), servers as i128);
        if ty.elements() >= LARGE {
            let bound = |server: usize| height * server / servers;
            let parts = (0..servers).map(|server| (server, bound(server)..bound(server + 1)));
            return parts.filter(|(_, rows)| !rows.is_empty()).collect();
        }
        let number = match self {
            Self::Int(number) => number.rem_euclid(count),
            _ => crc32fast::hash(self.name().as_bytes()).into(),
        };
        vec![((number * SCATTER % count) as usize, 0..height)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hetr_runtime::DType;

    #[test]
    fn small_keys_have_one_server_and_large_ones_all() {
        let ty = |shape: &[usize]| TensorType { dtype: DType::F32, shape: shape.into() };
        assert_eq!(Key::from(3).spread(&ty(&[999, 1000]), 4), [(3 * 9973 % 4, 0..999)]);
        assert_eq!(Key::from(-1).spread(&ty(&[]), 4), [(3, 0..1)]);
        let thirds = [(0, 0..333), (1, 333..666), (2, 666..1000)];
        assert_eq!(Key::from("w").spread(&ty(&[1000, 1000]), 3), thirds);
    }
}
