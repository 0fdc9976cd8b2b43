//! Matmuls by cuBLAS.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cublas::sys::cublasComputeType_t::*;
use cudarc::cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType_t::*;
use cudarc::cublas::sys::{cublasHandle_t, cublasStatus_t, libraryPropertyType_t};
use hetr_graph::DType;

use super::driver::{Context, Driver, Memory, Owned, exclusive};
use super::library::check_version;
use super::library::cublas::*;
use super::render::{Address, Gemm};
use super::stream::Stream;
use crate::Error;

/// What NVIDIA advises for Hopper. With a workspace of its own, cuBLAS allocates nothing while it
/// is captured, and its results repeat.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct Blas {
    handle: Owned<cublasHandle_t>,
    _workspace: Memory,
    tf32: bool,
}

fn checked(call: &'static str, status: cublasStatus_t) -> Result<(), Error> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
            Err(Error::Cuda { call, problem: "out of GPU memory".into() })
        }
        other => Err(Error::Cuda { call, problem: format!("{other:?}") }),
    }
}

/// Loads cuBLAS, if the driver can run it.
pub fn load_for(driver: Driver) -> Result<(), Error> {
    load()?;
    let mut major = 0;
    // SAFETY: the pointer is to a local integer.
    let status = unsafe { cublasGetProperty(libraryPropertyType_t::MAJOR_VERSION, &mut major) };
    checked("cublasGetProperty", status)?;
    check_version("cuBLAS", major, driver.major)
}

impl Blas {
    /// Matmuls go on `stream`, which must outlive this.
    pub fn new(
        driver: Driver,
        context: Context,
        stream: &Stream,
        tf32: bool,
    ) -> Result<Self, Error> {
        load_for(driver)?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local. The handle is destroyed once, before its workspace.
        unsafe {
            let workspace = context.allocate(WORKSPACE_BYTES)?;
            let no_capture = exclusive();
            checked("cublasCreate", cublasCreate_v2(&mut raw))?;
            drop(no_capture);
            let handle = context.own(raw, |raw| _ = cublasDestroy_v2(raw));
            // In this order, because setting the stream forgets the workspace.
            checked("cublasSetStream", cublasSetStream_v2(raw, stream.raw().cast()))?;
            let status = cublasSetWorkspace_v2(raw, workspace.address() as _, WORKSPACE_BYTES);
            checked("cublasSetWorkspace", status)?;
            Ok(Self { handle, _workspace: workspace, tf32 })
        }
    }

    pub fn multiply(&self, gemm: &Gemm, locate: impl Fn(Address) -> u64) -> Result<(), Error> {
        let Gemm { batch, m, n, k, a, b, c, scale, accumulates } = gemm;
        // cuBLAS refuses a negative size.
        let [batch, m, n, k, lda, ldb, ldc] = [batch, m, n, k, &a.leading, &b.leading, &c.leading]
            .map(|&size| i32::try_from(size).unwrap_or(-1));
        let [op_a, op_b] =
            [a, b].map(|operand| if operand.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
        let [type_a, type_b, type_c] = [a, b, c].map(|matrix| match matrix.dtype {
            DType::F16 => CUDA_R_16F,
            DType::BF16 => CUDA_R_16BF,
            DType::F32 => CUDA_R_32F,
            DType::F64 => CUDA_R_64F,
            other => unreachable!("products of {other} are reductions"),
        });
        let compute = match a.dtype {
            DType::F64 => CUBLAS_COMPUTE_64F,
            DType::F32 if self.tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let doubles = [*scale, f64::from(*accumulates)];
        let singles = doubles.map(|factor| factor as f32);
        let [alpha, beta]: [*const c_void; 2] = [0, 1].map(|which| match a.dtype {
            DType::F64 => from_ref(&doubles[which]).cast(),
            _ => from_ref(&singles[which]).cast(),
        });
        let [step_a, step_b, step_c] = [a, b, c].map(|matrix| matrix.step as i64);
        let [a, b, c] = [a, b, c].map(|matrix| locate(matrix.start) as *mut c_void);
        let (handle, algorithm) = (self.handle.raw, CUBLAS_GEMM_DFALT);
        // SAFETY: the only host memory is the factors, which have the type of the computation and
        // are read before the call returns.
        #[rustfmt::skip]
        let status = unsafe {
            match batch {
                1 => cublasGemmEx(
                    handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, b, type_b, ldb,
                    beta, c, type_c, ldc, compute, algorithm,
                ),
                _ => cublasGemmStridedBatchedEx(
                    handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, step_a, b, type_b, ldb,
                    step_b, beta, c, type_c, ldc, step_c, batch, compute, algorithm,
                ),
            }
        };
        checked("cublasGemmEx", status)
    }
}
