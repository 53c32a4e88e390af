// The planner alone. It loads no torch, so commands that only read a file start at once.

#include "passes/advice.h"
#include "passes/fit.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/devices.h"
#include "planner/cost/links.h"
#include "planner/cost/sizes.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"
#include "planner/report/job/job_words.h"
#include "planner/report/words.h"

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace gradplan {
namespace {

namespace py = pybind11;

template <typename T>
T orRaise(llvm::Expected<T> result) {
  if (!result)
    throw py::value_error(llvm::toString(result.takeError()));
  return std::move(*result);
}

template <typename Enum>
std::optional<Enum> enumerator(const std::optional<std::string>& word) {
  const std::optional<Enum> value = word ? fromSpelling<Enum>(*word) : std::nullopt;
  if (word && !value)
    throw py::value_error("unknown choice: " + *word);
  return value;
}

using Text = std::optional<std::string>;
using Count = std::optional<uint32_t>;

void bindTarget(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init([](Text link, Count ranks, std::optional<int64_t> cap, Count gpusPerNode,
                       Count nicsPerNode, const Text& device, const Text& optimizer,
                       Count microBatches, bool gradientViews, const Text& ddpSetting,
                       Text memoryBudget, std::optional<bool> shardOptimizer, const Text& trainer,
                       const Text& usualOptimizer, std::optional<bool> hasWrapper) {
             return Target{std::move(link),
                           ranks,
                           cap,
                           gpusPerNode,
                           nicsPerNode,
                           device ? std::optional(orRaise(parseDevice(*device))) : std::nullopt,
                           enumerator<Optimizer>(optimizer),
                           microBatches,
                           gradientViews,
                           enumerator<DdpSetting>(ddpSetting),
                           std::move(memoryBudget),
                           shardOptimizer,
                           enumerator<Trainer>(trainer),
                           enumerator<Optimizer>(usualOptimizer),
                           hasWrapper};
           }),
           py::arg("link") = py::none(), py::arg("ranks") = py::none(),
           py::arg("bucket_cap_bytes") = py::none(), py::arg("gpus_per_node") = py::none(),
           py::arg("nics_per_node") = py::none(), py::arg("device") = py::none(),
           py::arg("optimizer") = py::none(), py::arg("micro_batches") = py::none(),
           py::arg("gradient_views") = false, py::arg("ddp_setting") = py::none(),
           py::arg("memory_budget") = py::none(), py::arg("shard_optimizer") = py::none(),
           py::arg("trainer") = py::none(), py::arg("usual_optimizer") = py::none(),
           py::arg("has_wrapper") = py::none());

  module.attr("DEVICES") = deviceNames();
  module.attr("USUAL_DEVICE") = kUsualDevice;
  module.attr("OPTIMIZERS") = kSpelling<Optimizer>;
  module.def("device_memory",
             [](const std::string& text) { return orRaise(parseDevice(text)).memory; });
  module.def("check_budget", [](const std::string& text) { orRaise(parseBudget(text)); });
  module.def("check_typed_budget",
             [](const std::string& text) { orRaise(parseTypedBudget(text)); });
  module.def("check_cluster", [](const Text& link, Count ranks, Count gpus, Count nics) {
    orRaise(linkOf({link.value_or(kUsualLink), ranks.value_or(kUsualRanks), gpus, nics}));
  });
}

void bindFit(py::module_& module) {
  py::class_<FitTable>(module, "FitTable")
      .def("words", [](const FitTable& self) { return describe(self); })
      .def("json", fitAsJson);
  module.def("search_fit", [](const py::function& trace, std::vector<Count> checkpointEvery,
                              bool mayQuantize, int64_t leastBatch, const Target& target) {
    const auto traceStep = [&](const Setup& setup, int64_t batch) {
      return trace(setup.checkpointEvery, setup.quantized, setup.lastSaving.has_value(), batch)
          .cast<std::string>();
    };
    return orRaise(
        searchFit(traceStep, {std::move(checkpointEvery), mayQuantize, leastBatch}, target));
  });
}

void bindSchedule(py::module_& module) {
  py::class_<Schedule>(module, "Schedule")
      .def_static("open", [](const std::string& text) { return orRaise(openText(text)); })
      .def_static(
          "plan",
          [](const std::string& text, const Target& target,
             const std::function<std::string()>& traceInChunks) {
            return orRaise(planText(text, target, traceInChunks));
          },
          py::arg("text"), py::arg("target"), py::arg("trace_in_chunks") = py::none())
      .def("advise",
           [](Schedule& self, const std::vector<std::string>& kinds, int64_t batch,
              int64_t leastBatch, int64_t length, const py::function& replan) {
             Adjustable adjustable{{}, batch, leastBatch, length};
             for (const std::string& kind : kinds)
               adjustable.kinds.push_back(enumerator<ChangeKind>(kind).value_or(ChangeKind()));
             if (self.findings.memory)
               self.findings.memory->remedies = advise(self, adjustable, [&](const auto& options) {
                 return py::cast<std::optional<Schedule>>(replan(options));
               });
           })
      .def("text", [](const Schedule& self) { return py::bytes(print(self)); })
      .def("summary", summarize)
      .def("chunks_loss", [](const Schedule& self) { return self.program.chunksLoss; })
      .def("answer",
           [](const Schedule& self, bool colour) { return answer(self, predict(self), {colour}); })
      .def("words", [](const Schedule& self, bool colour,
                       bool brief) { return explain(self, predict(self), {colour, brief}); })
      .def("warnings", [](const Schedule& self,
                          bool colour) { return explainWarnings(self.findings, {colour}); })
      .def("json", [](const Schedule& self) { return explainAsJson(self, predict(self)); })
      .def("html",
           [](const Schedule& self, const std::string& title) {
             return explainAsHtml(self, predict(self), title);
           })
      .def("diff", [](const Schedule& self, const Schedule& other, bool withDecisions) {
        return diff(self, other, withDecisions ? DiffScope::Decisions : DiffScope::Findings);
      });
}

} // namespace
} // namespace gradplan

PYBIND11_MODULE(_planner, module) {
  gradplan::bindTarget(module);
  gradplan::bindSchedule(module);
  gradplan::bindFit(module);
}
