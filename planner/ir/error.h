#pragma once

#include "planner/ir/text/printable.h"

#include <llvm/Support/Error.h>
#include <llvm/Support/FormatVariadic.h>

#include <string>
#include <utility>

namespace gradplan {

/// Fills `{0}`, `{1}`, ... in `pattern`.
template <typename... Args>
std::string compose(const char* pattern, Args&&... args) {
  return llvm::formatv(pattern, std::forward<Args>(args)...).str();
}

/// A diagnostic of one line, for bad input. Our own bugs get an assertion instead.
template <typename... Args>
llvm::Error makeError(const char* pattern, Args&&... args) {
  return llvm::make_error<llvm::StringError>(
      printable(compose(pattern, std::forward<Args>(args)...)), llvm::inconvertibleErrorCode());
}

} // namespace gradplan
