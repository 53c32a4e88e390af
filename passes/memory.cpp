// Adds up the profile's allocations at each kernel, and keeps the highest sum in each slice of the
// step's time. So the peak is exact, and the rest is an outline. A slice also ends where backward
// reaches a segment, since that is how long the segment would keep its activations.

#include "passes/passes.h"

namespace gradplan {
namespace {

constexpr int64_t kSlices = 48;

class Sweep {
public:
  explicit Sweep(const Profile& profile)
      : kernels_(profile.kernels), end_(kernels_.size()), changes_(end_ + 2),
        nextInBackward_(end_ + 1, end_) {
    for (size_t i = end_; i-- > 0;)
      nextInBackward_[i] = kernels_[i].site.stage == Stage::Backward ? i : nextInBackward_[i + 1];
    for (const Allocation& allocation : profile.allocations)
      add(allocation, /*accumulates=*/profile.job.training.microBatches > 1);
  }

  /// One for each kernel, and one for what outlives backward.
  std::vector<MemorySample> samples(llvm::ArrayRef<Microseconds> startTimes) const {
    std::vector<MemorySample> all;
    MemorySample sum;
    for (size_t i = 0; i <= end_; ++i) {
      sum = {.site = i < end_ ? kernels_[i].site : Site{Stage::Update, "optimizer"},
             .at = startTimes[i],
             .gradients = sum.gradients + changes_[i].gradients,
             .activations = sum.activations + changes_[i].activations,
             .temporaries = sum.temporaries + changes_[i].temporaries};
      all.push_back(sum);
    }
    return all;
  }

private:
  void hold(int64_t MemorySample::* part, int64_t bytes, size_t from, size_t to) {
    changes_[from].*part += bytes;
    changes_[to].*part -= bytes;
  }

  void add(const Allocation& allocation, bool accumulates) {
    const auto [bytes, madeAt, freedAt, gradientAt] = allocation;
    const size_t until = freedAt.value_or(end_ + 1);
    if (gradientAt && accumulates) {
      // An earlier micro-batch has left a gradient, to which this one is added.
      hold(&MemorySample::gradients, bytes, 0, until);
      hold(&MemorySample::temporaries, bytes, madeAt, *gradientAt);
    } else if (gradientAt) {
      hold(&MemorySample::gradients, bytes, madeAt, until);
    } else {
      // An activation is made before a stretch of backward, and kept for it.
      const bool isKept = nextInBackward_[madeAt] != madeAt && nextInBackward_[madeAt] < until;
      hold(isKept ? &MemorySample::activations : &MemorySample::temporaries, bytes, madeAt, until);
    }
  }

  llvm::ArrayRef<Kernel> kernels_;
  size_t end_;
  std::vector<MemorySample> changes_;
  std::vector<size_t> nextInBackward_;
};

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
  for (MemorySample& sample : Sweep(profile).samples(times)) {
    if (use.samples.empty() || sliceOf(use.samples.back()) != sliceOf(sample))
      use.samples.push_back(std::move(sample));
    else if (sample.total() >= use.samples.back().total())
      use.samples.back() = std::move(sample);
  }
  findings.memory = std::move(use);
}

} // namespace gradplan
