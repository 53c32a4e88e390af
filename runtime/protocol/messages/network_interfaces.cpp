#include "runtime/protocol/messages/network_interfaces.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallVector.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>
#include <vector>

namespace gradplan {
namespace {

struct Interface {
  std::string name;
  std::string address;
};

/// Empty for anything but an IP address.
std::string toText(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address && (address->sa_family == AF_INET || address->sa_family == AF_INET6))
    getnameinfo(address, sizeof(sockaddr_storage), text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
  return text.data();
}

std::vector<Interface> runningInterfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0)
    return {};
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    std::string address = toText(entry->ifa_addr);
    // A link-local address carries this host's own number for the link, after a percent sign.
    if ((entry->ifa_flags & IFF_RUNNING) && !address.empty() && !llvm::is_contained(address, '%'))
      interfaces.push_back({entry->ifa_name, std::move(address)});
  }
  freeifaddrs(list);
  return interfaces;
}

/// Connecting a datagram socket sends nothing, and has the kernel choose the route.
std::optional<std::string> routeTo(const std::string& host) {
  const addrinfo wanted{.ai_socktype = SOCK_DGRAM};
  addrinfo* target = nullptr;
  if (host.empty() || getaddrinfo(host.c_str(), "1", &wanted, &target) != 0)
    return std::nullopt;
  const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const auto release = llvm::make_scope_exit([&] {
    if (probe >= 0)
      close(probe);
    freeaddrinfo(target);
  });
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (probe < 0 || connect(probe, target->ai_addr, target->ai_addrlen) != 0 ||
      getsockname(probe, source, &size) != 0)
    return std::nullopt;
  for (const Interface& interface : runningInterfaces()) {
    if (interface.address == toText(source))
      return interface.name;
  }
  return std::nullopt;
}

std::string hostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

/// A list of prefixes. `^` before it excludes them, and `=` makes them whole names.
bool matches(llvm::StringRef filter, llvm::StringRef name) {
  const bool excludes = filter.consume_front("^");
  const bool isExact = filter.consume_front("=");
  llvm::SmallVector<llvm::StringRef> entries;
  filter.split(entries, ',', /*MaxSplit=*/-1, /*KeepEmpty=*/false);
  return excludes != llvm::any_of(entries, [&](llvm::StringRef entry) {
           return (isExact ? name : name.take_front(entry.size())) == entry;
         });
}

std::optional<std::string> ncclInterface(llvm::StringRef filter) {
  std::vector<std::string> names;
  for (const Interface& interface : runningInterfaces())
    names.push_back(interface.name);
  return chooseAsNccl(filter, names);
}

} // namespace

std::optional<std::string> chooseAsNccl(llvm::StringRef setting,
                                        llvm::ArrayRef<std::string> names) {
  using Filters = llvm::SmallVector<llvm::StringRef>;
  for (const llvm::StringRef filter :
       setting.empty() ? Filters{"ib", "^docker,lo,virbr", "docker", "lo"} : Filters{setting}) {
    for (const std::string& name : names) {
      if (matches(filter, name))
        return name;
    }
  }
  return std::nullopt;
}

std::optional<std::string> chooseInterface(int choice, const std::string& storeHost) {
  const llvm::StringRef gloo = llvm::StringRef(std::getenv("GLOO_SOCKET_IFNAME")).split(',').first;
  const llvm::StringRef nccl = std::getenv("NCCL_SOCKET_IFNAME");
  if (choice == 0)
    return gloo.empty() ? ncclInterface(nccl) : gloo.str();
  if (!nccl.empty())
    return ncclInterface(nccl);
  if (!gloo.empty())
    return std::nullopt;
  return routeTo(choice == 1 ? storeHost : hostName());
}

} // namespace gradplan
