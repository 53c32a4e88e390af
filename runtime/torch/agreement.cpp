#include "runtime/torch/agreement.h"

#include "passes/pipeline.h"
#include "planner/ir/error.h"
#include "planner/schedule/schedule_text.h"

#include <llvm/Support/MD5.h>

#include <set>

namespace gradplan {
namespace {

/// With routed experts, each of a thousand ranks can have its own trace. Repairs cover the rest.
constexpr size_t kMaxTraces = 16;

struct RankText {
  int rank;
  std::string text;
};

/// The text of the lowest rank with each distinct `identity`, up to `limit` of them. No text moves
/// if there are fewer than `atLeast`.
std::vector<RankText> distinctTexts(const Channel& channel, llvm::StringRef text,
                                    llvm::StringRef identity, size_t atLeast, size_t limit) {
  llvm::MD5 hasher;
  hasher.update(identity);
  llvm::MD5::MD5Result digest;
  hasher.final(digest);
  const auto ranks = channel.gatherNumbers(
      {static_cast<int64_t>(digest.low()), static_cast<int64_t>(text.size())});

  std::set<int64_t> seen;
  std::vector<RankText> texts;
  for (int rank = 0; rank < channel.size() && texts.size() < limit; ++rank) {
    if (seen.insert(ranks[rank][0]).second)
      texts.push_back({rank, {}});
  }
  if (texts.size() < atLeast)
    return {};
  for (auto& [rank, received] : texts)
    received = channel.broadcastText(text, ranks[rank][1], rank);
  return texts;
}

std::string withoutTimes(Schedule analysis) {
  analysis.duration = analysis.forwardDuration = 0;
  if (analysis.chains)
    analysis.chains->firstAt = analysis.chains->lastAt = 0;
  for (Segment& segment : analysis.segments)
    segment.at = segment.recompute = segment.savedBytes = 0;
  for (Completion& completion : analysis.completions)
    completion.at = 0;
  for (Table& table : analysis.tables)
    table.denseAt = 0;
  return print(analysis);
}

/// Ranks may differ in parameters that do not train, as when one has cast a frozen layer.
void takeLayouts(Schedule& analysis, const Schedule& from) {
  for (size_t id = 0; id < from.parameters.size(); ++id) {
    const bool frozen = analysis.parameters[id].frozen;
    analysis.parameters[id] = from.parameters[id];
    analysis.parameters[id].frozen = frozen;
  }
}

} // namespace

void requireSameOnAllRanks(const Channel& channel, const std::string& description) {
  const auto texts = distinctTexts(channel, description, description, 2, 2);
  if (texts.empty())
    return;
  auto first = llvm::StringRef(texts[0].text).split('\n');
  auto second = llvm::StringRef(texts[1].text).split('\n');
  while (first.first == second.first && !(first.second.empty() && second.second.empty())) {
    first = first.second.split('\n');
    second = second.second.split('\n');
  }
  const auto orNothing = [](llvm::StringRef line) {
    return line.empty() ? "nothing" : line.trim();
  };
  throw MismatchError(compose("the ranks differ: rank {0} has {1}, but rank {2} has {3}",
                              texts[0].rank, orNothing(first.first), texts[1].rank,
                              orNothing(second.first)));
}

llvm::Expected<Schedule> planTogether(const Channel& channel, const std::optional<Graph>& trace,
                                      std::optional<Schedule> kept, const PlanOptions& options,
                                      bool usesClock) {
  const Pipeline pipeline = Pipeline::standard();
  std::string text;
  std::string identity;
  std::string problem = "no rank has a usable trace";
  if (trace) {
    // A failure here must not keep this rank from the exchange.
    if (auto analysis = pipeline.analyze(*trace)) {
      if (!usesClock)
        *analysis = spaceByBytes(std::move(*analysis));
      text = print(*analysis);
      identity = withoutTimes(*analysis);
    } else {
      problem = llvm::toString(analysis.takeError());
    }
  }

  std::vector<Schedule> analyses;
  for (const RankText& shared : distinctTexts(channel, text, identity, 1, kMaxTraces)) {
    if (shared.text.empty())
      continue;
    auto analysis = parseSchedule(shared.text);
    if (!analysis)
      return analysis.takeError();
    analyses.push_back(std::move(*analysis));
  }
  if (analyses.empty())
    return makeError("{0}", problem);
  if (kept)
    analyses.push_back(std::move(*kept));
  for (Schedule& analysis : llvm::drop_begin(analyses))
    takeLayouts(analysis, analyses.front());
  return pipeline.decide(analyses, options);
}

} // namespace gradplan
