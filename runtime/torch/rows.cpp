#include "runtime/torch/rows.h"

namespace gradplan {
namespace {

/// One byte for each row. A NaN differs from itself, so its row is sent.
at::Tensor changedRows(const at::Tensor& table, const at::Tensor& now, const at::Tensor& sent) {
  if (!now.defined() && !sent.defined())
    return at::zeros({table.size(0)}, table.options().dtype(at::kByte));
  const at::Tensor& only = now.defined() ? now : sent;
  const at::Tensor differs = now.defined() && sent.defined() ? now.ne(sent) : only.ne(0);
  return differs.view(at::kByte).amax(1);
}

} // namespace

void SplitTable::addDensePart(const at::Tensor& part) {
  const at::NoGradGuard noGrad;
  if (part.defined() && part.layout() == at::kStrided)
    parts_ = parts_.defined() ? parts_ + part : part.clone();
}

const at::Tensor& SplitTable::snapshot(const at::Tensor& gradient) {
  if (gradient.defined())
    sent_ = parts_.defined() ? gradient + parts_ : gradient.clone();
  else
    sent_ = parts_;
  return sent_;
}

int64_t SplitTable::sendChangedRows(const Channel& channel, const at::Tensor& gradient,
                                    const at::Tensor& mean, std::optional<int64_t> capBytes) const {
  const at::Tensor changed = changedRows(mean, gradient, sent_);
  channel.reduceNow(changed, c10d::ReduceOp::MAX, capBytes);
  const at::Tensor rows = changed.nonzero().squeeze(1);
  if (rows.numel() == 0)
    return changed.numel();

  const at::Tensor values = at::zeros({rows.numel(), mean.size(1)}, mean.options());
  if (gradient.defined())
    values.add_(gradient.index_select(0, rows), 1.0 / channel.size());
  channel.reduceNow(values, c10d::ReduceOp::SUM, capBytes);
  mean.index_copy_(0, rows, values);
  return changed.numel() + static_cast<int64_t>(values.nbytes());
}

} // namespace gradplan
