#pragma once

#include "runtime/protocol/host.h"
#include "runtime/protocol/messages/status.h"

#include <string>

namespace gradplan {

/// Notices ranks that may have skipped a backward pass which the others ran.
///
/// Such a rank has a forward left over. So has one that evaluated with gradients on, or took
/// another batch after a bad one, which is harmless. That is why this only warns, once.
class SkipWatch {
public:
  void observe(const Status& status, int ranks, uint64_t round, const Host& host);

  /// The latest suspicion, which may explain a later failure.
  const std::string& suspicion() const { return suspicion_; }

private:
  std::string suspicion_;
};

} // namespace gradplan
