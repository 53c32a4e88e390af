#pragma once

#include <ATen/record_function.h>

#include <mutex>
#include <pthread.h>

namespace gradplan {

/// Makes a tracer the only one of its kind, until it stops. RecordFunction takes plain function
/// pointers and calls them on all threads, so they find the tracer in `current`, under `mutex`.
template <typename Tracer>
class ActiveTracer {
public:
  static inline std::mutex mutex;
  static inline Tracer* current = nullptr;

  ActiveTracer(Tracer& tracer, const char* traced) : tracer_(&tracer) {
    [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] {
      std::construct_at(&mutex);
      current = nullptr;
    });
    const std::scoped_lock lock(mutex);
    TORCH_CHECK(!current, "gradplan: another ", traced, " is being traced");
    current = tracer_;
  }
  ~ActiveTracer() { stop(); }
  ActiveTracer(const ActiveTracer&) = delete;
  ActiveTracer& operator=(const ActiveTracer&) = delete;

  void listen(const at::RecordFunctionCallback& callback) { handle_ = addGlobalCallback(callback); }

  /// Returns whether the tracer was active.
  bool stop() {
    const std::scoped_lock lock(mutex);
    if (current != tracer_)
      return false;
    current = nullptr;
    at::removeCallback(handle_);
    return true;
  }

private:
  Tracer* tracer_;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
};

} // namespace gradplan
