#include "gradplan/world.h"

#include "runtime/api/trainer/nccl_backend.h"
#include "runtime/c10d/torch_host.h"

#include <c10/util/env.h>
#include <llvm/ADT/StringExtras.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <iostream>

namespace gradplan {
namespace {

std::string setting(const char* name) {
  std::string value = c10::utils::get_env(name).value_or("");
  TORCH_CHECK_VALUE(!value.empty(), "gradplan: ", name, " is not set. Start the ranks with ",
                    "`torchrun --no-python`, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT");
  return value;
}

int number(const char* name, int least, int most) {
  const std::string text = setting(name);
  int value = 0;
  TORCH_CHECK_VALUE(llvm::to_integer(text, value, 10) && least <= value && value <= most,
                    "gradplan: ", name, " is '", text, "', and must be from ", least, " to ", most);
  return value;
}

c10::intrusive_ptr<c10d::Store> joinStore(int rank, int size, std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = number("MASTER_PORT", 1, UINT16_MAX);
  options.isServer = rank == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = size;
  options.timeout = timeout;
  // The agent's store may outlive a failed attempt, and its keys with it.
  return c10::make_intrusive<c10d::PrefixStore>(
      "gradplan-world/" + c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or(""),
      c10::make_intrusive<c10d::TCPStore>(setting("MASTER_ADDR"), options));
}

/// Does what `destroy_process_group` does in Python, when its last user lets go of it.
class SelfClosingGroup final : public c10d::ProcessGroup {
public:
  using ProcessGroup::ProcessGroup;
  ~SelfClosingGroup() override { close(); }

  // This comes before the destructor if there are weak references, and drops the backends.
  void release_resources() override {
    close();
    ProcessGroup::release_resources();
  }

private:
  // A shutdown waits for all collectives, which other ranks may never join after an error.
  void close() noexcept {
    try {
      std::uncaught_exceptions() > 0 ? abort() : shutdown();
    } catch (const std::exception& error) {
      std::cerr << "gradplan: cannot shut the process group down: " << messageOf(error) << '\n';
    }
  }
};

c10::intrusive_ptr<c10d::Backend> makeGloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                           int size, std::chrono::milliseconds timeout) {
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, size, c10d::ProcessGroupGloo::Options::create_default(timeout));
}

} // namespace

c10::intrusive_ptr<c10d::Backend> makeSideGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size,
                                               std::chrono::milliseconds timeout,
                                               const std::string& interface) {
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices = {
      c10d::ProcessGroupGloo::createDeviceForInterface(interface, /*lazyInit=*/true)};
  options->threads = 1;
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
}

World joinWorld(c10::DeviceType device, std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(device == c10::kCPU || device == c10::kCUDA,
                    "gradplan: joinWorld() knows no backend for ", device);
  const int size = number("WORLD_SIZE", 1, INT32_MAX);
  const int rank = number("RANK", 0, size - 1);
  const bool isGpu = device == c10::kCUDA;
  const c10::Device own(device, isGpu ? number("LOCAL_RANK", 0, INT8_MAX) : -1);
  const auto store = joinStore(rank, size, timeout);

  const auto type = isGpu ? c10d::ProcessGroup::NCCL : c10d::ProcessGroup::GLOO;
  const Group group = c10::make_intrusive<SelfClosingGroup>(store, rank, size);
  group->setDefaultBackend(type);
  group->setBackend(device, type,
                    isGpu ? makeNccl(store, rank, size, timeout, own)
                          : makeGloo(store, rank, size, timeout));
  return {group, own};
}

} // namespace gradplan
