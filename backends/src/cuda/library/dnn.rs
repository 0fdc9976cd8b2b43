//! Convolutions by cuDNN.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cudnn::sys::cudnnConvolutionBwdDataAlgo_t::CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
use cudarc::cudnn::sys::cudnnConvolutionBwdFilterAlgo_t::CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
use cudarc::cudnn::sys::cudnnConvolutionFwdAlgo_t::{
    self, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
    CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
};
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::cudnnMathType_t::*;
use cudarc::cudnn::sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
use cudarc::cudnn::sys::{
    cudnnConvolutionDescriptor_t, cudnnFilterDescriptor_t, cudnnHandle_t, cudnnStatus_t,
    cudnnTensorDescriptor_t,
};
use hetr_graph::DType;
use hetr_graph::op::Role;

use super::cudnn::*;
use super::{check_age, check_version};
use crate::Error;
use crate::cuda::driver::{Context, Handle, Owned, exclusive};
use crate::cuda::render::Convolution;
use crate::cuda::stream::Stream;

/// Calls cuDNN. The caller says why that is sound.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        match $function($($argument),*) {
            cudnnStatus_t::CUDNN_STATUS_SUCCESS => Ok(()),
            other => Err(Error::Cuda { call: stringify!($function), problem: format!("{other:?}") }),
        }
    };
}

/// Loads cuDNN, if a driver of this major version can run it, and gives its version.
pub fn version(driver_major: i32) -> Result<[usize; 2], Error> {
    // It needs cuBLASLt, which may be in another wheel.
    let _ = super::cublaslt::load();
    load()?;
    // SAFETY: they take nothing.
    let (code, cuda) = unsafe { (cudnnGetVersion(), cudnnGetCudartVersion()) };
    let major = if code < 10_000 { 1000 } else { 10_000 };
    let version = [code / major, code % major / 100];
    check_age("cuDNN", version, [9, 0])?;
    check_version("cuDNN", (cuda / 1000) as i32, driver_major).map(|()| version)
}

/// A [`Convolution`] as cuDNN takes it.
pub struct Descriptors {
    pub input: Handle<cudnnTensorDescriptor_t>,
    pub filter: Handle<cudnnFilterDescriptor_t>,
    pub output: Handle<cudnnTensorDescriptor_t>,
    pub operation: Handle<cudnnConvolutionDescriptor_t>,
}

impl Descriptors {
    /// The library has been loaded. This needs no GPU.
    pub fn new(problem: &Convolution, tf32: bool) -> Result<Self, Error> {
        let Convolution {
            dtype, shapes: [input, filter, output], padding, strides, dilations, ..
        } = problem;
        let (data_type, math) = match dtype {
            DType::F16 => (CUDNN_DATA_HALF, CUDNN_TENSOR_OP_MATH),
            DType::BF16 => (CUDNN_DATA_BFLOAT16, CUDNN_TENSOR_OP_MATH),
            // Left to itself, it would round f32 to TensorFloat-32.
            _ => (CUDNN_DATA_FLOAT, if tf32 { CUDNN_DEFAULT_MATH } else { CUDNN_FMA_MATH }),
        };
        let (rank, format) = (input.len() as i32, CUDNN_TENSOR_NHWC);
        // SAFETY: the lists have the rank, or two entries less, and each descriptor is destroyed once.
        unsafe {
            let image = |shape: &[i32]| {
                let mut raw = null_mut();
                call!(cudnnCreateTensorDescriptor(&mut raw))?;
                let image = Handle::new(raw, |raw| _ = cudnnDestroyTensorDescriptor(raw));
                call!(cudnnSetTensorNdDescriptorEx(raw, format, data_type, rank, shape.as_ptr()))?;
                Ok::<_, Error>(image)
            };
            let (mut weights, mut raw) = (null_mut(), null_mut());
            call!(cudnnCreateFilterDescriptor(&mut weights))?;
            let weights = Handle::new(weights, |raw| _ = cudnnDestroyFilterDescriptor(raw));
            call!(cudnnSetFilterNdDescriptor(
                weights.raw,
                data_type,
                format,
                rank,
                filter.as_ptr()
            ))?;

            call!(cudnnCreateConvolutionDescriptor(&mut raw))?;
            let operation = Handle::new(raw, |raw| _ = cudnnDestroyConvolutionDescriptor(raw));
            let [padding, strides, dilations] =
                [padding, strides, dilations].map(|list| list.as_ptr());
            #[rustfmt::skip]
            call!(cudnnSetConvolutionNdDescriptor(
                raw, rank - 2, padding, strides, dilations, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT
            ))?;
            call!(cudnnSetConvolutionGroupCount(raw, problem.groups))?;
            call!(cudnnSetConvolutionMathType(raw, math))?;
            Ok(Self { input: image(input)?, filter: weights, output: image(output)?, operation })
        }
    }
}

