#pragma once

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>

#include <cstddef>
#include <optional>

namespace gradplan {

/// Specialised with the text form of each enumerator, in declaration order.
template <typename Enum>
inline constexpr auto kSpelling = nullptr;

template <typename Enum>
llvm::StringRef spell(Enum value) {
  return kSpelling<Enum>.at(static_cast<size_t>(value));
}

template <typename Enum>
std::optional<Enum> fromSpelling(llvm::StringRef word) {
  const auto& words = kSpelling<Enum>;
  const auto found = llvm::find(words, word);
  if (found == words.end())
    return std::nullopt;
  return static_cast<Enum>(found - words.begin());
}

} // namespace gradplan
