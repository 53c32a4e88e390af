#include "runtime/protocol/messages/status.h"

#include <llvm/Support/Endian.h>
#include <llvm/Support/xxhash.h>

#include <cassert>

namespace gradplan {
namespace {

namespace endian = llvm::support::endian;

constexpr size_t kVoteBytes = 2 * sizeof(uint64_t);
/// A vote on the round's number.
constexpr size_t kHeaderBytes = kVoteBytes;
constexpr size_t kRankFacts = 4;
constexpr size_t kLayoutsAt = sizeof(Report::wrapper) + sizeof(Report::contributions);
constexpr size_t kWeightsAt = kLayoutsAt + kVoteBytes;
constexpr size_t kReportHeaderBytes = kWeightsAt + kVoteBytes;

void writeVote(uint8_t* bytes, Vote vote) {
  endian::write64le(bytes, vote.ones);
  endian::write64le(bytes + sizeof(uint64_t), vote.zeros);
}

Vote readVote(const uint8_t* bytes) {
  Vote vote;
  vote.ones = endian::read64le(bytes);
  vote.zeros = endian::read64le(bytes + sizeof(uint64_t));
  return vote;
}

size_t bitmapBytes(int ranks) {
  return (ranks + 7) / 8;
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
    : ranks_(ranks), sections_{kHeaderBytes + (kRankFacts * bitmapBytes(ranks))} {
  for (const size_t parameters : parametersPerWrapper)
    sections_.push_back(sections_.back() + kReportHeaderBytes + parameters);
  bytes_.resize(sections_.back());
  writeVote(bytes_.data(), Vote(round));
}

bool Status::roundsAgree() const {
  return readVote(bytes_.data()).isUnanimous();
}

size_t Status::byteOf(RankFact fact, int rank) const {
  return kHeaderBytes + (static_cast<size_t>(fact) * bitmapBytes(ranks_)) + (rank / 8);
}

void Status::add(RankFact fact, int rank) {
  bytes_[byteOf(fact, rank)] |= 1 << (rank % 8);
}

llvm::SmallVector<int> Status::ranksThat(RankFact fact) const {
  llvm::SmallVector<int> found;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (bytes_[byteOf(fact, rank)] & (1 << (rank % 8)))
      found.push_back(rank);
  }
  return found;
}

void Status::write(size_t wrapper, const Report& report) {
  uint8_t* section = &bytes_[sections_[wrapper]];
  assert(sections_[wrapper] + kReportHeaderBytes + report.gradients.size() <=
         sections_[wrapper + 1]);
  section[0] = report.wrapper;
  endian::write64le(section + 1, report.contributions);
  writeVote(section + kLayoutsAt, report.layouts);
  writeVote(section + kWeightsAt, report.weights);
  std::ranges::copy(report.gradients, section + kReportHeaderBytes);
}

Report Status::read(size_t wrapper) const {
  const uint8_t* section = &bytes_[sections_[wrapper]];
  return {section[0],
          endian::read64le(section + 1),
          {section + kReportHeaderBytes, bytes_.data() + sections_[wrapper + 1]},
          readVote(section + kLayoutsAt),
          readVote(section + kWeightsAt)};
}

} // namespace gradplan
