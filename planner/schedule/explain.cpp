#include "planner/schedule/explain.h"

#include "planner/ir/error.h"
#include "planner/schedule/cost_model.h"

#include <llvm/ADT/MapVector.h>
#include <llvm/ADT/StringExtras.h>

#include <map>

namespace gradplan {
namespace {

/// Keeps keys in order of first use.
template <typename Value>
using Groups = llvm::MapVector<std::string, Value, std::map<std::string, unsigned>>;

std::string counted(size_t count, llvm::StringRef noun) {
  return compose("{0} {1}{2}", count, noun, count == 1 ? "" : "s");
}

std::string size(int64_t bytes) {
  constexpr double kKiB = 1024;
  const auto value = static_cast<double>(bytes);
  if (value < kKiB)
    return compose("{0} B", bytes);
  if (value < kKiB * kKiB)
    return compose("{0:f1} KiB", value / kKiB);
  return compose("{0:f1} MiB", value / (kKiB * kKiB));
}

std::string milliseconds(Microseconds time) {
  return compose("{0:f1} ms", static_cast<double>(time) / 1000);
}

/// Replaces layer numbers: `layers.3.weight` becomes `layers.*.weight`.
std::string pattern(llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> parts;
  name.split(parts, '.');
  for (llvm::StringRef& part : parts) {
    if (!part.empty() && llvm::all_of(part, llvm::isDigit))
      part = "*";
  }
  return llvm::join(parts, ".");
}

std::string describe(const Sharing& sharing) {
  llvm::SmallVector<std::string> causes;
  if (sharing.tied)
    causes.emplace_back("tied between modules");
  if (sharing.reused)
    causes.emplace_back("reused within a forward");
  if (sharing.forwards > 1)
    causes.push_back(compose("used by {0} forwards", sharing.forwards));
  if (sharing.outside)
    causes.emplace_back("used outside the forward");
  return compose("{0} uses: {1}", sharing.uses, llvm::join(causes, ", "));
}

const char* describe(const Table& table) {
  if (!table.split)
    return "sent whole, as finding the touched rows would not pay";
  return table.denseUses > 0 ? "the dense part goes early, and touched rows when backward ends"
                             : "only touched rows go, when backward ends";
}

llvm::StringRef describe(BucketReason reason) {
  switch (reason) {
  case BucketReason::Deadline:
    return "with more in it, the link would finish later";
  case BucketReason::Cap:
    return "more would exceed the cap";
  case BucketReason::Varies:
    return "steps vary, so the link must not count on time to spare";
  case BucketReason::Rest:
    return "what the later buckets left over";
  }
  llvm_unreachable("unknown reason");
}

class Explainer {
public:
  explicit Explainer(const Schedule& schedule) : schedule_(schedule), out_(text_) {}

  std::string run() {
    summary();
    segments();
    findings("Shared parameters", schedule_.shared,
             [](const Sharing& sharing) { return describe(sharing); });
    findings("Parameters without a gradient", schedule_.unused,
             [](const Unused& unused) { return explain(unused.cause).str(); });
    findings("Sparse gradients",
             llvm::make_filter_range(schedule_.completions, [](auto& c) { return c.sparse; }),
             [](const Completion&) { return "gathered when backward ends"; });
    findings("Embedding tables", schedule_.tables,
             [](const Table& table) { return describe(table); });
    buckets();
    return out_.str();
  }

private:
  const std::string& name(ParameterId id) const { return schedule_.parameters[id].name; }

  void summary() {
    int64_t bytes = 0;
    for (const Bucket& bucket : schedule_.buckets)
      bytes += schedule_.bytes(bucket);
    out_ << compose("{0} of {1} get a gradient: {2} in {3}, over a traced backward of {4}.\n",
                    schedule_.completions.size(), counted(schedule_.parameters.size(), "parameter"),
                    size(bytes), counted(schedule_.buckets.size(), "bucket"),
                    milliseconds(schedule_.duration));
    const Link link = schedule_.link.value_or(Link());
    const Microseconds exposed = predictExposedTime(schedule_);
    out_ << compose("On {0} link of {1}/s and {2} us, forward and backward are predicted to take "
                    "{3}, of which {4} is communication.\n",
                    schedule_.link ? "a" : "an assumed", size(link.bandwidth * 1000), link.latency,
                    milliseconds(schedule_.forwardDuration + schedule_.duration + exposed),
                    milliseconds(exposed));
    if (schedule_.chains && schedule_.chains->interleaved)
      out_ << compose("Backward takes the {0} forwards side by side, so that their gradients "
                      "complete sooner.\n",
                      schedule_.chains->count);
  }

