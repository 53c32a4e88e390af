#pragma once

#include "planner/ir/error.h"
#include "planner/ir/link.h"
#include "planner/ir/text/record.h"

#include <llvm/ADT/StringMap.h>

#include <functional>

// A mapping is a function that ties each part of a record to a variable. Printing and reading run
// the same mapping, so the two cannot disagree. Reading keeps its first error and then goes on with
// harmless values, so that a mapping is a plain list of parts.

namespace gradplan {

inline constexpr int64_t kMaxCount = INT32_MAX;

class Body;

/// One record that is being printed or read. Parts of one sort print in the order of the calls.
class Line {
public:
  /// What the lines of a file share.
  struct File {
    /// Empty in printing.
    std::optional<RecordStream> stream;
    /// The parameters that have been declared, for printing and for reading.
    std::vector<llvm::StringRef> names;
    llvm::StringMap<ParameterId> ids;
    std::string error;
  };

  Line(File& file, Record& record) : file_(file), record_(record) {}

  bool isReading() const { return file_.stream.has_value(); }
  /// For parts that may be left out. Printing goes by `isPresent`, and reading by the record.
  bool hasKeyword(llvm::StringRef keyword, bool isPresent = true);
  bool hasWord(bool isPresent) const { return isReading() ? !record_.words.empty() : isPresent; }
  bool hasSymbol(bool isPresent) const {
    return isReading() ? !record_.symbols.empty() : isPresent;
  }

  /// The next word. An error calls it `what`.
  Line& word(std::string& value, llvm::StringRef what);
  template <typename Enum>
  Line& word(Enum& value, llvm::StringRef what) {
    std::string text = spell(value).str();
    word(text, what);
    value = fromSpelling<Enum>(text).value_or(value);
    return require(spell(value) == text, "'{0}' is not {1}; expected one of {2}", text, what,
                   llvm::make_range(kSpelling<Enum>.begin(), kSpelling<Enum>.end()));
  }
  Line& flag(llvm::StringRef name, bool& isSet);

  Line& field(llvm::StringRef key, std::integral auto& value, int64_t limit = kMaxCount) {
    const std::optional<int64_t> given = number(key, value, limit);
    value = given.value_or(0);
    return require(given.has_value(), "'{0}' needs {1}=", record_.keyword, key);
  }
  /// A field that is left out where its value is `assumed`, or is empty.
  Line& optional(llvm::StringRef key, std::integral auto& value, int64_t limit = kMaxCount,
                 int64_t assumed = 0) {
    const auto unusual = value == assumed ? std::nullopt : std::optional<int64_t>(value);
    value = number(key, unusual, limit).value_or(assumed);
    return *this;
  }
  template <typename Number>
  Line& optional(llvm::StringRef key, std::optional<Number>& value, int64_t limit = kMaxCount) {
    value = number(key, value, limit);
    return *this;
  }
  Line& optional(llvm::StringRef key, std::string& value, llvm::StringRef assumed = "");
  Line& optional(llvm::StringRef key, std::vector<uint32_t>& numbers);

  /// The whole of a `parameter` record, whose name later records can then use.
  void declaration(Parameter& parameter);
  Line& parameter(ParameterId& id);
  /// Reading appends to `ids`.
  Line& parameters(ParameterIds& ids);

  /// Printing calls `map` once. Reading calls it for each record in the body, and then rejects
  /// whatever it has not taken.
  void body(llvm::function_ref<void(Body&)> map);

  template <typename... Args>
  Line& require(bool holds, const char* problem, const Args&... args) {
    if (!holds)
      fail(compose(problem, args...));
    return *this;
  }
  void rejectKeyword();

private:
  /// Printing writes the field if it has a `value`, and returns that. Reading ignores `value`.
  std::optional<std::string> text(llvm::StringRef key, std::optional<std::string> value);
  std::optional<int64_t> number(llvm::StringRef key, std::optional<int64_t> value, int64_t limit);
  void fail(const std::string& problem);
  void rejectRest(RecordStream& stream);

  File& file_;
  Record& record_;
};

/// The value of an optional part that is present. In reading, it is made here.
template <typename Value>
Value& present(std::optional<Value>& value) {
  return value ? *value : value.emplace();
}

/// The records inside a line. They print in the order of the calls, and are read in any order.
class Body {
public:
  /// For records whose own mappings call `hasKeyword`.
  static constexpr llvm::StringLiteral kAnyKeyword = "*";

  /// `record` is the parent in printing, and the child at hand in reading.
  Body(Line::File& file, Record& record) : file_(file), record_(record) {}

  bool isReading() const { return file_.stream.has_value(); }
  bool isTaken() const { return isTaken_; }

  /// Only for printing.
  Line add(llvm::StringRef keyword);
  /// Printing adds the record if it `isPresent`. Reading takes the child if it has this keyword.
  std::optional<Line> line(llvm::StringRef keyword, bool isPresent = true);
  /// The same for a record that cannot stand twice. Reading sets `isPresent`.
  std::optional<Line> once(llvm::StringRef keyword, bool& isPresent);

  template <typename Entry, typename Map>
  void optional(llvm::StringRef keyword, std::optional<Entry>& entry, Map map) {
    bool isPresent = entry.has_value();
    if (const std::optional<Line> found = once(keyword, isPresent))
      map(*found, present(entry));
  }
  template <typename Entry, typename Map>
  void each(llvm::StringRef keyword, std::vector<Entry>& entries, Map map) {
    if (!isReading()) {
      for (Entry& entry : entries)
        std::invoke(map, add(keyword), entry);
    } else if (std::optional<Line> found = line(keyword)) {
      std::invoke(map, *found, entries.emplace_back());
    }
  }
  /// Prints one parameter a line, so that a diff shows which one moved. Reads any number.
  void parameters(llvm::StringRef keyword, ParameterIds& ids);

private:
  Line::File& file_;
  Record& record_;
  bool isTaken_ = false;
};

/// The records with which both kinds of file begin.
void mapModel(Body& body, std::vector<std::string>& assumptions, std::vector<Parameter>& parameters,
              std::optional<Link>& link);

/// `map` gets the file as a line, whose body has the records.
std::string printMapped(FileFormat format, llvm::function_ref<void(Line)> map);
llvm::Error readMapped(FileFormat format, llvm::StringRef text, llvm::function_ref<void(Line)> map);

} // namespace gradplan
