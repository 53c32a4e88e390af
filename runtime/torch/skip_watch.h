#pragma once

#include "runtime/protocol/status.h"
#include "runtime/torch/replica.h"

namespace gradplan {

/// Notices ranks that have skipped a backward pass which the others ran.
///
/// Such a rank has a forward left over. So has one that only evaluated with gradients on, which is
/// harmless. Only a result that is not a number tells the two apart.
class SkipWatch {
public:
  /// A collective if the status shows a leftover on only some ranks. Warns once, or throws.
  void observe(const Channel& channel, const Status& status, uint64_t round,
               llvm::ArrayRef<Replica*> replicas);

  /// The latest suspicion, which may explain a later failure.
  const std::string& suspicion() const { return suspicion_; }

private:
  std::string suspicion_;
};

} // namespace gradplan
