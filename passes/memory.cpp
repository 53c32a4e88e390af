// Adds up the profile's allocations at each kernel, and keeps the highest sum in each slice of the
// step's time. So the peak is exact, and the rest is an outline. A slice also ends where backward
// reaches a segment, since that is how long the segment would keep its activations.

#include "passes/passes.h"

namespace gradplan {
namespace {

constexpr int64_t kSlices = 48;

/// How each part grows at each kernel, and then after backward.
std::vector<MemorySample> growthByKernel(const Profile& profile) {
  const size_t end = profile.kernels.size();
  std::vector<size_t> nextInBackward(end + 1, end);
  for (size_t i = end; i-- > 0;)
    nextInBackward[i] =
        profile.kernels[i].site.stage == Stage::Backward ? i : nextInBackward[i + 1];

  std::vector<MemorySample> growth(end + 2);
  const auto hold = [&](int64_t MemorySample::* part, int64_t bytes, size_t from, size_t to) {
    growth[from].*part += bytes;
    growth[to].*part -= bytes;
  };
  for (const auto& [bytes, madeAt, freedAt, gradientAt] : profile.allocations) {
    const size_t until = freedAt.value_or(end + 1);
    if (gradientAt && profile.job.training.microBatches > 1) {
      // An earlier micro-batch has left a gradient, to which this one is added.
      hold(&MemorySample::gradients, bytes, 0, until);
      hold(&MemorySample::temporaries, bytes, madeAt, *gradientAt);
    } else if (gradientAt) {
      hold(&MemorySample::gradients, bytes, madeAt, until);
    } else {
      // An activation is made before a stretch of backward, and kept for it.
      const bool isKept = nextInBackward[madeAt] != madeAt && nextInBackward[madeAt] < until;
      hold(isKept ? &MemorySample::activations : &MemorySample::temporaries, bytes, madeAt, until);
    }
  }
  return growth;
}

} // namespace

void findMemoryUse(const Graph& graph, Findings& findings) {
  if (!graph.profile)
    return;
  const Profile& profile = *graph.profile;
  const std::vector<Microseconds> times = profile.startTimes();
  MemoryUse use{.job = profile.job, .backwardAt = times[profile.backwardAt]};
  walk(graph.backward, [&](const Op& op, Place) {
    if (const Node* node = op.as<Node>())
      use.hasChunkedLoss |= llvm::StringRef(node->name).contains("gradplan::ChunkedCrossEntropy");
  });
  const auto sliceOf = [&](const MemorySample& sample) {
    const auto segmentsReached = llvm::partition_point(
        findings.segments, [&](const Segment& s) { return use.backwardAt + s.at <= sample.at; });
    return std::tuple(sample.at * kSlices / std::max<Microseconds>(times.back(), 1),
                      sample.site.stage == Stage::Forward, sample.site.stage == Stage::Update,
                      segmentsReached);
  };
  const std::vector<MemorySample> growth = growthByKernel(profile);
  MemorySample sample;
  for (size_t i = 0; i < times.size(); ++i) {
    sample.site = i + 1 < times.size() ? profile.kernels[i].site : Site{Stage::Update, "optimizer"};
    sample.at = times[i];
    sample.gradients += growth[i].gradients;
    sample.activations += growth[i].activations;
    sample.temporaries += growth[i].temporaries;
    if (use.samples.empty() || sliceOf(use.samples.back()) != sliceOf(sample))
      use.samples.push_back(sample);
    else if (sample.total() >= use.samples.back().total())
      use.samples.back() = sample;
  }
  findings.memory = std::move(use);
}

} // namespace gradplan
