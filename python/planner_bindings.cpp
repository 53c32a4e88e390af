// The planner alone. It loads no torch, so commands that only read a file start at once.

#include "passes/driver.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/links.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"
#include "planner/report/words.h"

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

void bindPlanner(py::module_& module) {
  py::class_<Schedule>(module, "Schedule")
      .def_static("open", [](const std::string& text) { return orRaise(openText(text)); })
      .def_static("plan",
                  [](const std::string& text, std::optional<std::string> link,
                     std::optional<uint32_t> ranks, std::optional<int64_t> cap) {
                    return orRaise(planText(text, {std::move(link), ranks, cap}));
                  })
      .def("text", [](const Schedule& self) { return py::bytes(print(self)); })
      .def("summary", summarize)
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
  module.def("check_link", [](const std::string& text) { orRaise(parseLink(text)); });
}

} // namespace
} // namespace gradplan

PYBIND11_MODULE(_planner, module) {
  gradplan::bindPlanner(module);
}
