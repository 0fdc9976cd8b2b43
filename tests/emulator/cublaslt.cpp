// cuBLASLt's matmul, by plain loops, with the rules of its manual and its header.
#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator.h"

struct cublasLtContext {
  int gpu;
};

namespace {

constexpr size_t WORKSPACE_BYTES = 1024;

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t leading;
  int32_t batch = 1;
  int64_t step = 0;
};

struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale_type;
  int32_t transposes[2] = {};
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  CUdeviceptr bias = 0;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

// An algorithm relies on the alignments that it was chosen for.
struct Algorithm {
  uint32_t alignments[5];
};

template <class T> cublasStatus_t set(T& field, const void* value, size_t bytes) {
  REQUIRE(bytes == sizeof field, CUBLAS_STATUS_INVALID_VALUE);
  memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Float float_of(cudaDataType type) {
  return type == CUDA_R_16F    ? Float::F16
         : type == CUDA_R_16BF ? Float::BF16
         : type == CUDA_R_32F  ? Float::F32
                               : Float::F64;
}

struct Problem {
  Operation operation;
  Layout layouts[4];

  Problem(cublasLtMatmulDesc_t how, std::initializer_list<cublasLtMatrixLayout_t> all)
      : operation(*(Operation*)how) {
    std::transform(all.begin(), all.end(), layouts, [](auto layout) { return *(Layout*)layout; });
  }

  bool is_transposed(int which) const { return which < 2 && operation.transposes[which]; }
  size_t rows(int which) const {
    return is_transposed(which) ? layouts[which].columns : layouts[which].rows;
  }
  size_t columns(int which) const {
    return is_transposed(which) ? layouts[which].rows : layouts[which].columns;
  }
  bool has_bias() const { return operation.epilogue & CUBLASLT_EPILOGUE_BIAS; }

  cublasStatus_t check() const {
    const auto& [a, b, c, d] = layouts;
    for (const Layout& layout : layouts) {
      REQUIRE(layout.rows > 0 && layout.columns > 0 && layout.leading >= (int64_t)layout.rows &&
                  layout.batch == d.batch && layout.step >= 0,
              CUBLAS_STATUS_INVALID_VALUE);
    }
    REQUIRE(rows(0) == d.rows && columns(0) == rows(1) && columns(1) == d.columns &&
                c.rows == d.rows && c.columns == d.columns && (d.batch == 1 || d.step > 0),
            CUBLAS_STATUS_INVALID_VALUE);
    // As some of the real kernels do.
    REQUIRE(d.batch <= 65535, CUBLAS_STATUS_EXECUTION_FAILED);
    const bool is_double = a.type == CUDA_R_64F, is_half = size_of(float_of(a.type)) == 2;
    const bool computes = operation.compute == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) ||
                          (operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type == CUDA_R_32F);
    REQUIRE(computes && operation.scale_type == (is_double ? CUDA_R_64F : CUDA_R_32F) &&
                b.type == a.type && c.type == d.type &&
                (d.type == a.type || (is_half && d.type == CUDA_R_32F)),
            CUBLAS_STATUS_NOT_SUPPORTED);
    REQUIRE(a.type != CUDA_R_16BF || setting("ARCHITECTURE", 90) >= 80, CUBLAS_STATUS_NOT_SUPPORTED);
    // The real one lacks some epilogues too.
    REQUIRE(operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT || d.batch == 1,
            CUBLAS_STATUS_NOT_SUPPORTED);
    return CUBLAS_STATUS_SUCCESS;
  }

  CUresult run(int gpu, int matrix, const CUdeviceptr (&starts)[4], double alpha, double beta) const {
    char* bases[4];
    for (int which = 0; which < 4; ++which) {
      const Layout& own = layouts[which];
      const size_t size = size_of(float_of(own.type));
      const size_t elements = (own.columns - 1) * own.leading + own.rows;
      bases[which] = resolve(gpu, starts[which] + matrix * own.step * size, elements * size);
      REQUIRE(bases[which], CUDA_ERROR_ILLEGAL_ADDRESS);
    }
    const auto at = [&](int which, size_t row, size_t column) {
      if (is_transposed(which)) std::swap(row, column);
      const Layout& own = layouts[which];
      return bases[which] + (column * own.leading + row) * size_of(float_of(own.type));
    };
    const Float in = float_of(layouts[0].type), out = float_of(layouts[3].type);
    const bool as_tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    const size_t m = rows(3), n = columns(3), k = columns(0);
    const char* bias = resolve(gpu, operation.bias, m * size_of(out));
    REQUIRE(bias || !has_bias(), CUDA_ERROR_ILLEGAL_ADDRESS);

    std::vector<double> left(m * k), sums(m);
    for (size_t i = 0; i < m * k; ++i) left[i] = read_float(at(0, i % m, i / m), in, as_tf32);
    for (size_t column = 0; column < n; ++column) {
      std::fill(sums.begin(), sums.end(), 0);
      for (size_t step = 0; step < k; ++step) {
        const double factor = read_float(at(1, step, column), in, as_tf32);
        for (size_t row = 0; row < m; ++row) sums[row] += left[step * m + row] * factor;
      }
      for (size_t row = 0; row < m; ++row) {
        double x = alpha * sums[row] + (beta == 0 ? 0 : beta * read_float(at(2, row, column), out));
        if (has_bias()) x += read_float(bias + row * size_of(out), out);
        if (operation.epilogue & CUBLASLT_EPILOGUE_RELU) x = x < 0 ? 0 : x;
        if (operation.epilogue & CUBLASLT_EPILOGUE_GELU) {
          x *= (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
        }
        write_float(at(3, row, column), out, x);
      }
    }
    return CUDA_SUCCESS;
  }
};

}  // namespace

