#include "planner/report/words.h"

#include "planner/ir/error.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {

std::string counted(size_t count, llvm::StringRef noun) {
  return compose("{0} {1}{2}", count, noun, count == 1 ? "" : "s");
}

std::string sizeInWords(int64_t bytes) {
  constexpr double kStep = 1024;
  if (static_cast<double>(bytes) < kStep)
    return compose("{0} B", bytes);
  double value = static_cast<double>(bytes) / kStep;
  llvm::StringRef prefixes = "KMGT";
  for (; value >= kStep && prefixes.size() > 1; prefixes = prefixes.drop_front())
    value /= kStep;
  return compose("{0:f1} {1}iB", value, prefixes.take_front());
}

std::string timeInWords(Microseconds time) {
  return compose("{0:f1} ms", static_cast<double>(time) / 1000);
}

std::string describe(const Sharing& sharing) {
  llvm::SmallVector<std::string> causes;
  if (sharing.tied)
    causes.emplace_back("tied between modules");
  if (sharing.reused)
    causes.emplace_back("reused within a forward");
  if (sharing.forwards > 1)
    causes.push_back(compose("used by {0} forwards", sharing.forwards));
  if (sharing.outside)
    causes.emplace_back("used outside the forward");
  return compose("{0} uses: {1}", sharing.uses, llvm::join(causes, ", "));
}

llvm::StringRef describe(BucketReason reason) {
  switch (reason) {
  case BucketReason::Deadline:
    return "with more in it, the link would finish later";
  case BucketReason::Cap:
    return "more would exceed the cap";
  case BucketReason::Varies:
    return "kept small, as later steps may differ";
  case BucketReason::Rest:
    return "what the later buckets left over";
  }
  llvm_unreachable("unknown reason");
}

std::string describe(const Segment& segment) {
  std::string words = spell(segment.kind).str();
  if (segment.kind == SegmentKind::Reentrant)
    words += compose(" ({0})", segment.node);
  if (segment.depth > 0)
    words += ", nested";
  if (segment.forward)
    words += compose(", in forward {0}", *segment.forward);
  return words;
}

std::string describe(const Link& link) {
  if (link.ranks == 1 && link.launch)
    return "1 rank";
  return compose("{0}, where an all-reduce takes {1} us and moves {2}/s",
                 counted(link.ranks, "rank"), link.latency, sizeInWords(link.bandwidth * 1000));
}

std::string summarize(const Schedule& schedule) {
  const auto& [findings, program] = schedule;
  int64_t bytes = 0;
  for (const Bucket& bucket : program.buckets)
    bytes += bucket.bytes(findings.parameters);
  const int64_t late = bytesOfAll(findings.parameters, program.withoutRoom());
  std::vector<std::string> places;
  if (bytes > 0 || late == 0)
    places.push_back(
        compose("{0} in {1}", sizeInWords(bytes), counted(program.buckets.size(), "bucket")));
  if (late > 0)
    places.push_back(sizeInWords(late) + " without a bucket");
  return compose("{0} of {1} get a gradient: {2}, over a backward of {3}.",
                 findings.completions.size(), counted(findings.parameters.size(), "parameter"),
                 llvm::join(places, " and "), timeInWords(findings.duration));
}

} // namespace gradplan
