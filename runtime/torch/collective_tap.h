#pragma once

#include "runtime/torch/waiting.h"

#include <string_view>

namespace c10d {
class Backend;
} // namespace c10d

namespace gradplan {

/// Empty for a third party's backend that gives none.
std::string nameOf(const c10d::Backend& backend);

struct TappedCollective {
  std::string_view name;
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

} // namespace gradplan
