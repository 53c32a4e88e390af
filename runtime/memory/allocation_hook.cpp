// torch has no hook that learns of a device allocation before it is made, or can retry one. Nor can
// we put our own allocator in front of CUDA's: that class has dozens of virtual methods, which
// change with each release, and a CPU build of torch lacks it. So we replace the one entry of its
// virtual table. The Itanium C++ ABI, which all of Linux follows, fixes the layout.

#include "runtime/memory/allocation_hook.h"

#include <llvm/Support/Memory.h>

#include <array>
#include <atomic>
#include <bit>

namespace gradplan {

bool hookAllocations(c10::Allocator& allocator, Allocate hook, Allocate& original) {
  // A pointer to a virtual method holds its offset in the table. x86 adds 1, which the division
  // drops.
  const auto method = std::bit_cast<std::array<size_t, 2>>(&c10::Allocator::allocate);
  Allocate* const table = *reinterpret_cast<Allocate**>(&allocator);
  Allocate& entry = table[method.front() / sizeof(Allocate)];

  // The page stays writable, since it may have been so before.
  using llvm::sys::Memory;
  if (Memory::protectMappedMemory({static_cast<void*>(&entry), sizeof entry},
                                  Memory::MF_READ | Memory::MF_WRITE))
    return false;
  original = entry;
  std::atomic_ref(entry).store(hook);
  return true;
}

} // namespace gradplan
