#pragma once

#include <string_view>

namespace gradplan {

/// From now on, calls `listener` just before each collective that the model issues during a
/// backward pass, on any process group, from the thread that issues it. Call it once.
void tapCollectives(void (*listener)(std::string_view name));

/// While one lives, this thread's collectives are not the model's.
class OwnCollectives {
public:
  OwnCollectives();
  ~OwnCollectives();
  OwnCollectives(const OwnCollectives&) = delete;
  OwnCollectives& operator=(const OwnCollectives&) = delete;

private:
  bool outer_;
};

} // namespace gradplan
