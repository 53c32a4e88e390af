#pragma once

#include "planner/ir/schedule.h"

#include <llvm/ADT/MapVector.h>

#include <map>

namespace gradplan {

/// Keeps keys in order of first use.
template <typename Value>
using Groups = llvm::MapVector<std::string, Value, std::map<std::string, unsigned>>;

std::string counted(size_t count, llvm::StringRef noun);
std::string sizeInWords(int64_t bytes);
std::string timeInWords(Microseconds time);

std::string describe(const Sharing& sharing);
llvm::StringRef describe(BucketReason reason);
/// Its kind and place, but not its module.
std::string describe(const Segment& segment);
std::string describe(const Link& link);

/// What gets a gradient, and in how many buckets.
std::string summarize(const Schedule& schedule);

} // namespace gradplan
