// Only what is still travelling when backward ends costs time. So buckets are cut from the end:
// the last is small, and each earlier one may be twice as large, up to a share of the model.

#include "passes/passes.h"

#include <llvm/ADT/STLExtras.h>

#include <map>

namespace gradplan {
namespace {

constexpr int64_t kKiB = 1024;
/// Below this, a collective's fixed cost outweighs what it could hide.
constexpr int64_t kSmallestTail = 256 * kKiB;
constexpr int64_t kSmallestFull = 1024 * kKiB;
/// Above this, a link gains no more throughput.
constexpr int64_t kLargestFull = 25 * kKiB * kKiB;
constexpr int64_t kFullBucketsPerModel = 16;
constexpr int64_t kTailsPerFullBucket = 4;

/// A bucket that is still taking earlier gradients.
struct OpenBucket {
  size_t index;
  int64_t bytes;
  int64_t limit;
};

int64_t fullBucketBytes(const PlanOptions& options, const Schedule& schedule) {
  int64_t total = 0;
  for (const Completion& completion : schedule.completions)
    total += completion.sparse ? 0 : schedule.parameters[completion.parameter].bytes();
  const int64_t share = std::clamp(total / kFullBucketsPerModel, kSmallestFull, kLargestFull);
  return std::min(share, options.bucketCapBytes.value_or(share));
}

} // namespace

void formBuckets(const PlanOptions& options, Schedule& schedule) {
  const int64_t full = fullBucketBytes(options, schedule);
  int64_t nextLimit = std::min(full, std::max(full / kTailsPerFullBucket, kSmallestTail));

  // A bucket is created at its last gradient, so this list is the launch order reversed.
  std::vector<Bucket> buckets;
  std::map<std::pair<uint32_t, DType>, OpenBucket> open;
  for (const Completion& completion : llvm::reverse(schedule.completions)) {
    if (completion.sparse)
      continue;
    const Parameter& parameter = schedule.parameters[completion.parameter];
    if (const auto lane = open.find(parameter.lane()); lane != open.end()) {
      auto& [index, bytes, limit] = lane->second;
      if (bytes + parameter.bytes() <= limit) {
        bytes += parameter.bytes();
        buckets[index].parameters.push_back(completion.parameter);
        continue;
      }
      buckets[index].reason = limit < full ? BucketReason::Tail : BucketReason::Full;
      open.erase(lane);
    }

    Bucket bucket{.after = completion.after, .parameters = {completion.parameter}};
    if (parameter.bytes() > nextLimit) {
      bucket.reason = BucketReason::Large;
      bucket.pieces = options.bucketCapBytes ? piecesWithin(parameter, *options.bucketCapBytes) : 1;
    } else {
      open[parameter.lane()] = {buckets.size(), parameter.bytes(), nextLimit};
    }
    buckets.push_back(std::move(bucket));
    nextLimit = std::min(full, 2 * nextLimit);
  }

  std::ranges::reverse(buckets);
  for (Bucket& bucket : buckets)
    std::ranges::reverse(bucket.parameters);
  schedule.buckets = std::move(buckets);
}

} // namespace gradplan
