// gradplan-opt: runs named passes on text.

#include "passes/driver.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/links.h"
#include "planner/ir/error.h"
#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/ir/text/text_file.h"
#include "planner/report/explain.h"
#include "tools/tool.h"

#include <llvm/Support/CommandLine.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>

namespace gradplan {
namespace {

namespace cl = llvm::cl;

constexpr const char* kOverview =
    "runs gradplan's passes on text\n\n"
    "  Give one graph for each rank, and it prints their schedule.\n"
    "  A schedule can stand in for a graph, to form its buckets again.\n";

struct CommandLine {
  cl::OptionCategory category{"Options"};
  cl::list<std::string> inputs{cl::Positional, cl::desc("<graph or schedule, or ->..."),
                               cl::cat(category)};
  cl::list<std::string> passes{"passes", cl::CommaSeparated, cl::value_desc("name,..."),
                               cl::desc("Run these passes (default: all)"), cl::cat(category)};
  cl::opt<bool> listPasses{"list-passes", cl::desc("List the passes"), cl::cat(category)};
  cl::opt<bool> reprint{"reprint", cl::desc("Verify the input and print it again; run no pass"),
                        cl::cat(category)};
  cl::opt<bool> explain{"explain", cl::desc("Print the schedule in words"), cl::cat(category)};
  cl::opt<int64_t> cap{"bucket-cap-bytes", cl::value_desc("bytes"),
                       cl::desc("Bound the size of each all-reduce"), cl::cat(category)};
  cl::opt<std::string> budget{"memory-budget", cl::value_desc("size"),
                              cl::desc("Make the step fit in this much memory"), cl::cat(category)};
  cl::opt<bool> shard{"shard-optimizer",
                      cl::desc("Shard the optimizer's state, or with =false never"),
                      cl::cat(category)};
  cl::opt<unsigned> latency{"link-latency", cl::value_desc("microseconds"),
                            cl::desc("Plan for this latency"), cl::cat(category)};
  cl::opt<unsigned> bandwidth{"link-bandwidth", cl::value_desc("MB/s"),
                              cl::desc("Plan for this rate of all-reduce"), cl::cat(category)};
  cl::opt<unsigned> ranks{"link-ranks", cl::value_desc("count"),
                          cl::desc("Scale the link to this many ranks"), cl::cat(category)};
  cl::opt<std::string> output{"o", cl::init("-"), cl::value_desc("file"),
                              cl::desc("Write here (default: standard output)"), cl::cat(category)};

