#include "runtime/torch/comm_hook.h"

#include "passes/passes.h"
#include "runtime/torch/collective_tap.h"

#include <llvm/ADT/BitVector.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

namespace gradplan {
namespace {

std::shared_ptr<c10d::GradBucket> describe(size_t index, size_t count, const at::Tensor& flat,
                                           llvm::ArrayRef<Gradient*> members) {
  std::vector<size_t> offsets;
  std::vector<size_t> lengths;
  std::vector<c10::IntArrayRef> sizes;
  std::vector<at::Tensor> parameters;
  for (const Gradient* member : members) {
    offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
    lengths.push_back(member->parameter().numel());
    sizes.push_back(member->parameter().sizes());
    parameters.push_back(member->parameter());
  }
  return std::make_shared<c10d::GradBucket>(index, count, flat, offsets, lengths, sizes, parameters,
                                            std::nullopt);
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

int64_t HookedBuckets::average(const Options& options, Schedule wanted,
                               llvm::MutableArrayRef<Gradient> gradients) {
  llvm::BitVector isWanted(gradients.size());
  for (const Completion& completion : wanted.completions)
    isWanted.set(completion.parameter);
  addBucketsForNewcomers(options, std::move(wanted));

  int64_t bytes = 0;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    llvm::SmallVector<Gradient*> members;
    for (const ParameterId id : buckets_[index])
      members.push_back(&gradients[id]);
    Slab slab(members, {.isAligned = false});
    const at::Tensor& flat = slab.pack(/*scale=*/1);
    TORCH_CHECK(!slab.hadMisfit(), "some parameters were cast or moved after the communication "
                                   "hook had seen them, so its buckets no longer fit");

    const OwnCollectives own;
    flat.copy_(options.commHook(describe(index, buckets_.size(), flat, members)));
    bytes += slab.wireBytes();
    llvm::SmallVector<size_t> toPublish;
    for (size_t i = 0; i < members.size(); ++i) {
      if (isWanted[buckets_[index][i]])
        toPublish.push_back(i);
    }
    slab.publish(toPublish);
  }
  return bytes;
}

std::string describeCompression(const Options& options) {
  if (options.commHook)
    return "a communication hook\n";
  return options.wireType ? c10::str("compression to ", *options.wireType, "\n")
                          : "no communication hook\n";
}

} // namespace gradplan
