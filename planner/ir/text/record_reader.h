#pragma once

#include "planner/ir/error.h"
#include "planner/ir/link.h"
#include "planner/ir/text/record_stream.h"

#include <llvm/ADT/StringMap.h>

#include <optional>

namespace gradplan {

/// Takes typed values out of parsed records. It keeps the first error and then returns harmless
/// values, so that a format reads as a plain list of its parts.
class RecordReader {
public:
  explicit RecordReader(RecordStream stream) : stream_(stream) {}

  /// The same as `readBody`, for the records at the top of the file. Returns its `end`.
  Record readFile(llvm::function_ref<bool(Record&)> read);
  /// Calls `read` on each record in the body of `parent`, then rejects whatever `read` did not
  /// take from it. `read` returns false for a keyword that does not belong there.
  void readBody(Record& parent, llvm::function_ref<bool(Record&)> read);

  std::string word(Record& record, llvm::StringRef what);
  static bool flag(Record& record, llvm::StringRef name);
  static std::optional<std::string> optionalText(Record& record, llvm::StringRef key);
  std::optional<int64_t> optionalNumber(Record& record, llvm::StringRef key, int64_t limit);
  int64_t number(Record& record, llvm::StringRef key, int64_t limit);
  std::optional<uint32_t> optionalCount(Record& record, llvm::StringRef key);
  uint32_t count(Record& record, llvm::StringRef key);
  std::vector<uint32_t> list(Record& record, llvm::StringRef key);
  std::optional<Microseconds> optionalTime(Record& record, llvm::StringRef key);
  Microseconds time(Record& record, llvm::StringRef key);
  int64_t bytesOrZero(Record& record, llvm::StringRef key);

  template <typename Enum>
  Enum enumerator(Record& record, llvm::StringRef what) {
    const std::string text = word(record, what);
    const auto value = fromSpelling<Enum>(text);
    if (!value) {
      const auto& words = Spelling<Enum>::words;
      fail(record, compose("'{0}' is not {1}; expected one of {2}", text, what,
                           llvm::make_range(words.begin(), words.end())));
    }
    return value.value_or(Enum{});
  }

  /// Reads a `parameter` record, whose name later records can then use.
  Parameter declaration(Record& record);
  Link link(Record& record);
  ParameterId parameter(Record& record);
  ParameterIds parameters(Record& record);

  void fail(const Record& record, const std::string& problem);
  llvm::Error takeError() const;

private:
  void rejectRest(Record& record);

  RecordStream stream_;
  llvm::StringMap<ParameterId> ids_;
  std::string error_;
};

/// The inverse of `RecordReader::declaration`, for each parameter.
void addDeclarations(Record& file, llvm::ArrayRef<Parameter> parameters);

void addAssumptions(Record& file, llvm::ArrayRef<std::string> assumptions);

void addLink(Record& file, const std::optional<Link>& link);

/// The inverse of `RecordReader::parameters`.
Record& addSymbols(Record& record, llvm::ArrayRef<ParameterId> ids,
                   llvm::ArrayRef<Parameter> parameters);

} // namespace gradplan
