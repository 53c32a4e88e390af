// A stream is a queue with a thread of its own, and an event is a task in that queue.

#include "tests/mock_cuda/mock.h"

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
  int device = 0, priority = 0;
  bool hasThread = false, isCapturing = false;
  uint64_t given = 0, done = 0;
  std::deque<std::function<void()>> tasks;
};

struct CUevent_st {
  struct Mark {
    bool isReached = false;
    Clock::time_point time;
  };
  bool hasTiming;
  std::shared_ptr<Mark> latest;
};

namespace {

/// Never destroyed, since threads outlive main().
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<CUstream_st*> streams;
  std::array<CUstream_st*, mock::kMostDevices> defaults{};
}& state = *new State; // NOLINT(bugprone-throwing-static-initialization)

// These three need the lock.
CUstream_st* newStream(int priority) {
  return state.streams.emplace_back(
      new CUstream_st{.device = mock::currentDevice(), .priority = priority});
}

CUstream_st& streamOf(cudaStream_t stream) {
  if (stream > cudaStreamPerThread)
    return *stream;
  CUstream_st*& own = state.defaults.at(mock::currentDevice());
  own = own ? own : newStream(0);
  return *own;
}

void drain(Lock& lock, CUstream_st& stream) {
  state.changed.wait(lock, [&, end = stream.given] { return stream.done >= end; });
}

void serve(CUstream_st* stream) {
  cudaSetDevice(stream->device);
  for (Lock lock(state.mutex);; state.changed.notify_all()) {
    state.changed.wait(lock, [&] { return !stream->tasks.empty(); });
    std::function<void()> task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    stream->done += 1;
  }
}

void await(const std::shared_ptr<CUevent_st::Mark>& mark) {
  Lock lock(state.mutex);
  state.changed.wait(lock, [&] { return !mark || mark->isReached; });
}

} // namespace

bool mock::isIdle(cudaStream_t stream) {
  const Lock lock(state.mutex);
  return streamOf(stream).done == streamOf(stream).given;
}

void mock::enqueue(cudaStream_t stream, std::function<void()> task) {
  const Lock lock(state.mutex);
  CUstream_st& queue = streamOf(stream);
  queue.tasks.push_back(std::move(task));
  queue.given += 1;
  if (!std::exchange(queue.hasThread, true))
    std::thread(serve, &queue).detach();
  state.changed.notify_all();
}

void mock::runInOrder(cudaStream_t stream, std::function<void()> task) {
  if (isIdle(stream))
    task();
  else
    enqueue(stream, std::move(task));
}

// The names are NVIDIA's.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaDeviceSynchronize() {
  Lock lock(state.mutex);
  for (CUstream_st* stream : std::vector(state.streams)) {
    if (stream->device == mock::currentDevice())
      drain(lock, *stream);
  }
  return cudaSuccess;
}

// Streams.
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0;
  *most = -5;
  return {};
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  mock::useDevice();
  const Lock lock(state.mutex);
  *stream = newStream(priority);
  return {};
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return {};
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  const Lock lock(state.mutex);
  *priority = streamOf(stream).priority;
  return {};
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return mock::isIdle(stream) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock(state.mutex);
  drain(lock, streamOf(stream));
  return {};
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
  mock::enqueue(stream, [=] { call(data); });
  return {};
}

// Events.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.hasTiming = !(flags & cudaEventDisableTiming)};
  return {};
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return {};
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto mark = std::make_shared<CUevent_st::Mark>();
  mock::runInOrder(stream, [mark] {
    const Lock lock(state.mutex);
    *mark = {true, Clock::now()};
  });
  const Lock lock(state.mutex);
  event->latest = mark;
  return {};
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock(state.mutex);
  return !event->latest || event->latest->isReached ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  await(std::shared_ptr(event->latest));
  return {};
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (cudaEventQuery(event) != cudaSuccess)
    mock::enqueue(stream, [mark = event->latest] { await(mark); });
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  if (!from->hasTiming || !to->hasTiming || !from->latest || !to->latest)
    return mock::fail(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(from) != cudaSuccess || cudaEventQuery(to) != cudaSuccess)
    return mock::fail(cudaErrorNotReady);
  *ms = std::chrono::duration<float, std::milli>(to->latest->time - from->latest->time).count();
  return {};
}

// A capture can begin, be noticed and end. It records nothing, and cannot be replayed.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return {};
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->isCapturing = true;
  return {};
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  stream->isCapturing = false;
  *graph = reinterpret_cast<cudaGraph_t>(stream);
  return {};
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream > cudaStreamPerThread && stream->isCapturing ? cudaStreamCaptureStatusActive
                                                                : cudaStreamCaptureStatusNone;
  return {};
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id)
    *id = 1;
  if (graph)
    *graph = reinterpret_cast<cudaGraph_t>(stream);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return {};
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  *made = reinterpret_cast<cudaGraphExec_t>(graph);
  return {};
}
cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return {};
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return {};
}

} // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
