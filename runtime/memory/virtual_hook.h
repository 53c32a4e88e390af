#pragma once

// torch has no hook that learns of a device allocation before it is made, and none for saved
// tensors that C++ can set. Nor can we put subclasses in place of its allocator and its engine,
// which are in use already. So we replace one entry of their virtual tables. The Itanium C++ ABI,
// which all of Linux follows, fixes the layout.

#include <llvm/Support/Memory.h>

#include <array>
#include <atomic>
#include <bit>

namespace gradplan {

/// From now on, `method` calls `hook` instead, for all objects of this one's class. `original` gets
/// the function that the hook must call, before the hook can run. Returns false, and changes
/// nothing, if the system forbids it.
template <typename Class, typename Result, typename... Arguments>
bool hookVirtual(Class& object, Result (Class::*method)(Arguments...),
                 Result (*hook)(Class*, Arguments...), Result (*&original)(Class*, Arguments...)) {
  using Function = decltype(hook);
  // A pointer to a virtual method holds its offset in the table. x86 adds 1, which the division
  // drops.
  const size_t offset = std::bit_cast<std::array<size_t, 2>>(method).front();
  Function& entry = (*reinterpret_cast<Function**>(&object))[offset / sizeof(Function)];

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