  bool changesLink() const {
    return latency.getNumOccurrences() + bandwidth.getNumOccurrences() + ranks.getNumOccurrences() >
           0;
  }
};

/// Calls `use` on the text of a file, and puts the file's name on any error.
template <typename Use>
auto withFile(llvm::StringRef path, Use use) -> decltype(use("")) {
  const auto buffer = llvm::MemoryBuffer::getFileOrSTDIN(path);
  if (!buffer)
    return makeError("{0}: {1}", path, buffer.getError().message());
  auto result = use((*buffer)->getBuffer());
  if (!result)
    return makeError("{0}: {1}", path == "-" ? "<stdin>" : path,
                     llvm::toString(result.takeError()));
  return result;
}

llvm::Expected<std::string> reprint(llvm::StringRef text, bool inWords) {
  if (isFileOfKind(kScheduleFormat, text) || inWords) {
    auto schedule = parseSchedule(text);
    if (!schedule)
      return schedule.takeError();
    return inWords ? explain(*schedule, predict(*schedule)) : print(*schedule);
  }
  auto graph = parseGraph(text);
  if (!graph)
    return graph.takeError();
  return print(*graph);
}

llvm::Error overrideLink(const CommandLine& arguments, std::optional<Link>& link) {
  const bool hasLatency = arguments.latency.getNumOccurrences() > 0;
  const bool hasBandwidth = arguments.bandwidth.getNumOccurrences() > 0;
  if (!arguments.changesLink())
    return llvm::Error::success();
  Link given = link.value_or(Link());
  if (arguments.ranks.getNumOccurrences() > 0) {
    if (arguments.ranks == 0 || arguments.ranks > INT32_MAX)
      return makeError("--link-ranks must be from 1 to {0}", INT32_MAX);
    given = scaleToRanks(given, arguments.ranks);
  }
  given.latency = hasLatency ? arguments.latency : given.latency;
  given.bandwidth = hasBandwidth ? int64_t{arguments.bandwidth} * 1000 : given.bandwidth;
  if (given.bandwidth == 0 || given.bandwidth > kMaxBandwidth || given.latency > INT32_MAX)
    return makeError("--link-bandwidth must be from 1 to {0}, and --link-latency at most {1}",
                     kMaxBandwidth / 1000, INT32_MAX);
  link = given;
  return llvm::Error::success();
}

llvm::Expected<std::string> runPasses(const CommandLine& arguments) {
  PlanOptions options;
  if (arguments.cap.getNumOccurrences() > 0) {
    if (arguments.cap <= 0)
      return makeError("--bucket-cap-bytes must be positive");
    options.bucketCapBytes = arguments.cap;
  }
  if (arguments.shard.getNumOccurrences() > 0)
    options.shardOptimizer = arguments.shard.getValue();
  const std::vector<std::string> names(arguments.passes.begin(), arguments.passes.end());
  auto pipeline = names.empty() ? Pipeline::standard() : Pipeline::named(names);
  if (!pipeline)
    return pipeline.takeError();

  std::vector<Findings> ranks;
  Program start;
  for (const std::string& path : arguments.inputs) {
    auto analysis =
        withFile(path, [&](llvm::StringRef text) { return analyzeText(*pipeline, text); });
    if (!analysis)
      return analysis.takeError();
    if (auto error = overrideLink(arguments, analysis->findings.link))
      return error;
    // A schedule's tables stay split, unless that is to be decided again.
    if (ranks.empty() && !names.empty() && !llvm::is_contained(names, "rows"))
      start.rowExchanges = analysis->program.rowExchanges;
    ranks.push_back(std::move(analysis->findings));
  }
  if (arguments.budget.getNumOccurrences() > 0) {
    auto bytes = budgetFor(arguments.budget, ranks.front());
    if (!bytes)
      return bytes.takeError();
    options.memoryBudget = *bytes;
  }
  auto schedule = pipeline->decide(ranks, options, start);
  if (!schedule)
    return schedule.takeError();
  return arguments.explain ? explain(*schedule, predict(*schedule)) : print(*schedule);
}

llvm::Expected<std::string> produce(const CommandLine& arguments) {
  if (arguments.listPasses) {
    const Pipeline pipeline = Pipeline::standard();
    std::string list;
    for (const Pass& pass : pipeline.passes())
      list += compose("{0,-12}{1}\n", pass.name, pass.summary);
    return list;
  }
  if (arguments.inputs.empty())
    return makeError("no input; name a graph or schedule file, or - for standard input");
  if (!arguments.reprint)
    return runPasses(arguments);
  if (arguments.inputs.size() > 1 || !arguments.passes.empty() ||
      arguments.cap.getNumOccurrences() + arguments.budget.getNumOccurrences() +
              arguments.shard.getNumOccurrences() >
          0 ||
      arguments.changesLink())
    return makeError("--reprint takes one file and runs no pass");
  return withFile(arguments.inputs.front(),
                  [&](llvm::StringRef text) { return reprint(text, arguments.explain); });
}

llvm::Error run(const CommandLine& arguments) {
  auto text = produce(arguments);
  if (!text)
    return text.takeError();
  return writeText(arguments.output, *text);
}

} // namespace
} // namespace gradplan

int main(int argc, char** argv) {
  const gradplan::Tool tool{
      .name = "gradplan-opt", .overview = gradplan::kOverview, .statusOnError = 1};
  return tool.main(argc, argv, gradplan::run);
}
