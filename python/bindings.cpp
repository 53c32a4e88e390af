// Converts and forwards. Calls release the GIL: the engine's threads need it while they hold the
// runtime's lock.

#include "python/bindings.h"
#include "gradplan/data_parallel.h"
#include "gradplan/tracing.h"

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/utils/pybind.h>

namespace gradplan {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Lets Python end a forward at a known moment, on the thread that began it.
class ForwardScope {
public:
  explicit ForwardScope(DataParallel& owner) : forward_(std::in_place, owner) {}

  void finish(const std::vector<at::Tensor>& outputs) {
    if (forward_)
      forward_->finish(outputs);
  }
  void close() { forward_.reset(); }

private:
  std::optional<DataParallel::Forward> forward_;
};

void connect(DataParallel& self, const SideBackendFactory& makeBackend,
             const NamedTensors& buffers) {
  /// The runtime takes any std::exception of the factory for a failure to connect. Ctrl-C is none.
  struct Exit {
    std::exception_ptr error;
  };
  const auto passingExits = [&](auto&&... arguments) {
    try {
      return makeBackend(arguments...);
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire held;
      if (error.matches(PyExc_Exception))
        throw;
      throw Exit{std::current_exception()}; // NOLINT(bugprone-std-exception-baseclass)
    }
  };
  try {
    self.connectWith(makeBackend ? passingExits : SideBackendFactory(), buffers);
  } catch (const Exit& exit) {
    std::rethrow_exception(exit.error);
  }
}

/// Counts the signs that some module has gained a parameter.
std::atomic<uint64_t> moduleChanges = 0;

/// Steady steps then run no Python at the end of backward, and need no GIL there.
void watchParameters(DataParallel& self, std::function<NamedTensors()> list) {
  self.watchParameters([list = std::move(list), seen = moduleChanges.load()]() mutable {
    const uint64_t now = moduleChanges;
    auto listed = now == seen ? std::nullopt : std::optional(list());
    seen = now;
    return listed;
  });
}

void bindDataParallel(py::module_& module) {
  py::class_<UnevenInputs>(module, "UnevenInputs")
      .def(py::init<bool, std::function<void()>, std::function<void(int)>>());

  // Destroying a backend joins threads that may need the GIL.
  py::class_<DataParallel>(module, "DataParallel", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const NamedTensors& parameters, Group group,
                       std::optional<int64_t> bucketCapBytes, std::optional<std::string> plan,
                       bool strict, bool syncUnwrapped, bool gradientsAsViews, bool lazyBuckets,
                       uint32_t auditedRounds, bool timesRounds) {
             return std::make_unique<DataParallel>(
                 parameters, std::move(group),
                 Options{bucketCapBytes, std::move(plan), strict, syncUnwrapped, gradientsAsViews,
                         std::nullopt, nullptr, lazyBuckets, std::nullopt, auditedRounds,
                         timesRounds});
           }),
           py::arg("parameters"), py::arg("group"), py::arg("bucket_cap_bytes"), py::arg("plan"),
           py::arg("strict"), py::arg("sync_unwrapped"), py::arg("gradients_as_views"),
           py::arg("lazy_buckets"), py::arg("audited_rounds"), py::arg("times_rounds"))
      .def("connect", connect, WithoutGil())
      .def("connect_in_first_round", &DataParallel::connectInFirstRound, WithoutGil())
      .def("is_connected", &DataParallel::isConnected, WithoutGil())
      .def("watch_parameters", watchParameters, WithoutGil())
      .def("parameters", &DataParallel::parameters, WithoutGil())
      .def_property("syncs_gradients", &DataParallel::syncsGradients,
                    &DataParallel::setSyncsGradients)
      .def("sync_next_backward", &DataParallel::syncNextBackward, WithoutGil())
      .def("compress_to", &DataParallel::compressTo, WithoutGil())
      .def("set_comm_hook", &DataParallel::setDeferredCommHook, WithoutGil())
      .def("expect_uneven_inputs", &DataParallel::expectUnevenInputs, WithoutGil())
      .def("run_out_of_inputs", &DataParallel::runOutOfInputs, WithoutGil())
      .def("shadow_round", &DataParallel::shadowRound, WithoutGil())
      .def("counts", &DataParallel::counts, WithoutGil())
      .def("plan", &DataParallel::plan, WithoutGil())
      .def("trace", &DataParallel::trace, WithoutGil())
      .def("explain", &DataParallel::explain, WithoutGil())
      .def("audit", &DataParallel::audit, WithoutGil())
      .def("summarize", &DataParallel::summarize, WithoutGil())
      .def("start_timeline", &DataParallel::startTimeline, WithoutGil())
      .def("take_timeline", &DataParallel::takeTimeline, WithoutGil());

  py::class_<ForwardScope>(module, "Forward", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](DataParallel& owner) {
        const py::gil_scoped_release released;
        return std::make_unique<ForwardScope>(owner);
      }))
      .def("finish", &ForwardScope::finish, WithoutGil())
      .def("close", &ForwardScope::close, WithoutGil());

  py::class_<Counts>(module, "Counts")
      .def_readonly("rounds", &Counts::rounds)
      .def_readonly("buckets_launched", &Counts::bucketsLaunched)
      .def_readonly("buckets_overlapped", &Counts::bucketsOverlapped)
      .def_readonly("repairs", &Counts::repairs)
      .def_readonly("bytes", &Counts::bytes)
      .def_readonly("plans", &Counts::plans);

  py::class_<AuditResult>(module, "AuditResult")
      .def_readonly("is_over", &AuditResult::isOver)
      .def_readonly("has_failed", &AuditResult::hasFailed)
      .def_readonly("has_passed_a_round", &AuditResult::hasPassedARound)
      .def_readonly("words", &AuditResult::words);

  py::class_<RunSummary>(module, "RunSummary")
      .def_readonly("words", &RunSummary::words)
      .def_readonly("json", &RunSummary::json);
}

