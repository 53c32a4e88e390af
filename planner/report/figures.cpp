#include "planner/report/figures.h"

#include "planner/ir/error.h"
#include "planner/report/diagnostics.h"
#include "planner/report/names.h"
#include "planner/report/words.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace gradplan {
namespace {

constexpr double kWidth = 1000;
constexpr double kLabelWidth = 170;
constexpr double kMargin = 30;
constexpr double kRowHeight = 34;
constexpr double kBarHeight = 24;
constexpr double kThinnestBar = 1.5;
constexpr double kLetterWidth = 6.5;

/// Labelled rows of bars over one axis.
class Rows {
public:
  explicit Rows(int64_t extent) : extent_(std::max<int64_t>(extent, 1)) {}

  void addRow(llvm::StringRef label) {
    top_ += kRowHeight;
    svg_ += compose(R"(<text x="0" y="{0:f0}">{1}</text>)", top_ + 17, escapeHtml(label)) + '\n';
  }

  /// The caption is shown if it fits.
  void addBar(llvm::StringRef style, int64_t from, int64_t to, llvm::StringRef tip,
              llvm::StringRef caption = "") {
    const double width = std::max(x(to) - x(from), kThinnestBar);
    svg_ += compose(R"(<rect class="{0}" x="{1:f1}" y="{2:f0}" width="{3:f1}" height="{4:f0}">)"
                    "<title>{5}</title></rect>\n",
                    width < 4 * kThinnestBar ? style.str() + " thin" : style.str(), x(from), top_,
                    width, kBarHeight, escapeHtml(tip));
    if (!caption.empty() && width > kLetterWidth * static_cast<double>(caption.size() + 1))
      svg_ += compose(R"(<text class="caption" x="{0:f1}" y="{1:f0}">{2}</text>)",
                      x(from) + (width / 2), top_ + 16, escapeHtml(caption)) +
              '\n';
  }

  /// A line through the rows so far, with a label below them.
  void addMark(llvm::StringRef style, int64_t at, llvm::StringRef label) {
    const double bottom = top_ + kRowHeight;
    marks_ += compose(R"(<path class="{0}" d="M{1:f1} 0V{2:f0}"/>)"
                      R"(<text class="tick" x="{1:f1}" y="{3:f0}">{4}</text>)",
                      style, x(at), bottom - 4, bottom + 10, escapeHtml(label)) +
              '\n';
  }

  std::string finish(llvm::StringRef label) const {
    return compose(R"(<svg role="img" aria-label="{0}" viewBox="0 0 {1:f0} {2:f0}">)", label,
                   kWidth, top_ + kRowHeight + (marks_.empty() ? 0 : 16)) +
           '\n' + marks_ + svg_ + "</svg>\n";
  }

private:
  double x(int64_t value) const {
    return kLabelWidth + ((kWidth - kLabelWidth - kMargin) * static_cast<double>(value) /
                          static_cast<double>(extent_));
  }

  int64_t extent_;
  double top_ = 4 - kRowHeight;
  std::string marks_;
  std::string svg_;
};

struct LinkBar {
  Transfer transfer;
  std::string tip;
};

std::vector<LinkBar> bucketBars(const StepPrediction& step) {
  std::vector<LinkBar> bars;
  for (const Transfer& transfer : step.buckets) {
    const size_t index = bars.size();
    bars.push_back({transfer, compose("bucket {0}: {1}, ready at {2}, done at {3}", index,
                                      sizeInWords(transfer.bytes), timeInWords(transfer.readyAt),
                                      timeInWords(transfer.end))});
  }
  return bars;
}

void addLinkRow(Rows& rows, llvm::StringRef label, llvm::StringRef style,
                llvm::ArrayRef<LinkBar> bars, Microseconds backwardEnd) {
  rows.addRow(label);
  for (const auto& [transfer, tip] : bars) {
    const std::string caption = transfer.bytes > 0 ? sizeInWords(transfer.bytes) : "";
    const Microseconds edge = std::clamp(backwardEnd, transfer.start, transfer.end);
    if (transfer.start < edge)
      rows.addBar(style, transfer.start, edge, tip, caption);
    if (edge < transfer.end)
      rows.addBar("exposed", edge, transfer.end, tip, transfer.start < edge ? "" : caption);
  }
}

/// Draws sets of parameters, each as runs of neighbours among the trainable ones.
class Map : public Rows {
public:
  explicit Map(llvm::ArrayRef<Parameter> parameters)
      : Rows(std::ranges::count(parameters, false, &Parameter::frozen)) {
    for (int64_t trainable = 0; const Parameter& parameter : parameters)
      column_.push_back(parameter.frozen ? trainable : trainable++);
  }

