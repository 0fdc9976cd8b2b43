// Streams, events and graphs.
#include <chrono>
#include <cstdio>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <thread>

#include "emulator.h"

namespace {

struct Stream;

// The moment at which a stream has done this many of its tasks.
struct Point {
  std::shared_ptr<Stream> stream;
  size_t done = 0;
};

struct Task {
  Point after;
  Work work;
  std::function<bool()> is_ready = {};
};

struct Stream {
  int gpu;
  std::deque<Task> tasks;
  size_t done = 0;
  // After a fault nothing more runs.
  CUresult fault = CUDA_SUCCESS;
  std::unique_ptr<std::vector<Work>> capture;
  std::thread::id capturer;
  bool is_capture_broken = false;
};

std::map<CUstream, std::shared_ptr<Stream>> streams;

bool is_reached(const Point& point) { return !point.stream || point.stream->done >= point.done; }

bool can_run(const Stream& stream) {
  REQUIRE(!stream.tasks.empty(), false);
  const Task& next = stream.tasks.front();
  return is_reached(next.after) && (stream.fault || !next.is_ready || next.is_ready());
}

void run_next(Stream& stream) {
  const Task task = std::move(stream.tasks.front());
  stream.tasks.pop_front();
  if (!stream.fault && task.after.stream) stream.fault = task.after.stream->fault;
  if (!stream.fault && task.work) stream.fault = task.work();
  ++stream.done;
}

// Does what `point` needs, as far as other processes allow. Half of the time all that can overtake
// a task does.
bool advance(const Point point) {
  static std::minstd_rand random;
  while (!is_reached(point)) {
    REQUIRE(advance(point.stream->tasks.front().after), false);
    if (random() >> 8 & 1) {
      for (auto& [_, other] : streams) {
        while (other != point.stream && can_run(*other)) run_next(*other);
      }
    }
    if (is_reached(point)) break;
    REQUIRE(can_run(*point.stream), false);
    run_next(*point.stream);
  }
  return true;
}

// The caller holds the lock.
void nap() {
  emulator_lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  emulator_lock.lock();
}

CUresult reach(const Point point) {
  while (!advance(point)) nap();
  return point.stream ? point.stream->fault : CUDA_SUCCESS;
}

Point end_of(CUstream handle) {
  const auto& stream = streams[handle];
  return {stream, stream->done + stream->tasks.size()};
}

}  // namespace

struct CUevent_st {
  int gpu;
  Point point;
  // Only an event that is timed has one.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};
struct CUgraph_st {
  std::vector<Work> work;
};
struct CUgraphExec_st {
  int gpu;
  std::vector<Work> work;
};

#define REQUIRE_STREAM(handle)                             \
  REQUIRE(current_gpu() >= 0, CUDA_ERROR_INVALID_CONTEXT); \
  REQUIRE(streams.count(handle) && streams[handle]->gpu == current_gpu(), CUDA_ERROR_INVALID_HANDLE)
// Captures across streams are not emulated.
#define REQUIRE_PLAIN_STREAM(handle) \
  REQUIRE_STREAM(handle);            \
  REQUIRE(!is_capturing(handle), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

bool is_capturing(CUstream handle) { return streams.count(handle) && streams[handle]->capture; }

bool breaks_capture(bool any) {
  bool breaks = false;
  for (auto& [_, stream] : streams) {
    const bool is_own = stream->capturer == std::this_thread::get_id();
    if (stream->capture && (is_own || (any && stream->gpu == current_gpu()))) {
      breaks = stream->is_capture_broken = true;
    }
  }
  return breaks;
}

void make_progress() {
  for (auto& [_, stream] : streams) {
    while (can_run(*stream)) run_next(*stream);
  }
}

CUresult enqueue(CUstream handle, const char* name, Work work, std::function<bool()> is_ready) {
  REQUIRE_STREAM(handle);
  Stream& stream = *streams[handle];
  if (stream.capture) {
    REQUIRE(!is_ready, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    stream.capture->push_back(std::move(work));
    return CUDA_SUCCESS;
  }
  static const bool traces = setting("TRACE", 0);
  if (traces) fprintf(stderr, "emulator: %s\n", name);
  stream.tasks.push_back({{}, std::move(work), std::move(is_ready)});
  return stream.fault;
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int) {
  LOCKED;
  static uintptr_t count = 0;
  REQUIRE(current_gpu() >= 0, CUDA_ERROR_INVALID_CONTEXT);
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
  *handle = (CUstream)(++count * 16);
  (streams[*handle] = std::make_shared<Stream>())->gpu = current_gpu();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  reach(end_of(handle));
  streams.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  return reach(end_of(handle));
}

CUresult cuStreamQuery(CUstream handle) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  return advance(end_of(handle)) ? reach(end_of(handle)) : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  streams[handle]->tasks.push_back({event->point, nullptr});
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  REQUIRE(current_gpu() >= 0, CUDA_ERROR_INVALID_CONTEXT);
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING || flags == CU_EVENT_DEFAULT, CUDA_ERROR_INVALID_VALUE);
  *event = new CUevent_st{current_gpu(), {}, {}};
  if (flags == CU_EVENT_DEFAULT) (*event)->time.reset(new std::chrono::steady_clock::time_point);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  LOCKED;
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  REQUIRE(event->gpu == current_gpu(), CUDA_ERROR_INVALID_HANDLE);
  if (const auto time = event->time) {
    streams[handle]->tasks.push_back({{}, [=] {
                                        *time = std::chrono::steady_clock::now();
                                        return CUDA_SUCCESS;
                                      }});
  }
  event->point = end_of(handle);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  LOCKED;
  return reach(event->point);
}

CUresult cuEventQuery(CUevent event) {
  LOCKED;
  if (advance(event->point)) return reach(event->point);
  nap();
  return CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  LOCKED;
  REQUIRE(start->time && end->time, CUDA_ERROR_INVALID_HANDLE);
  REQUIRE(is_reached(start->point) && is_reached(end->point), CUDA_ERROR_NOT_READY);
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return CUDA_SUCCESS;
}

// The name in all drivers, which the header now maps to a second version.
#undef cuEventElapsedTime
extern "C" decltype(cuEventElapsedTime_v2) cuEventElapsedTime
    __attribute__((alias("cuEventElapsedTime_v2")));

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  LOCKED;
  REQUIRE_PLAIN_STREAM(handle);
  REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_INVALID_VALUE);
  Stream& stream = *streams[handle];
  stream.capture = std::make_unique<std::vector<Work>>();
  stream.capturer = std::this_thread::get_id();
  stream.is_capture_broken = setting("DISTURBED", 0);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  LOCKED;
  REQUIRE_STREAM(handle);
  Stream& stream = *streams[handle];
  REQUIRE(stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  REQUIRE(stream.capturer == std::this_thread::get_id(), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  const auto work = std::move(stream.capture);
  *graph = stream.is_capture_broken ? nullptr : new CUgraph_st{*work};
  return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long flags) {
  REQUIRE(current_gpu() >= 0, CUDA_ERROR_INVALID_CONTEXT);
  REQUIRE(graph && flags == 0, CUDA_ERROR_INVALID_VALUE);
  *made = new CUgraphExec_st{current_gpu(), graph->work};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream handle) {
  LOCKED;
  REQUIRE(graph->gpu == current_gpu(), CUDA_ERROR_INVALID_VALUE);
  return enqueue(handle, "graph", [all = graph->work] {
    for (const Work& work : all) {
      if (const CUresult fault = work()) return fault;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  delete graph;
  return CUDA_SUCCESS;
}
