#pragma once

#include "planner/ir/findings.h"
#include "planner/ir/fit.h"

// Sentences on whether a job fits, how fast it runs, and what to change.

namespace gradplan {

struct NamedPart {
  /// For JSON and the style sheet, and for a reader.
  llvm::StringRef id;
  llvm::StringRef label;
  int64_t MemoryParts::* bytes;
};

/// From what is always there to what comes and goes.
inline constexpr std::array kMemoryParts{
    NamedPart{"weights", "weights", &MemoryParts::weights},
    NamedPart{"optimizer", "optimizer state", &MemoryParts::optimizer},
    NamedPart{"buckets", "buckets", &MemoryParts::buckets},
    NamedPart{"gradients", "gradients", &MemoryParts::gradients},
    NamedPart{"activations", "activations", &MemoryParts::activations},
    NamedPart{"temporaries", "temporaries", &MemoryParts::temporaries}};

std::string fitInWords(const Device& device, const JobPrediction& predicted);
std::string peakInWords(const Site& site);
std::string partsInWords(const MemoryParts& parts);
std::string speedInWords(const Job& job, const JobPrediction& predicted);

inline constexpr const char* kJobHeading = "The job, with * for a default";
/// Several to a line.
std::vector<std::string> settingsInWords(llvm::ArrayRef<Setting> settings);

/// What to do, and the peak and speed that follow.
std::string describe(const Remedy& remedy);
/// The options that plan it, and the trainer's arguments.
std::string howToFollow(const Remedy& remedy, Trainer trainer);
std::string describe(const Shards& shards);

/// The answer of `gradplan fit`.
std::string describe(const FitTable& table);

} // namespace gradplan
