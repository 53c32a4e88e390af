// These calls keep the GIL. They are short or call back into Python, and the ledger never waits for
// the GIL while it holds its lock.

#include "python/budget_bindings.h"

#include "runtime/memory/cpu_meter.h"
#include "runtime/memory/device_room.h"
#include "runtime/memory/non_reentrant_call.h"
#include "runtime/memory/reentrant_call.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

namespace gradplan {

void bindBudget(pybind11::module_& module) {
  namespace py = pybind11;
  using Tensors = std::vector<at::Tensor>;

  py::enum_<CheckpointReason>(module, "CheckpointReason")
      .value("DETACHED", CheckpointReason::Detached)
      .value("CUSTOM", CheckpointReason::Custom)
      .value("FOREIGN", CheckpointReason::Foreign)
      .value("UNREPEATABLE", CheckpointReason::Unrepeatable);

  py::class_<Budget>(module, "Budget")
      .def(py::init<const std::optional<std::string>&, const Tensors&>())
      .def("watch_buffers", &Budget::watchBuffers)
      .def("begin_forward", [](Budget& self, const Tensors& all) { return self.beginForward(all); })
      .def("admits_segment", &Budget::admitsSegment)
      .def("leave_alone", &Budget::leaveAlone)
      .def("explain", &Budget::explain)
      .def("choices", [](const Budget& self) {
        std::vector<std::pair<std::string, std::string>> all;
        for (const auto& [name, reason] : self.choices())
          all.emplace_back(name, spell(reason));
        return all;
      });

  py::class_<ReentrantCall>(module, "ReentrantCall")
      .def(py::init([](Budget& budget, int64_t key, std::string name, const Tensors& inputs) {
        return std::make_unique<ReentrantCall>(budget, SegmentId{key, std::move(name)}, inputs);
      }))
      .def("forward", [](ReentrantCall& self, const ReentrantCall::Function& function,
                         const Tensors& inputs) { return self.forward(function, inputs); })
      .def("backward", [](ReentrantCall& self, const ReentrantCall::Function& function,
                          const Tensors& inputs) { return self.backward(function, inputs); });

  py::class_<NonReentrantCall::Saved>(module, "Saved").def("take", &NonReentrantCall::Saved::take);

  py::class_<NonReentrantCall, std::shared_ptr<NonReentrantCall>>(module, "NonReentrantCall")
      .def(py::init(
          [](Budget& budget, int64_t key, std::string name, const Tensors& inputs, bool isAdded) {
            return std::make_shared<NonReentrantCall>(budget, SegmentId{key, std::move(name)},
                                                      inputs, isAdded);
          }))
      .def("save", &NonReentrantCall::save)
      .def("finish", &NonReentrantCall::finish)
      .def("abandon", [](NonReentrantCall& self) { self.abandon(); })
      .def("give_way", &NonReentrantCall::giveWay)
      .def("has_given_way", &NonReentrantCall::hasGivenWay)
      .def("has_obstacle", [](const NonReentrantCall& self) { return self.obstacle().has_value(); })
      .def("changes_buffers", &NonReentrantCall::changesBuffers);

  module.def("count_cpu_memory", countCpuMemory);
  useMemoryFraction([](c10::Device device) {
    const py::gil_scoped_acquire held;
    const py::object read =
        py::module_::import("torch.cuda").attr("get_per_process_memory_fraction");
    return read(static_cast<int>(device.index())).cast<double>();
  });
}

} // namespace gradplan
