//! The codecs that hints can name, and their sizes. `hetr-comm` encodes and decodes.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::{Discriminant, discriminant};
use std::str::FromStr;

/// A gradient of fewer elements costs round trips rather than bytes, and is better off fused.
pub const MIN_COMPRESSED: usize = 1024;

/// How f32 tensors are compressed on their way to other ranks.
///
/// The sender keeps what an encoding leaves out, and adds it to the next tensor of that name (*error
/// feedback*). Zeros arrive as zeros. If a tensor has a NaN or an infinity, so has what arrives,
/// though not always at that element; later tensors are not affected.
///
/// As text: `none`, `fp16`, `bf16`, `one-bit`, `two-bit:0.5`, `topk:0.05`, `randomk:0.05`, `qsgd:4`
/// and `dither:4`.
///
/// ```
/// use hetr::{Codec, CodecError};
///
/// assert_eq!("topk:0.05".parse(), Ok(Codec::TopK { ratio: 0.05 }));
/// assert!(matches!(Codec::TopK { ratio: 2.0 }.check(), Err(CodecError { .. })));
/// ```
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Codec {
    /// Every bit arrives.
    #[default]
    None,
    /// The nearest finite f16.
    Fp16,
    /// The nearest finite bf16.
    Bf16,
    /// The sign, with zero as positive, times the tensor's mean magnitude.
    OneBit,
    /// `threshold` or its negative where the magnitude reaches it, and zero elsewhere.
    TwoBit {
        /// Positive and finite.
        threshold: f32,
    },
    /// The ⌈length × `ratio`⌉ largest magnitudes, the first of equal ones, and zero elsewhere.
    TopK {
        /// Above 0 and at most 1.
        ratio: f64,
    },
    /// One random element from each of ⌈length × `ratio`⌉ even spans, and zero elsewhere.
    RandomK {
        /// Above 0 and at most 1.
        ratio: f64,
    },
    /// Rounded at random, without bias, to even steps between zero and the largest magnitude.
    Qsgd {
        /// Per element, with the sign: 2 to 16. With 2 there is no error feedback.
        bits: u8,
    },
    /// Rounded at random, without bias, to zero or the largest magnitude over a power of two.
    Dither {
        /// Per element, with the sign: 3 to 8.
        bits: u8,
    },
    /// Whole multiples of `step` in 4 or 8 bits, which is what a sum of two-bit tensors is.
    #[doc(hidden)]
    #[non_exhaustive]
    Steps { step: f32, bits: u8 },
}

/// A codec makes no sense, or some bytes are not its work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(#[doc(hidden)] pub String);

impl Codec {
    /// Refuses a setting that is out of its range.
    pub fn check(&self) -> Result<(), CodecError> {
        let wanted = match *self {
            Self::TwoBit { threshold } if !(threshold > 0.0 && threshold.is_finite()) => {
                "a positive, finite threshold"
            }
            Self::TopK { ratio } | Self::RandomK { ratio } if !(ratio > 0.0 && ratio <= 1.0) => {
                "a ratio above 0 and at most 1"
            }
            Self::Qsgd { bits } if !(2..=16).contains(&bits) => "2 to 16 bits",
            Self::Dither { bits } if !(3..=8).contains(&bits) => "3 to 8 bits",
            _ => return Ok(()),
        };
        Err(CodecError(format!("the codec {self} needs {wanted}")))
    }

    /// The codec for the sum, over `divisor`, of `terms` tensors that this one has encoded. Two bits
    /// a second time would cost more accuracy than the first, so such a sum goes exactly.
    #[doc(hidden)]
    pub fn for_sum_of(self, terms: usize, divisor: usize) -> Self {
        let Self::TwoBit { threshold } = self else { return self };
        let step = threshold / divisor as f32;
        match terms {
            ..=1 => self,
            2..=7 => Self::Steps { step, bits: 4 },
            8..=127 => Self::Steps { step, bits: 8 },
            _ => Self::Bf16,
        }
    }

