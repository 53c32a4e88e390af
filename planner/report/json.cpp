#include "planner/report/json.h"

#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {

Json::Json(llvm::StringRef words) : text_("\"") {
  for (const char c : asUtf8(words)) {
    if (static_cast<unsigned char>(c) < ' ' || c == '"' || c == '\\')
      text_ += "\\u00" + llvm::toHex(llvm::StringRef(&c, 1));
    else
      text_ += c;
  }
  text_ += '"';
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
