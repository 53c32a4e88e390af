#include "runtime/buffers/rows.h"

namespace gradplan {
namespace {

/// One byte for each row. Marking one that has not changed costs only time.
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

void SplitTable::reserve(at::IntArrayRef sizes, const at::TensorOptions& options) {
  if (!sum_.defined() || sum_.sizes() != sizes || sum_.dtype() != options.dtype() ||
      sum_.device() != options.device()) {
    const c10::InferenceMode writable(false);
    sum_ = at::empty(sizes, options);
    order_ = {};
  }
  order_.use(sum_);
}

void SplitTable::add(const at::Tensor& part) {
  const at::NoGradGuard noGrad;
  if (holds_ == Holds::Parts) {
    order_.use(sum_);
    sum_.add_(part);
    return;
  }
  reserve(part.sizes(), part.options());
  sum_.copy_(part);
  holds_ = Holds::Parts;
}

at::Tensor SplitTable::sent() {
  if (holds_ != Holds::Snapshot)
    return {};
  order_.use(sum_);
  return sum_;
}

// A part that comes after the snapshot shows as changed rows.
void SplitTable::addDensePart(const at::Tensor& part) {
  const bool isOpen = holds_ == Holds::Nothing || holds_ == Holds::Parts;
  if (isOpen && part.defined() && part.layout() == at::kStrided)
    add(part);
}

void SplitTable::forgetParts() {
  if (holds_ == Holds::Parts)
    clear();
}

at::Tensor SplitTable::snapshot(const at::Tensor& gradient) {
  if (gradient.defined())
    add(gradient);
  holds_ = holds_ == Holds::Parts ? Holds::Snapshot : Holds::SnapshotOfZeros;
  return sent();
}

int64_t SplitTable::sendChangedRows(const Channel& channel, const at::Tensor& gradient,
                                    const at::Tensor& mean, std::optional<int64_t> capBytes) {
  const at::Tensor changed = changedRows(mean, gradient, sent());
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
