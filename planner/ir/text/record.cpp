#include "planner/ir/text/record.h"

#include "planner/ir/error.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

/// Readers and passes recurse over bodies. Each level of checkpointing takes two.
constexpr size_t kMaxNesting = 2048;
constexpr size_t kMaxFileBytes = size_t{1} << 30;
/// The trace of a model of 100,000 parameters has under a million.
constexpr unsigned kMaxLines = 16'000'000;
/// On one line, which can name every parameter of a model.
constexpr size_t kMaxTokens = 2'000'000;
constexpr llvm::StringLiteral kByteOrderMark = "\xEF\xBB\xBF";

/// Whether a word with this byte in it needs no quotes.
bool isBare(char c) {
  return (llvm::isPrint(c) || !llvm::isASCII(c)) && !llvm::StringRef(" \"\\#=@{}").contains(c);
}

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

bool isBlank(const Record& record) {
  return record.keyword.empty() && record.symbols.empty() && record.fields.empty();
}

size_t countTokens(const Record& record) {
  return record.words.size() + record.fields.size() + record.symbols.size();
}

// These take what they parse from the front of `rest`.

bool skipToToken(llvm::StringRef& rest) {
  rest = rest.ltrim(" \t");
  return !rest.empty() && rest.front() != '#';
}

llvm::Error parseAtom(llvm::StringRef& rest, std::string& atom) {
  if (!rest.consume_front("\"")) {
    atom = rest.take_while(isBare).str();
    rest = rest.drop_front(atom.size());
    if (atom.empty() && !rest.empty() && !llvm::isPrint(rest.front()))
      return makeError("unexpected control character");
    return atom.empty() ? makeError("expected a word or a quoted string") : llvm::Error::success();
  }
  while (!rest.consume_front("\"")) {
    if (rest.empty())
      return makeError("the quoted string is not closed");
    if (!rest.consume_front("\\")) {
      atom += rest.front();
      rest = rest.drop_front();
    } else if (rest.size() >= 2 && llvm::all_of(rest.take_front(2), llvm::isHexDigit)) {
      atom += llvm::fromHex(rest.take_front(2));
      rest = rest.drop_front(2);
    } else {
      return makeError("a backslash must be followed by two hexadecimal digits");
    }
  }
  return llvm::Error::success();
}

llvm::Error parseToken(llvm::StringRef& rest, Record& record) {
  record.opensBody = rest.consume_front("{");
  if (record.opensBody)
    return llvm::Error::success();
  if (rest.consume_front("@"))
    return parseAtom(rest, record.symbols.emplace_back());

  std::string atom;
  if (auto error = parseAtom(rest, atom))
    return error;
  if (rest.consume_front("="))
    return parseAtom(rest, record.fields.emplace_back(std::move(atom), "").second);
  if (isBlank(record) && atom.empty())
    return makeError("expected a keyword");
  (isBlank(record) ? record.keyword : record.words.emplace_back()) = std::move(atom);
  return llvm::Error::success();
}

llvm::Error parseLine(llvm::StringRef rest, Record& record) {
  record.closesBody = skipToToken(rest) && rest.consume_front("}");
  while (!record.closesBody && !record.opensBody && skipToToken(rest)) {
    if (auto error = parseToken(rest, record))
      return error;
    if (countTokens(record) > kMaxTokens)
      return makeError("it has more than the limit of {0} words", kMaxTokens);
  }
  if (skipToToken(rest))
    return makeError("nothing may follow a brace on its line");
  if (record.opensBody && isBlank(record))
    return makeError("'{{' must follow a keyword on the same line");
  return llvm::Error::success();
}

llvm::Error checkHeader(FileFormat format, const Record& header) {
  if (header.keyword.empty())
    return makeError("not a gradplan file: it must start with 'gradplan {0} {1}'", format.kind,
                     format.version);
  if (header.words[0] != format.kind)
    return makeError("line {0}: this is a {1} file, but a {2} file is needed", header.line,
                     header.words[0], format.kind);
  unsigned version = 0;
  if (!llvm::to_integer(header.words[1], version, 10) || version == 0)
    return makeError("line {0}: '{1}' is not a version", header.line, header.words[1]);
  if (version > format.version)
    return makeError("line {0}: the file has version {1}, and this gradplan reads up to {2}; "
                     "upgrade gradplan",
                     header.line, version, format.version);
  return llvm::Error::success();
}

} // namespace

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

RecordStream::RecordStream(llvm::StringRef text) : rest_(text) {
  rest_.consume_front(kByteOrderMark);
}

llvm::Expected<Record> RecordStream::nextLine() {
  Record record;
  while (!rest_.empty() && isBlank(record) && !record.closesBody) {
    const llvm::StringRef text = rest_.take_front(rest_.find_first_of("\r\n"));
    rest_ = rest_.drop_front(text.size());
    if (!rest_.consume_front("\r\n"))
      rest_ = rest_.substr(1);
    record.line = ++number_;
    if (auto error = parseLine(text, record))
      return makeError("line {0}: {1}", number_, llvm::toString(std::move(error)));
  }
  return record;
}

Record RecordStream::readHeader() {
  auto line = nextLine();
  if (!line) {
    llvm::consumeError(line.takeError());
    return {};
  }
  return line->keyword == "gradplan" && line->words.size() == 2 ? *line : Record{};
}

llvm::Error RecordStream::checkNothingFollows(const Record& end) {
  if (end.opensBody || countTokens(end) > 0)
    return makeError("line {0}: nothing may follow 'end'", end.line);
  auto line = nextLine();
  if (line && (!isBlank(*line) || line->closesBody))
    return makeError("line {0}: nothing may follow 'end'", number_);
  return line.takeError();
}

llvm::Error RecordStream::checkRest() {
  std::vector<unsigned> openedAt;
  while (true) {
    auto line = nextLine();
    if (!line)
      return line.takeError();
    if (line->closesBody) {
      if (openedAt.empty())
        return makeError("line {0}: this '}' closes nothing", number_);
      openedAt.pop_back();
    } else if (isBlank(*line)) {
      return makeError("line {0}: the file is cut short: its last line must be 'end'", number_);
    } else if (line->keyword == "end") {
      return openedAt.empty()
                 ? checkNothingFollows(*line)
                 : makeError("line {0}: the brace opened here is not closed", openedAt.back());
    } else if (line->opensBody) {
      openedAt.push_back(number_);
      if (openedAt.size() >= kMaxNesting)
        return makeError("line {0}: braces nest deeper than {1}", number_, kMaxNesting);
    }
  }
}

llvm::Expected<RecordStream> RecordStream::open(FileFormat format, llvm::StringRef text) {
  if (text.size() > kMaxFileBytes)
    return makeError("the file is larger than the limit of 1 GiB");
  RecordStream stream(text);
  if (auto error = checkHeader(format, stream.readHeader()))
    return error;
  if (std::max(text.count('\n'), text.count('\r')) > kMaxLines)
    return makeError("the file has more than the limit of {0} lines", kMaxLines);
  if (auto error = RecordStream(stream).checkRest())
    return error;
  return stream;
}

std::optional<Record> RecordStream::next() {
  Record record = llvm::cantFail(nextLine());
  if (isBlank(record) || record.keyword == "end")
    return std::nullopt;
  return record;
}

bool isFileOfKind(FileFormat format, llvm::StringRef text) {
  const Record header = RecordStream(text).readHeader();
  return !header.words.empty() && header.words[0] == format.kind;
}

} // namespace gradplan
