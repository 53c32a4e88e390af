#include "planner/ir/remedy.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

void appendWords(std::vector<std::string>& words, llvm::StringRef text) {
  if (!text.empty())
    llvm::transform(llvm::split(text, ' '), std::back_inserter(words),
                    std::mem_fn(&llvm::StringRef::str));
}

} // namespace

std::string Change::inWords(const char* Wording::* pattern) const {
  std::string words = kWordings.at(static_cast<size_t>(kind)).*pattern;
  for (const auto& [mark, number] : {std::pair("{0}", count), {"{1}", microBatches}}) {
    if (const size_t at = words.find(mark); at != std::string::npos)
      words.replace(at, llvm::StringRef(mark).size(), std::to_string(number));
  }
  return words;
}

std::vector<std::string> optionsFor(llvm::ArrayRef<Change> changes) {
  std::vector<std::string> options;
  for (const Change& change : changes)
    appendWords(options, change.inWords(&Wording::options));
  return options;
}

std::vector<std::string> trainerArguments(llvm::ArrayRef<Change> changes, Trainer trainer) {
  std::vector<std::string> arguments;
  for (const Change& change : changes) {
    if (trainer != Trainer::None)
      appendWords(arguments, change.inWords(&Wording::ofTrainer));
    if (trainer == Trainer::Trl)
      appendWords(arguments, change.inWords(&Wording::ofTrl));
  }
  return arguments;
}

} // namespace gradplan
