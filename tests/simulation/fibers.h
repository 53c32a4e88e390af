#pragma once

#include "tests/unit/random_job.h"

#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>

namespace gradplan::simulation {

/// Runs the ranks on one thread, in an order that the dice decide. The protocol waits by blocking,
/// so each rank needs a stack of its own.
class Fibers {
public:
  explicit Fibers(Dice& dice) : dice_(dice) {}

  /// Returns false if those that have not ended all wait. `body` must not throw.
  bool run(int count, std::function<void(int rank)> body);

  /// Call these from a rank, and not inside a `catch`, whose state belongs to the thread.
  void waitUntil(llvm::function_ref<bool()> isReady);
  void mayYield();

private:
  struct Fiber {
    ucontext_t context{};
    llvm::ArrayRef<char> stack;
    llvm::function_ref<bool()> isReady;
    bool hasEnded = false;
  };

  static void enter();
  void suspend(llvm::function_ref<bool()> isReady);

  Dice& dice_;
  std::function<void(int)> body_;
  std::deque<Fiber> fibers_;
  Fiber scheduler_;
  int current_ = 0;
};

} // namespace gradplan::simulation