void bindTracing(py::module_& module) {
  py::class_<StepTrace>(module, "StepTrace", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const NamedTensors& parameters, std::vector<at::Tensor> buffers,
                       std::string device, double flopsPerSecond) {
        const py::gil_scoped_release released;
        return std::make_unique<StepTrace>(
            parameters, TraceOptions{std::move(device), flopsPerSecond, std::move(buffers),
                                     /*metaActsAsDevice=*/true});
      }))
      .def("begin_forward",
           [](StepTrace& self, const std::vector<at::Tensor>& inputs) {
             self.beginForwardOn(inputs);
           })
      .def("enter_module", &StepTrace::enterModule)
      .def("leave_module", &StepTrace::leaveModule)
      .def("end_forward", [](StepTrace& self,
                             const std::vector<at::Tensor>& outputs) { self.endForward(outputs); })
      .def("passes", &StepTrace::passes)
      .def("awaits_backward", &StepTrace::awaitsBackward)
      .def("close", &StepTrace::close, WithoutGil())
      .def("graph", [](const StepTrace& self, const std::vector<std::string>& assumptions,
                       const JobSettings& settings) {
        return py::bytes(self.graph(assumptions, settings));
      });

  py::class_<ArchiveStep>(module, "ArchiveStep")
      .def(py::init<std::vector<std::string>, int64_t, int64_t, std::vector<std::string>, int,
                    double, std::string>());
  module.def("trace_archive", &traceArchive, WithoutGil());
}

/// Python runs a signal's handler only when asked, and only on its main thread.
void runSignalHandlers() {
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0)
    throw py::error_already_set();
}

void bindErrors(py::module_& module) {
  // Without this, a c10::Error would lose its type and print a C++ backtrace.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
  // A ValueError by nature, and a RuntimeError for code that expects DDP's.
  const py::tuple bases =
      py::make_tuple(py::handle(PyExc_ValueError), py::handle(PyExc_RuntimeError));
  py::register_local_exception<MismatchError>(module, "MismatchError", bases).doc() =
      "A plan that is damaged or is for another model, or ranks that differ from one another.";
}

} // namespace
} // namespace gradplan

PYBIND11_MODULE(_native, module) {
  gradplan::bindErrors(module);
  gradplan::bindDataParallel(module);
  gradplan::bindTracing(module);
  gradplan::bindBudget(module);
  gradplan::bindSharding(module);
  gradplan::setInterruptCheck(gradplan::runSignalHandlers);
  module.def("after_optimizer_step", gradplan::afterOptimizerStep, gradplan::WithoutGil());
  module.def("note_module_change", [](const pybind11::args&) { gradplan::moduleChanges += 1; });
  module.def("say_goodbye", gradplan::sayGoodbye, gradplan::WithoutGil());
  module.def(
      "copy_from_rank",
      [](const gradplan::Group& group, const std::vector<at::Tensor>& tensors, int source) {
        gradplan::copyFromRank(group, tensors, source);
      },
      gradplan::WithoutGil());
}
