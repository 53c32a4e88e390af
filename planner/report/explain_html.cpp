#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/explain.h"
#include "planner/report/figures.h"
#include "planner/report/job/budget_words.h"
#include "planner/report/job/job_words.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --paper: #fff; --ink: #1c2430; --soft: #5b6675; --rule: #dde2e8 }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181e; --ink: #e4e8ee; --soft: #9aa5b3; --rule: #303844 }
}
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em;
  background: var(--paper); color: var(--ink); overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.8em 0 .5em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3em 1em .3em 0;
  border-bottom: 1px solid var(--rule); overflow-wrap: normal }
code { font-size: .88em; overflow-wrap: anywhere }
figure, pre { margin: 0; overflow-x: auto }
figcaption { color: var(--soft); font-size: .9em }
figcaption span { white-space: nowrap }
figcaption i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
svg { min-width: 700px; font-size: 14px; fill: var(--ink) }
rect { stroke: var(--paper); fill: var(--fill) } rect.thin { stroke: none } i { background: var(--fill) }
.backward { --fill: #66748a } .segment { --fill: #a8670a } .bucket { --fill: #0b6fb8 }
.stock { --fill: #4f8a8b } .exposed { --fill: #c93434 } .shared { --fill: #7a4fb5 }
.caption, .tick { font-size: 11px; text-anchor: middle; fill: var(--soft) }
.caption { fill: #fff; pointer-events: none }
.grid { stroke: var(--rule) } .end { stroke: var(--soft); stroke-dasharray: 3 }
.weights { --fill: #66748a } .optimizer { --fill: #7a4fb5 } .buckets { --fill: #4f8a8b }
.gradients { --fill: #0b6fb8 } .activations { --fill: #a8670a } .temporaries { --fill: #d9a53f }
polygon { fill: var(--fill) } .limit { stroke: #d43c3c; stroke-width: 1.5 }
rect.margin { fill: #d43c3c; fill-opacity: .16; stroke: none }
.size { font-size: 11px; text-anchor: end; fill: var(--soft) } .note { font-size: 12px }
.works { color: #1f8a4c } .raises, .diverges { color: #d43c3c }
</style>
)";

constexpr const char* kTimelineKey =
    R"(Predicted.<i class="backward"></i>backward<i class="segment"></i>recompute)"
    R"(<i class="bucket"></i><i class="stock" style="margin-left: 0"></i>hidden communication)"
    R"(<i class="exposed"></i>exposed communication)";

/// Takes markup. Every name reaches it through `escapeHtml`.
std::string element(llvm::StringRef tag, llvm::StringRef markup) {
  return compose("<{0}>{1}</{0}>\n", tag, markup);
}

std::string row(llvm::StringRef cellTag, llvm::ArrayRef<std::string> cells) {
  std::string markup;
  for (const std::string& cell : cells)
    markup += compose("<{0}>{1}</{0}>", cellTag, cell);
  return element("tr", markup);
}

std::string names(const Findings& findings, llvm::ArrayRef<ParameterId> ids) {
  std::vector<std::string> lines = foldNames(findings, ids);
  for (std::string& line : lines)
    line = compose("<code>{0}</code>", escapeHtml(line));
  return llvm::join(lines, "<br>");
}

std::string advice(Advice advice) {
  return advice.cause.empty() ? ""
                              : compose("<b>Cause:</b> {0}.<br><b>Fix:</b> {1}.",
                                        escapeHtml(advice.cause), escapeHtml(advice.fix));
}

std::string memory(const MemoryUse& use, const JobPrediction& predicted) {
  std::string key = "Predicted.";
  for (const auto& [id, label, part] : kMemoryParts)
    key += compose(R"( <span><i class="{0}"></i>{1} {2}</span>)", id, label,
                   sizeInWords(predicted.peak.parts.*part));
  std::string items;
  for (const Remedy& remedy : use.remedies)
    items += element(
        "li", escapeHtml(describe(remedy)) + "<br>" +
                  element("code", escapeHtml(howToFollow(remedy, use.job.training.trainer))));
  const std::string job = llvm::join(settingsInWords(use.job.settings), "; ");
  const std::optional<Shards>& shards = predicted.shards;
  return (job.empty() ? "" : element("p", escapeHtml(compose("{0}. {1}", kJobHeading, job)))) +
         element("p", element("b", escapeHtml(fitInWords(use.job.device, predicted))) +
                          (shards && !shards->ofOptimizer ? describe(*shards) + ' ' : "") +
                          escapeHtml(speedInWords(use.job, predicted))) +
         (items.empty() ? "" : element("ul", items)) + element("h2", "Memory") +
         element("p", escapeHtml(peakInWords(predicted.peak.site))) +
         element("figure", drawMemory(use, predicted) + element("figcaption", key));
}

std::string budget(const Schedule& schedule, const Prediction& predicted) {
  const std::optional<BudgetPlan>& plan = schedule.program.budget;
  return plan ? element("p", escapeHtml(describe(schedule.findings, *plan, predicted.peak()) +
                                        " The charts' time axes still have every recompute."))
              : "";
}

/// Nothing at all for an empty list.
template <typename Entries, typename Text = std::identity>
std::string listed(llvm::StringRef heading, const Entries& entries, Text text = {}) {
  std::string items;
  for (const auto& entry : entries)
    items += element("li", escapeHtml(std::invoke(text, entry)));
  return items.empty() ? "" : element("h2", heading) + element("ul", items);
}

std::string warnings(const Findings& findings) {
  std::string markup;
  for (const Diagnostic& diagnostic : diagnose(findings))
    markup += element("h2", "Warning: " + diagnostic.headline) +
              element("p", names(findings, diagnostic.parameters)) +
              element("p", advice(diagnostic.advice));
  return markup;
}

std::string timeline(const Schedule& schedule, const Prediction& predicted) {
  const auto prediction = [](const char* label, const StepPrediction& step) {
    return row("td", {label, timeInWords(step.duration), timeInWords(step.exposed),
                      std::to_string(step.buckets.size())});
  };
  return element("h2", "Timeline") + element("p", summarize(schedule)) +
         element("figure",
                 drawTimeline(schedule, predicted) + element("figcaption", kTimelineKey)) +
         element("p", compose("For {0}:", describe(schedule.findings.link.value_or(Link())))) +
         element("table", row("th", {"Predicted", "Step", "Exposed communication", "Buckets"}) +
                              prediction("gradplan", predicted.planned) +
                              prediction("DDP's buckets", predicted.withDdpBuckets));
}

std::string verdicts(const Findings& findings) {
  std::string rows;
  for (const DdpVerdict& verdict : findings.verdicts) {
    const std::string where = verdict.parameter ? names(findings, *verdict.parameter) + "<br>" : "";
    rows += row("td", {settingInWords(findings, verdict.setting),
                       compose(R"(<b class="{0}">{0}</b>)", outcomeOf(verdict.fault)),
                       where + advice(adviceOn(verdict.fault))});
  }
  return rows.empty()
             ? ""
             : element("h2", "Stock DDP, if every step is like this one") + element("table", rows);
}

std::string fullText(const Schedule& schedule, const Prediction& prediction) {
  const std::string text = explain(schedule, prediction, {.isBrief = false});
  std::string markup;
  for (const llvm::StringRef line : llvm::split(text, '\n'))
    markup += escapeHtml(line) + '\n';
  return element("h2", "Every segment and bucket") +
         element("details", element("summary", "Show") + element("pre", markup));
}

} // namespace

std::string explainAsHtml(const Schedule& schedule, const Prediction& prediction,
                          llvm::StringRef title) {
  const Findings& findings = schedule.findings;
  return kHead + element("title", escapeHtml(title)) + element("h1", escapeHtml(title)) +
         (findings.memory && prediction.job ? memory(*findings.memory, *prediction.job) : "") +
         budget(schedule, prediction) +
         listed("Memory savings", namedSavings(findings, schedule.program), &NamedSaving::why) +
         warnings(findings) + timeline(schedule, prediction) +
         element("h2", "Segments and shared parameters") +
         element("figure", drawMap(schedule) +
                               element("figcaption", "Trainable parameters, in the model's order. "
                                                     "Point at a bar for its details.")) +
         verdicts(findings) + listed("Assumed", findings.assumptions) +
         fullText(schedule, prediction) + "</html>\n";
}

} // namespace gradplan