    /// What tells codecs apart, even those whose setting is NaN.
    fn identity(&self) -> (Discriminant<Self>, u64) {
        let setting = match *self {
            Self::TwoBit { threshold } => threshold.to_bits().into(),
            Self::TopK { ratio } | Self::RandomK { ratio } => ratio.to_bits(),
            Self::Qsgd { bits } | Self::Dither { bits } => bits.into(),
            Self::Steps { step, bits } => u64::from(step.to_bits()) << 8 | u64::from(bits),
            Self::None | Self::Fp16 | Self::Bf16 | Self::OneBit => 0,
        };
        (discriminant(self), setting)
    }

    /// The bytes that a tensor of this many elements takes.
    #[doc(hidden)]
    pub fn encoded_len(&self, elements: usize) -> usize {
        let packed = |count: usize, bits: u32| count.saturating_mul(bits as usize).div_ceil(8);
        match *self {
            _ if elements == 0 => 0,
            Self::None => elements.saturating_mul(4),
            Self::Fp16 | Self::Bf16 => elements.saturating_mul(2),
            Self::OneBit => 4 + packed(elements, 1),
            Self::TwoBit { .. } => packed(elements, 2),
            Self::Steps { bits, .. } => packed(elements, bits.into()),
            Self::TopK { ratio } => packed(kept(elements, ratio), 32 + index_bits(elements)),
            Self::RandomK { ratio } => 8 + packed(kept(elements, ratio), 32),
            Self::Qsgd { bits } | Self::Dither { bits } => 4 + packed(elements, bits.into()),
        }
    }
}

/// ⌈`elements` × `ratio`⌉, where 100 × 0.07 is 7 although the product of the floats is a little more.
pub fn kept(elements: usize, ratio: f64) -> usize {
    let product = elements as f64 * ratio * (1.0 - 2.0 * f64::EPSILON);
    (product.ceil() as usize).clamp(1, elements)
}

/// The bits in which top-k names one of `elements`.
pub fn index_bits(elements: usize) -> u32 {
    usize::BITS - (elements - 1).leading_zeros()
}

impl PartialEq for Codec {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Codec {}

impl Hash for Codec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Fp16 => f.write_str("fp16"),
            Self::Bf16 => f.write_str("bf16"),
            Self::OneBit => f.write_str("one-bit"),
            Self::TwoBit { threshold } => write!(f, "two-bit:{threshold}"),
            Self::TopK { ratio } => write!(f, "topk:{ratio}"),
            Self::RandomK { ratio } => write!(f, "randomk:{ratio}"),
            Self::Qsgd { bits } => write!(f, "qsgd:{bits}"),
            Self::Dither { bits } => write!(f, "dither:{bits}"),
            Self::Steps { step, .. } => write!(f, "steps of {step}"),
        }
    }
}

impl FromStr for Codec {
    type Err = CodecError;

    fn from_str(text: &str) -> Result<Self, CodecError> {
        let (name, setting) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let name = name.trim().to_ascii_lowercase().replace(['-', '_'], "");
        let codec = match (name.as_str(), setting.map(str::trim)) {
            ("none", None) => Some(Self::None),
            ("fp16" | "f16", None) => Some(Self::Fp16),
            ("bf16", None) => Some(Self::Bf16),
            ("onebit" | "1bit", None) => Some(Self::OneBit),
            ("twobit" | "2bit", Some(setting)) => {
                setting.parse().ok().map(|threshold| Self::TwoBit { threshold })
            }
            ("topk", Some(setting)) => setting.parse().ok().map(|ratio| Self::TopK { ratio }),
            ("randomk", Some(setting)) => setting.parse().ok().map(|ratio| Self::RandomK { ratio }),
            ("qsgd", Some(setting)) => setting.parse().ok().map(|bits| Self::Qsgd { bits }),
            ("dither" | "dithering", Some(setting)) => {
                setting.parse().ok().map(|bits| Self::Dither { bits })
            }
            _ => None,
        };
        let codec = codec.ok_or_else(|| {
            CodecError(format!(
                "{text:?} is not a codec; they are none, fp16, bf16, one-bit, two-bit:THRESHOLD, \
                 topk:RATIO, randomk:RATIO, qsgd:BITS and dither:BITS"
            ))
        })?;
        codec.check().map(|()| codec)
    }
}

impl TryFrom<String> for Codec {
    type Error = CodecError;

    fn try_from(text: String) -> Result<Self, CodecError> {
        text.parse()
    }
}

impl From<Codec> for String {
    fn from(codec: Codec) -> Self {
        codec.to_string()
    }
}
