// The only file that needs CUDA's headers.

#include "runtime/api/trainer/nccl_backend.h"

#ifdef USE_C10D_NCCL
#include "runtime/memory/device_room.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace gradplan {

#ifdef USE_C10D_NCCL

// As the library loads, since a trainer may make its own group.
[[gnu::constructor]] static void supplyMemoryFraction() {
  useMemoryFraction([](c10::Device device) {
    return c10::cuda::CUDACachingAllocator::getMemoryFraction(device.index());
  });
}

c10::intrusive_ptr<c10d::Backend> makeNccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                           int size, std::chrono::milliseconds timeout,
                                           c10::Device device) {
  const c10::DeviceIndex gpus = c10::cuda::device_count();
  TORCH_CHECK(device.index() < gpus, "gradplan: this rank needs ", device, ", and there are ",
              static_cast<unsigned>(gpus), " GPUs");
  c10::cuda::set_device(device.index());
  const auto options = Nccl::Options::create();
  options->timeout = timeout;
  c10::intrusive_ptr<c10d::Backend> backend = c10::make_intrusive<Nccl>(store, rank, size, options);
  backend->setBoundDeviceId(device);
  return backend;
}

#else

c10::intrusive_ptr<c10d::Backend> makeNccl(const c10::intrusive_ptr<c10d::Store>&, int, int,
                                           std::chrono::milliseconds, c10::Device) {
  TORCH_CHECK(false, "gradplan: this build cannot use GPUs. Build it again against a torch with "
                     "CUDA, with the CUDA Toolkit installed");
}

#endif

} // namespace gradplan
