#pragma once

#include <csignal>
#include <pthread.h>

namespace gradplan {

/// Gloo writes to its sockets with `writev`, so a peer that has just closed one would end a C++
/// trainer with SIGPIPE. Under this guard the write fails instead, on this thread and for good on
/// the threads that it starts.
class SigpipeGuard {
public:
  SigpipeGuard() {
    sigemptyset(&signal_);
    sigaddset(&signal_, SIGPIPE);
    sigset_t before;
    pthread_sigmask(SIG_BLOCK, &signal_, &before);
    wasBlocked_ = sigismember(&before, SIGPIPE) == 1;
  }

  ~SigpipeGuard() {
    if (wasBlocked_)
      return;
    const timespec atOnce{};
    sigtimedwait(&signal_, nullptr, &atOnce); // Discards one that is pending.
    pthread_sigmask(SIG_UNBLOCK, &signal_, nullptr);
  }

  SigpipeGuard(const SigpipeGuard&) = delete;
  SigpipeGuard& operator=(const SigpipeGuard&) = delete;

private:
  sigset_t signal_{};
  bool wasBlocked_ = false;
};

} // namespace gradplan
