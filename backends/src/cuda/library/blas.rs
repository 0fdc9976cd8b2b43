//! Matmuls by cuBLASLt.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::cublasComputeType_t::*;
use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
use cudarc::cublaslt::sys::cudaDataType_t::*;
use cudarc::cublaslt::sys::{
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatrixLayout_t, cublasStatus_t, cudaDataType_t,
};
use hetr_graph::DType;

use super::cublaslt::*;
use super::{check_age, check_version};
use crate::Error;
use crate::cuda::driver::{Context, Handle, Owned, exclusive};
use crate::cuda::render::{Activation, Gemm, Matrices};
use crate::cuda::stream::Stream;

/// What NVIDIA advises for Hopper.
const MAX_WORKSPACE_BYTES: u64 = 32 << 20;
/// Stands for the address of any bias while an algorithm is chosen. It is aligned as they are.
const SOME_BIAS: u64 = 0x1010;

/// Calls cuBLASLt. The caller says why that is sound.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match $function($($argument),*) {
            cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
            other => Err(Error::Cuda { call: stringify!($function), problem: format!("{other:?}") }),
        }
    };
}

/// Sets an attribute, whose size the library checks.
macro_rules! set {
    ($function:ident($handle:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($function($handle.raw, $attribute, from_ref(&value).cast(), size_of_val(&value)))
    }};
}

/// Loads cuBLASLt, if a driver of this major version can run it, and gives its version.
pub fn version(driver_major: i32) -> Result<[usize; 2], Error> {
    load()?;
    // SAFETY: it takes nothing.
    let code = unsafe { cublasLtGetVersion() };
    let version = [code / 10_000, code / 100 % 100];
    check_age("cuBLASLt", version, [12, 0])?;
    check_version("cuBLASLt", version[0] as i32, driver_major).map(|()| version)
}

/// A [`Gemm`] as cuBLASLt takes it.
pub struct Descriptors {
    operation: Handle<cublasLtMatmulDesc_t>,
    layouts: [Handle<cublasLtMatrixLayout_t>; 4],
    preference: Handle<cublasLtMatmulPreference_t>,
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        DType::F32 => CUDA_R_32F,
        DType::F64 => CUDA_R_64F,
        other => unreachable!("products of {other} are reductions"),
    }
}

impl Descriptors {
    /// The library has been loaded. This needs no GPU.
    pub fn new(gemm: &Gemm, tf32: bool) -> Result<Self, Error> {
        let &Gemm { batch, m, n, k, matrices: matrices @ [a, b, c, d], .. } = gemm;
        let compute = match a.dtype {
            DType::F64 => CUBLAS_COMPUTE_64F,
            DType::F32 if tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let epilogue = match (gemm.has_bias, gemm.activation) {
            (false, None) => CUBLASLT_EPILOGUE_DEFAULT,
            (false, Some(Activation::Relu)) => CUBLASLT_EPILOGUE_RELU,
            (false, Some(Activation::Gelu)) => CUBLASLT_EPILOGUE_GELU,
            (true, None) => CUBLASLT_EPILOGUE_BIAS,
            (true, Some(Activation::Relu)) => CUBLASLT_EPILOGUE_RELU_BIAS,
            (true, Some(Activation::Gelu)) => CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let (mut operation, mut preference) = (null_mut(), null_mut());
        // SAFETY: the pointers are to locals, and each descriptor is destroyed once.
        unsafe {
            call!(cublasLtMatmulDescCreate(&mut operation, compute, data_type(a.dtype.widened())))?;
            let operation = Handle::new(operation, |raw| _ = cublasLtMatmulDescDestroy(raw));
            for (attribute, value) in [
                (CUBLASLT_MATMUL_DESC_TRANSA, a.is_transposed.into()),
                (CUBLASLT_MATMUL_DESC_TRANSB, b.is_transposed.into()),
                (CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32),
            ] {
                set!(cublasLtMatmulDescSetAttribute(operation, attribute, value))?;
            }
            if gemm.has_bias {
                let attribute = CUBLASLT_MATMUL_DESC_BIAS_POINTER;
                set!(cublasLtMatmulDescSetAttribute(operation, attribute, SOME_BIAS))?;
            }

            call!(cublasLtMatmulPreferenceCreate(&mut preference))?;
            let preference =
                Handle::new(preference, |raw| _ = cublasLtMatmulPreferenceDestroy(raw));
            let attribute = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(cublasLtMatmulPreferenceSetAttribute(preference, attribute, MAX_WORKSPACE_BYTES))?;
            for (attribute, value) in [
                // A sum that is split is finished from its parts in f32, in a fixed order.
                (
                    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
                ),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment as u32),
            ] {
                set!(cublasLtMatmulPreferenceSetAttribute(preference, attribute, value))?;
            }
            let shapes = [[m, k], [k, n], [m, n], [m, n]];
            let [a, b, c, d] = [0, 1, 2, 3].map(|at| layout(matrices[at], batch, shapes[at]));
            Ok(Self { operation, layouts: [a?, b?, c?, d?], preference })
        }
    }
}

fn layout(
    Matrices { dtype, is_transposed, leading, step, .. }: Matrices,
    batch: usize,
    mut shape: [usize; 2],
) -> Result<Handle<cublasLtMatrixLayout_t>, Error> {
    shape.rotate_left(usize::from(is_transposed));
    let (mut raw, [rows, columns]) = (null_mut(), shape.map(|len| len as u64));
    // SAFETY: the pointers are to locals, and the descriptor is destroyed once.
    unsafe {
        call!(cublasLtMatrixLayoutCreate(
            &mut raw,
            data_type(dtype),
            rows,
            columns,
            leading as i64
        ))?;
        let layout = Handle::new(raw, |raw| _ = cublasLtMatrixLayoutDestroy(raw));
        let [count, offset] =
            [CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET];
        set!(cublasLtMatrixLayoutSetAttribute(layout, count, batch as i32))?;
        set!(cublasLtMatrixLayoutSetAttribute(layout, offset, step as i64))?;
        Ok(layout)
    }
}

pub struct Blas(Owned<cublasLtHandle_t>);

/// A matmul with the one algorithm that it always uses.
pub struct Plan {
    descriptors: Descriptors,
    choice: cublasLtMatmulHeuristicResult_t,
    /// The factors on the product and on `c`.
    factors: [f64; 2],
    is_f64: bool,
}

impl Plan {
    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }
}

