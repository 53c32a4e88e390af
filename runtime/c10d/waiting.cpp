#include "runtime/c10d/waiting.h"

#include <atomic>

namespace gradplan {
namespace {

std::atomic<void (*)()> interruptCheck = nullptr;

} // namespace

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
