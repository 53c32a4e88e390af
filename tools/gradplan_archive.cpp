// gradplan-archive: plans a TorchScript archive, with no Python.

#include "gradplan/tracing.h"
#include "passes/driver.h"
#include "planner/cost/devices.h"
#include "planner/ir/error.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/ir/text/text_file.h"
#include "planner/report/explain.h"
#include "tools/tool.h"

#include <llvm/Support/CommandLine.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/raw_ostream.h>

namespace gradplan {
namespace {

namespace cl = llvm::cl;

constexpr const char* kOverview =
    "plans a TorchScript archive\n\n"
    "  An archive cannot carry the checkpoints that a model has in Python.\n"
    "  --checkpoint names the submodules that the C++ trainer will checkpoint.\n";

struct CommandLine {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> archive{cl::Positional, cl::Required, cl::desc("<archive>"),
                               cl::cat(category)};
  cl::opt<std::string> output{"o", cl::init("-"), cl::value_desc("file"),
                              cl::desc("Write here (default: standard output)"), cl::cat(category)};
  cl::list<std::string> inputs{"input", cl::value_desc("type"),
                               cl::desc("An input, such as f32[4,16] (default: a guess)"),
                               cl::cat(category)};
  cl::list<std::string> checkpoints{"checkpoint", cl::value_desc("pattern"),
                                    cl::desc("Checkpoint these submodules, such as blocks.*"),
                                    cl::cat(category)};
  cl::opt<int> forwards{"forwards", cl::init(1), cl::desc("Forwards in a step"), cl::cat(category)};
  cl::opt<double> tflops{"tflops", cl::init(kUsualFlopsPerSecond / 1e12),
                         cl::desc("Plan for a GPU that sustains this in any type"),
                         cl::cat(category)};
  cl::opt<std::string> device{"device", cl::init(kUsualDevice),
                              cl::desc("As gradplan plan takes it (default: a100-80gb)"),
                              cl::cat(category)};
  cl::opt<unsigned> ranks{"ranks", cl::init(kUsualRanks),
                          cl::desc("Ranks to plan for (default: 8)"), cl::cat(category)};
  cl::opt<std::string> link{
      "link", cl::init(kUsualLink),
      cl::desc("nvlink, pcie, infiniband (default), ethernet, or as 25GB/s,5us"),
      cl::cat(category)};
};

std::string deviceOf(const CommandLine& arguments) {
  if (arguments.tflops.getNumOccurrences() == 0)
    return arguments.device;
  return arguments.device.getNumOccurrences() == 0
             ? ""
             : c10::str(arguments.device, ",", arguments.tflops.getValue(), "TFLOPS");
}

llvm::Expected<std::string> trace(const CommandLine& arguments) {
  try {
    return traceArchive(
        arguments.archive,
        {.inputs = {arguments.inputs.begin(), arguments.inputs.end()},
         .checkpoints = {arguments.checkpoints.begin(), arguments.checkpoints.end()},
         .forwards = arguments.forwards,
         .flopsPerSecond = arguments.tflops * 1e12,
         .device = deviceOf(arguments)});
  } catch (const c10::Error& error) {
    llvm::StringRef message = error.what_without_backtrace();
    message.consume_front("gradplan: ");
    return makeError("{0}", message);
  } catch (const std::exception& error) {
    return makeError("{0}", error.what());
  }
}

llvm::Error run(const CommandLine& arguments) {
  if (llvm::sys::fs::equivalent(arguments.archive, arguments.output))
    return makeError("the plan would overwrite the archive");
  auto graph = trace(arguments);
  if (!graph)
    return graph.takeError();
  auto schedule = planText(*graph, {.link = arguments.link, .ranks = arguments.ranks});
  if (!schedule)
    return schedule.takeError();
  llvm::errs() << explainWarnings(schedule->findings);
  return writeText(arguments.output, print(*schedule));
}

} // namespace
} // namespace gradplan

int main(int argc, char** argv) {
  const gradplan::Tool tool{
      .name = "gradplan-archive", .overview = gradplan::kOverview, .statusOnError = 2};
  return tool.main(argc, argv, gradplan::run);
}
