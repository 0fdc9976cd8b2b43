// NCCL's sends and receives on a communicator that does not block, as files in a folder that the
// unique id names. A send ends only once it has been received.
//
// With HETR_EMULATOR_NCCL_BREAKS=N, rank 1 fails in its Nth group, or for 0 as it joins.
#include <nccl.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <thread>

#include "emulator.h"

namespace fs = std::filesystem;

namespace {

struct Message {
  bool is_sent;
  fs::path path;
  CUdeviceptr address;
  size_t bytes;
};

struct Group {
  ncclComm_t communicator;
  CUstream stream;
  std::vector<Message> messages;
};
thread_local std::unique_ptr<Group> group;

}  // namespace

struct ncclComm {
  fs::path folder;
  int gpu, rank, size;
  long groups = 0;
  std::map<std::pair<int, int>, long> counts = {};
  // A group reaches its stream only once the communicator has been seen to be ready.
  std::unique_ptr<Group> unqueued = {};
  bool has_joined = false;
  std::shared_ptr<std::atomic<bool>> is_aborted = std::make_shared<std::atomic<bool>>(false);
  // A GPU goes on while its host waits for something else.
  std::thread progress = {};

  bool is_broken() const {
    const long at = setting("NCCL_BREAKS", -1);
    return rank == 1 && at >= 0 && groups >= at;
  }
  fs::path mark(int member) const { return folder / std::to_string(member); }
};

namespace {

ncclResult_t add(bool is_sent, const void* address, size_t count, ncclDataType_t type, int peer,
                 ncclComm_t own, CUstream stream) {
  REQUIRE(group && own->has_joined && !own->unqueued, ncclInvalidUsage);
  REQUIRE(type == ncclUint8 && peer >= 0 && peer < own->size && peer != own->rank, ncclInvalidArgument);
  const auto [from, to] = is_sent ? std::pair(own->rank, peer) : std::pair(peer, own->rank);
  const long number = own->counts[{from, to}]++;
  const auto name = std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
  group->communicator = own;
  group->stream = stream;
  group->messages.push_back({is_sent, own->folder / name, (CUdeviceptr)address, count});
  return ncclSuccess;
}

// A message that is sent is read before anything arrives, and again at the end, when it must be
// the same.
CUresult queue(const Group& group) {
  const auto is_aborted = group.communicator->is_aborted;
  const int gpu = group.communicator->gpu;
  const auto sent = std::make_shared<std::map<fs::path, std::string>>();
  const auto each = [=](bool is_sent, auto work) -> Work {
    return [=] {
      for (const Message& message : group.messages) {
        if (*is_aborted || message.is_sent != is_sent) continue;
        char* bytes = resolve(gpu, message.address, message.bytes);
        REQUIRE(bytes && work(message, bytes), CUDA_ERROR_ILLEGAL_ADDRESS);
      }
      return CUDA_SUCCESS;
    };
  };
  const auto until_files = [=](bool is_sent, bool exist) {
    return [=] {
      for (const Message& message : group.messages) {
        REQUIRE(*is_aborted || message.is_sent != is_sent || fs::exists(message.path) == exist, false);
      }
      return true;
    };
  };
  const auto send = [=](const Message& message, char* bytes) {
    const fs::path part = message.path.string() + ".part";
    std::ofstream(part, std::ios::binary) << (*sent)[message.path].assign(bytes, message.bytes);
    return rename(part.c_str(), message.path.c_str()) == 0 || !fs::exists(part.parent_path());
  };
  const auto receive = [](const Message& message, char* bytes) {
    std::error_code gone;
    const bool fits = fs::file_size(message.path, gone) == message.bytes;
    std::ifstream(message.path, std::ios::binary).read(bytes, message.bytes);
    fs::remove(message.path, gone);
    return fits;
  };
  const auto is_unchanged = [=](const Message& message, char* bytes) {
    return memcmp((*sent)[message.path].data(), bytes, message.bytes) == 0;
  };
  enqueue(group.stream, "nccl sends", each(true, send), [] { return true; });
  enqueue(group.stream, "nccl receives", each(false, receive), until_files(false, true));
  return enqueue(group.stream, "nccl ends", each(true, is_unchanged), until_files(true, false));
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = setting("NCCL", NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "the emulator broke it"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> count;
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  snprintf(id->internal, sizeof id->internal, "hetr-nccl-%ld-%d", (long)now, count++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t plain = NCCL_CONFIG_INITIALIZER;
  // That of release 2.18 ends with `splitShare`, and is padded to its pointer.
  REQUIRE(config->size == offsetof(ncclConfig_t, commName) && config->magic == plain.magic &&
              config->version == NCCL_VERSION(2, 18, 0) && config->blocking == 0 &&
              config->cgaClusterSize == plain.cgaClusterSize && config->minCTAs == plain.minCTAs &&
              config->maxCTAs == plain.maxCTAs && config->netName == plain.netName &&
              config->splitShare == plain.splitShare,
          ncclInvalidArgument);
  REQUIRE(current_gpu() >= 0 && rank >= 0 && rank < size, ncclInvalidArgument);
  ncclComm_t own = *made = new ncclComm{fs::temp_directory_path() / id.internal, current_gpu(), rank, size};
  fs::create_directory(own->folder);
  if (!own->is_broken()) std::ofstream(own->mark(rank));
  own->progress = std::thread([is_aborted = own->is_aborted] {
    for (; !*is_aborted; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
      LOCKED;
      make_progress();
    }
  });
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t own, ncclResult_t* state) {
  LOCKED;
  *state = own->is_broken() ? ncclSystemError : ncclInProgress;
  REQUIRE(!own->is_broken(), ncclSuccess);
  if (const auto queued = std::move(own->unqueued)) {
    if (queue(*queued)) *state = ncclUnhandledCudaError;
    return ncclSuccess;
  }
  for (int member = 0; member < own->size && !own->has_joined; ++member) {
    REQUIRE(fs::exists(own->mark(member)), ncclSuccess);
  }
  own->has_joined = true;
  return *state = ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t own) {
  REQUIRE(own, ncclSuccess);
  *own->is_aborted = true;
  own->progress.join();
  LOCKED;
  std::error_code ignored;
  fs::remove(own->mark(own->rank), ignored);
  bool is_last = true;
  for (int member = 0; member < own->size; ++member) is_last &= !fs::exists(own->mark(member));
  if (is_last) fs::remove_all(own->folder, ignored);
  delete own;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  REQUIRE(!group, ncclInvalidUsage);
  group = std::make_unique<Group>();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  REQUIRE(group, ncclInvalidUsage);
  auto ended = std::move(group);
  REQUIRE(!ended->messages.empty(), ncclSuccess);
  const ncclComm_t own = ended->communicator;
  ++own->groups;
  own->unqueued = std::move(ended);
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t own,
                      cudaStream_t stream) {
  return add(true, from, count, type, peer, own, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t own,
                      cudaStream_t stream) {
  return add(false, to, count, type, peer, own, stream);
}
