#pragma once

#include <llvm/Support/Error.h>
#include <llvm/Support/raw_ostream.h>

namespace gradplan {

/// Replaces the file whole or not at all. The path "-" is standard output.
inline llvm::Error writeText(llvm::StringRef path, llvm::StringRef text) {
  return llvm::writeToOutput(path, [&](llvm::raw_ostream& out) {
    out << text;
    return llvm::Error::success();
  });
}

} // namespace gradplan
