#pragma once

#include <llvm/ADT/SmallVector.h>

#include <memory>
#include <mutex>
#include <vector>

namespace gradplan {

/// The meters that an allocation must be told to. It keeps none alive.
template <typename Listening>
class Listeners {
public:
  void add(const std::shared_ptr<Listening>& listening) {
    const std::scoped_lock lock(mutex_);
    all_.emplace_back(listening);
  }

  /// A copy, to be called with no lock held, since they free tensors and may end one another.
  llvm::SmallVector<std::shared_ptr<Listening>, 2> living() {
    llvm::SmallVector<std::shared_ptr<Listening>, 2> found;
    const std::scoped_lock lock(mutex_);
    std::erase_if(all_, [&](const auto& weak) {
      std::shared_ptr<Listening> listening = weak.lock();
      return !listening || !found.emplace_back(std::move(listening));
    });
    return found;
  }

private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Listening>> all_;
};

} // namespace gradplan
