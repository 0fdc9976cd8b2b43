//! The keys of a store. They are here because errors hold them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The name of a tensor in a store. Those of one store are all integers or all strings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Key {
    /// An integer.
    Int(i128),
    /// A string.
    Name(String),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => write!(f, "{number}"),
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

/// One item, or a list of them.
pub struct Batch<T> {
    pub items: Vec<T>,
    pub is_list: bool,
}

/// One key, or an array, slice or `Vec` of them.
pub trait Keys {
    #[doc(hidden)]
    fn batch(self) -> Batch<Key>;
}

macro_rules! keys {
    ($($ty:ty: $key:ident => $value:expr;)*) => {$(
        impl From<$ty> for Key {
            fn from($key: $ty) -> Self {
                $value
            }
        }
    )*};
}

keys! {
    i32: key => Self::Int(key.into());
    i64: key => Self::Int(key.into());
    u32: key => Self::Int(key.into());
    u64: key => Self::Int(key.into());
    usize: key => Self::Int(key as i128);
    &str: key => Self::Name(key.into());
    &String: key => Self::Name(key.clone());
    String: key => Self::Name(key);
    &Key: key => key.clone();
}

impl<K: Into<Key>> Keys for K {
    fn batch(self) -> Batch<Key> {
        Batch { items: vec![self.into()], is_list: false }
    }
}

impl<K: Into<Key>> Keys for Vec<K> {
    fn batch(self) -> Batch<Key> {
        Batch { items: self.into_iter().map(K::into).collect(), is_list: true }
    }
}

impl<K: Into<Key>, const N: usize> Keys for [K; N] {
    fn batch(self) -> Batch<Key> {
        Vec::from(self).batch()
    }
}

impl<K: Into<Key> + Clone> Keys for &[K] {
    fn batch(self) -> Batch<Key> {
        self.to_vec().batch()
    }
}
