#include "runtime/protocol/transport.h"

#include "planner/ir/error.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

/// Loses to any other word under `Combine::Max`.
constexpr int64_t kNothing = INT64_MIN;

} // namespace

Words Transport::maxOverRanks(Words numbers) const {
  return merge(std::move(numbers), Combine::Max)->receive();
}

std::vector<Words> Transport::gatherNumbers(llvm::ArrayRef<int64_t> numbers) const {
  Words all(numbers.size() * size(), kNothing);
  llvm::copy(numbers, all.data() + (numbers.size() * rank()));
  all = maxOverRanks(std::move(all));
  std::vector<Words> gathered(size());
  for (size_t i = 0; i < gathered.size(); ++i)
    gathered[i] = llvm::ArrayRef<int64_t>(all).slice(i * numbers.size(), numbers.size());
  return gathered;
}

std::string Transport::broadcastText(llvm::StringRef text, int64_t size, int root) const {
  std::vector<uint8_t> bytes(size);
  Words words = rank() == root ? toWords(llvm::arrayRefFromStringRef(text)) : toWords(bytes);
  if (rank() != root)
    std::ranges::fill(words, kNothing);
  copyFromWords(maxOverRanks(std::move(words)), bytes);
  return llvm::toStringRef(bytes).str();
}

Words toWords(llvm::ArrayRef<uint8_t> bytes) {
  Words words(llvm::divideCeil(bytes.size(), sizeof(int64_t)));
  llvm::copy(bytes, reinterpret_cast<uint8_t*>(words.data()));
  return words;
}

void copyFromWords(const Words& words, llvm::MutableArrayRef<uint8_t> bytes) {
  std::copy_n(reinterpret_cast<const uint8_t*>(words.data()), bytes.size(), bytes.begin());
}

std::string nameRanks(llvm::ArrayRef<int> ranks) {
  constexpr size_t kShown = 16;
  const llvm::ArrayRef<int> shown = ranks.take_front(kShown);
  return compose("rank{0} {1}{2}", ranks.size() == 1 ? "" : "s",
                 llvm::make_range(shown.begin(), shown.end()),
                 ranks.size() > kShown ? compose(" and {0} more", ranks.size() - kShown) : "");
}

} // namespace gradplan
