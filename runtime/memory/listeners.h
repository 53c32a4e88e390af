#pragma once

#include <llvm/ADT/SmallVector.h>

#include <memory>
#include <mutex>
#include <vector>

namespace gradplan {

/// The meters that an allocation or an operator must be told to. It keeps none alive.
template <typename Listening>
class Listeners {
public:
  void add(const std::shared_ptr<Listening>& listening) {
    const std::scoped_lock lock(mutex_);
    all_.emplace_back(listening);
  }

  /// They are called with no lock held, since they free tensors and may end one another.
  void notify() {
    llvm::SmallVector<std::shared_ptr<Listening>, 2> living;
    {
      const std::scoped_lock lock(mutex_);
      std::erase_if(all_, [&](const auto& weak) { return !living.emplace_back(weak.lock()); });
    }
    for (const std::shared_ptr<Listening>& listening : living) {
      if (listening)
        (*listening)();
    }
  }

private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Listening>> all_;
};

} // namespace gradplan
