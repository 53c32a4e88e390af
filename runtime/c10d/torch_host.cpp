#include "runtime/c10d/torch_host.h"

#include <ATen/Context.h>

#include <atomic>

namespace gradplan {
namespace {

std::atomic<void (*)()> interruptCheck = nullptr;

struct TorchHost final : Host {
  void warn(const std::string& message) const override { TORCH_WARN(message); }
  bool isDeterministic() const override { return at::globalContext().deterministicAlgorithms(); }
  std::string describe(const std::exception& error) const override { return messageOf(error); }
  bool isOutOfMemory(const std::exception& error) const override {
    return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  }
};

} // namespace

const Host& torchHost() {
  // Never destroyed: the engine's threads outlive static destructors.
  static const auto* const host = new TorchHost;
  return *host;
}

const char* messageOf(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  return torchError ? torchError->what_without_backtrace() : error.what();
}

void useInterruptCheck(void (*check)()) {
  interruptCheck = check;
}

void checkForInterrupt() {
  try {
    if (void (*check)() = interruptCheck)
      check();
  } catch (...) {
    throw Interruption();
  }
}

void await(const Work& work) {
  try {
    work->wait();
  } catch (const std::exception& error) {
    throw LostContact(messageOf(error));
  }
}

} // namespace gradplan
