#include "planner/report/json.h"

#include "planner/ir/text/printable.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {

Json::Json(llvm::StringRef words) {
  const auto escape = [](uint32_t point, llvm::StringRef /*bytes*/) {
    return "\\u" + llvm::utohexstr(0x10000 + point).substr(1);
  };
  for (const char c : asUtf8(words))
    text_ += c == '"' || c == '\\' ? escape(c, {}) : std::string(1, c);
  text_ = '"' + escapeControls(text_, escape) + '"';
}

Json Json::enclose(char open, llvm::ArrayRef<std::string> parts, char close) {
  Json json = nullptr;
  json.text_ = open;
  const std::string body = llvm::join(parts, ",\n");
  if (!body.empty()) {
    for (const llvm::StringRef line : llvm::split(body, '\n'))
      json.text_ += "\n  " + line.str();
    json.text_ += '\n';
  }
  json.text_ += close;
  return json;
}

Json Json::array(llvm::ArrayRef<Json> items) {
  std::vector<std::string> parts(items.size());
  llvm::transform(items, parts.begin(), [](const Json& item) { return item.text_; });
  return enclose('[', parts, ']');
}

Json Json::object(llvm::ArrayRef<Member> members) {
  std::vector<std::string> parts(members.size());
  llvm::transform(members, parts.begin(), [](const Member& member) {
    return Json(member.first).text_ + ": " + member.second.text_;
  });
  return enclose('{', parts, '}');
}

} // namespace gradplan
