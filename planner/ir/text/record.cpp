#include "planner/ir/text/record.h"

#include "planner/ir/text/printable.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/raw_ostream.h>

namespace gradplan {
namespace {

std::string inHex(llvm::StringRef bytes) {
  std::string escaped;
  for (const char byte : bytes)
    escaped += '\\' + llvm::toHex(llvm::StringRef(&byte, 1));
  return escaped;
}

void printAtom(llvm::raw_ostream& out, llvm::StringRef atom) {
  std::string quoted;
  for (const char c : atom)
    quoted += c == '"' || c == '\\' ? inHex({&c, 1}) : std::string(1, c);
  quoted = escapeControls(quoted, [](uint32_t, llvm::StringRef bytes) { return inHex(bytes); });
  if (!atom.empty() && llvm::all_of(quoted, isBare))
    out << atom;
  else
    out << '"' << quoted << '"';
}

void printRecord(llvm::raw_ostream& out, const Record& record, unsigned indent) {
  llvm::ListSeparator space(" ");
  out.indent(indent);
  if (!record.keyword.empty())
    out << space << record.keyword;
  for (const std::string& word : record.words)
    printAtom(out << space, word);
  for (const auto& [key, value] : record.fields)
    printAtom(out << space << key << '=', value);
  for (const std::string& symbol : record.symbols)
    printAtom(out << space << '@', symbol);
  if (!record.body.empty()) {
    out << " {\n";
    for (const Record& child : record.body)
      printRecord(out, child, indent + 2);
    out.indent(indent) << '}';
  }
  out << '\n';
}

} // namespace

Record& Record::word(llvm::StringRef text) {
  words.push_back(text.str());
  return *this;
}

Record& Record::flag(llvm::StringRef name, bool isSet) {
  return isSet ? word(name) : *this;
}

Record& Record::field(llvm::StringRef key, llvm::StringRef value) {
  fields.emplace_back(key.str(), value.str());
  return *this;
}

Record& Record::field(llvm::StringRef key, int64_t value) {
  return field(key, std::to_string(value));
}

Record& Record::list(llvm::StringRef key, llvm::ArrayRef<uint32_t> numbers) {
  const auto words = llvm::map_range(numbers, [](uint32_t n) { return std::to_string(n); });
  return numbers.empty() ? *this : field(key, llvm::join(words, ","));
}

Record& Record::fieldUnless(llvm::StringRef key, int64_t value, int64_t assumed) {
  return value == assumed ? *this : field(key, value);
}

Record& Record::add(llvm::StringRef childKeyword) {
  body.emplace_back().keyword = childKeyword.str();
  return body.back();
}

std::string printFile(FileFormat format, const Record& file) {
  std::string text;
  llvm::raw_string_ostream out(text);
  out << "gradplan " << format.kind << ' ' << format.version << '\n';
  llvm::StringRef section;
  for (const Record& record : file.body) {
    if (std::exchange(section, record.keyword) != record.keyword)
      out << '\n';
    printRecord(out, record, 0);
  }
  out << "\nend\n";
  return out.str();
}

bool isBare(char c) {
  return (llvm::isPrint(c) || !llvm::isASCII(c)) && !llvm::StringRef(" \"\\#=@{}").contains(c);
}

} // namespace gradplan
