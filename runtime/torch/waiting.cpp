#include "runtime/torch/waiting.h"

#include "gradplan/data_parallel.h"

#include <atomic>

namespace gradplan {
namespace {

std::atomic<void (*)()> interruptCheck = nullptr;

} // namespace

const char* messageOf(const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  return torchError ? torchError->what_without_backtrace() : error.what();
}

void setInterruptCheck(void (*check)()) {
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
    throw LostContact(error);
  }
}

} // namespace gradplan
