// Every ProcessGroup collective is a `c10d::` operator, and every operator passes the dispatcher's
// BackendSelect key, where these have no kernel. Ours there sees them at no cost to other
// operators.

#include "runtime/torch/collective_tap.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>
#include <torch/library.h>

#include <array>

namespace gradplan {
namespace {

/// Ranks need not issue the same number of these, so they cannot mark a place in a shared order.
constexpr std::array<llvm::StringRef, 4> kNotCollectives{"send", "recv", "recv_any_source",
                                                         "check_for_nan"};

void (*tapListener)(std::string_view) = nullptr;
thread_local bool issuingOwn = false;

llvm::StringRef shortName(llvm::StringRef name) {
  return name.rsplit(':').second.trim('_');
}

void tap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!issuingOwn)
    tapListener(shortName(op.operator_name().name));
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

} // namespace

void tapCollectives(void (*listener)(std::string_view)) {
  tapListener = listener;
  // Never destroyed: other threads may be inside the dispatcher when the process exits.
  static auto* const library = new torch::Library(
      torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && !llvm::is_contained(kNotCollectives, shortName(op.name)))
      library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<&tap>());
  }
}

OwnCollectives::OwnCollectives() : outer_(std::exchange(issuingOwn, true)) {}

OwnCollectives::~OwnCollectives() {
  issuingOwn = outer_;
}

} // namespace gradplan
