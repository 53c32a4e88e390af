#include "tests/simulation/fibers.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace gradplan::simulation {
namespace {

constexpr size_t kStackBytes = 512 << 10;

Fibers* running = nullptr;

llvm::MutableArrayRef<char> stackOf(size_t rank) {
  static std::deque<std::vector<char>> stacks;
  while (stacks.size() <= rank)
    stacks.emplace_back(kStackBytes);
  return stacks[rank];
}

// ASan must be told which stack is in use.

void leaveFor([[maybe_unused]] llvm::ArrayRef<char> stack, [[maybe_unused]] void** saved) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(saved, stack.data(), stack.size());
#endif
}

void arrive([[maybe_unused]] void* saved, [[maybe_unused]] llvm::ArrayRef<char>* left = nullptr) {
#ifdef __SANITIZE_ADDRESS__
  const void* bottom = nullptr;
  size_t size = 0;
  __sanitizer_finish_switch_fiber(saved, &bottom, &size);
  if (left)
    *left = {static_cast<const char*>(bottom), size};
#endif
}

void switchFibers(auto& from, auto& to) {
  void* saved = nullptr;
  leaveFor(to.stack, &saved);
  swapcontext(&from.context, &to.context);
  arrive(saved);
}

} // namespace

bool Fibers::run(int count, std::function<void(int)> body) {
  body_ = std::move(body);
  running = this;
  for (int rank = 0; rank < count; ++rank) {
    Fiber& fiber = fibers_.emplace_back(Fiber{.stack = stackOf(rank)});
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = stackOf(rank).data(), .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler_.context;
    makecontext(&fiber.context, enter, 0);
  }
  const auto canRun = [](const Fiber& fiber) {
    return !fiber.hasEnded && (!fiber.isReady || fiber.isReady());
  };
  while (llvm::any_of(fibers_, canRun)) {
    current_ = static_cast<int>(dice_.below(count));
    while (!canRun(fibers_[current_]))
      current_ = (current_ + 1) % count;
    switchFibers(scheduler_, fibers_[current_]);
  }
  running = nullptr;
  return llvm::all_of(fibers_, std::mem_fn(&Fiber::hasEnded));
}

void Fibers::enter() {
  Fibers& self = *running;
  arrive(nullptr, &self.scheduler_.stack);
  self.body_(self.current_);
  self.fibers_[self.current_].hasEnded = true;
  leaveFor(self.scheduler_.stack, nullptr);
}

void Fibers::suspend(llvm::function_ref<bool()> isReady) {
  fibers_[current_].isReady = isReady;
  switchFibers(fibers_[current_], scheduler_);
}

void Fibers::waitUntil(llvm::function_ref<bool()> isReady) {
  if (!isReady())
    suspend(isReady);
}

void Fibers::mayYield() {
  if (dice_.oneIn(16))
    suspend(nullptr);
}

} // namespace gradplan::simulation
