#include "runtime/buffers/comm_hook.h"

#include "passes/passes.h"
#include "planner/cost/cost_model.h"
#include "runtime/c10d/collective_tap.h"

#include <torch/csrc/distributed/c10d/comm.hpp>

namespace gradplan {
namespace {

/// As under DDP, a hook sees a complex number as two reals.
at::Tensor asReals(const at::Tensor& flat) {
  return flat.is_complex() ? at::view_as_real(flat).view(-1) : flat;
}

std::shared_ptr<c10d::GradBucket> describe(size_t index, size_t count, const at::Tensor& flat,
                                           llvm::ArrayRef<Gradient*> members) {
  // A GradBucket only points at its shapes.
  struct Described {
    std::vector<std::vector<int64_t>> shapes;
    std::optional<c10d::GradBucket> bucket;
  };
  const auto described = std::make_shared<Described>();
  std::vector<size_t> offsets;
  std::vector<size_t> lengths;
  std::vector<at::Tensor> parameters;
  for (const Gradient* member : members) {
    std::vector<int64_t>& shape = described->shapes.emplace_back(member->parameter().sizes().vec());
    if (flat.is_complex())
      shape.push_back(2);
    offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
    lengths.push_back(c10::multiply_integers(shape));
    parameters.push_back(member->parameter());
  }
  const std::vector<c10::IntArrayRef> sizes(described->shapes.begin(), described->shapes.end());
  return {described, &described->bucket.emplace(index, count, asReals(flat), offsets, lengths,
                                                sizes, parameters, std::nullopt)};
}

} // namespace

int64_t HookedBuckets::average(const Channel& channel, const BufferSettings& settings,
                               const Model& model, const ParameterIds& wanted,
                               llvm::MutableArrayRef<Gradient> gradients) {
  ParameterIds unplaced;
  llvm::copy_if(wanted, std::back_inserter(unplaced),
                [&](ParameterId id) { return placed_.insert(id).second; });
  if (!unplaced.empty()) {
    for (const Bucket& bucket :
         bucketsOfReady(model.describe(), unplaced, settings.capBytes.value_or(kDdpBucketBytes)))
      buckets_.push_back(bucket.parameters());
  }

  const llvm::DenseSet<ParameterId> isWanted(wanted.begin(), wanted.end());
  struct Handed {
    BucketBuffer buffer;
    at::Tensor flat;
    std::function<at::Tensor()> answer;
  };
  std::vector<Handed> handed;
  const OwnCollectives own;
  StartedCollectives started(*channel.group());
  for (size_t index = 0; index < buckets_.size(); ++index) {
    llvm::SmallVector<Gradient*> members;
    for (const ParameterId id : buckets_[index])
      members.push_back(&gradients[id]);
    Handed& bucket = handed.emplace_back(Handed{BucketBuffer(members, {.isAligned = false})});
    bucket.flat = bucket.buffer.pack(/*scale=*/1);
    TORCH_CHECK(!bucket.buffer.hadMisfit(),
                "some parameters were cast or moved after the "
                "communication hook had seen them, so its buckets no longer fit");
    bucket.answer = settings.commHook(describe(index, buckets_.size(), bucket.flat, members));
    started.awaitAll();
  }

  int64_t bytes = 0;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    Handed bucket = std::move(handed[index]);
    asReals(bucket.flat).copy_(bucket.answer());
    bytes += bucket.buffer.wireBytes();
    llvm::SmallVector<size_t> toPublish;
    for (size_t i = 0; i < buckets_[index].size(); ++i) {
      if (isWanted.contains(buckets_[index][i]))
        toPublish.push_back(i);
    }
    bucket.buffer.publish(toPublish);
  }
  return bytes;
}

} // namespace gradplan
