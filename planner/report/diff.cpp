// Each schedule is restated as facts about itself and about each parameter. Parameters whose facts
// change alike are reported together.

#include "planner/report/diff.h"

#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/job/budget_words.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

/// By topic.
using Facts = Groups<std::string>;

constexpr const char* kNone = "none";

Facts overallFacts(const Schedule& schedule, DiffScope scope) {
  Facts facts;
  facts["segments"] = std::to_string(schedule.findings.segments.size());
  facts["model collectives"] = std::to_string(schedule.findings.collectives);
  for (const DdpVerdict& verdict : schedule.findings.verdicts)
    facts[compose("stock DDP, {0}", describe(verdict.setting))] = outcomeOf(verdict.fault).str();
  if (scope == DiffScope::Decisions) {
    facts["link"] = schedule.findings.link ? describe(*schedule.findings.link) : kNone;
    facts["buckets"] = std::to_string(schedule.program.buckets.size());
    for (const NamedSaving& saving : namedSavings(schedule.findings, schedule.program))
      facts[spell(saving.kind).str()] = saving.reason.str();
    if (const std::optional<BudgetPlan>& budget = schedule.program.budget) {
      facts["memory budget"] = compose("{0} bytes", budget->bytes);
      for (const auto& [reason, segment, evictions] : budget->choices)
        facts[compose("segment {0}", segment)] =
            spell(reason).str() + (evictions > 0 ? ", " + counted(evictions, "eviction") : "");
    }
  }
  return facts;
}

void addDecisions(const Schedule& schedule, std::vector<Facts>& facts) {
  for (const Table& table : schedule.findings.tables)
    facts[table.parameter]["table"] = schedule.program.splits(table.parameter) ? "split" : "whole";
  for (size_t i = 0; i < schedule.program.buckets.size(); ++i) {
    const Bucket& bucket = schedule.program.buckets[i];
    std::string place = std::to_string(i);
    place += bucket.pieces > 1 ? ", in " + counted(bucket.pieces, "piece") : "";
    place += bucket.after > 0 ? ", after " + counted(bucket.after, "model collective") : "";
    for (const ParameterId id : bucket.parameters())
      facts[id]["bucket"] = place;
  }
  for (const ParameterId id : schedule.program.withoutRoom())
    facts[id]["bucket"] = "no room";
  for (const auto& [owner, ids] : schedule.program.sharding.value_or(Sharding()).broadcasts) {
    for (const ParameterId id : ids)
      facts[id]["owner"] = compose("rank {0}", owner);
  }
}

Groups<Facts> parameterFacts(const Schedule& schedule, DiffScope scope) {
  std::vector<Facts> facts(schedule.findings.parameters.size());
  for (size_t id = 0; id < facts.size(); ++id) {
    const Parameter& parameter = schedule.findings.parameters[id];
    facts[id]["type"] = parameter.type();
    facts[id]["device"] = std::to_string(parameter.device);
    facts[id]["trains"] = parameter.frozen ? "no" : "yes";
  }
  std::vector<std::map<SegmentKind, size_t>> segments(facts.size());
  for (const Segment& segment : schedule.findings.segments) {
    for (const ParameterId id : segment.parameters)
      facts[id][compose("{0} segments", spell(segment.kind))] =
          std::to_string(++segments[id][segment.kind]);
  }
  for (const Sharing& sharing : schedule.findings.shared)
    facts[sharing.parameter]["sharing"] = describe(sharing);
  for (const Unused& unused : schedule.findings.unused)
    facts[unused.parameter]["unused"] = spell(unused.cause).str();
  for (const Completion& completion : schedule.findings.completions)
    facts[completion.parameter]["contributions"] =
        compose("{0}{1}", completion.contributions, completion.sparse ? ", sparse" : "");
  if (scope == DiffScope::Decisions)
    addDecisions(schedule, facts);

  Groups<Facts> byName;
  for (size_t id = 0; id < facts.size(); ++id)
    byName[schedule.findings.parameters[id].name] = std::move(facts[id]);
  return byName;
}

std::vector<std::string> changes(Facts before, const Facts& after) {
  for (const auto& [topic, fact] : after)
    before.insert({topic, kNone});
  std::vector<std::string> lines;
  for (const auto& [topic, old] : before) {
    const std::string now = after.count(topic) > 0 ? after.lookup(topic) : kNone;
    if (old != now)
      lines.push_back(compose("{0}: {1} -> {2}", topic, old, now));
  }
  return lines;
}

} // namespace

std::string diff(const Schedule& before, const Schedule& after, DiffScope scope) {
  Groups<std::vector<std::string>> namesByChange;
  for (const std::string& change : changes(overallFacts(before, scope), overallFacts(after, scope)))
    namesByChange[change] = {};

  const Groups<Facts> old = parameterFacts(before, scope);
  const Groups<Facts> now = parameterFacts(after, scope);
  std::vector<std::string> keptInOldOrder;
  for (const auto& [name, facts] : old) {
    const bool isKept = now.count(name) > 0;
    (isKept ? keptInOldOrder : namesByChange["removed"]).push_back(name);
    for (const std::string& change : changes(facts, isKept ? now.lookup(name) : facts))
      namesByChange[change].push_back(name);
  }
  size_t position = 0;
  for (const auto& [name, facts] : now) {
    if (old.count(name) == 0)
      namesByChange["added"].push_back(name);
    else if (keptInOldOrder[position++] != name)
      namesByChange["in another place in the model"].push_back(name);
  }

  std::string text;
  for (const auto& [change, names] : namesByChange) {
    text += printable(change) + '\n';
    for (const std::string& line : foldNames(names))
      text += "    " + printable(line) + '\n';
  }
  return text;
}

} // namespace gradplan
