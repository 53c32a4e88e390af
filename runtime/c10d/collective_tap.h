#pragma once

#include "runtime/c10d/torch_host.h"

#include <string_view>
#include <thread>
#include <vector>

namespace c10d {
class Backend;
class ProcessGroup;
} // namespace c10d

namespace gradplan {

/// Empty for a third party's backend that gives none.
std::string nameOf(const c10d::Backend& backend);

/// Call it after `work->wait()`. While the user has a coalescing manager open, torch's first NCCL
/// backend records no end for a collective, and only the work's future makes the stream wait.
void waitEvenIfCoalesced(const c10d::Backend& backend, const Work& work);

struct TappedCollective {
  std::string_view name;
  const c10d::ProcessGroup* group = nullptr;
  c10::Device device = c10::kCPU;
  /// The backend that runs it. Null on a CPU.
  const c10d::Backend* communicator = nullptr;
  /// False for the model's and the trainer's.
  bool isOwn = false;
};

/// These are called from the thread that issues the collective, or waits for it.
struct CollectiveListener {
  void (*before)(const TappedCollective& collective);
  /// Only for one on a device. `work` is null if it ran on the current stream.
  void (*after)(const TappedCollective& collective, const Work& work);
  /// Only for one of ours.
  void (*waited)(const Work& work);
};

/// From now on, tells the listener of each collective on any process group. Call it once.
void tapCollectives(CollectiveListener listener);

/// From now on, shows `watch` the arguments of each, before it runs.
void watchCollectiveArguments(void (*watch)(const c10::IValue& argument));
/// How many this thread has issued since either call.
uint64_t collectivesOfThisThread();

/// Tells the listener that the current stream is behind one of our collectives.
void noteWaited(const Work& work);

/// While one lives, this thread's collectives are not the model's.
class OwnCollectives {
public:
  OwnCollectives();
  ~OwnCollectives();
  OwnCollectives(const OwnCollectives&) = delete;
  OwnCollectives& operator=(const OwnCollectives&) = delete;

private:
  bool outer_;
};

/// While one lives, it keeps the collectives that this thread issues, and those that any thread
/// issues on `group`. Only one may live at a time.
class StartedCollectives {
public:
  explicit StartedCollectives(const c10d::ProcessGroup& group);
  ~StartedCollectives();
  StartedCollectives(const StartedCollectives&) = delete;
  StartedCollectives& operator=(const StartedCollectives&) = delete;

  /// Waits for them, and for those that the callbacks of their futures go on to issue.
  void awaitAll();

  static void note(const TappedCollective& collective, const Work& work);

private:
  const c10d::ProcessGroup* group_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::vector<Work> works_;
};

} // namespace gradplan
