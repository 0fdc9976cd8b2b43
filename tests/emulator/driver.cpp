// Devices, contexts, modules and launches.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <memory>
#include <sstream>
#include <string>

#include "emulator.h"

// By this hetr knows that it has found no GPU.
extern "C" void hetr_emulator() {}

std::mutex emulator_lock;

long setting(const char* name, long otherwise) {
  const char* text = getenv((std::string("HETR_EMULATOR_") + name).c_str());
  return text ? atol(text) : otherwise;
}

static std::atomic<bool> is_initialised;
static thread_local std::vector<int> contexts;
// The machine's number of each GPU that this process sees.
static std::vector<int> visible() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream numbers(list ? list : "0,1,2,3,4,5,6,7");
  std::vector<int> all;
  for (int id; numbers >> id && id >= 0 && id < setting("GPUS", 4); numbers.ignore()) all.push_back(id);
  return all;
}
static int gpus() {
  static const int count = visible().size();
  return count;
}
static int architecture() { return setting("ARCHITECTURE", 90); }

int current_gpu() { return contexts.empty() ? -1 : contexts.back(); }
int gpu_of(CUcontext context) { return (int)(intptr_t)context - 1; }

#define REQUIRE_DEVICE(device)                         \
  REQUIRE(is_initialised, CUDA_ERROR_NOT_INITIALIZED); \
  REQUIRE(device >= 0 && device < gpus(), CUDA_ERROR_INVALID_DEVICE)

// Stores an answer.
template <class T, class U> static CUresult answer(T* to, U value) {
  *to = value;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(gpus() > 0, CUDA_ERROR_NO_DEVICE);
  return answer(&is_initialised, true);
}

CUresult cuDriverGetVersion(int* version) { return answer(version, setting("DRIVER", 13000)); }

CUresult cuGetErrorName(CUresult error, const char** name) {
  switch (error) {
#define NAME(error) \
  case error: return answer(name, #error);
    NAME(CUDA_ERROR_INVALID_VALUE)
    NAME(CUDA_ERROR_OUT_OF_MEMORY)
    NAME(CUDA_ERROR_INVALID_CONTEXT)
    NAME(CUDA_ERROR_INVALID_HANDLE)
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    NAME(CUDA_ERROR_LAUNCH_FAILED)
    NAME(CUDA_ERROR_LAUNCH_TIMEOUT)
    NAME(CUDA_ERROR_NO_BINARY_FOR_GPU)
    NAME(CUDA_ERROR_NOT_FOUND)
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult, const char** text) {
  return answer(text, "the emulator refused it");
}

CUresult cuDeviceGetCount(int* count) {
  REQUIRE(is_initialised, CUDA_ERROR_NOT_INITIALIZED);
  return answer(count, gpus());
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE_DEVICE(ordinal);
  return answer(device, ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  REQUIRE_DEVICE(device);
  snprintf(name, length, "hetr's emulator");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  REQUIRE_DEVICE(device);
  return answer(uuid, CUuuid{{1, (char)visible()[device]}});
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  REQUIRE_DEVICE(device);
  return answer(bytes, capacity());
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, architecture() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, architecture() % 10);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

// GPUs are linked in pairs.
CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  REQUIRE_DEVICE(device);
  REQUIRE_DEVICE(peer);
  return answer(can, (device ^ peer) == 1);
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  REQUIRE(current_gpu() >= 0 && flags == 0, CUDA_ERROR_INVALID_CONTEXT);
  return (current_gpu() ^ gpu_of(peer)) == 1 ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE_DEVICE(device);
  return answer(context, (CUcontext)(intptr_t)(device + 1));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(gpu_of(context) >= 0 && gpu_of(context) < gpus(), CUDA_ERROR_INVALID_CONTEXT);
  contexts.push_back(gpu_of(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE(!contexts.empty(), CUDA_ERROR_INVALID_CONTEXT);
  *context = (CUcontext)(intptr_t)(contexts.back() + 1);
  contexts.pop_back();
  return CUDA_SUCCESS;
}

struct CUfunc_st {
  int gpu;
  const Entry* entry;
  std::weak_ptr<void> library;
};

struct CUmod_st {
  int gpu;
  std::shared_ptr<void> library;
  std::deque<CUfunc_st> functions;
};

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  Image image;
  REQUIRE(current_gpu() >= 0, CUDA_ERROR_INVALID_CONTEXT);
  REQUIRE(strncmp((const char*)data, IMAGE_MAGIC, sizeof IMAGE_MAGIC) == 0,
          CUDA_ERROR_INVALID_IMAGE);
  memcpy(&image, data, sizeof image);
  const bool is_of_family = image.is_ptx || image.architecture / 10 == architecture() / 10;
  REQUIRE(is_of_family && image.architecture <= architecture(), CUDA_ERROR_NO_BINARY_FOR_GPU);

  std::string path = std::filesystem::temp_directory_path() / "hetr-module-XXXXXX";
  const int file = mkstemp(path.data());
  REQUIRE(file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
  const bool is_written = write(file, (char*)data + sizeof image, image.bytes) == (long)image.bytes;
  close(file);
  void* library = is_written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  REQUIRE(library, CUDA_ERROR_INVALID_IMAGE);
  *(Machine**)dlsym(library, "hetr_machine") = &machine;
  return answer(module, new CUmod_st{current_gpu(), {library, dlclose}, {}});
}

CUresult cuModuleUnload(CUmodule module) {
  LOCKED;
  REQUIRE(module->gpu == current_gpu(), CUDA_ERROR_INVALID_CONTEXT);
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const void* entry = dlsym(module->library.get(), (std::string(name) + "_entry").c_str());
  REQUIRE(entry, CUDA_ERROR_NOT_FOUND);
  module->functions.push_back({module->gpu, (const Entry*)entry, module->library});
  return answer(function, &module->functions.back());
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  LOCKED;
  REQUIRE(function->gpu == current_gpu(), CUDA_ERROR_INVALID_HANDLE);
  const bool is_line = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  REQUIRE(is_line && shared == 0 && !extra, CUDA_ERROR_NOT_SUPPORTED);
  const size_t count = strlen(function->entry->parameters);
  REQUIRE(blocks >= 1 && blocks < 1u << 31 && count * 8 <= 4096, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(threads >= 1 && threads <= std::min(function->entry->most_threads, 1024u),
          CUDA_ERROR_INVALID_VALUE);
  std::vector<unsigned long long> given;
  for (size_t at = 0; at < count; ++at) given.push_back(*(unsigned long long*)parameters[at]);

  return enqueue(stream, "kernel", [=, function = *function] {
    REQUIRE(!function.library.expired(), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(blocks <= 4 || !setting("DRY", 0), CUDA_SUCCESS);
    const auto is_pointer = [&](size_t at) { return function.entry->parameters[at] == 'p'; };
    std::vector<unsigned long long> arguments = given;
    for (size_t at = 0; at < count; ++at) {
      if (is_pointer(at)) arguments[at] = (uintptr_t)resolve(function.gpu, given[at], 1);
      REQUIRE(arguments[at] || !is_pointer(at), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
    const CUresult fault = run_grid(*function.entry, blocks, threads, arguments.data());
    for (size_t at = 0; at < count; ++at) {
      REQUIRE(!is_pointer(at) || margins_are_intact(given[at]), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
    return fault;
  });
}
