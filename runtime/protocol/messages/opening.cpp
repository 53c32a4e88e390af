#include "runtime/protocol/messages/opening.h"

#include <llvm/ADT/STLExtras.h>

namespace gradplan {

Words Opening::encode() {
  Words words;
  if (wrapperOrder)
    llvm::append_range(words, wrapperOrder->bytes());
  for (const Presence presence : presences)
    words.push_back(static_cast<int64_t>(presence));
  return words;
}

void Opening::decode(llvm::ArrayRef<int64_t> merged) {
  const int64_t* word = merged.begin();
  for (uint8_t& byte : wrapperOrder ? wrapperOrder->bytes() : llvm::MutableArrayRef<uint8_t>())
    byte = *word++;
  for (Presence& presence : presences)
    presence = static_cast<Presence>(*word++);
}

} // namespace gradplan