  void add(llvm::StringRef style, ParameterIds ids, llvm::StringRef tip, llvm::StringRef caption) {
    llvm::sort(ids);
    for (size_t first = 0, end = 1; first < ids.size(); first = end++) {
      while (end < ids.size() && column_[ids[end]] <= column_[ids[end - 1]] + 1)
        ++end;
      addBar(style, column_[ids[first]], column_[ids[end - 1]] + 1, tip, caption);
    }
  }

private:
  std::vector<int64_t> column_;
};

/// The layer that a parameter is in, or else its module.
std::string layerOf(llvm::StringRef name) {
  for (size_t dot = name.find('.'); dot != llvm::StringRef::npos; dot = name.find('.', dot + 1)) {
    if (dot > 0 && llvm::isDigit(name[dot - 1]))
      return name.take_front(dot).str();
  }
  return name.rsplit('.').first.str();
}

} // namespace

std::string escapeHtml(llvm::StringRef text) {
  std::string escaped;
  llvm::raw_string_ostream out(escaped);
  llvm::printHTMLEscaped(printable(text), out);
  return out.str();
}

int64_t tickStep(int64_t extent, int64_t least) {
  for (int64_t power = least;; power *= 10) {
    for (const int64_t step : {power, 2 * power, 5 * power}) {
      if (extent / step < 8)
        return step;
    }
  }
}

std::string timeTick(Microseconds at, Microseconds step) {
  return step < 1000 ? timeInWords(at) : compose("{0} ms", at / 1000);
}

std::string drawTimeline(const Schedule& schedule, const Prediction& prediction) {
  const auto& [findings, program] = schedule;
  std::vector<LinkBar> ours = bucketBars(prediction.planned);
  for (const auto [rows, transfer] :
       llvm::zip(program.rowExchanges, prediction.planned.rowExchanges))
    ours.push_back({transfer, "touched rows of " + findings.parameters[rows.table].name});
  for (const auto& [transfer, tip] :
       {LinkBar{prediction.planned.late, "gradients that have no bucket"},
        LinkBar{prediction.planned.broadcasts, "new weights, after the optimizer's step"}}) {
    if (transfer.bytes > 0)
      ours.push_back({transfer, tip});
  }
  const std::vector<LinkBar> stock = bucketBars(prediction.withDdpBuckets);
  Microseconds extent = findings.duration;
  for (const LinkBar& bar : llvm::concat<const LinkBar>(ours, stock))
    extent = std::max(extent, bar.transfer.end);

  Rows rows(extent);
  rows.addRow("Backward");
  rows.addBar("backward", 0, findings.duration, "backward: " + timeInWords(findings.duration));
  for (const Segment& segment : findings.segments)
    rows.addBar("segment", segment.at, std::min(segment.at + segment.recompute, extent),
                compose("recomputing {0}: {1}", moduleOf(findings, segment),
                        timeInWords(segment.recompute)));
  addLinkRow(rows, "Link, gradplan", "bucket", ours, findings.duration);
  addLinkRow(rows, "Link, DDP's buckets", "stock", stock, findings.duration);
  const Microseconds step = tickStep(extent, 100);
  for (Microseconds at = 0; at <= extent; at += step)
    rows.addMark("grid", at, timeTick(at, step));
  rows.addMark("end", findings.duration, "");
  return rows.finish("Timeline of backward and communication");
}

std::string drawMap(const Schedule& schedule) {
  const auto& [findings, program] = schedule;
  Map map(findings.parameters);
  Groups<ParameterIds> layers;
  for (ParameterId id = 0; id < findings.parameters.size(); ++id) {
    if (!findings.parameters[id].frozen)
      layers[layerOf(findings.parameters[id].name)].push_back(id);
  }
  map.addRow("Modules");
  for (const auto& [layer, ids] : layers)
    map.add("backward", ids, layer, layer.substr(layer.rfind('.') + 1));

  std::map<std::string, std::vector<const Segment*>> segmentRows;
  for (const Segment& segment : findings.segments) {
    const std::string forward = segment.forward ? compose(", forward {0}", *segment.forward) : "";
    segmentRows[(segment.depth > 0 ? "Nested" : "Segments") + forward].push_back(&segment);
  }
  for (const auto& [label, segments] : segmentRows) {
    map.addRow(label);
    for (const Segment* segment : segments)
      map.add("segment", segment->parameters,
              compose("{0}: {1}; {2} of recompute saves {3}", moduleOf(findings, *segment),
                      describe(*segment), timeInWords(segment->recompute),
                      sizeInWords(segment->savedBytes)),
              sizeInWords(segment->savedBytes));
  }

  Groups<ParameterIds> shared;
  for (const Sharing& sharing : findings.shared)
    shared[describe(sharing)].push_back(sharing.parameter);
  if (!shared.empty())
    map.addRow("Shared");
  for (const auto& [words, ids] : shared)
    map.add("shared", ids, words, words);

  if (!diagnose(findings).empty())
    map.addRow("No gradient");
  for (const Diagnostic& diagnostic : diagnose(findings))
    map.add("exposed", diagnostic.parameters, diagnostic.advice.cause, diagnostic.kind);

  map.addRow("Buckets");
  for (size_t i = 0; i < program.buckets.size(); ++i)
    map.add("bucket", program.buckets[i].parameters(),
            compose("bucket {0}: {1}", i, describe(program.buckets[i].reason)), std::to_string(i));
  return map.finish("Map of segments and shared parameters");
}

} // namespace gradplan
