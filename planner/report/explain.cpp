#include "planner/report/explain.h"

#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/job/budget_words.h"
#include "planner/report/job/job_words.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

constexpr size_t kBriefNames = 6;
constexpr size_t kBriefBuckets = 4;

/// ANSI's codes.
enum class Colour : uint8_t { Plain = 0, Bold = 1, Red = 31, Green = 32, Yellow = 33 };

const char* howSent(const Table& table, const Program& program) {
  const auto rows = std::ranges::find(program.rowExchanges, table.parameter, &RowExchange::table);
  if (rows == program.rowExchanges.end())
    return "sent whole, as finding the touched rows would not pay";
  return rows->reason == RowsReason::Tied
             ? "the dense part goes early, and touched rows when backward ends"
             : "only touched rows go, when backward ends";
}

class Explainer {
public:
  Explainer(const Findings& findings, TextStyle style) : findings_(findings), style_(style) {}

  std::string everything(const Schedule& schedule, const Prediction& predicted) {
    fit(predicted);
    budget(schedule.program, predicted);
    if (predicted.job)
      savings(schedule.program);
    remedies(predicted);
    heading(summarize(schedule), Colour::Plain);
    prediction(predicted);
    if (!predicted.job) // A live run opens with the summary.
      savings(schedule.program);
    warnings();
    verdicts();
    segments();
    grouped("Shared parameters", findings_.shared, [](auto& entry) { return describe(entry); });
    grouped("Sparse gradients",
            llvm::make_filter_range(findings_.completions, [](auto& c) { return c.sparse; }),
            [](const Completion&) { return "gathered when backward ends"; });
    grouped("Embedding tables", findings_.tables,
            [&](auto& table) { return howSent(table, schedule.program); });
    buckets(schedule.program.buckets, predicted.planned.buckets);
    owners(schedule.program);
    assumptions();
    return text_;
  }

  std::string answerAlone(const Schedule& schedule, const Prediction& predicted) {
    fit(predicted);
    if (!findings_.verdicts.empty() && findings_.link.value_or(Link()).ranks > 1)
      line(0, verdictsInWords(findings_));
    budget(schedule.program, predicted);
    savings(schedule.program);
    remedies(predicted);
    heading(summarize(schedule), Colour::Plain);
    if (diagnose(findings_).empty()) // Or they come with the warnings.
      assumptions();
    return text_;
  }

  /// An assumption may be what is behind one.
  std::string warningsAlone() {
    warnings();
    if (!text_.empty())
      assumptions();
    return text_;
  }

private:
  void fit(const Prediction& predicted) {
    if (!predicted.job || !findings_.memory)
      return;
    const Job& job = findings_.memory->job;
    const std::optional<bool> fits = predicted.job->fits;
    const Colour ifKnown = fits == true ? Colour::Green : Colour::Red;
    if (!job.settings.empty())
      heading(kJobHeading);
    for (const std::string& words : settingsInWords(job.settings))
      line(2, words);
    heading(fitInWords(job.device, *predicted.job), fits ? ifKnown : Colour::Bold);
    line(2, peakInWords(predicted.job->peak.site));
    line(2, partsInWords(predicted.job->peak.parts));
    if (const std::optional<Shards>& shards = predicted.job->shards; shards && !shards->ofOptimizer)
      line(2, describe(*shards));
    line(0, speedInWords(job, *predicted.job));
  }

  void budget(const Program& program, const Prediction& predicted) {
    if (!program.budget)
      return;
    const BudgetPlan& plan = *program.budget;
    heading(describe(findings_, plan, predicted.peak()),
            plan.least > plan.bytes ? Colour::Red : Colour::Bold);
    for (const auto& [words, names] : groupChoices(namedChoices(findings_, plan))) {
      line(2, words);
      list(4, names);
    }
  }

  void savings(const Program& program) {
    const std::vector<NamedSaving> all = namedSavings(findings_, program);
    if (!all.empty())
      heading("Memory savings");
    for (const NamedSaving& saving : all) {
      line(2, saving.why);
      if (!style_.isBrief)
        list(4, foldNames(findings_, saving.parameters));
    }
  }

