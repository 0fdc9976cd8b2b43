//! The instruction sets that kernels are compiled for, and which of them the host has.

use hetr_graph::DType::{self, BF16, F32, I8, I16, U8};

use super::bytes::Direct;
#[cfg(test)]
use super::emulated;
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::words::{Product, Words};
use super::{MatrixUnit, OverBytes, OverWords, Specialised, portable};
#[cfg(target_arch = "x86_64")]
use super::{amx, avx2, avx512};
use crate::Error;

/// The variable that names the last instruction set to be used.
const LIMIT: &str = "HETR_CPU_ISA";

/// An instruction set that the host has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InstructionSet(Level);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(Extension),
    #[cfg(target_arch = "x86_64")]
    Avx2(Extension),
    #[cfg(target_arch = "aarch64")]
    Neon(Extension),
    Portable,
    /// Has the registers of AVX-512, on any host.
    #[cfg(test)]
    Emulated(Extension),
}

/// What multiplies low-precision numbers. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
enum Extension {
    None,
    /// Dot products of four bytes.
    Int8,
    /// Dot products of two bf16.
    Bf16,
    /// A unit that multiplies whole matrices of either.
    Matrix,
}

/// A name for [`LIMIT`], what it stands for, and whether the host has that.
type Row = (&'static str, Level, fn() -> bool);

/// The fastest first.
const LEVELS: &[Row] = &[
    #[cfg(target_arch = "x86_64")]
    ("amx", Level::Avx512(Extension::Matrix), || avx512::has_bf16() && amx::enabled()),
    #[cfg(target_arch = "x86_64")]
    ("avx512-bf16", Level::Avx512(Extension::Bf16), avx512::has_bf16),
    #[cfg(target_arch = "x86_64")]
    ("avx512-vnni", Level::Avx512(Extension::Int8), avx512::has_vnni),
    #[cfg(target_arch = "x86_64")]
    ("avx512", Level::Avx512(Extension::None), avx512::detected),
    #[cfg(target_arch = "x86_64")]
    ("avx2-vnni", Level::Avx2(Extension::Int8), avx2::has_vnni),
    #[cfg(target_arch = "x86_64")]
    ("avx2", Level::Avx2(Extension::None), avx2::detected),
    #[cfg(target_arch = "aarch64")]
    ("neon-dot", Level::Neon(Extension::Int8), neon::has_dot_product),
    #[cfg(target_arch = "aarch64")]
    ("neon", Level::Neon(Extension::None), || true),
    ("portable", Level::Portable, || true),
];

/// How an instruction set multiplies operands of some dtype.
pub struct Arithmetic<T> {
    /// What users know the instructions as.
    pub name: &'static str,
    /// What they take, left and right.
    pub dtypes: [DType; 2],
    pub routines: T,
    /// Takes the place of the routines' tiles.
    pub unit: Option<MatrixUnit>,
}

impl<T: OverWords> Arithmetic<T> {
    fn of<P: Product>(name: &'static str, dtypes: [DType; 2]) -> Self {
        Self { name, dtypes, routines: T::new::<Words<P>>(), unit: None }
    }

    #[cfg(any(test, target_arch = "x86_64"))]
    fn on(self, unit: MatrixUnit) -> Self {
        Self { name: "AMX", unit: Some(unit), ..self }
    }
}

impl InstructionSet {
    /// The fastest that the host has and the user allows.
    pub fn chosen() -> Result<Self, Error> {
        let limit = std::env::var_os(LIMIT).unwrap_or_default();
        let limit = limit.to_string_lossy().trim().to_lowercase().replace('_', "-");
        let mut allowed =
            LEVELS.iter().skip_while(|(name, ..)| !limit.is_empty() && *name != limit);
        let row = allowed.find(|(.., is_detected)| is_detected()).ok_or_else(|| {
            let names = Vec::from_iter(LEVELS.iter().map(|(name, ..)| *name)).join(", ");
            Error::Setting(format!("{LIMIT} is {limit:?}, which is none of {names}"))
        })?;
        Ok(Self(row.1))
    }

    /// All that the host has, and then an emulation of those that differ in their blocking.
    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = Self> {
        let real = LEVELS.iter().filter(|(.., is_detected)| is_detected()).map(|row| row.1);
        let emulated = [Extension::None, Extension::Int8, Extension::Bf16, Extension::Matrix];
        // For runs that are about something else than the sets in plain Rust, which are slow.
        let is_native_only = std::env::var_os("HETR_TEST_NATIVE").is_some();
        let is_wanted = move |level: &Level| {
            !is_native_only || !matches!(level, Level::Portable | Level::Emulated(_))
        };
        real.chain(emulated.map(Level::Emulated)).filter(is_wanted).map(Self)
    }

    /// Whether it has no instructions but those for floats and 16-bit integers.
    #[cfg(test)]
    pub fn is_basic(self) -> bool {
        self.arithmetic::<()>(I8).dtypes[0] == I16
    }

    /// What its makers call its vectors.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "NEON",
            Level::Portable => "portable code",
            #[cfg(test)]
            Level::Emulated(_) => "an emulation",
        }
    }

    /// Which instructions multiply each precision.
    pub fn describe(self) -> String {
        let [bf16, int8] = [BF16, I8].map(|dtype| self.arithmetic::<()>(dtype).name);
        format!("{} (bf16 on {bf16}, int8 on {int8})", self.name())
    }

    /// The routines of `T`, compiled for this instruction set.
    pub fn specialise<T: Specialised>(self) -> T {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => T::new::<avx512::F32, avx512::F64>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => T::new::<avx2::F32, avx2::F64>(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => T::new::<neon::F32, neon::F64>(),
            Level::Portable => T::new::<portable::F32, portable::F64>(),
            #[cfg(test)]
            Level::Emulated(_) => T::new::<emulated::F32, portable::F64>(),
        }
    }

    /// The routines of `T` for its vectors, and those for its matrix unit if it has one.
    pub fn over_bytes<T: OverBytes>(self) -> (T, Option<T>) {
        let vectors = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(Extension::None) => T::new::<avx512::Pairs>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => T::new::<Direct<avx512::Bytes, true>>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(Extension::None) => T::new::<avx2::Pairs>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => T::new::<Direct<avx2::Bytes, true>>(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(Extension::None) => T::new::<Direct<neon::WidenedBytes, false>>(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => T::new::<Direct<neon::Bytes, false>>(),
            Level::Portable => T::new::<Direct<portable::SignedBytes, false>>(),
            #[cfg(test)]
            Level::Emulated(_) => T::new::<Direct<emulated::Bytes, true>>(),
        };
        let unit = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(Extension::Matrix) => Some(T::new::<amx::Blocks>()),
            #[cfg(test)]
            Level::Emulated(Extension::Matrix) => Some(T::new::<emulated::Blocks>()),
            _ => None,
        };
        (vectors, unit)
    }

    /// How it multiplies f32, bf16 or 8-bit integers. What has no instruction of its own is widened,
    /// and so never saturates.
    pub fn arithmetic<T: OverWords>(self, operands: DType) -> Arithmetic<T> {
        use Arithmetic as A;
        use Extension::Int8;
        #[cfg(any(test, target_arch = "x86_64"))]
        use Extension::{Bf16, Matrix};
        let (pairs, bytes, shorts) = ([BF16; 2], [U8, I8], [I16; 2]);
        #[cfg(not(any(test, target_arch = "x86_64")))]
        let _ = (pairs, bytes);
        match (operands, self.0) {
            #[cfg(target_arch = "x86_64")]
            (BF16, Level::Avx512(Matrix)) => A::of::<avx512::Bf16>("", pairs).on(amx::BF16),
            #[cfg(target_arch = "x86_64")]
            (BF16, Level::Avx512(Bf16)) => A::of::<avx512::Bf16>("AVX-512 bf16", pairs),
            #[cfg(test)]
            (BF16, Level::Emulated(Matrix)) => {
                A::of::<emulated::Bf16>("", pairs).on(emulated::BF16)
            }
            #[cfg(test)]
            (BF16, Level::Emulated(Bf16)) => A::of::<emulated::Bf16>("", pairs),
            (F32 | BF16, _) => {
                let Floats(routines) = self.specialise();
                Arithmetic { name: "f32 units", dtypes: [F32; 2], routines, unit: None }
            }

            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx512(Matrix)) => A::of::<avx512::Bytes>("", bytes).on(amx::BYTES),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx512(Int8 | Bf16)) => A::of::<avx512::Bytes>("AVX-512 VNNI", bytes),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx512(_)) => A::of::<avx512::Shorts>("16-bit units", shorts),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx2(Int8)) => A::of::<avx2::Bytes>("AVX-VNNI", bytes),
            #[cfg(target_arch = "x86_64")]
            (_, Level::Avx2(_)) => A::of::<avx2::Shorts>("16-bit units", shorts),
            #[cfg(target_arch = "aarch64")]
            (_, Level::Neon(Int8)) => A::of::<neon::Bytes>("NEON's dot product", [I8; 2]),
            #[cfg(target_arch = "aarch64")]
            (_, Level::Neon(_)) => A::of::<neon::Shorts>("16-bit units", shorts),
            #[cfg(test)]
            (_, Level::Emulated(Matrix)) => A::of::<emulated::Bytes>("", bytes).on(emulated::BYTES),
            #[cfg(test)]
            (_, Level::Emulated(Bf16)) => A::of::<emulated::Bytes>("", bytes),
            #[cfg(test)]
            (_, Level::Emulated(Int8)) => A::of::<emulated::SignedBytes>("", [I8; 2]),
            #[cfg(test)]
            (_, Level::Emulated(_)) => A::of::<emulated::Shorts>("", shorts),
            (_, Level::Portable) => A::of::<portable::Shorts>("16-bit units", shorts),
        }
    }
}

/// Routines over words that are one f32 each.
struct Floats<T>(T);

impl<T: OverWords> Specialised for Floats<T> {
    fn new<S: super::Single, D: super::Vector<Element = f64>>() -> Self {
        Self(T::new::<S>())
    }
}
