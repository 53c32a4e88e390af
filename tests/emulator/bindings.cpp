#include "tests/emulator/backend.h"
#include "tests/emulator/device.h"
#include "tests/emulator/kernels.h"
#include "tests/emulator/timeline.h"

#include <torch/csrc/utils/pybind.h>

namespace emulator {
namespace {

void sleep(double seconds) {
  TORCH_CHECK_VALUE(std::isfinite(seconds) && seconds >= 0, "emu: cannot sleep for ", seconds,
                    " s");
  timeline().sleep(keyOf(currentStream()), seconds);
}

void setSpeeds(double launch, double flops, double bandwidth, double latency, double link) {
  TORCH_CHECK_VALUE(launch >= 0 && latency >= 0 && flops > 0 && bandwidth > 0 && link > 0,
                    "emu: rates must be positive, and times must not be negative");
  timeline().setSpeeds({launch, flops, bandwidth, latency, link});
}

void bind(py::module_& module) {
  module.attr("DEVICE_COUNT") = static_cast<int>(kDeviceCount);
  module.def("make_backend", makeBackend);
  module.def("ignore_syncs", [](bool ignore) { return timeline().ignoreSyncs(ignore); });

  module.def(
      "take_findings", [] { return timeline().takeFindings(); },
      "How often each race was seen since the last call, by its description.");
  module.def(
      "take_syncs", [] { return timeline().takeSyncs(); },
      "How often the host waited for the device since the last call, by the reason.");
  module.def(
      "is_ordered_after_collectives",
      [] { return timeline().followsAllCollectives(keyOf(currentStream())); },
      "Whether the current stream's next kernel would follow every collective issued so far.");
  module.def(
      "host_seconds", [] { return timeline().hostSeconds(); },
      "The host's virtual time, which only launches, polls and syncs move.");

  module.def("sleep", sleep, py::arg("seconds"),
             "Occupies the current stream for this much virtual time. The host does not wait.");
  const Speeds usual;
  module.def("set_speeds", setSpeeds, py::arg("launch") = usual.launchSeconds,
             py::arg("flops") = usual.flopsPerSecond,
             py::arg("memory") = usual.memoryBytesPerSecond,
             py::arg("latency") = usual.latencySeconds, py::arg("link") = usual.linkBytesPerSecond,
             "`launch` and `latency` are seconds, and the others flops or bytes per second. Those "
             "left out go back to their defaults.");
}

} // namespace
} // namespace emulator

PYBIND11_MODULE(_emulator, module) {
  emulator::registerDevice();
  emulator::registerKernels();
  emulator::bind(module);
}
