#include "runtime/protocol/messages/wrapper_order.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

WrapperOrder::WrapperOrder(llvm::ArrayRef<Entry> wrappers) {
  for (const Entry& entry : wrappers) {
    const auto earlier = llvm::count_if(wrappers, [&](const Entry& other) {
      return other.syncs && other.lastForward < entry.lastForward;
    });
    const auto recency = static_cast<uint8_t>(std::min<int64_t>(earlier + 1, UINT8_MAX));
    bytes_.push_back(entry.dropped ? 0 : 1);
    bytes_.push_back(entry.dropped ? 1 : 0);
    bytes_.push_back(entry.syncs ? recency : 0);
  }
}

llvm::SmallVector<size_t> WrapperOrder::launchOrder() const {
  llvm::SmallVector<size_t> order;
  for (size_t wrapper = bytes_.size() / kColumns; wrapper-- > 0;) {
    if (at(wrapper, kRecency) != 0 && at(wrapper, kGone) == 0)
      order.push_back(wrapper);
  }
  llvm::stable_sort(order, [&](size_t a, size_t b) { return at(a, kRecency) > at(b, kRecency); });
  return order;
}

} // namespace gradplan
