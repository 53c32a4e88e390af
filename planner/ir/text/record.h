#pragma once

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Error.h>

#include <optional>
#include <string>
#include <vector>

// The syntax that both text formats share.

namespace gradplan {

/// One line, with the lines that it encloses:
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
  bool closesBody = false;
};

/// What the first line of a file says.
struct FileFormat {
  llvm::StringRef kind;
  unsigned version;
};

/// Prints the body of `file` between the header and the `end` line.
std::string printFile(FileFormat format, const Record& file);

/// Hands out a file's records one at a time, so that a wrong file is refused before it takes
/// memory. It refers to the text, which must outlive it.
class RecordStream {
public:
  /// Checks the syntax of a whole file of this kind, and of this or an older version.
  static llvm::Expected<RecordStream> open(FileFormat format, llvm::StringRef text);

  /// Nothing at the `}` that closes a body, and at the `end` of the file. A record's `body` stays
  /// empty: if it `opensBody`, those records come next.
  std::optional<Record> next();
  /// Of the line that was read last.
  unsigned line() const { return number_; }

private:
  friend bool isFileOfKind(FileFormat format, llvm::StringRef text);

  explicit RecordStream(llvm::StringRef text);
  /// Skips blank lines. A blank result means that the file is over.
  llvm::Expected<Record> nextLine();
  /// An empty record where the file does not start with one.
  Record readHeader();
  llvm::Error checkRest();
  llvm::Error checkNothingFollows(const Record& end);

  llvm::StringRef rest_;
  unsigned number_ = 0;
};

/// Whether the header names this kind, whatever follows it.
bool isFileOfKind(FileFormat format, llvm::StringRef text);

} // namespace gradplan
