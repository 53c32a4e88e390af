#include "runtime/protocol/memory/budget_watch.h"

namespace gradplan {
namespace {

/// Until an optimizer has stepped, room is kept for three float32 values and a temporary.
constexpr int64_t kMostStatePerElement = 12;
/// A C++ trainer need not report its steps. After this many rounds it is taken to have made one.
constexpr int64_t kRoundsBeforeUpdate = 64;
constexpr int64_t kNotableGrowth = 64;

} // namespace

void BudgetWatch::notePeak(int64_t peak) {
  if (peak <= budget_ || peak <= unmetPeak_ + (unmetPeak_ / kNotableGrowth))
    return;
  unmetPeak_ = peak;
  isDue_ = true;
}

bool BudgetWatch::wantsReview(int64_t bucketBytes) {
  const std::optional<MemoryReading> reading = read();
  if (!reading) {
    budget_ = kMaxBytes;
    return false;
  }
  budget_ = reading->budget;
  level_ = reading->level - bucketBytes;
  stepGrowth_ = std::max(stepGrowth_, reading->unavoidable - reading->level);
  notePeak(reading->unavoidable);
  if (++rounds_ == kRoundsBeforeUpdate && !std::exchange(hasUpdated_, true))
    isDue_ |= awaitsUpdate_;
  return isDue_ || reviews_ == 0;
}

int64_t BudgetWatch::review(const Transport& transport, llvm::ArrayRef<Parameter> trained) {
  int64_t bytes = 0;
  int64_t mostState = 0;
  for (const Parameter& parameter : trained) {
    bytes += parameter.bytes();
    mostState += kMostStatePerElement * parameter.elements();
  }
  const int64_t growth =
      std::max({stepGrowth_, updateGrowth_, kBuffersInFlight * smallBufferBytes(bytes)});
  const Words most =
      transport.maxOverRanks({level_ + growth - budget_, level_ - budget_, hasUpdated_ ? 1 : 0});
  const Headroom headroom{.inStep = -most[0], .atUpdate = -most[1]};
  const int64_t atWorst = headroom.after(mostState, bytes);
  const int64_t room = most[2] == 1 ? headroom.inStep : atWorst;
  // Split tables take twice their size.
  const bool isAmple = room >= 2 * bytes;

  reviews_ += 1;
  isDue_ = false;
  awaitsUpdate_ = most[2] == 0 && !isAmple;
  unmetPeak_ = headroom.inStep < 0 ? unmetPeak_ : 0;
  scarce_ = atWorst < 0 ? std::optional(headroom) : std::nullopt;
  return isAmple ? kMaxBytes : room;
}

void BudgetWatch::noteUpdate() {
  const std::optional<MemoryReading> reading = read();
  if (!reading)
    return;
  updateGrowth_ = reading->peak - reading->level;
  notePeak(reading->peak);
  hasUpdated_ = true;
  isDue_ |= awaitsUpdate_;
}

} // namespace gradplan
