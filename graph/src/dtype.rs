//! Element types, and single values of them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The family of a [`DType`]. Op rules speak of kinds, so a new dtype needs no new rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// True or false.
    Bool,
    /// Integers that wrap on overflow.
    Int,
    /// IEEE floating point.
    Float,
}

/// One value, held in the widest type of its [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Scalar {
    /// A bool.
    Bool(bool),
    /// Any integer dtype.
    Int(i128),
    /// Any float dtype.
    Float(f64),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold: `bool`, the integers of 8 to 64 bits, `f16`, `bf16`, `f32` or
/// `f64`.
///
/// ```
/// use hetr::{DType, Element, bf16};
///
/// fn bytes<T: Element>(elements: &[T]) -> usize {
///     elements.len() * T::DTYPE.size()
/// }
///
/// assert_eq!((bf16::DTYPE, bytes(&[bf16::ONE; 3])), (DType::BF16, 6));
/// ```
pub trait Element:
    sealed::Sealed + bytemuck::NoUninit + bytemuck::CheckedBitPattern + PartialOrd + Send + Sync
{
    /// The dtype of tensors of this type.
    const DTYPE: DType;

    /// Converts as `as` does, to 16-bit floats by way of f32. Anything but zero is true.
    #[doc(hidden)]
    fn from_scalar(value: Scalar) -> Self;

    #[doc(hidden)]
    fn to_scalar(self) -> Scalar;
}

macro_rules! convert {
    (f16, $value:expr) => {
        f16::from_f32(f32::from_scalar($value))
    };
    (bf16, $value:expr) => {
        bf16::from_f32(f32::from_scalar($value))
    };
    (bool, $value:expr) => {
        match $value {
            Scalar::Bool(value) => value,
            Scalar::Int(value) => value != 0,
            Scalar::Float(value) => value != 0.0,
        }
    };
    ($ty:ident, $value:expr) => {
        match $value {
            Scalar::Bool(value) => u8::from(value) as $ty,
            Scalar::Int(value) => value as $ty,
            Scalar::Float(value) => value as $ty,
        }
    };
}

macro_rules! dtypes {
    ($($variant:ident: $ty:ident, $kind:ident, $widened:ident;)*) => {
        /// The element type of a tensor.
        ///
        /// The 16-bit floats, the integers of 8 and 16 bits and `u32` are for storage: an op on
        /// them computes in `f32`, `i32` or `i64`, and rounds or wraps its result once.
        ///
        /// ```
        /// let g = hetr::Graph::new();
        /// let dtype = g.input::<i64>("labels", []).dtype();
        /// assert_eq!((dtype, dtype.size()), (hetr::DType::I64, 8));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl DType {
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$ty>(),)* }
            }

            #[doc(hidden)]
            pub const fn kind(self) -> Kind {
                match self { $(Self::$variant => Kind::$kind,)* }
            }

            /// The dtype in which ops on this one compute.
            #[doc(hidden)]
            pub const fn widened(self) -> Self {
                match self { $(Self::$variant => Self::$widened,)* }
            }

            /// Whether it is only stored and moved, and never computed in.
            #[doc(hidden)]
            pub fn is_low_precision(self) -> bool {
                self.widened() != self
            }

            /// The value that a tensor of this dtype holds after `value` is cast into it.
            #[doc(hidden)]
            pub fn cast(self, value: Scalar) -> Scalar {
                match self { $(Self::$variant => <$ty>::from_scalar(value).to_scalar(),)* }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => stringify!($ty),)* })
            }
        }

        $(
            impl sealed::Sealed for $ty {}

            impl Element for $ty {
                const DTYPE: DType = DType::$variant;

                #[inline]
                fn from_scalar(value: Scalar) -> Self {
                    convert!($ty, value)
                }

                #[inline]
                fn to_scalar(self) -> Scalar {
                    Scalar::$kind(self.into())
                }
            }
        )*
    };
}

// A new dtype is a row here, an arm in `with_element!`, its kernels, and its sums in `hetr-comm`.
dtypes! {
    Bool: bool, Bool, Bool;
    I8: i8, Int, I32;
    I16: i16, Int, I32;
    I32: i32, Int, I32;
    I64: i64, Int, I64;
    U8: u8, Int, I32;
    U16: u16, Int, I32;
    U32: u32, Int, I64;
    U64: u64, Int, U64;
    F16: f16, Float, F32;
    BF16: bf16, Float, F32;
    F32: f32, Float, F32;
    F64: f64, Float, F64;
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::Bool => $crate::with_element!(@as bool, $T, $body),
            $crate::DType::I8 => $crate::with_element!(@as i8, $T, $body),
            $crate::DType::I16 => $crate::with_element!(@as i16, $T, $body),
            $crate::DType::U8 => $crate::with_element!(@as u8, $T, $body),
            $crate::DType::U16 => $crate::with_element!(@as u16, $T, $body),
            $crate::DType::U32 => $crate::with_element!(@as u32, $T, $body),
            $crate::DType::U64 => $crate::with_element!(@as u64, $T, $body),
            $crate::DType::F16 => $crate::with_element!(@as $crate::half::f16, $T, $body),
            $crate::DType::BF16 => $crate::with_element!(@as $crate::half::bf16, $T, $body),
            $crate::DType::I32 => $crate::with_element!(@as i32, $T, $body),
            $crate::DType::I64 => $crate::with_element!(@as i64, $T, $body),
            $crate::DType::F32 => $crate::with_element!(@as f32, $T, $body),
            $crate::DType::F64 => $crate::with_element!(@as f64, $T, $body),
            #[allow(unreachable_patterns)]
            other => unreachable!("{other} has no Rust type"),
        }
    };
    (@as $ty:ty, $T:ident, $body:expr) => {{
        type $T = $ty;
        $body
    }};
}
