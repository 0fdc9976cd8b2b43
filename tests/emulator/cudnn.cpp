// cuDNN's convolutions, by plain loops, in the layout NHWC.
#include <cudnn.h>

#include <array>

#include "emulator.h"

struct cudnnContext {
  int gpu;
  CUstream stream;
};

// Always with three axes of space, the first of which may stand in.
struct Shape {
  Float type;
  int rank;
  long outer, channels;
  std::array<long, 3> space;

  long points() const { return space[0] * space[1] * space[2]; }
  long elements() const { return outer * channels * points(); }
};
struct cudnnTensorStruct : Shape {};
struct cudnnFilterStruct : Shape {};

struct cudnnConvolutionStruct {
  int rank = 0, groups = 1;
  std::array<long, 3> padding = {}, strides = {1, 1, 1}, dilations = {1, 1, 1};
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace {

constexpr size_t WORKSPACE_BYTES = 512;
enum Role { INPUT, FILTER, OUTPUT };

cudnnStatus_t describe(Shape& shape, cudnnTensorFormat_t format, cudnnDataType_t type, int rank,
                       const int* lengths) {
  REQUIRE(format == CUDNN_TENSOR_NHWC && (rank == 4 || rank == 5), CUDNN_STATUS_NOT_SUPPORTED);
  REQUIRE(type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 || type == CUDNN_DATA_FLOAT,
          CUDNN_STATUS_NOT_SUPPORTED);
  for (int axis = 0; axis < rank; ++axis) REQUIRE(lengths[axis] > 0, CUDNN_STATUS_BAD_PARAM);
  shape = {type == CUDNN_DATA_HALF ? Float::F16 : type == CUDNN_DATA_FLOAT ? Float::F32 : Float::BF16,
           rank,
           lengths[0],
           lengths[1],
           {rank == 5 ? lengths[2] : 1, lengths[rank - 2], lengths[rank - 1]}};
  return CUDNN_STATUS_SUCCESS;
}

struct Problem {
  Shape shapes[3];
  cudnnConvolutionStruct how;

  cudnnStatus_t check() const {
    const auto& [x, w, y] = shapes;
    REQUIRE(x.type == w.type && x.type == y.type && x.rank == w.rank && x.rank == y.rank &&
                x.rank == how.rank + 2 && x.outer == y.outer && y.channels == w.outer &&
                x.channels == w.channels * how.groups && w.outer % how.groups == 0,
            CUDNN_STATUS_BAD_PARAM);
    for (int axis = 0; axis < 3; ++axis) {
      const long span = (w.space[axis] - 1) * how.dilations[axis] + 1;
      const long room = x.space[axis] + 2 * how.padding[axis] - span;
      REQUIRE(room >= 0 && y.space[axis] == 1 + room / how.strides[axis], CUDNN_STATUS_BAD_PARAM);
    }
    REQUIRE(x.type != Float::BF16 || setting("ARCHITECTURE", 90) >= 80, CUDNN_STATUS_NOT_SUPPORTED);
    return CUDNN_STATUS_SUCCESS;
  }

  // The point of the input at a tap of a window, or -1.
  long place(long window, long tap) const {
    long point = 0, inner = 1;
    for (int axis = 2; axis >= 0; --axis) {
      const long len = shapes[INPUT].space[axis], size = shapes[FILTER].space[axis];
      const long windows = shapes[OUTPUT].space[axis];
      const long at = window % windows * how.strides[axis] + tap % size * how.dilations[axis] -
                      how.padding[axis];
      REQUIRE(at >= 0 && at < len, -1);
      point += at * inner;
      inner *= len, window /= windows, tap /= size;
    }
    return point;
  }

  CUresult run(int gpu, Role result, const std::array<const void*, 3>& starts) const {
    const auto& [x, w, y] = shapes;
    const size_t size = size_of(x.type);
    std::vector<double> values[3];
    char* bases[3];
    for (int role : {INPUT, FILTER, OUTPUT}) {
      bases[role] = resolve(gpu, (CUdeviceptr)starts[role], shapes[role].elements() * size);
      REQUIRE(bases[role] && (uintptr_t)starts[role] % 16 == 0, CUDA_ERROR_ILLEGAL_ADDRESS);
      values[role].resize(shapes[role].elements());
      for (size_t at = 0; role != result && at < values[role].size(); ++at) {
        values[role][at] = read_float(bases[role] + at * size, x.type, how.math != CUDNN_FMA_MATH);
      }
    }
    const int first = (result + 1) % 3, second = (result + 2) % 3;
    for (long row = 0; row < y.outer * y.points(); ++row) {
      for (long tap = 0; tap < w.points(); ++tap) {
        const long point = place(row % y.points(), tap);
        for (long out = 0; point >= 0 && out < w.outer; ++out) {
          const long group = out / (w.outer / how.groups);
          for (long in = 0; in < w.channels; ++in) {
            const long at[] = {
                (row / y.points() * x.points() + point) * x.channels + group * w.channels + in,
                (out * w.points() + tap) * w.channels + in, row * y.channels + out};
            values[result][at[result]] += values[first][at[first]] * values[second][at[second]];
          }
        }
      }
    }
    for (size_t at = 0; at < values[result].size(); ++at) {
      write_float(bases[result] + at * size, x.type, values[result][at]);
    }
    return CUDA_SUCCESS;
  }

  cudnnStatus_t workspace(bool repeats, size_t* bytes) const {
    *bytes = WORKSPACE_BYTES;
    REQUIRE(repeats, CUDNN_STATUS_NOT_SUPPORTED);
    return check();
  }

  cudnnStatus_t queue(cudnnHandle_t handle, Role result, std::array<const void*, 3> starts,
                      const void* alpha, const void* beta, void* room, size_t bytes) const {
    LOCKED;
    if (const cudnnStatus_t status = check()) return status;
    REQUIRE(handle->gpu == current_gpu() && bytes >= WORKSPACE_BYTES, CUDNN_STATUS_BAD_PARAM);
    REQUIRE(*(const float*)alpha == 1 && *(const float*)beta == 0, CUDNN_STATUS_NOT_SUPPORTED);
    const CUresult queued = enqueue(handle->stream, "cudnn", [=, own = *this, gpu = handle->gpu] {
      REQUIRE(spoil(gpu, room, bytes), CUDA_ERROR_ILLEGAL_ADDRESS);
      REQUIRE(!setting("DRY", 0), CUDA_SUCCESS);
      return own.run(gpu, result, starts);
    });
    return queued == CUDA_SUCCESS ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
  }
};

}  // namespace

size_t cudnnGetVersion() { return setting("CUDNN", 91900); }
size_t cudnnGetCudartVersion() { return 13000; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  LOCKED;
  REQUIRE(current_gpu() >= 0 && !breaks_capture(false), CUDNN_STATUS_NOT_INITIALIZED);
  *handle = new cudnnContext{current_gpu(), nullptr};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  LOCKED;
  breaks_capture(true);
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

#define DESCRIPTOR(Name)                                                          \
  cudnnStatus_t cudnnCreate##Name##Descriptor(cudnn##Name##Descriptor_t* made) {  \
    *made = new cudnn##Name##Struct();                                            \
    return CUDNN_STATUS_SUCCESS;                                                  \
  }                                                                               \
  cudnnStatus_t cudnnDestroy##Name##Descriptor(cudnn##Name##Descriptor_t own) {   \
    delete own;                                                                   \
    return CUDNN_STATUS_SUCCESS;                                                  \
  }