size_t cublasLtGetVersion() { return setting("CUBLASLT", 130100); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  LOCKED;
  REQUIRE(current_gpu() >= 0 && !breaks_capture(false), CUBLAS_STATUS_NOT_INITIALIZED);
  *handle = new cublasLtContext{current_gpu()};
  return CUBLAS_STATUS_SUCCESS;
}

// The real one synchronises the whole device.
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  LOCKED;
  breaks_capture(true);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  *made = (cublasLtMatrixLayout_t) new Layout{type, rows, columns, leading};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t scale_type) {
  *made = (cublasLtMatmulDesc_t) new Operation{compute, scale_type};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
  *made = (cublasLtMatmulPreference_t) new Preference;
  return CUBLAS_STATUS_SUCCESS;
}

#define DESTROY(Name, Type)                                       \
  cublasStatus_t cublasLt##Name##Destroy(cublasLt##Name##_t own) { \
    delete (Type*)own;                                            \
    return CUBLAS_STATUS_SUCCESS;                                 \
  }
DESTROY(MatrixLayout, Layout)
DESTROY(MatmulDesc, Operation)
DESTROY(MatmulPreference, Preference)

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  Layout& own = *(Layout*)handle;
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set(own.batch, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return set(own.step, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  Operation& own = *(Operation*)handle;
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set(own.transposes[0], value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return set(own.transposes[1], value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(own.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(own.bias, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  Preference& own = *(Preference*)handle;
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(own.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(own.reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(own.alignments[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(own.alignments[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(own.alignments[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(own.alignments[3], value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  const Problem problem(how, {a, b, c, d});
  const Preference& own = *(Preference*)preference;
  *count = 0;
  if (const cublasStatus_t status = problem.check()) return status;
  // Any other scheme may add in the dtype of the result.
  REQUIRE(wanted > 0 && own.reductions == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE &&
              own.workspace_bytes >= WORKSPACE_BYTES,
          CUBLAS_STATUS_INVALID_VALUE);
  Algorithm algorithm;
  std::copy_n(own.alignments, 4, algorithm.alignments);
  algorithm.alignments[4] = 1u << __builtin_ctzll(problem.operation.bias | 256);
  results[(*count)++] = {{}, WORKSPACE_BYTES, CUBLAS_STATUS_SUCCESS, 1, {}};
  memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t how, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                              cublasLtMatrixLayout_t of_b, const void* beta, const void* c,
                              cublasLtMatrixLayout_t of_c, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  LOCKED;
  const Problem problem(how, {of_a, of_b, of_c, of_d});
  if (const cublasStatus_t status = problem.check()) return status;
  REQUIRE(handle->gpu == current_gpu(), CUBLAS_STATUS_EXECUTION_FAILED);
  REQUIRE(chosen && is_host_range(alpha, 4) && is_host_range(beta, 4) &&
              workspace_bytes >= WORKSPACE_BYTES,
          CUBLAS_STATUS_INVALID_VALUE);
  const CUdeviceptr starts[4] = {(CUdeviceptr)a, (CUdeviceptr)b, (CUdeviceptr)c, (CUdeviceptr)d};
  Algorithm algorithm;
  memcpy(&algorithm, chosen, sizeof algorithm);
  for (int which = 0; which < 4; ++which) {
    REQUIRE(starts[which] % algorithm.alignments[which] == 0, CUBLAS_STATUS_NOT_SUPPORTED);
  }
  REQUIRE(problem.operation.bias % algorithm.alignments[4] == 0, CUBLAS_STATUS_NOT_SUPPORTED);
  const Float scale_type = float_of(problem.operation.scale_type);
  const double scale = read_float(alpha, scale_type), kept = read_float(beta, scale_type);
  const CUresult queued = enqueue(stream, "cublasLt", [=, gpu = handle->gpu] {
    REQUIRE(spoil(gpu, workspace, workspace_bytes), CUDA_ERROR_ILLEGAL_ADDRESS);
    REQUIRE(!setting("DRY", 0), CUDA_SUCCESS);
    for (int matrix = 0; matrix < problem.layouts[3].batch; ++matrix) {
      if (auto fault = problem.run(gpu, matrix, starts, scale, kept)) return fault;
    }
    return CUDA_SUCCESS;
  });
  return queued == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
