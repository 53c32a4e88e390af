#include "runtime/torch/waiting.h"

#include "gradplan/data_parallel.h"

#include <atomic>

namespace gradplan {
namespace {

constexpr std::chrono::milliseconds kSlice(250);

std::atomic<void (*)()> interruptCheck = nullptr;

} // namespace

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
  } catch (const c10::Error& error) {
    throw LostContact(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw LostContact(error.what());
  }
}

// Gloo's work goes on after a wait for it has timed out. NCCL's would be aborted.
void awaitOnHost(const Work& work) {
  while (!work->isCompleted()) {
    try {
      work->wait(kSlice);
    } catch (const std::exception&) {
      checkForInterrupt();
    }
  }
  await(work);
}

} // namespace gradplan
