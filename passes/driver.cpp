#include "passes/driver.h"

#include "passes/pricing.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/devices.h"
#include "planner/cost/links.h"
#include "planner/cost/memory_model.h"
#include "planner/cost/sizes.h"
#include "planner/ir/error.h"
#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"

namespace gradplan {
namespace {

llvm::Expected<Link> linkFor(const Target& target, const Findings& findings) {
  const std::optional<Link>& traced = findings.link;
  const uint32_t ranks = target.ranks.value_or(traced ? traced->ranks : kUsualRanks);
  if (traced && !target.link && !target.gpusPerNode && !target.nicsPerNode) {
    if (traced->ranks == 1 && traced->launch && ranks > 1)
      return makeError("it is for one rank, and so has no link; give --link");
    return ranks == traced->ranks ? *traced : scaleToRanks(*traced, ranks);
  }
  Cluster cluster{target.link.value_or(kUsualLink), ranks, target.gpusPerNode, target.nicsPerNode};
  if (findings.memory)
    cluster.peerBandwidth = findings.memory->job.device.peerBandwidth;
  return linkOf(cluster);
}

bool changesJob(const Target& target) {
  return target.device || target.optimizer || target.microBatches || target.gradientViews ||
         target.ddpSetting || target.trainer || target.usualOptimizer;
}

llvm::Expected<Schedule> analyzeGraph(const Pipeline& pipeline, const Graph& graph) {
  auto findings = pipeline.analyze(graph);
  if (!findings)
    return findings.takeError();
  return Schedule{std::move(*findings)};
}

llvm::Expected<Schedule> analyzeForJob(llvm::StringRef text, const Target& target) {
  auto graph = isFileOfKind(kScheduleFormat, text) ? Graph() : parseGraph(text);
  if (!graph)
    return graph.takeError();
  const std::optional<Profile>& profile = graph->profile;
  if (!profile)
    return makeError("a plan, or the trace of a live run, has no record of each operator, so its "
                     "device and training loop cannot change; plan from the model, or from a trace "
                     "that --save-trace wrote");
  const Job& job = profile->job;
  if (target.device && target.device->isCpu != job.device.isCpu)
    return makeError("it was traced with a {0}'s kernels; plan from the model instead",
                     job.device.isCpu ? "CPU" : "GPU");
  if (target.device && profile->attendsInBfloat16 &&
      (computeCapability(*target.device) < kAmpere) != (computeCapability(job.device) < kAmpere))
    return makeError("its attention is in bfloat16, for which {0} and {1} run different kernels; "
                     "plan from the model instead",
                     job.device.name, target.device->name);
  const Training& traced = job.training;
  trainWith(*graph, {target.optimizer.value_or(target.usualOptimizer.value_or(traced.optimizer)),
                     target.microBatches.value_or(traced.microBatches),
                     target.gradientViews || traced.gradientViews,
                     target.ddpSetting ? target.ddpSetting : traced.ddpSetting,
                     target.trainer.value_or(traced.trainer), traced.hasWrapper});
  if (target.device)
    priceFor(*graph, *target.device);
  return analyzeGraph(Pipeline::standard(), *graph);
}

/// Adds what only the target knows to the job's settings. A plan that is made again has them.
void noteTarget(const Target& target, bool isTrace, uint32_t ranks, Job& job) {
  Training& training = job.training;
  training.hasWrapper =
      ranks > 1 || training.gradientViews || target.hasWrapper.value_or(training.hasWrapper);
  if (isTrace) {
    const bool widensEmbeddings =
        training.optimizer == Optimizer::EightBitAdamW && training.trainer != Trainer::None;
    job.note(
        {"optimizer",
         spell(training.optimizer).str() + (widensEmbeddings ? " (32-bit for embeddings)" : ""),
         !target.optimizer});
    job.note({"accumulation", std::to_string(training.microBatches), !target.microBatches});
  }
  if (isTrace || target.ranks)
    job.note({"ranks", training.hasWrapper ? std::to_string(ranks) : "1 with no wrapper",
              !target.ranks});
}

PlanOptions optionsFor(const Target& target, const Findings& findings, const Link& link) {
  PlanOptions options{.bucketCapBytes = target.bucketCapBytes,
                      .shardOptimizer = target.shardOptimizer};
  if (!options.bucketCapBytes && findings.memory && findings.memory->job.training.gradientViews)
    options.bucketCapBytes = kDdpBucketBytes; // As the wrapper does.
  for (const Table& table : link.ranks == 1 ? findings.tables : std::vector<Table>())
    options.wholeTables.push_back(table.parameter);
  return options;
}

} // namespace

llvm::Expected<int64_t> budgetFor(llvm::StringRef size, const Findings& findings) {
  if (!findings.memory)
    return makeError(
        "it has no record of memory, which a memory budget needs; plan from the model");
  const Device& device = findings.memory->job.device;
  auto parsed = parseBudget(size);
  if (!parsed)
    return parsed.takeError();
  const int64_t bytes = parsed->on(device.memory).value_or(largestPeak(device));
  if (!parsed->bytes && (device.memory == 0 || bytes <= 0))
    return makeError("a memory budget of '{0}' needs the device's size, as in --device cpu,64GiB",
                     size);
  return bytes;
}

llvm::Expected<Schedule> analyzeText(const Pipeline& pipeline, llvm::StringRef text) {
  if (isFileOfKind(kScheduleFormat, text))
    return parseSchedule(text);
  auto graph = parseGraph(text);
  return graph ? analyzeGraph(pipeline, *graph) : graph.takeError();
}

llvm::Expected<Schedule> planText(llvm::StringRef text, const Target& target,
                                  const std::function<std::string()>& traceInChunks) {
  for (const auto& count :
       {target.ranks, target.gpusPerNode, target.nicsPerNode, target.microBatches}) {
    if (count == 0U || count > uint32_t{INT32_MAX})
      return makeError("a number of ranks, GPUs, NICs or micro-batches must be from 1 to {0}",
                       INT32_MAX);
  }
  if (target.bucketCapBytes.value_or(1) <= 0)
    return makeError("the bucket cap must be positive");
  auto analysis =
      changesJob(target) ? analyzeForJob(text, target) : analyzeText(Pipeline::standard(), text);
  if (!analysis)
    return analysis;
  Findings& findings = analysis->findings;
  auto link = linkFor(target, findings);
  if (!link)
    return link.takeError();
  findings.link = *link;
  if (std::optional<MemoryUse>& use = findings.memory) {
    noteTarget(target, isFileOfKind(kGraphFormat, text), link->ranks, use->job);
    use->remedies.clear();
  }
  PlanOptions options = optionsFor(target, findings, *link);
  auto unbounded = Pipeline::standard().decide(findings, options);
  if (!unbounded || !target.memoryBudget)
    return unbounded;
  auto budget = budgetFor(*target.memoryBudget, findings);
  if (!budget)
    return budget.takeError();
  if (traceInChunks && !lossFits(findings, unbounded->program, *budget)) {
    auto chunked = planText(traceInChunks(), target);
    // The other savings may leave room for the whole loss after all.
    if (!chunked || !lossFits(findings, chunked->program, *budget))
      return chunked;
  }
  options.memoryBudget = *budget;
  return Pipeline::standard().decide(findings, options);
}

llvm::Expected<Schedule> openText(llvm::StringRef text) {
  return isFileOfKind(kGraphFormat, text) ? planText(text, {}) : parseSchedule(text);
}

} // namespace gradplan
