// A stand-in for the calls that hetr makes to NVIDIA's driver and libraries, for tests only.
//
// It runs the real kernel source on the host, and is as strict as a GPU may be:
// - The host cannot touch device memory, and a kernel faults outside its allocations.
// - New memory holds NaNs, and freed addresses are never given out again.
// - Work on a stream happens as late as it may, or that of other streams as early as it may.
// - The threads of a block run forwards or backwards, and must all reach a barrier or shuffle.
//
// HETR_EMULATOR_GPUS, _MEMORY, _DRIVER, _ARCHITECTURE, _CUBLASLT, _CUDNN and _NCCL change what it
// claims to be, and CUDA_VISIBLE_DEVICES may list numbers. HETR_EMULATOR_TRACE makes it name each
// piece of queued work on stderr, and with HETR_EMULATOR_DISTURBED captures fail as if another thread
// had synchronised the GPU. nccl.cpp can fail on request too. HETR_EMULATOR_DRY leaves out all
// large work, so that a model of any size goes through its calls, with wrong results.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "kernel.h"

#define REQUIRE(condition, error) \
  if (!(condition)) return error

// Held during each call of the driver and of the libraries.
extern std::mutex emulator_lock;
#define LOCKED std::lock_guard<std::mutex> locked(emulator_lock)

long setting(const char* name, long otherwise);
inline size_t capacity() { return setting("MEMORY", 1l << 33); }

// The start of what `nvrtcGetCUBIN` gives. A shared library follows.
struct Image {
  char magic[8];
  int architecture;
  bool is_ptx;
  size_t bytes;
};
constexpr char IMAGE_MAGIC[8] = "hetremu";

// The GPU of this thread's context, or -1.
int current_gpu();
int gpu_of(CUcontext context);

// memory.cpp: where the host has `bytes` at `address`, or null unless they are all in one
// allocation of this GPU.
char* resolve(int gpu, CUdeviceptr address, size_t bytes);
// Whether the bytes on either side of that allocation are as they were made.
bool margins_are_intact(CUdeviceptr address);
bool is_host_range(const void* start, size_t bytes);

// streams.cpp
using Work = std::function<CUresult()>;
// Work that waits for other processes says when it `is_ready`.
CUresult enqueue(CUstream stream, const char* name, Work work, std::function<bool()> is_ready = {});
// Does all work that need not wait.
void make_progress();
bool is_capturing(CUstream stream);
// For a call that is forbidden during a capture of this thread, or of `any` thread on this GPU.
bool breaks_capture(bool any);

// threads.cpp
extern Machine machine;
CUresult run_grid(const Entry& entry, unsigned blocks, unsigned threads, const unsigned long long*);

// floats.cpp
enum class Float { F16, BF16, F32, F64 };
inline size_t size_of(Float type) { return type == Float::F64 ? 8 : type == Float::F32 ? 4 : 2; }
double read_float(const void* at, Float type, bool as_tf32 = false);
void write_float(void* at, Float type, double value);
// Fills a workspace with NaNs, and says whether it is there and aligned.
bool spoil(int gpu, const void* workspace, size_t bytes);

// tensor_cores.cpp
void multiply_fragments(bool is_bf16, Operands* const* lanes);
void load_squares(bool transposes, Operands* const* lanes);
