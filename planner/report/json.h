#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>

namespace gradplan {

using Json = nlohmann::ordered_json;

/// Indented, and in ASCII, so that no name can drive a terminal.
inline std::string textOf(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

template <typename Value>
Json orNull(const std::optional<Value>& value) {
  return value ? Json(*value) : nullptr;
}

/// An array of what `convert` makes of each entry.
template <typename Entries, typename Convert>
Json each(const Entries& entries, Convert convert) {
  Json items = Json::array();
  for (const auto& entry : entries)
    items.emplace_back(convert(entry));
  return items;
}

} // namespace gradplan