  void remedies(const Prediction& predicted) {
    if (!predicted.job || !findings_.memory || findings_.memory->remedies.empty())
      return;
    heading(predicted.job->fits == true ? "To use the spare memory" : "To make it fit");
    for (const Remedy& remedy : findings_.memory->remedies) {
      line(2, describe(remedy));
      line(4, howToFollow(remedy, findings_.memory->job.training.trainer));
    }
  }

  void assumptions() {
    if (!findings_.assumptions.empty())
      heading("Assumed");
    for (const std::string& assumption : findings_.assumptions)
      line(2, assumption);
  }

  void warnings() {
    for (const Diagnostic& diagnostic : diagnose(findings_)) {
      heading("warning: " + diagnostic.headline, Colour::Yellow);
      list(4, foldNames(findings_, diagnostic.parameters));
      advise(2, diagnostic.advice);
    }
  }

  /// All text passes through here, and so through `printable`.
  void line(size_t indent, llvm::StringRef words, Colour colour = Colour::Plain) {
    const bool isPainted = style_.hasColour && colour != Colour::Plain;
    text_ += std::string(indent, ' ');
    text_ += isPainted ? compose("\x1b[{0}m{1}\x1b[0m", static_cast<int>(colour), printable(words))
                       : printable(words);
    text_ += '\n';
  }

  void heading(llvm::StringRef words, Colour colour = Colour::Bold) {
    text_ += text_.empty() ? "" : "\n";
    line(0, words, colour);
  }

  void list(size_t indent, llvm::ArrayRef<std::string> lines) {
    const bool isCut = style_.isBrief && lines.size() > kBriefNames + 1;
    for (const std::string& words : isCut ? lines.take_front(kBriefNames) : lines)
      line(indent, words);
    if (isCut)
      line(indent, compose("and {0} more lines", lines.size() - kBriefNames));
  }

  void advise(size_t indent, Advice advice) {
    line(indent, compose("cause: {0}", advice.cause));
    line(indent, compose("fix: {0}", advice.fix));
  }

  void prediction(const Prediction& predicted) {
    heading(compose("Predicted for {0}{1}", findings_.link ? "" : "an assumed ",
                    describe(findings_.link.value_or(Link()))));
    for (const auto& [name, step] :
         {std::pair("gradplan", &predicted.planned), {"DDP's buckets", &predicted.withDdpBuckets}})
      line(2, compose("{0,-13}  {1} a step, of which {2} is exposed communication", name,
                      timeInWords(step->duration), timeInWords(step->exposed)));
  }

  void verdicts() {
    if (!findings_.verdicts.empty())
      heading("Stock DDP, if every step is like this one");
    for (const DdpVerdict& verdict : findings_.verdicts) {
      const bool works = verdict.fault == DdpFault::None;
      std::string words =
          compose("{0}: {1}", settingInWords(findings_, verdict.setting), outcomeOf(verdict.fault));
      if (verdict.parameter)
        words += " at " + foldNames(findings_, *verdict.parameter).front();
      line(2, words, works ? Colour::Green : Colour::Red);
      if (!works)
        advise(4, adviceOn(verdict.fault));
    }
  }

  void segments() {
    struct Alike {
      std::string label;
      std::vector<std::string> modules;
      Microseconds recompute = 0;
      int64_t savedBytes = 0;
    };
    Groups<Alike> groups;
    for (const Segment& segment : llvm::reverse(findings_.segments)) {
      const std::string module = moduleOf(findings_, segment);
      std::string stack = module;
      if (style_.isBrief) // The layers of one stack differ only in their numbers.
        std::erase_if(stack, llvm::isDigit);
      Alike& alike = groups[describe(segment) + stack];
      alike.label = describe(segment);
      alike.modules.push_back(module);
      alike.recompute += segment.recompute;
      alike.savedBytes += segment.savedBytes;
    }
    if (!groups.empty())
      heading("Checkpointed segments");
    for (const auto& [key, alike] : groups) {
      const auto count = std::ssize(alike.modules);
      line(2, compose("{0} {1}", count, alike.label));
      list(4, foldNames(alike.modules));
      std::string trade = compose("{0} of recompute saves {1} of activations",
                                  timeInWords(alike.recompute), sizeInWords(alike.savedBytes));
      if (count > 1)
        trade += compose("; each, {0} for {1}", timeInWords(alike.recompute / count),
                         sizeInWords(alike.savedBytes / count));
      line(4, trade);
    }
  }