  void segments() {
    Groups<std::pair<size_t, Microseconds>> groups;
    for (const Segment& segment : schedule_.segments) {
      std::string label = spell(segment.kind).str();
      if (segment.kind == SegmentKind::Reentrant)
        label += compose(" ({0})", segment.node);
      if (segment.depth > 0)
        label += ", nested";
      if (segment.forward)
        label += compose(", in forward {0}", *segment.forward);
      groups[label].first += 1;
      groups[label].second += segment.recompute;
    }
    if (!groups.empty())
      out_ << "\nCheckpointed segments\n";
    for (const auto& [label, total] : groups)
      out_ << compose("  {0} {1}: {2} of recompute\n", total.first, label,
                      milliseconds(total.second));
  }

  template <typename Entries, typename Describe>
  void findings(llvm::StringRef title, const Entries& entries, Describe describeEntry) {
    Groups<Groups<ParameterIds>> groups;
    for (const auto& entry : entries)
      groups[describeEntry(entry)][pattern(name(entry.parameter))].push_back(entry.parameter);
    if (!groups.empty())
      out_ << '\n' << title << '\n';
    for (const auto& [description, patterns] : groups) {
      out_ << "  " << description << '\n';
      for (const auto& [folded, ids] : patterns)
        out_ << "    "
             << (ids.size() == 1 ? name(ids[0]) : compose("{0} ({1})", folded, ids.size())) << '\n';
    }
  }

  void buckets() {
    std::vector<Microseconds> completeAt(schedule_.parameters.size());
    for (const Load& load : denseLoads(schedule_))
      completeAt[load.parameter] = load.readyAt;
    if (!schedule_.buckets.empty())
      out_ << "\nBuckets, in launch order\n";
    for (size_t i = 0; i < schedule_.buckets.size(); ++i) {
      const Bucket& bucket = schedule_.buckets[i];
      Microseconds at = 0;
      for (const ParameterId id : bucket.parameters)
        at = std::max(at, completeAt[id]);
      out_ << compose("  {0}: {1} at {2}", i, size(schedule_.bytes(bucket)), milliseconds(at));
      if (bucket.pieces > 1)
        out_ << ", in " << counted(bucket.pieces, "piece");
      if (bucket.after > 0)
        out_ << ", after " << counted(bucket.after, "model collective");
      out_ << "; " << describe(bucket.reason) << "\n    " << name(bucket.parameters.front());
      if (bucket.parameters.size() > 1)
        out_ << compose(" and {0} more", bucket.parameters.size() - 1);
      out_ << '\n';
    }
  }

  const Schedule& schedule_;
  std::string text_;
  llvm::raw_string_ostream out_;
};

} // namespace

std::string explain(const Schedule& schedule) {
  return Explainer(schedule).run();
}

llvm::StringRef explain(UnusedCause cause) {
  switch (cause) {
  case UnusedCause::Unknown:
    return "the trace shows no cause";
  case UnusedCause::Unread:
    return "the traced forward did not use them";
  case UnusedCause::NoGrad:
    return "the traced forward used them only with gradients off";
  case UnusedCause::DeadEnd:
    return "the traced forward used them, but the loss does not depend on the result";
  case UnusedCause::DetachedSegment:
    return "they are in a reentrant checkpoint none of whose inputs needs a gradient, so its "
           "backward never runs; make an input require grad (enable_input_require_grads() in "
           "transformers) or pass use_reentrant=False";
  }
  llvm_unreachable("unknown cause");
}

} // namespace gradplan
