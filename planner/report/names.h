#pragma once

#include "planner/ir/findings.h"

namespace gradplan {

/// The same dotted names in few lines, as a shell would expand them:
/// `layers.{0..31}.{q,v}.weight`.
std::vector<std::string> foldNames(llvm::ArrayRef<std::string> names);

/// Also gives the place in the source of those that have one.
std::vector<std::string> foldNames(const Findings& findings, llvm::ArrayRef<ParameterId> ids);

/// Where the trace did not record it, the innermost module that holds the segment's trainable
/// parameters. It is empty for the model itself.
std::string checkpointedModule(const Findings& findings, const Segment& segment);

/// What a segment is known by.
std::string moduleOf(const Findings& findings, const Segment& segment);

} // namespace gradplan
