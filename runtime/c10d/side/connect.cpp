// The ranks agree on each step over the trainer's group, which is known to work. So none waits long
// for another that has failed, and a rank that has died shows as soon as it would under DDP.

#include "planner/ir/error.h"
#include "runtime/c10d/side/side_channel.h"
#include "runtime/c10d/side/sigpipe_guard.h"
#include "runtime/protocol/messages/network_interfaces.h"

#include <llvm/ADT/StringSet.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace gradplan {
namespace {

/// Short, because the ranks have just met. Gloo allows five times this for a connection.
constexpr std::chrono::seconds kConnectTimeout(2);

std::string hostOf(c10::intrusive_ptr<c10d::Store> store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get()))
    store = prefixed->getUnderlyingNonPrefixStore();
  const auto* remote = dynamic_cast<const c10d::TCPStore*>(store.get());
  return remote ? remote->getHost() : "";
}

} // namespace

std::unique_ptr<SideChannel> connectSideChannel(const Group& group, c10::Device device,
                                                const c10::intrusive_ptr<c10d::Store>& store,
                                                const SideBackendFactory& makeBackend) {
  const SigpipeGuard forGloosThreadsAndOurs;
  // Returns -1 if it holds on none.
  const auto lastRankWhere = [&](bool holds) {
    return mergeOverGroup(group, device, {holds ? group->getRank() : -1}, Combine::Max).get()[0];
  };
  std::string firstProblem;
  const auto worksOnAllRanks = [&](llvm::function_ref<void()> step) {
    std::optional<std::string> own;
    try {
      step();
    } catch (const std::exception& error) {
      own = llvm::StringRef(messageOf(error)).split('\n').first;
    }
    const int64_t failed = lastRankWhere(own.has_value());
    if (failed >= 0 && firstProblem.empty())
      firstProblem = own.value_or(compose("it failed on rank {0}", failed));
    return failed < 0;
  };

  llvm::StringSet<> tried;
  std::string interface;
  for (int choice = 0; choice < kInterfaceChoices; ++choice) {
    interface = chooseInterface(choice, hostOf(store)).value_or(interface);
    const bool isNew = tried.insert(interface).second;
    if (choice > 0 && lastRankWhere(isNew) < 0)
      continue;

    c10::intrusive_ptr<c10d::Backend> backend;
    std::unique_ptr<SideChannel> channel;
    const auto listen = [&] {
      TORCH_CHECK(store, "the process group has no store to meet in");
      TORCH_CHECK(makeBackend, "there is no Gloo for it");
      TORCH_CHECK(!interface.empty(), "no network interface is up, or matches NCCL_SOCKET_IFNAME");
      backend = makeBackend(c10::make_intrusive<c10d::PrefixStore>(std::to_string(choice), store),
                            group->getRank(), group->getSize(), kConnectTimeout, interface);
    };
    if (worksOnAllRanks(listen) &&
        worksOnAllRanks([&] { channel = std::make_unique<SideChannel>(backend); }))
      return channel;
  }
  if (group->getRank() == 0) {
    TORCH_WARN("gradplan: the ranks could not open a side channel (", firstProblem,
               "). Training is correct without one, but on a GPU the host waits for the device "
               "in each step. Set GLOO_SOCKET_IFNAME to an interface that joins the hosts.");
  }
  return nullptr;
}

} // namespace gradplan
