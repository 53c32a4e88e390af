#include "runtime/memory/record/rerun.h"

#include <ATen/SavedTensorHooks.h>
#include <llvm/Support/SaveAndRestore.h>

namespace gradplan {
namespace {

size_t pythonHooks() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

struct Collection {
  std::vector<at::Tensor> tensors;
  /// Hooks that the function itself sets come first, as they did in the forward.
  size_t outerHooks = pythonHooks();
};
thread_local Collection* collection = nullptr;

} // namespace

Rerun::Rerun(std::function<void()> function, at::TensorList inputs, c10::Device device)
    : function_(std::move(function)), state_(inputs, device) {
  for (const at::Tensor& input : inputs) {
    if (!input.is_inference())
      versions_.emplace_back(input.unsafeGetTensorImpl()->version_counter(), input._version());
  }
}

std::vector<at::Tensor> Rerun::run() const {
  for (const auto& [counter, version] : versions_) {
    TORCH_CHECK(counter.current_version() == version,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: it is an input of a checkpoint that must run again");
  }
  Collection collected;
  const llvm::SaveAndRestore collecting(collection, &collected);
  state_.run(function_);
  return std::move(collected.tensors);
}

bool Rerun::isRunning() {
  return collection != nullptr;
}

std::unique_ptr<SavedTensor> Rerun::hooks() {
  if (!collection || collection->outerHooks != pythonHooks())
    return nullptr;
  return std::make_unique<SavedTensor>([](const at::Tensor& tensor) {
    collection->tensors.push_back(withoutHistory(tensor));
    return SavedTensor::Reference();
  });
}

} // namespace gradplan
