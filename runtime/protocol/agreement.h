#pragma once

#include "runtime/protocol/transport.h"

namespace gradplan {

struct RankText {
  int rank;
  std::string text;
};

/// The text of the lowest rank with each distinct `identity`, up to `limit` of them. No text moves
/// if there are fewer than `atLeast`.
std::vector<RankText> distinctTexts(const Transport& transport, llvm::StringRef text,
                                    llvm::StringRef identity, size_t atLeast, size_t limit);

/// Throws a `Mismatch` on all ranks, quoting the first line that differs, unless all give the
/// same description.
void requireSameOnAllRanks(const Transport& transport, const std::string& description);

} // namespace gradplan
