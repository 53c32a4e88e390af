#include "planner/report/names.h"

#include "planner/ir/error.h"
#include "planner/ir/graph.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

#include <set>

namespace gradplan {
namespace {

using Path = std::vector<std::string>;

/// Folding takes time by the square of a name's parts.
constexpr int kMostParts = 32;

Path split(llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> parts;
  name.split(parts, '.', kMostParts);
  return {parts.begin(), parts.end()};
}

std::optional<uint32_t> numberIn(const std::string& part) {
  uint32_t number = 0;
  const bool isPlain = llvm::to_integer(part, number, 10) && std::to_string(number) == part;
  return isPlain ? std::optional(number) : std::nullopt;
}

std::string alternatives(const Path& parts) {
  std::set<uint64_t> numbers;
  Path items;
  for (const std::string& part : parts) {
    if (const auto number = numberIn(part))
      numbers.insert(*number);
    else
      items.push_back(part);
  }
  while (!numbers.empty()) {
    const uint64_t first = *numbers.begin();
    uint64_t next = first;
    while (numbers.erase(next) > 0)
      ++next;
    items.push_back(next - first == 1 ? compose("{0}", first)
                                      : compose("{0}..{1}", first, next - 1));
  }
  return parts.size() == 1 ? parts.front() : '{' + llvm::join(items, ",") + '}';
}

/// Joins the paths that differ only in this part, counted from the end.
std::vector<Path> foldPart(const std::vector<Path>& paths, size_t fromEnd) {
  llvm::MapVector<Path, Path, std::map<Path, unsigned>> groups;
  for (Path path : paths) {
    std::string part = fromEnd < path.size() ? std::exchange(path.rbegin()[fromEnd], "") : "";
    groups[path].push_back(std::move(part));
  }
  std::vector<Path> folded;
  for (const auto& [rest, parts] : groups) {
    Path& path = folded.emplace_back(rest);
    if (fromEnd < path.size())
      path.rbegin()[fromEnd] = alternatives(parts);
  }
  return folded;
}

} // namespace

std::vector<std::string> foldNames(llvm::ArrayRef<std::string> names) {
  std::vector<Path> paths;
  std::set<llvm::StringRef> seen;
  size_t longest = 0;
  for (const std::string& name : names) {
    if (seen.insert(name).second)
      longest = std::max(longest, paths.emplace_back(split(name)).size());
  }
  for (size_t fromEnd = 0; fromEnd < longest; ++fromEnd)
    paths = foldPart(paths, fromEnd);
  std::vector<std::string> lines(paths.size());
  llvm::transform(paths, lines.begin(), [](const Path& path) { return llvm::join(path, "."); });
  return lines;
}

std::vector<std::string> foldNames(const Findings& findings, llvm::ArrayRef<ParameterId> ids) {
  // In the model's order, or equal sets could be spelled in two ways and not fold together.
  Groups<std::vector<std::string>> bySource;
  for (const ParameterId id : std::set(ids.begin(), ids.end()))
    bySource[findings.parameters[id].source].push_back(findings.parameters[id].name);
  std::vector<std::string> lines;
  for (const auto& [source, names] : bySource) {
    for (const std::string& line : foldNames(names))
      lines.push_back(source.empty() ? line : compose("{0} ({1})", line, source));
  }
  return lines;
}

std::string checkpointedModule(const Findings& findings, const Segment& segment) {
  if (!segment.module.empty())
    return segment.module;
  std::optional<llvm::StringRef> common;
  for (const ParameterId id : segment.parameters) {
    const llvm::StringRef owner = ownerOf(findings.parameters[id].name);
    common = commonModule(common.value_or(owner), owner);
  }
  return common.value_or("").str();
}

std::string moduleOf(const Findings& findings, const Segment& segment) {
  const std::string module = checkpointedModule(findings, segment);
  if (module.empty() && segment.parameters.empty())
    return "(no trainable parameter)";
  return module.empty() ? llvm::join(foldNames(findings, segment.parameters), " ") : module;
}

} // namespace gradplan
