#include "runtime/torch/rows.h"

namespace gradplan {
namespace {

/// One byte for each row. A NaN differs from itself, so its row is sent.
at::Tensor changedRows(const at::Tensor& table, const at::Tensor& now, const at::Tensor& sent) {
  if (now.defined() && sent.defined())
    return now.ne(sent).contiguous().view(at::kByte).amax(1);
  // By bits, or a negative zero would stay on one rank alone.
  if (const at::Tensor& only = now.defined() ? now : sent; only.defined())
    return only.resolve_conj()
        .resolve_neg()
        .contiguous()
        .flatten()
        .view(at::kByte)
        .view({table.size(0), -1})
        .amax(1);
  return at::zeros({table.size(0)}, table.options().dtype(at::kByte));
}

} // namespace

void SplitTable::addDensePart(const at::Tensor& part) {
  const at::NoGradGuard noGrad;
  if (part.defined() && part.layout() == at::kStrided)
    parts_ = parts_.defined() ? parts_ + part : part.clone();
}

const at::Tensor& SplitTable::snapshot(const at::Tensor& gradient) {
  sent_ = std::exchange(parts_, {});
  if (gradient.defined())
    sent_ = sent_.defined() ? sent_ + gradient : gradient.clone();
  return sent_;
}

int64_t SplitTable::sendChangedRows(const Channel& channel, const at::Tensor& gradient,
                                    const at::Tensor& mean, std::optional<int64_t> capBytes) const {
  const at::Tensor changed = changedRows(mean, gradient, sent_);
  channel.reduceNow(changed, c10d::ReduceOp::MAX, capBytes);
  const at::Tensor rows = changed.nonzero().squeeze(1);
  if (rows.numel() == 0)
    return 0;

  const at::Tensor values = at::zeros({rows.numel(), mean.size(1)}, mean.options());
  if (gradient.defined())
    values.add_(gradient.index_select(0, rows), channel.share());
  channel.reduceNow(values, c10d::ReduceOp::SUM, capBytes);
  mean.index_copy_(0, rows, values);
  return rows.numel();
}

} // namespace gradplan
