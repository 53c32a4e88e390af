#include "planner/ir/record.h"

#include "planner/ir/error.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

/// Readers and passes recurse over bodies. Each level of checkpointing takes two.
constexpr size_t kMaxNesting = 2048;
constexpr size_t kMaxFileBytes = size_t{1} << 30;
/// The trace of a model of 100,000 parameters has under a million.
constexpr unsigned kMaxLines = 16'000'000;
constexpr llvm::StringLiteral kByteOrderMark = "\xEF\xBB\xBF";
constexpr llvm::StringLiteral kBlanks = " \t";

bool isControl(char c) {
  return static_cast<unsigned char>(c) < ' ' || c == '\x7F';
}

bool isBare(char c) {
  return !isControl(c) && !llvm::StringRef(" \"\\#=@{}").contains(c);
}

void printAtom(llvm::raw_ostream& out, llvm::StringRef atom) {
  if (!atom.empty() && llvm::all_of(atom, isBare)) {
    out << atom;
    return;
  }
  out << '"';
  for (const char c : atom) {
    if (isControl(c) || c == '"' || c == '\\')
      out << '\\' << llvm::toHex(llvm::StringRef(&c, 1));
    else
      out << c;
  }
  out << '"';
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

/// Splits one line into a record.
class LineParser {
public:
  LineParser(llvm::StringRef line, unsigned number) : rest_(line) { record.line = number; }

  llvm::Error run() {
    if (atEnd())
      return llvm::Error::success();
    closes = rest_.consume_front("}");
    while (!closes && !opens && !atEnd()) {
      if (auto error = parseToken())
        return error;
    }
    if (!atEnd())
      return fail("nothing may follow a brace on its line");
    if (opens && isBlank())
      return fail("'{' must follow a keyword on the same line");
    return llvm::Error::success();
  }

  bool isBlank() const {
    return record.keyword.empty() && record.symbols.empty() && record.fields.empty();
  }

  Record record;
  bool opens = false;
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
    opens = rest_.consume_front("{");
    if (opens)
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
      if (atom.empty() && !rest_.empty() && isControl(rest_.front()))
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

/// Hands out the lines of a file that are not blank.
class Lines {
public:
  explicit Lines(llvm::StringRef text) : rest_(text) { rest_.consume_front(kByteOrderMark); }

  /// A blank result means that the file is over.
  llvm::Expected<LineParser> next() {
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

private:
  llvm::StringRef rest_;
  unsigned number_ = 0;
};

/// Returns an empty record where the file does not start with a header.
Record parseHeader(Lines& lines) {
  auto line = lines.next();
  if (!line) {
    llvm::consumeError(line.takeError());
    return {};
  }
  const Record& record = line->record;
  return record.keyword == "gradplan" && record.words.size() == 2 ? record : Record{};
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

llvm::Error checkNothingFollows(const LineParser& end, Lines& lines) {
  const Record& record = end.record;
  if (end.opens || !record.words.empty() || !record.fields.empty() || !record.symbols.empty())
    return makeError("line {0}: nothing may follow 'end'", record.line);
  auto line = lines.next();
  if (!line)
    return line.takeError();
  if (!line->isBlank() || line->closes)
    return makeError("line {0}: nothing may follow 'end'", line->record.line);
  return llvm::Error::success();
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

llvm::Expected<Record> parseFile(FileFormat format, llvm::StringRef text) {
  if (text.size() > kMaxFileBytes)
    return makeError("the file is larger than the limit of 1 GiB");
  Lines lines(text);
  if (auto error = checkHeader(format, parseHeader(lines)))
    return error;
  if (std::max(text.count('\n'), text.count('\r')) > kMaxLines)
    return makeError("the file has more than the limit of {0} lines", kMaxLines);

  Record file;
  std::vector<Record*> open{&file};
  while (true) {
    auto line = lines.next();
    if (!line)
      return line.takeError();
    const unsigned number = line->record.line;
    if (line->closes) {
      if (open.size() == 1)
        return makeError("line {0}: this '}' closes nothing", number);
      open.pop_back();
    } else if (line->isBlank()) {
      return makeError("line {0}: the file is cut short: its last line must be 'end'", number);
    } else if (line->record.keyword == "end" && open.size() > 1) {
      return makeError("line {0}: the brace opened here is not closed", open.back()->line);
    } else if (line->record.keyword == "end") {
      if (auto error = checkNothingFollows(*line, lines))
        return error;
      file.line = number;
      return file;
    } else {
      Record& record = open.back()->body.emplace_back(std::move(line->record));
      if (line->opens)
        open.push_back(&record);
      if (open.size() > kMaxNesting)
        return makeError("line {0}: braces nest deeper than {1}", number, kMaxNesting);
    }
  }
}

bool isFileOfKind(FileFormat format, llvm::StringRef text) {
  Lines lines(text);
  const Record header = parseHeader(lines);
  return !header.words.empty() && header.words[0] == format.kind;
}

} // namespace gradplan
