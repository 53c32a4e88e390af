#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/FormatVariadic.h>

#include <concepts>
#include <functional>
#include <string>
#include <vector>

namespace gradplan {

/// A JSON value, as its indented text. Clang cannot compile LLVM 14's own JSON.h as C++20.
class Json {
public:
  using Member = std::pair<llvm::StringRef, Json>;

  Json(std::nullptr_t) : text_("null") {}
  Json(std::same_as<bool> auto flag) : text_(flag ? "true" : "false") {}
  Json(int64_t number) : text_(std::to_string(number)) {}
  Json(std::same_as<double> auto number) : text_(llvm::formatv("{0:f3}", number)) {}
  Json(llvm::StringRef words);
  Json(const char* words) : Json(llvm::StringRef(words)) {}
  Json(const std::string& words) : Json(llvm::StringRef(words)) {}

  static Json array(llvm::ArrayRef<Json> items);
  static Json object(llvm::ArrayRef<Member> members);

  const std::string& text() const { return text_; }

private:
  static Json enclose(char open, llvm::ArrayRef<std::string> parts, char close);

  std::string text_;
};

/// An array of what `convert` makes of each entry.
template <typename Entries, typename Convert = std::identity>
Json each(const Entries& entries, Convert convert = {}) {
  std::vector<Json> items;
  items.reserve(entries.size());
  for (const auto& entry : entries)
    items.emplace_back(convert(entry));
  return Json::array(items);
}

} // namespace gradplan
