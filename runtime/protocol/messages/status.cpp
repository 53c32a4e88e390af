#include "runtime/protocol/messages/status.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>
#include <llvm/Support/xxhash.h>

#include <array>
#include <cassert>

namespace gradplan {
namespace {

// A status is a vote on the round's number, a bit for each fact of each rank, and the reports.
// A report is its numbers, then its `WrapperFact`s, then a byte for each gradient.
constexpr size_t kFirstRankBit = 128;
constexpr size_t kRankFacts = 4;
constexpr size_t kReportNumbers = 5;

size_t bitOf(RankFact fact, int rank) {
  return kFirstRankBit + (kRankFacts * rank) + static_cast<size_t>(fact);
}

} // namespace

uint64_t digest(uint64_t value) {
  return llvm::xxHash64(llvm::StringRef(reinterpret_cast<const char*>(&value), sizeof(value)));
}

ParameterIds Report::trainable() const {
  ParameterIds ids;
  for (ParameterId id = 0; id < gradients.size(); ++id) {
    if (gradients[id] & kTrainable)
      ids.push_back(id);
  }
  return ids;
}

Route chooseRoute(uint8_t facts, bool launchedInBucket) {
  if (!needsMean(facts))
    return Route::Untouched;
  if (!(facts & kDense))
    return Route::Gather;
  return launchedInBucket && !(facts & kLate) ? Route::Bucket : Route::Repair;
}

Status::Status(uint64_t round, int ranks, llvm::ArrayRef<size_t> parametersPerWrapper)
    : words{static_cast<int64_t>(round), static_cast<int64_t>(~round)}, ranks_(ranks) {
  words.resize(llvm::divideCeil(kFirstRankBit + (kRankFacts * ranks), 64));
  for (const size_t parameters : parametersPerWrapper) {
    sections_.emplace_back(words.size(), parameters);
    words.resize(words.size() + kReportNumbers + llvm::divideCeil(1 + parameters, 8));
  }
}

void Status::add(RankFact fact, int rank) {
  words[bitOf(fact, rank) / 64] |= int64_t{1} << (bitOf(fact, rank) % 64);
}

llvm::SmallVector<int> Status::ranksThat(RankFact fact) const {
  llvm::SmallVector<int> found;
  for (int rank = 0; rank < ranks_; ++rank) {
    if ((words[bitOf(fact, rank) / 64] >> (bitOf(fact, rank) % 64)) & 1)
      found.push_back(rank);
  }
  return found;
}

void Status::write(size_t wrapper, const Report& report) {
  assert(report.gradients.size() <= sections_[wrapper].second);
  const std::array<uint64_t, kReportNumbers> numbers{report.contributions, report.layouts.ones,
                                                     report.layouts.zeros, report.weights.ones,
                                                     report.weights.zeros};
  auto* facts = reinterpret_cast<uint8_t*>(llvm::copy(numbers, &words[sections_[wrapper].first]));
  facts[0] = report.wrapper;
  llvm::copy(report.gradients, facts + 1);
}

Report Status::read(size_t wrapper) const {
  const auto [start, parameters] = sections_[wrapper];
  const auto* numbers = reinterpret_cast<const uint64_t*>(&words[start]);
  const auto* facts = reinterpret_cast<const uint8_t*>(numbers + kReportNumbers);
  return {facts[0],
          numbers[0],
          {facts + 1, facts + 1 + parameters},
          Vote(numbers[1], numbers[2]),
          Vote(numbers[3], numbers[4])};
}

} // namespace gradplan
