#include "runtime/protocol/transport.h"

#include "planner/ir/error.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

std::vector<Words> Transport::gatherNumbers(llvm::ArrayRef<int64_t> numbers) const {
  Words all(numbers.size() * size(), INT64_MIN);
  llvm::copy(numbers, all.data() + (numbers.size() * rank()));
  all = maxOverRanks(std::move(all));
  std::vector<Words> gathered(size());
  for (size_t i = 0; i < gathered.size(); ++i)
    gathered[i] = llvm::ArrayRef<int64_t>(all).slice(i * numbers.size(), numbers.size());
  return gathered;
}

std::string nameRanks(llvm::ArrayRef<int> ranks) {
  constexpr size_t kShown = 16;
  const llvm::ArrayRef<int> shown = ranks.take_front(kShown);
  return compose("rank{0} {1}{2}", ranks.size() == 1 ? "" : "s",
                 llvm::make_range(shown.begin(), shown.end()),
                 ranks.size() > kShown ? compose(" and {0} more", ranks.size() - kShown) : "");
}

} // namespace gradplan
