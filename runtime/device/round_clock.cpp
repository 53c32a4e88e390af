#include "runtime/device/round_clock.h"

namespace gradplan {
namespace {

constexpr size_t kRoundsKept = 100;

Microseconds medianOf(std::vector<Microseconds> times) {
  llvm::sort(times);
  return times[(times.size() - 1) / 2];
}

} // namespace

void RoundClock::endRound(c10::Device device, int64_t number) {
  if (!backwardEnd_ || number == (rounds_.empty() ? 0 : rounds_.back().number))
    return;
  rounds_.push_back({number, *backwardEnd_, Timestamp(device)});
  if (rounds_.size() > kRoundsKept)
    rounds_.pop_front();
}

std::optional<RoundTimes> RoundClock::medians() const {
  std::vector<Microseconds> steps;
  std::vector<Microseconds> exposed;
  for (size_t i = 1; i < rounds_.size() && rounds_[i].end.isReached(); ++i) {
    steps.push_back(rounds_[i].end.since(rounds_[i - 1].end));
    exposed.push_back(rounds_[i].end.since(rounds_[i].backwardEnd));
  }
  if (steps.empty())
    return std::nullopt;
  return RoundTimes{medianOf(steps), medianOf(exposed), steps.size()};
}

} // namespace gradplan