impl Blas {
    /// The library has been loaded.
    pub fn new(context: Context) -> Result<Self, Error> {
        let (mut raw, _no_capture) = (null_mut(), exclusive());
        // SAFETY: the pointer is to a local, and the handle is destroyed once.
        unsafe {
            call!(cublasLtCreate(&mut raw))?;
            Ok(Self(context.own(raw, |raw| _ = cublasLtDestroy(raw))))
        }
    }

    /// The heuristic's first choice. Timing the candidates would make the bits vary between runs.
    pub fn plan(&self, gemm: &Gemm, tf32: bool) -> Result<Plan, Error> {
        let descriptors = Descriptors::new(gemm, tf32)?;
        let Descriptors { operation, layouts, preference } = &descriptors;
        let ([a, b, c, d], mut count) = (layouts.each_ref().map(|layout| layout.raw), 0);
        // SAFETY: zeros are a valid result, there is room for one, and the descriptors are alive.
        let choice = unsafe {
            let mut choice: cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            #[rustfmt::skip]
            call!(cublasLtMatmulAlgoGetHeuristic(
                self.0.raw, operation.raw, a, b, c, d, preference.raw, 1, &mut choice, &mut count
            ))?;
            choice
        };
        if count == 0 || choice.state != cublasStatus_t::CUBLAS_STATUS_SUCCESS {
            let problem = "it has no algorithm".into();
            return Err(Error::Cuda { call: "cublasLtMatmulAlgoGetHeuristic", problem });
        }
        let (factors, is_f64) =
            ([gemm.scale.0, gemm.adds.into()], gemm.matrices[0].dtype == DType::F64);
        Ok(Plan { descriptors, choice, factors, is_f64 })
    }

    /// `tensors` are as [`Gemm`] says.
    pub fn run(
        &self,
        plan: &Plan,
        tensors: &[u64],
        workspace: u64,
        stream: &Stream,
    ) -> Result<(), Error> {
        let Plan { descriptors: Descriptors { operation, layouts, .. }, choice, factors, is_f64 } =
            plan;
        let singles = factors.map(|factor| factor as f32);
        let [alpha, beta]: [*const c_void; 2] = [0, 1].map(|at| {
            if *is_f64 { from_ref(&factors[at]).cast() } else { from_ref(&singles[at]).cast() }
        });
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| (tensors[at] as *mut c_void, layouts[at].raw));
        // SAFETY: the only host memory is the factors, which have the type of the computation and
        // are read before the call returns.
        unsafe {
            if let Some(&bias) = tensors.get(4) {
                let attribute = CUBLASLT_MATMUL_DESC_BIAS_POINTER;
                set!(cublasLtMatmulDescSetAttribute(operation, attribute, bias))?;
            }
            #[rustfmt::skip]
            let outcome = call!(cublasLtMatmul(
                self.0.raw, operation.raw, alpha, a.0, a.1, b.0, b.1, beta, c.0, c.1, d.0, d.1,
                &choice.algo, workspace as *mut c_void, choice.workspaceSize, stream.raw().cast()
            ));
            outcome
        }
    }
}
