#include "passes/driver.h"

#include "planner/cost/cost_model.h"
#include "planner/cost/links.h"
#include "planner/ir/error.h"
#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"

namespace gradplan {
namespace {

llvm::Expected<Link> linkFor(const Target& target, const std::optional<Link>& traced) {
  const uint32_t ranks = target.ranks.value_or(traced ? traced->ranks : kUsualRanks);
  if (traced && !target.link)
    return ranks == traced->ranks ? *traced : scaleToRanks(*traced, ranks);
  auto named = parseLink(target.link.value_or(kUsualLink));
  if (!named)
    return named.takeError();
  return scaleToRanks(*named, ranks);
}

} // namespace

llvm::Expected<Schedule> analyzeText(const Pipeline& pipeline, llvm::StringRef text) {
  if (isFileOfKind(kScheduleFormat, text))
    return parseSchedule(text);
  auto graph = parseGraph(text);
  if (!graph)
    return graph.takeError();
  auto findings = pipeline.analyze(*graph);
  if (!findings)
    return findings.takeError();
  return Schedule{std::move(*findings)};
}

llvm::Expected<Schedule> planText(llvm::StringRef text, const Target& target) {
  if (target.ranks.value_or(2) < 2 || target.ranks > uint32_t{INT32_MAX})
    return makeError("the number of ranks must be from 2 to {0}", INT32_MAX);
  if (target.bucketCapBytes.value_or(1) <= 0)
    return makeError("the bucket cap must be positive");
  const Pipeline pipeline = Pipeline::standard();
  auto analysis = analyzeText(pipeline, text);
  if (!analysis)
    return analysis;
  auto link = linkFor(target, analysis->findings.link);
  if (!link)
    return link.takeError();
  analysis->findings.link = *link;
  return pipeline.decide(analysis->findings, {.bucketCapBytes = target.bucketCapBytes});
}

llvm::Expected<Schedule> openText(llvm::StringRef text) {
  return isFileOfKind(kGraphFormat, text) ? planText(text, {}) : parseSchedule(text);
}

} // namespace gradplan
