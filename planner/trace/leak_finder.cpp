#include "planner/trace/leak_finder.h"

#include "planner/trace/values.h"

#include <ATen/core/grad_mode.h>

namespace gradplan {
namespace {

/// Whether no gradient would pass the operator in any case.
bool cutsHistory(std::string_view name) {
  return name.starts_with("aten::detach") || name.starts_with("aten::new_") ||
         name.ends_with("_like");
}

} // namespace

void LeakFinder::beginOperator(const at::RecordFunction& call, std::optional<size_t> checkpoint) {
  read_.clear();
  inside_.reset();
  if ((!checkpoint && (origins_.empty() || !at::GradMode::is_enabled())) ||
      cutsHistory(call.name()))
    return;
  bool hasHistory = false;
  for (const c10::IValue& input : call.inputs()) {
    forEachTensor(input, [&](const at::Tensor& tensor) {
      hasHistory |= tensor.requires_grad();
      if (const auto found = origins_.find(tensor.unsafeGetTensorImpl());
          found != origins_.end() && !tensor.requires_grad())
        read_ |= found->second.checkpoints;
    });
  }
  if (checkpoint && (hasHistory || (*checkpoint < read_.size() && read_.test(*checkpoint))))
    inside_ = checkpoint;
}

void LeakFinder::endOperator(const at::RecordFunction& call) {
  if (!inside_ && read_.none())
    return;
  Checkpoints origin = read_;
  if (inside_) {
    read_.resize(std::max<size_t>(read_.size(), *inside_ + 1));
    read_.reset(*inside_);
    origin = Checkpoints(read_.size()).set(*inside_);
  }
  for (const c10::IValue& output : call.outputs()) {
    forEachTensor(output, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point() && !tensor.is_complex())
        return;
      if (inside_ || tensor.requires_grad())
        leaks_ |= read_;
      origins_.try_emplace(tensor.unsafeGetTensorImpl(), tensor).first->second.checkpoints = origin;
    });
  }
}

bool LeakFinder::leaks(size_t checkpoint) const {
  return checkpoint < leaks_.size() && leaks_.test(checkpoint);
}

} // namespace gradplan
