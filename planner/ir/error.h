#pragma once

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

/// A diagnostic for bad input. Our own bugs get an assertion instead.
template <typename... Args>
llvm::Error makeError(const char* pattern, Args&&... args) {
  return llvm::make_error<llvm::StringError>(compose(pattern, std::forward<Args>(args)...),
                                             llvm::inconvertibleErrorCode());
}

} // namespace gradplan
