#include "runtime/api/torch_host.h"

#include "runtime/c10d/waiting.h"

#include <ATen/Context.h>

namespace gradplan {
namespace {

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

} // namespace gradplan
