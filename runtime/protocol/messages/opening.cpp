#include "runtime/protocol/messages/opening.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

Opening::Opening(llvm::ArrayRef<Wrapper> wrappers, llvm::ArrayRef<Presence> presences)
    : listed_(wrappers.size() > 1 ? wrappers.size() : 0) {
  for (const Wrapper& own : wrappers.take_front(listed_)) {
    const int64_t earlier = llvm::count_if(wrappers, [&](const Wrapper& other) {
      return other.syncs && other.lastForward < own.lastForward;
    });
    words.insert(words.end(),
                 {own.dropped ? 0 : 1, own.dropped ? 1 : 0, own.syncs ? earlier + 1 : 0});
  }
  for (const Presence presence : presences)
    words.push_back(static_cast<int64_t>(presence));
}

llvm::SmallVector<size_t> Opening::launchOrder() const {
  if (listed_ == 0)
    return {0};
  llvm::SmallVector<size_t> order;
  for (size_t wrapper = listed_; wrapper-- > 0;) {
    if (at(wrapper, kRecency) != 0 && at(wrapper, kGone) == 0)
      order.push_back(wrapper);
  }
  llvm::stable_sort(order, [&](size_t a, size_t b) { return at(a, kRecency) > at(b, kRecency); });
  return order;
}

std::vector<Presence> Opening::presences() const {
  std::vector<Presence> all;
  for (const int64_t word : llvm::drop_begin(words, listed_ * kColumns))
    all.push_back(static_cast<Presence>(word));
  return all;
}

} // namespace gradplan
