#include "planner/ir/text/record_stream.h"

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
constexpr llvm::StringLiteral kBlanks = " \t";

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

/// Splits one line into a record.
class RecordStream::LineParser {
public:
  LineParser(llvm::StringRef line, unsigned number) : rest_(line) { record.line = number; }

  llvm::Error run() {
    if (atEnd())
      return llvm::Error::success();
    closes = rest_.consume_front("}");
    while (!closes && !record.opensBody && !atEnd()) {
      if (auto error = parseToken())
        return error;
      if (record.words.size() + record.fields.size() + record.symbols.size() > kMaxTokens)
        return fail(compose("it has more than the limit of {0} words", kMaxTokens));
    }
    if (!atEnd())
      return fail("nothing may follow a brace on its line");
    if (record.opensBody && isBlank())
      return fail("'{' must follow a keyword on the same line");
    return llvm::Error::success();
  }

  bool isBlank() const {
    return record.keyword.empty() && record.symbols.empty() && record.fields.empty();
  }

  Record record;
  bool closes = false;

private:
  bool atEnd() {
    rest_ = rest_.ltrim(kBlanks);
    return rest_.empty() || rest_.front() == '#';
  }

  llvm::Error fail(llvm::StringRef problem) const {
    return makeError("line {0}: {1}", record.line, problem);
  }

  llvm::Error parseToken() {
    record.opensBody = rest_.consume_front("{");
    if (record.opensBody)
      return llvm::Error::success();
    if (rest_.consume_front("@"))
      return parseAtom(record.symbols.emplace_back());

    std::string atom;
    if (auto error = parseAtom(atom))
      return error;
    if (rest_.consume_front("="))
      return parseAtom(record.fields.emplace_back(std::move(atom), "").second);
    if (isBlank() && !atom.empty())
      record.keyword = std::move(atom);
    else if (isBlank())
      return fail("expected a keyword");
    else
      record.words.push_back(std::move(atom));
    return llvm::Error::success();
  }

  llvm::Error parseAtom(std::string& atom) {
    if (!rest_.consume_front("\"")) {
      atom = rest_.take_while(isBare).str();
      rest_ = rest_.drop_front(atom.size());
      if (atom.empty() && !rest_.empty() && !llvm::isPrint(rest_.front()))
        return fail("unexpected control character");
      return atom.empty() ? fail("expected a word or a quoted string") : llvm::Error::success();
    }
    while (!rest_.consume_front("\"")) {
      if (rest_.empty())
        return fail("the quoted string is not closed");
      if (!rest_.consume_front("\\")) {
        atom += rest_.front();
        rest_ = rest_.drop_front();
      } else if (rest_.size() >= 2 && llvm::all_of(rest_.take_front(2), llvm::isHexDigit)) {
        atom += llvm::fromHex(rest_.take_front(2));
        rest_ = rest_.drop_front(2);
      } else {
        return fail("a backslash must be followed by two hexadecimal digits");
      }
    }
    return llvm::Error::success();
  }

  llvm::StringRef rest_;
};

RecordStream::RecordStream(llvm::StringRef text) : rest_(text) {
  rest_.consume_front(kByteOrderMark);
}

llvm::Expected<RecordStream::LineParser> RecordStream::nextLine() {
  while (!rest_.empty()) {
    const llvm::StringRef text = rest_.take_front(rest_.find_first_of("\r\n"));
    rest_ = rest_.drop_front(text.size());
    if (!rest_.consume_front("\r\n"))
      rest_ = rest_.substr(1);
    LineParser line(text, ++number_);
    if (auto error = line.run())
      return error;
    if (!line.isBlank() || line.closes)
      return line;
  }
  return LineParser("", number_);
}

Record RecordStream::readHeader() {
  auto line = nextLine();
  if (!line) {
    llvm::consumeError(line.takeError());
    return {};
  }
  const Record& record = line->record;
  return record.keyword == "gradplan" && record.words.size() == 2 ? record : Record{};
}

llvm::Error RecordStream::checkNothingFollows(const Record& end) {
  if (end.opensBody || !end.words.empty() || !end.fields.empty() || !end.symbols.empty())
    return makeError("line {0}: nothing may follow 'end'", end.line);
  auto line = nextLine();
  if (!line)
    return line.takeError();
  if (!line->isBlank() || line->closes)
    return makeError("line {0}: nothing may follow 'end'", number_);
  return llvm::Error::success();
}

llvm::Error RecordStream::checkRest() {
  std::vector<unsigned> openedAt;
  while (true) {
    auto line = nextLine();
    if (!line)
      return line.takeError();
    if (line->closes) {
      if (openedAt.empty())
        return makeError("line {0}: this '}' closes nothing", number_);
      openedAt.pop_back();
    } else if (line->isBlank()) {
      return makeError("line {0}: the file is cut short: its last line must be 'end'", number_);
    } else if (line->record.keyword == "end") {
      return openedAt.empty()
                 ? checkNothingFollows(line->record)
                 : makeError("line {0}: the brace opened here is not closed", openedAt.back());
    } else if (line->record.opensBody) {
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
  LineParser line = llvm::cantFail(nextLine());
  if (line.isBlank() || line.record.keyword == "end")
    return std::nullopt;
  return std::move(line.record);
}

bool isFileOfKind(FileFormat format, llvm::StringRef text) {
  const Record header = RecordStream(text).readHeader();
  return !header.words.empty() && header.words[0] == format.kind;
}

} // namespace gradplan
