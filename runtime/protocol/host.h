#pragma once

#include <exception>
#include <string>

namespace gradplan {

/// What the protocol needs from the framework that it runs in. Any thread may call it.
class Host {
public:
  virtual ~Host() = default;

  virtual void warn(const std::string& message) const = 0;
  /// Whether a rerun must give the same bits, so that no decision may read a clock.
  virtual bool isDeterministic() const = 0;

  /// Without any backtrace.
  virtual std::string describe(const std::exception& error) const = 0;
  virtual bool isOutOfMemory(const std::exception& error) const = 0;
};

} // namespace gradplan
