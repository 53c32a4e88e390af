#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace gradplan {

/// One line of either text format, with the lines that it encloses:
///
///     keyword word "quoted word" key=value @symbol {
///       ...
///     }
struct Record {
  /// Empty on a line that starts with a symbol.
  std::string keyword;
  std::vector<std::string> words;
  std::vector<std::pair<std::string, std::string>> fields;
  std::vector<std::string> symbols;
  std::vector<Record> body;
  /// Set by `RecordStream`.
  unsigned line = 0;
  bool opensBody = false;

  Record& word(llvm::StringRef text);
  Record& flag(llvm::StringRef name, bool isSet);
  Record& field(llvm::StringRef key, llvm::StringRef value);
  Record& field(llvm::StringRef key, int64_t value);
  /// Writes nothing for an empty list.
  Record& list(llvm::StringRef key, llvm::ArrayRef<uint32_t> numbers);
  /// Writes nothing where `value` is the one that a reader assumes.
  Record& fieldUnless(llvm::StringRef key, int64_t value, int64_t assumed);
  /// Appends to the body, and returns the new record.
  Record& add(llvm::StringRef childKeyword);
};

/// What the first line of a file says.
struct FileFormat {
  llvm::StringRef kind;
  unsigned version;
};

/// Prints the body of `file` between the header and the `end` line.
std::string printFile(FileFormat format, const Record& file);

/// Whether a word with this byte in it needs no quotes.
bool isBare(char c);

} // namespace gradplan
