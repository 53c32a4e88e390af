#pragma once

#include "planner/trace/values.h"

#include <llvm/ADT/DenseMap.h>

namespace gradplan {

using NamedWeights = std::vector<std::pair<std::string, at::Tensor>>;

/// Tells a model's parameters and buffers from activations. It keeps none alive, and never changes.
class WeightIndex {
public:
  struct Entry {
    WeakStorage storage;
    std::string name;
    bool isBuffer = false;
  };

  WeightIndex with(const NamedWeights& weights, bool areBuffers) const {
    WeightIndex more = *this;
    for (const auto& [name, tensor] : weights) {
      if (tensor.has_storage())
        more.entries_.try_emplace(storageOf(tensor),
                                  Entry{tensor.storage().getWeakStorageImpl(), name, areBuffers});
    }
    return more;
  }

  const Entry* find(const c10::Storage& storage) const {
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found == entries_.end() ? nullptr : &found->second;
  }

  /// Whether a parameter has been replaced, moved or converted since.
  bool isStale() const {
    return llvm::any_of(entries_, [](const auto& entry) {
      return !entry.second.isBuffer && entry.second.storage.expired();
    });
  }

private:
  llvm::DenseMap<const c10::StorageImpl*, Entry> entries_;
};

} // namespace gradplan
