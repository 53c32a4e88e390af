#include "planner/cost/optimizers.h"

#include <map>

namespace gradplan {
namespace {

/// bitsandbytes keeps two moments, each with a float32 scale for a block of bytes. Small tensors
/// keep theirs in float32.
int64_t eightBitState(int64_t elements) {
  constexpr int64_t kLeastElements = 4096;
  constexpr int64_t kBlock = 256;
  return 2 * (elements < kLeastElements ? 4 * elements
                                        : elements + (4 * ((elements + kBlock - 1) / kBlock)));
}

OptimizerCost costOfShare(Optimizer optimizer, const Device& device,
                          llvm::ArrayRef<const Parameter*> share) {
  int64_t bytes = 0;
  int64_t eightBit = 0;
  // On a CPU, AdamW takes the parameters in turn. It makes a square root and a quotient of each,
  // while it still holds the quotient of the one before.
  int64_t inTurn = 0;
  int64_t previous = 0;
  for (const Parameter& parameter : llvm::make_pointee_range(share)) {
    bytes += parameter.bytes();
    eightBit += eightBitState(parameter.elements());
    inTurn = std::max(inTurn, std::exchange(previous, parameter.bytes()) + (2 * parameter.bytes()));
  }

  switch (optimizer) {
  case Optimizer::AdamW: // Its eight operators read or write a tensor 20 times.
    return {
        .state = 2 * bytes, .temporaries = device.isCpu ? inTurn : bytes, .traffic = 20 * bytes};
  case Optimizer::FusedAdamW:
    return {.state = 2 * bytes, .traffic = 7 * bytes};
  case Optimizer::EightBitAdamW:
    return {.state = eightBit, .traffic = (3 * bytes) + (2 * eightBit)};
  case Optimizer::Sgd:
    return {.traffic = 3 * bytes};
  case Optimizer::None:
    return {};
  }
  llvm_unreachable("unknown optimizer");
}

} // namespace

OptimizerCost optimizerCost(Optimizer optimizer, const Device& device, const Findings& findings,
                            const std::optional<Sharding>& sharding) {
  std::vector<std::optional<uint32_t>> owners(findings.parameters.size());
  for (const auto& [owner, ids] : sharding.value_or(Sharding()).broadcasts) {
    for (const ParameterId id : ids)
      owners[id] = owner;
  }
  std::vector<bool> trains(findings.parameters.size());
  for (const Completion& completion : findings.completions)
    trains[completion.parameter] = true;
  std::map<std::optional<uint32_t>, std::vector<const Parameter*>> shares;
  for (ParameterId id = 0; id < trains.size(); ++id) {
    if (trains[id])
      shares[owners[id]].push_back(&findings.parameters[id]);
  }

  OptimizerCost most;
  for (const auto& [owner, share] : shares) {
    const OptimizerCost cost = costOfShare(optimizer, device, share);
    if (owner && std::pair(cost.state + cost.temporaries, cost.traffic) >
                     std::pair(most.state + most.temporaries, most.traffic))
      most = cost;
  }
  // Every rank updates the parameters that have no owner.
  const OptimizerCost common = costOfShare(optimizer, device, shares[std::nullopt]);
  return {most.state + common.state, most.temporaries + common.temporaries,
          most.traffic + common.traffic};
}

} // namespace gradplan
