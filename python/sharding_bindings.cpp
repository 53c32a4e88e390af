// What fits gradients and optimizer state into a budget. Calls release the GIL.

#include "python/bindings.h"

#include "runtime/api/optimizer_shards.h"
#include "runtime/memory/budget.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

namespace gradplan {

/// Python has the optimizers, and makes the budget at the first forward.
struct PythonAccess {
  static void useBudget(DataParallel& wrapper, const std::shared_ptr<Budget>& budget) {
    const auto lock = Coordinator::get().lock();
    wrapper.model_->useBudget(budget);
  }
  static void setSharding(DataParallel& wrapper, bool shards) {
    const auto lock = Coordinator::get().lock();
    wrapper.model_->shardsOptimizer = shards;
  }
};

void bindSharding(pybind11::module_& module) {
  namespace py = pybind11;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  using Shards = OptimizerShards;

  module.def("use_budget", PythonAccess::useBudget, WithoutGil());
  module.def("set_sharding", PythonAccess::setSharding, WithoutGil());
  module.def("is_crowded", [](Budget& budget, int64_t gradientBytes) {
    const std::optional<MemoryReading> reading = budget.read();
    return reading && isCrowded(*reading, gradientBytes);
  });

  py::class_<Shards, std::shared_ptr<Shards>>(module, "OptimizerShards",
                                              py::release_gil_before_calling_cpp_dtor())
      .def_static("occasion", &Shards::occasion, WithoutGil())
      .def_static("consider", &Shards::consider, WithoutGil())
      .def_static("before_exit", &Shards::beforeExit, WithoutGil())
      .def_readwrite("answer", &Shards::answer)
      .def_readonly("warning", &Shards::warning)
      .def("covers", &Shards::covers)
      .def("is_asked_for", &Shards::isAskedFor)
      .def("rank", &Shards::rank)
      .def("is_needed", &Shards::isNeeded)
      .def("begin_step", &Shards::beginStep, WithoutGil())
      .def("end_step", &Shards::endStep, WithoutGil())
      .def("keep_whole", &Shards::keepWhole, WithoutGil())
      .def("ask", &Shards::ask, WithoutGil());
}

} // namespace gradplan
