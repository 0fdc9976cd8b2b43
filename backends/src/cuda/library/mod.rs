//! Finds NVIDIA's libraries at run time.
//!
//! cudarc panics over a library or a symbol that it cannot find. So the rest of the back end takes
//! its functions from the lists here, and each list is looked up before the first call.
#![allow(unsafe_code)]

pub mod blas;
pub mod dnn;
mod find;
pub mod nccl;
pub mod planner;

use std::sync::OnceLock;

use libloading::Library;

use self::find::{exports, find};
use crate::Error;

macro_rules! library {
    (
        $module:ident, $title:literal, $stems:expr, $(after [$($part:literal),*],)? advice $advice:expr,
        [$($symbol:ident),* $(,)?]
    ) => {
        pub mod $module {
            pub use cudarc::$module::sys::{$($symbol),*};

            use super::*;

            /// Once this has succeeded, the functions of this module can be called.
            pub fn load() -> Result<&'static Library, Error> {
                static FOUND: OnceLock<Result<Library, String>> = OnceLock::new();
                let symbols = [$(stringify!($symbol)),*];
                let found = FOUND.get_or_init(|| {
                    let names = |stems: &[&str]| {
                        Vec::from_iter(stems.iter().copied().flat_map(cudarc::get_lib_name_candidates))
                    };
                    $($(std::mem::forget(find($title, &names(&[$part]), &[], $advice)?);)*)?
                    find($title, &names(&$stems), &symbols, $advice)
                });
                found.as_ref().map_err(|problem| Error::Unavailable(problem.clone()))
            }
        }
    };
}

library! {
    driver, "the NVIDIA driver", ["cuda", "nvcuda"], advice "Install one for CUDA 12 or later",
    [
        cuCtxEnablePeerAccess, cuCtxPopCurrent_v2, cuCtxPushCurrent_v2, cuDeviceCanAccessPeer,
        cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount, cuDeviceGetName, cuDeviceGetUuid_v2,
        cuDevicePrimaryCtxRetain, cuDeviceTotalMem_v2, cuDriverGetVersion, cuEventCreate,
        cuEventDestroy_v2, cuEventQuery, cuEventRecord, cuEventSynchronize, cuGetErrorName, cuGetErrorString,
        cuGraphDestroy, cuGraphExecDestroy, cuGraphInstantiateWithFlags, cuGraphLaunch, cuInit,
        cuLaunchKernel, cuMemAlloc_v2, cuMemFreeHost, cuMemFree_v2, cuMemGetInfo_v2,
        cuMemHostAlloc, cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2, cuMemcpyPeerAsync,
        cuMemsetD8Async, cuModuleGetFunction, cuModuleLoadData, cuModuleUnload,
        cuStreamBeginCapture_v2, cuStreamCreateWithPriority, cuStreamDestroy_v2, cuStreamEndCapture,
        cuStreamQuery, cuStreamSynchronize, cuStreamWaitEvent,
    ]
}

library! {
    nvrtc, "NVRTC", ["nvrtc"],
    advice "Install the CUDA toolkit or the wheel nvidia-cuda-nvrtc",
    [
        nvrtcCompileProgram, nvrtcCreateProgram, nvrtcDestroyProgram, nvrtcGetCUBIN,
        nvrtcGetCUBINSize, nvrtcGetNumSupportedArchs, nvrtcGetPTX, nvrtcGetPTXSize,
        nvrtcGetProgramLog, nvrtcGetProgramLogSize, nvrtcGetSupportedArchs, nvrtcVersion,
    ]
}

library! {
    cublaslt, "cuBLASLt", ["cublasLt"], advice "Install the CUDA toolkit or the wheel nvidia-cublas",
    [
        cublasLtCreate, cublasLtDestroy, cublasLtGetVersion, cublasLtMatmul,
        cublasLtMatmulAlgoGetHeuristic, cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
        cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceCreate,
        cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceSetAttribute,
        cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute,
    ]
}

// cuDNN ends the process if it cannot load one of its parts, so those are opened first.
library! {
    cudnn, "cuDNN 9", ["cudnn"], after ["cudnn_graph", "cudnn_ops", "cudnn_cnn"],
    advice "Install the wheel nvidia-cudnn-cu13 or nvidia-cudnn-cu12",
    [
        cudnnConvolutionBackwardData, cudnnConvolutionBackwardFilter, cudnnConvolutionForward,
        cudnnCreate, cudnnCreateConvolutionDescriptor, cudnnCreateFilterDescriptor,
        cudnnCreateTensorDescriptor, cudnnDestroy, cudnnDestroyConvolutionDescriptor,
        cudnnDestroyFilterDescriptor, cudnnDestroyTensorDescriptor,
        cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnGetConvolutionBackwardFilterWorkspaceSize,
        cudnnGetConvolutionForwardWorkspaceSize, cudnnGetCudartVersion, cudnnGetVersion,
        cudnnSetConvolutionGroupCount, cudnnSetConvolutionMathType, cudnnSetConvolutionNdDescriptor,
        cudnnSetFilterNdDescriptor, cudnnSetStream, cudnnSetTensorNdDescriptorEx,
    ]
}

/// Whether this is the stand-in of hetr's tests, which must never pass for the real thing.
pub fn is_emulator(library: &Library) -> bool {
    exports(library, "hetr_emulator")
}

/// A driver runs code from any toolkit of its own major version or an earlier one.
pub fn check_version(title: &str, major: i32, driver_major: i32) -> Result<(), Error> {
    if major <= driver_major {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "{title} is from CUDA {major}, but the driver supports only CUDA {driver_major}. Update \
         the driver, or put a CUDA {driver_major} toolkit first on the library path"
    )))
}

/// Refuses a release from before `oldest`.
fn check_age(title: &str, found: [usize; 2], oldest: [usize; 2]) -> Result<(), Error> {
    let [found_text, oldest_text] =
        [found, oldest].map(|[major, minor]| format!("{major}.{minor}"));
    match found >= oldest {
        true => Ok(()),
        false => {
            Err(Error::Unavailable(format!("{title} {found_text} is older than {oldest_text}")))
        }
    }
}
