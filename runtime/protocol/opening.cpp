#include "runtime/protocol/opening.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

Words Opening::encode() {
  Words words;
  // The maxima of a number and of its complement are complements only if all ranks gave the same.
  if (order)
    words = {static_cast<int64_t>(*order), static_cast<int64_t>(~*order)};
  if (rollCall)
    llvm::append_range(words, rollCall->bytes());
  for (const Presence presence : presences)
    words.push_back(static_cast<int64_t>(presence));
  return words;
}

void Opening::decode(llvm::ArrayRef<int64_t> merged) {
  const int64_t* word = merged.begin();
  if (order) {
    order = word[0] == ~word[1] ? order : std::nullopt;
    word += 2;
  }
  for (uint8_t& byte : rollCall ? rollCall->bytes() : llvm::MutableArrayRef<uint8_t>())
    byte = *word++;
  for (Presence& presence : presences)
    presence = static_cast<Presence>(*word++);
}

} // namespace gradplan
