// These calls keep the GIL. They are short, and the tracker never waits for the GIL while it holds
// its lock.

#include "python/bindings.h"

#include "gradplan/data_parallel.h"
#include "runtime/memory/budget.h"
#include "runtime/memory/meters.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

namespace gradplan {

void bindBudget(pybind11::module_& module) {
  namespace py = pybind11;

  py::enum_<CheckpointReason>(module, "CheckpointReason")
      .value("DETACHED", CheckpointReason::Detached)
      .value("CUSTOM", CheckpointReason::Custom)
      .value("FOREIGN", CheckpointReason::Foreign);

  py::class_<Budget, std::shared_ptr<Budget>>(module, "Budget")
      .def(py::init<const std::optional<std::string>&, const NamedWeights&, const NamedWeights&,
                    bool, bool>())
      .def("set_weights", &Budget::setWeights)
      .def("has_stale_weights",
           [](const Budget& self) { return self.context().weights->isStale(); })
      .def("is_between_steps",
           [](const Budget& self) { return self.context().tracker->isBetweenSteps(); })
      .def("begin_forward", &Budget::beginForward)
      .def("remove", &Budget::remove)
      .def("leave_alone", &Budget::leaveAlone)
      .def("explain", &Budget::explain)
      .def("steps", [](const Budget& self) { return self.context().tracker->totals().steps; })
      .def("summarize",
           [](const Budget& self, std::string model) {
             RunRecord run{.model = std::move(model), .device = self.context().device.str()};
             self.addTo(run);
             return RunSummary{runInWords(run), runAsJson(run)};
           })
      .def("choices", [](const Budget& self) {
        std::vector<std::pair<std::string, std::string>> all;
        for (const NamedChoice& choice : self.choices())
          all.emplace_back(choice.name, spell(choice.reason));
        return all;
      });

  py::class_<SegmentScope>(module, "Segment")
      .def_static("can_begin", &SegmentScope::canBegin)
      .def_static("has_other_hooks", &SegmentScope::hasOtherHooks)
      .def_static("is_in_segment", &SegmentScope::isInSegment)
      .def_static("is_in_checkpoint", &SegmentScope::isInCheckpoint)
      .def_static("of_block",
                  [](const Budget& budget, std::string name) {
                    return std::make_unique<SegmentScope>(budget.context(), std::move(name));
                  })
      .def_static("of_checkpoint",
                  [](const Budget* budget, std::function<void()> function,
                     const std::vector<at::Tensor>& inputs, bool isReentrant) {
                    return std::make_unique<SegmentScope>(budget ? &budget->context() : nullptr,
                                                          std::move(function), inputs, isReentrant);
                  })
      .def("end", &SegmentScope::end);

  module.def("accumulated_leaf", [](const at::Tensor& alias) -> std::optional<at::Tensor> {
    const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(alias);
    if (!engine::accumulatedLeaf(accumulator.get()))
      return std::nullopt;
    const at::Tensor& leaf = engine::leafOf(*accumulator);
    const bool isSame = isPlain(alias) && isPlain(leaf) && leaf.is_alias_of(alias) &&
                        Geometry(leaf).describes(alias);
    return isSame ? std::optional(leaf) : std::nullopt;
  });
  module.def("count_cpu_memory", countCpuMemory);
  useMemoryFraction([](c10::Device device) {
    const py::gil_scoped_acquire held;
    const py::object read =
        py::module_::import("torch.cuda").attr("get_per_process_memory_fraction");
    return read(static_cast<int>(device.index())).cast<double>();
  });
}

} // namespace gradplan
