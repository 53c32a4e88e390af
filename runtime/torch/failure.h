#pragma once

#include "runtime/torch/replica.h"

namespace gradplan {

/// Such as `ranks 1, 3`.
std::string nameRanks(llvm::ArrayRef<int> ranks);

/// Where a round stood when a collective failed, and who is missing. It follows the round's number.
std::string describeLoss(const Channel& channel, llvm::ArrayRef<Replica*> replicas,
                         const LostContact& error);

} // namespace gradplan
