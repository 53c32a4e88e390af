#include "planner/ir/error.h"
#include "planner/report/figures.h"
#include "planner/report/job/job_words.h"
#include "planner/report/words.h"

namespace gradplan {
namespace {

class MemoryChart {
public:
  MemoryChart(const MemoryUse& use, const JobPrediction& predicted)
      : use_(use), predicted_(predicted),
        end_(std::max<Microseconds>(predicted.curve.back().at, 1)),
        top_(std::max<int64_t>(predicted.peak.parts.total(), 1)) {
    top_ = std::max(top_, use.job.device.memory);
  }

  std::string draw() {
    addAxes();
    for (size_t count = kMemoryParts.size(); count > 0; --count)
      addArea(count);
    addStages();
    addLimit();
    addPeak();
    return R"(<svg role="img" aria-label="Memory over one step" viewBox="0 0 1000 320">)"
           "\n" +
           svg_ + "</svg>\n";
  }

private:
  static constexpr double kLeft = 70;
  /// The optimizer's step gets the room after this, whatever its time.
  static constexpr double kBackwardEnd = 910;
  static constexpr double kRight = 980;
  static constexpr double kTop = 44;
  static constexpr double kBottom = 295;

  double x(Microseconds at) const {
    return kLeft + ((kBackwardEnd - kLeft) * static_cast<double>(std::min(at, end_)) /
                    static_cast<double>(end_));
  }

  double y(int64_t bytes) const {
    return kBottom - ((kBottom - kTop) * static_cast<double>(bytes) / static_cast<double>(top_));
  }

  void addText(llvm::StringRef style, double atX, double atY, llvm::StringRef words) {
    svg_ += compose(R"(<text class="{0}" x="{1:f1}" y="{2:f1}">{3}</text>)", style, atX, atY,
                    escapeHtml(words)) +
            '\n';
  }

  void addLevel(llvm::StringRef style, int64_t bytes) {
    svg_ +=
        compose(R"(<path class="{0}" d="M{1:f0} {2:f1}H{3:f0}"/>)", style, kLeft, y(bytes), kRight);
  }

  void addAxes() {
    int64_t unit = 1;
    while (top_ / unit >= int64_t{2} * 1024)
      unit *= 1024;
    for (int64_t bytes = 0; bytes <= top_; bytes += tickStep(top_, unit)) {
      addLevel("grid", bytes);
      addText("size", kLeft - 6, y(bytes) + 4, sizeInWords(bytes));
    }
    const Microseconds step = tickStep(end_, 100);
    for (Microseconds at = 0; at <= end_; at += step)
      addText("tick", x(at), kBottom + 16, timeTick(at, step));
  }

  /// The first `count` parts together. The next area is drawn over it.
  void addArea(size_t count) {
    std::string points = compose("{0:f0},{1:f0}", kLeft, kBottom);
    const auto addPoint = [&](double atX, const MemoryParts& parts) {
      int64_t bytes = 0;
      for (size_t i = 0; i < count; ++i)
        bytes += parts.*kMemoryParts.at(i).bytes;
      points += compose(" {0:f1},{1:f1}", atX, y(bytes));
    };
    const std::vector<MemoryPoint>& curve = predicted_.curve;
    addPoint(kLeft, curve.front().parts);
    for (size_t i = 0; i + 1 < curve.size(); ++i)
      addPoint(x(curve[i].at), curve[i].parts);
    addPoint(kBackwardEnd, curve[std::max<size_t>(curve.size(), 2) - 2].parts);
    addPoint(kBackwardEnd, curve.back().parts);
    addPoint(kRight, curve.back().parts);
    const NamedPart& part = kMemoryParts.at(count - 1);
    svg_ += compose(R"(<polygon class="{0}" points="{1} {2:f0},{3:f0}"><title>{4}</title>)"
                    "</polygon>\n",
                    part.id, points, kRight, kBottom, part.label);
  }

  void addStages() {
    const double turn = x(use_.backwardAt);
    for (const double edge : {turn, kBackwardEnd})
      svg_ += compose(R"(<path class="end" d="M{0:f1} 0V{1:f0}"/>)", edge, kBottom);
    addText("tick", (kLeft + turn) / 2, 12, "forward");
    addText("tick", (turn + kBackwardEnd) / 2, 12, "backward");
    addText("tick", (kBackwardEnd + kRight) / 2, 12, "optimizer");
  }

  void addLimit() {
    const Device& device = use_.job.device;
    if (device.memory == 0)
      return;
    const int64_t room = std::max<int64_t>(predicted_.room, 0);
    std::string words = compose("{0}: {1}", device.name, sizeInWords(device.memory));
    if (room < device.memory) {
      svg_ +=
          compose(R"(<rect class="margin" x="{0:f0}" y="{1:f1}" width="{2:f0}" height="{3:f1}"/>)",
                  kLeft, y(device.memory), kRight - kLeft, y(room) - y(device.memory));
      words += compose(", of which the top {0} is the margin", sizeInWords(device.memory - room));
    }
    addLevel("limit", device.memory);
    addText("note", kLeft + 4, y(device.memory) - 5, words);
  }

  void addPeak() {
    const auto& [site, at, parts] = predicted_.peak;
    const double atX = site.stage == Stage::Update ? (kBackwardEnd + kRight) / 2 : x(at);
    svg_ += compose(R"(<circle cx="{0:f1}" cy="{1:f1}" r="3"/>)", atX, y(parts.total()));
    addText("tick", atX, y(parts.total()) - 7, sizeInWords(parts.total()));
  }

  const MemoryUse& use_;
  const JobPrediction& predicted_;
  Microseconds end_;
  int64_t top_;
  std::string svg_;
};

} // namespace

std::string drawMemory(const MemoryUse& use, const JobPrediction& predicted) {
  return MemoryChart(use, predicted).draw();
}

} // namespace gradplan
