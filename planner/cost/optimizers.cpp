#include "planner/cost/optimizers.h"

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

} // namespace

OptimizerCost optimizerCost(Optimizer optimizer, const Device& device, const Findings& findings) {
  int64_t bytes = 0;
  int64_t eightBit = 0;
  // On a CPU, AdamW takes the parameters in turn. It makes a square root and a quotient of each,
  // while it still holds the quotient of the one before.
  int64_t inTurn = 0;
  int64_t previous = 0;
  std::vector<bool> trains(findings.parameters.size());
  for (const Completion& completion : findings.completions)
    trains[completion.parameter] = true;
  for (ParameterId id = 0; id < trains.size(); ++id) {
    if (!trains[id])
      continue;
    const Parameter& parameter = findings.parameters[id];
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

} // namespace gradplan
