#pragma once

#include <c10/core/Device.h>

namespace gradplan {

/// Whether backward runs on every core that this rank has, so that communication must share one.
bool hasNoCoreToSpare(c10::Device device);

/// Threads that start while this lives preempt nobody when they wake.
///
/// On a shared core, Gloo's reading thread would preempt its sender, and then spin on the sender's
/// lock for a whole time slice.
class BatchPolicy {
public:
  BatchPolicy();
  ~BatchPolicy();
  BatchPolicy(const BatchPolicy&) = delete;
  BatchPolicy& operator=(const BatchPolicy&) = delete;

private:
  bool isSwitched_;
};

} // namespace gradplan
