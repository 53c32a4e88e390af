#pragma once

#include "planner/ir/error.h"

#include <llvm/Support/CommandLine.h>
#include <llvm/Support/Error.h>
#include <llvm/Support/WithColor.h>

namespace gradplan {

/// What the command-line programs do alike.
struct Tool {
  const char* name;
  const char* overview;
  int statusOnError;

  /// `CommandLine` holds the options, and their `category`.
  template <typename CommandLine>
  int main(int argc, char** argv, llvm::Error (*run)(const CommandLine&)) const {
    CommandLine arguments;
    llvm::cl::HideUnrelatedOptions(arguments.category);
    llvm::cl::SetVersionPrinter(
        [name = name](llvm::raw_ostream& out) { out << name << " " GRADPLAN_VERSION "\n"; });
    llvm::cl::ParseCommandLineOptions(argc, argv, overview);
    const auto attempt = [&]() -> llvm::Error {
      try {
        return run(arguments);
      } catch (const std::bad_alloc&) {
        return makeError("there is not enough memory for this input");
      }
    };
    if (llvm::Error error = attempt()) {
      llvm::WithColor::error(llvm::errs(), name) << llvm::toString(std::move(error)) << '\n';
      return statusOnError;
    }
    return 0;
  }
};

} // namespace gradplan