DESCRIPTOR(Tensor)
DESCRIPTOR(Filter)
DESCRIPTOR(Convolution)

cudnnStatus_t cudnnSetTensorNdDescriptorEx(cudnnTensorDescriptor_t own, cudnnTensorFormat_t format,
                                           cudnnDataType_t type, int rank, const int lengths[]) {
  return describe(*own, format, type, rank, lengths);
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t own, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int lengths[]) {
  return describe(*own, format, type, rank, lengths);
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t own, int rank,
                                              const int padding[], const int strides[],
                                              const int dilations[], cudnnConvolutionMode_t mode,
                                              cudnnDataType_t sums) {
  REQUIRE((rank == 2 || rank == 3) && mode == CUDNN_CROSS_CORRELATION && sums == CUDNN_DATA_FLOAT,
          CUDNN_STATUS_NOT_SUPPORTED);
  own->rank = rank;
  for (int axis = 0; axis < rank; ++axis) {
    REQUIRE(padding[axis] >= 0 && strides[axis] > 0 && dilations[axis] > 0, CUDNN_STATUS_BAD_PARAM);
    own->padding[3 - rank + axis] = padding[axis];
    own->strides[3 - rank + axis] = strides[axis];
    own->dilations[3 - rank + axis] = dilations[axis];
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t own, int groups) {
  own->groups = groups;
  return groups > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t own, cudnnMathType_t math) {
  own->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t x,
                                                      cudnnFilterDescriptor_t w,
                                                      cudnnConvolutionDescriptor_t how,
                                                      cudnnTensorDescriptor_t y,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
  // The real one refuses some cases too.
  const bool is_dilated = how->rank == 3 && how->dilations != std::array<long, 3>{1, 1, 1};
  const bool is_known = algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM ||
                        (algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM && !is_dilated);
  return Problem{{*x, *w, *y}, *how}.workspace(is_known, bytes);
}

// Algorithm 0 of either gradient adds atomically.
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t y,
    cudnnConvolutionDescriptor_t how, cudnnTensorDescriptor_t x,
    cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  return Problem{{*x, *w, *y}, *how}.workspace(algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t, cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t y,
    cudnnConvolutionDescriptor_t how, cudnnFilterDescriptor_t w,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  return Problem{{*x, *w, *y}, *how}.workspace(algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha,
                                      cudnnTensorDescriptor_t of_x, const void* x,
                                      cudnnFilterDescriptor_t of_w, const void* w,
                                      cudnnConvolutionDescriptor_t how, cudnnConvolutionFwdAlgo_t,
                                      void* room, size_t bytes, const void* beta,
                                      cudnnTensorDescriptor_t of_y, void* y) {
  return Problem{{*of_x, *of_w, *of_y}, *how}.queue(handle, OUTPUT, {x, w, y}, alpha, beta, room, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha,
                                           cudnnFilterDescriptor_t of_w, const void* w,
                                           cudnnTensorDescriptor_t of_y, const void* y,
                                           cudnnConvolutionDescriptor_t how,
                                           cudnnConvolutionBwdDataAlgo_t, void* room, size_t bytes,
                                           const void* beta, cudnnTensorDescriptor_t of_x, void* x) {
  return Problem{{*of_x, *of_w, *of_y}, *how}.queue(handle, INPUT, {x, w, y}, alpha, beta, room, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             cudnnTensorDescriptor_t of_x, const void* x,
                                             cudnnTensorDescriptor_t of_y, const void* y,
                                             cudnnConvolutionDescriptor_t how,
                                             cudnnConvolutionBwdFilterAlgo_t, void* room,
                                             size_t bytes, const void* beta,
                                             cudnnFilterDescriptor_t of_w, void* w) {
  return Problem{{*of_x, *of_w, *of_y}, *how}.queue(handle, FILTER, {x, w, y}, alpha, beta, room, bytes);
}
