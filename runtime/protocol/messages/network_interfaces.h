#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>

#include <optional>
#include <string>

namespace gradplan {

/// The first of the network interfaces `names` that NCCL would take, given `NCCL_SOCKET_IFNAME`.
std::optional<std::string> chooseAsNccl(llvm::StringRef setting, llvm::ArrayRef<std::string> names);

inline constexpr int kInterfaceChoices = 3;

/// This host's best interface for reaching the other ranks, for `choice` 0, and the next best for
/// the others. If `GLOO_SOCKET_IFNAME` or `NCCL_SOCKET_IFNAME` is set, only those are offered.
/// Otherwise they are NCCL's default, the route to `storeHost`, and that to the host's own name.
std::optional<std::string> chooseInterface(int choice, const std::string& storeHost);

} // namespace gradplan