  template <typename Entries, typename Describe>
  void grouped(llvm::StringRef title, const Entries& entries, Describe describeEntry) {
    Groups<ParameterIds> groups;
    for (const auto& entry : entries)
      groups[std::string(describeEntry(entry))].push_back(entry.parameter);
    if (!groups.empty())
      heading(title);
    for (const auto& [description, ids] : groups) {
      line(2, description);
      list(4, foldNames(findings_, ids));
    }
  }

  void buckets(llvm::ArrayRef<Bucket> all, llvm::ArrayRef<Transfer> transfers) {
    const bool folds = style_.isBrief && all.size() > kBriefBuckets;
    if (!all.empty())
      heading("Buckets, in launch order");
    for (size_t first = 0, end = 1; first < all.size(); first = end++) {
      while (folds && end < all.size() && all[end].reason == all[first].reason)
        ++end;
      bucketRun(first, all.slice(first, end - first), transfers[first], transfers[end - 1]);
    }
  }

  void owners(const Program& program) {
    if (!program.sharding || style_.isBrief)
      return;
    std::map<uint32_t, ParameterIds> shares;
    for (const auto& [owner, ids] : program.sharding->broadcasts)
      llvm::append_range(shares[owner], ids);
    heading("Owners of optimizer state");
    for (const auto& [owner, ids] : shares) {
      line(2, compose("rank {0}", owner));
      list(4, foldNames(findings_, ids));
    }
  }

  /// Buckets in a row that have one reason.
  void bucketRun(size_t index, llvm::ArrayRef<Bucket> run, Transfer first, Transfer last) {
    ParameterIds ids;
    int64_t bytes = 0;
    for (const Bucket& bucket : run) {
      llvm::append_range(ids, bucket.parameters());
      bytes += bucket.bytes(findings_.parameters);
    }
    std::string words =
        compose("{0}: {1} at {2}", index, sizeInWords(bytes), timeInWords(first.readyAt));
    if (run.size() > 1)
      words = compose("{0} to {1}: {2} in all, from {3} to {4}", index, index + run.size() - 1,
                      sizeInWords(bytes), timeInWords(first.readyAt), timeInWords(last.readyAt));
    else if (run.front().pieces > 1)
      words += ", in " + counted(run.front().pieces, "piece");
    if (run.back().after > 0)
      words += ", after " + counted(run.back().after, "model collective");
    line(2, compose("{0}; {1}", words, describe(run.front().reason)));

    const std::vector<std::string> names = foldNames(findings_, ids);
    if (!style_.isBrief || names.size() <= 2) {
      list(4, names);
      return;
    }
    line(4, compose("{0}, from {1}", counted(ids.size(), "gradient"),
                    findings_.parameters[ids.front()].name));
    line(4, "to " + findings_.parameters[ids.back()].name);
  }

  const Findings& findings_;
  TextStyle style_;
  std::string text_;
};

} // namespace

std::string explain(const Schedule& schedule, const Prediction& prediction, TextStyle style) {
  return Explainer(schedule.findings, style).everything(schedule, prediction);
}

std::string answer(const Schedule& schedule, const Prediction& prediction, TextStyle style) {
  return Explainer(schedule.findings, style).answerAlone(schedule, prediction);
}

std::string explainWarnings(const Findings& findings, TextStyle style) {
  return Explainer(findings, style).warningsAlone();
}

} // namespace gradplan
