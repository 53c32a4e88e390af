#include "runtime/torch/comm_hook.h"

#include "passes/passes.h"
#include "runtime/torch/collective_tap.h"

#include <llvm/ADT/BitVector.h>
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

void HookedBuckets::addBucketsForNewcomers(const Options& options, Schedule wanted) {
  llvm::BitVector placed(wanted.parameters.size());
  for (const ParameterIds& bucket : buckets_)
    llvm::for_each(bucket, [&](ParameterId id) { placed.set(id); });
  std::erase_if(wanted.completions,
                [&](const Completion& entry) { return placed[entry.parameter]; });
  formBuckets({options.bucketCapBytes.value_or(kDdpBucketBytes)}, wanted);
  for (Bucket& bucket : wanted.buckets)
    buckets_.push_back(std::move(bucket.parameters));
}

int64_t HookedBuckets::average(const Channel& channel, const Options& options, Schedule wanted,
                               llvm::MutableArrayRef<Gradient> gradients) {
  llvm::BitVector isWanted(gradients.size());
  for (const Completion& completion : wanted.completions)
    isWanted.set(completion.parameter);
  addBucketsForNewcomers(options, std::move(wanted));

  struct Handed {
    Slab slab;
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
    Handed& bucket = handed.emplace_back(Handed{Slab(members, {.isAligned = false})});
    bucket.flat = bucket.slab.pack(/*scale=*/1);
    TORCH_CHECK(!bucket.slab.hadMisfit(),
                "some parameters were cast or moved after the "
                "communication hook had seen them, so its buckets no longer fit");
    bucket.answer =
        options.deferredCommHook(describe(index, buckets_.size(), bucket.flat, members));
    started.awaitAll();
  }

  int64_t bytes = 0;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    Handed bucket = std::move(handed[index]);
    asReals(bucket.flat).copy_(bucket.answer());
    bytes += bucket.slab.wireBytes();
    llvm::SmallVector<size_t> toPublish;
    for (size_t i = 0; i < buckets_[index].size(); ++i) {
      if (isWanted[buckets_[index][i]])
        toPublish.push_back(i);
    }
    bucket.slab.publish(toPublish);
  }
  return bytes;
}

DeferredCommHook defer(CommHook hook) {
  if (!hook)
    return nullptr;
  return [hook = std::move(hook)](std::shared_ptr<c10d::GradBucket> bucket) {
    return [answer = hook(std::move(bucket))] { return answer; };
  };
}

std::string describeCompression(const Options& options) {
  if (options.deferredCommHook)
    return "a communication hook\n";
  return options.wireType ? c10::str("compression to ", *options.wireType, "\n")
                          : "no communication hook\n";
}

} // namespace gradplan