pub struct Dnn(Owned<cudnnHandle_t>);

/// A convolution. Its algorithm is one of the implicit matmuls that cuDNN calls deterministic.
pub struct Plan {
    descriptors: Descriptors,
    result: Role,
    forward: cudnnConvolutionFwdAlgo_t,
    pub workspace_bytes: usize,
}

impl Dnn {
    /// The library has been loaded. Work goes on `stream`, which must outlive this.
    pub fn new(context: Context, stream: &Stream) -> Result<Self, Error> {
        let (mut raw, no_capture) = (null_mut(), exclusive());
        // SAFETY: the pointer is to a local, and the handle is destroyed once.
        unsafe {
            call!(cudnnCreate(&mut raw))?;
            drop(no_capture);
            let handle = context.own(raw, |raw| _ = cudnnDestroy(raw));
            call!(cudnnSetStream(raw, stream.raw().cast())).map(|()| Self(handle))
        }
    }

    #[rustfmt::skip]
    pub fn plan(&self, problem: &Convolution, tf32: bool) -> Result<Plan, Error> {
        let descriptors = Descriptors::new(problem, tf32)?;
        let (handle, w, how) = (self.0.raw, descriptors.filter.raw, descriptors.operation.raw);
        let (x, y, mut bytes) = (descriptors.input.raw, descriptors.output.raw, 0);
        let mut forward = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
        // SAFETY: the descriptors are alive, and the pointer is to a local.
        unsafe {
            match problem.result {
                Role::Output => {
                    let mut ask = |algorithm| call!(cudnnGetConvolutionForwardWorkspaceSize(
                        handle, x, w, how, y, algorithm, &mut bytes
                    ));
                    ask(forward).or_else(|_| {
                        forward = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
                        ask(forward)
                    })
                }
                Role::Input => call!(cudnnGetConvolutionBackwardDataWorkspaceSize(
                    handle, w, y, how, x, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, &mut bytes
                )),
                Role::Filter => call!(cudnnGetConvolutionBackwardFilterWorkspaceSize(
                    handle, x, y, how, w, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, &mut bytes
                )),
            }
        }?;
        Ok(Plan { descriptors, result: problem.result, forward, workspace_bytes: bytes })
    }

    /// `tensors` are as [`Convolution`] says.
    #[rustfmt::skip]
    pub fn run(&self, plan: &Plan, tensors: &[u64], workspace: u64) -> Result<(), Error> {
        let Descriptors { input, filter, output, operation } = &plan.descriptors;
        let [one, zero] = [&1f32, &0f32].map(|factor| from_ref(factor).cast());
        let [x, w, y, room] = [tensors[0], tensors[1], tensors[2], workspace].map(|at| at as *mut c_void);
        let (handle, how, bytes) = (self.0.raw, operation.raw, plan.workspace_bytes);
        // SAFETY: the only host memory is the factors, which are constants.
        unsafe {
            match plan.result {
                Role::Output => call!(cudnnConvolutionForward(
                    handle, one, input.raw, x, filter.raw, w, how, plan.forward,
                    room, bytes, zero, output.raw, y
                )),
                Role::Input => call!(cudnnConvolutionBackwardData(
                    handle, one, filter.raw, w, output.raw, y, how,
                    CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, room, bytes, zero, input.raw, x
                )),
                Role::Filter => call!(cudnnConvolutionBackwardFilter(
                    handle, one, input.raw, x, output.raw, y, how,
                    CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, room, bytes, zero, filter.raw, w
                )),
            }
        }
    }
}
