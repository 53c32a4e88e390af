#include "runtime/protocol/agreement.h"

#include "planner/ir/error.h"
#include "runtime/protocol/errors.h"

#include <llvm/Support/xxhash.h>

#include <set>

namespace gradplan {

std::vector<RankText> distinctTexts(const Transport& transport, llvm::StringRef text,
                                    llvm::StringRef identity, size_t atLeast, size_t limit) {
  const auto ranks = transport.gatherNumbers(
      {static_cast<int64_t>(llvm::xxHash64(identity)), static_cast<int64_t>(text.size())});

  std::set<int64_t> seen;
  std::vector<RankText> texts;
  for (int rank = 0; rank < transport.size() && texts.size() < limit; ++rank) {
    if (seen.insert(ranks[rank][0]).second)
      texts.push_back({rank, {}});
  }
  if (texts.size() < atLeast)
    return {};
  for (auto& [rank, received] : texts) {
    // The sender's words win each maximum.
    Words words((ranks[rank][1] / 8) + 1, INT64_MIN);
    if (rank == transport.rank())
      llvm::copy(text, reinterpret_cast<char*>(words.data()));
    words = transport.maxOverRanks(std::move(words));
    received.assign(reinterpret_cast<const char*>(words.data()), ranks[rank][1]);
  }
  return texts;
}

void requireSameOnAllRanks(const Transport& transport, const std::string& description) {
  const auto texts = distinctTexts(transport, description, description, 2, 2);
  if (texts.empty())
    return;
  auto first = llvm::StringRef(texts[0].text).split('\n');
  auto second = llvm::StringRef(texts[1].text).split('\n');
  while (first.first == second.first && !(first.second.empty() && second.second.empty())) {
    first = first.second.split('\n');
    second = second.second.split('\n');
  }
  const auto orNothing = [](llvm::StringRef line) {
    return line.empty() ? "nothing" : line.trim();
  };
  throw Mismatch(compose("the ranks differ: rank {0} has {1}, but rank {2} has {3}", texts[0].rank,
                         orNothing(first.first), texts[1].rank, orNothing(second.first)));
}

} // namespace gradplan
