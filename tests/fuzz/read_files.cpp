// Any bytes are either refused with a message, or are a file that prints back the same and that
// every pass and report can take.

#include "passes/driver.h"
#include "planner/cost/cost_model.h"
#include "planner/cost/devices.h"
#include "planner/ir/text/graph_text.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"

namespace gradplan {
namespace {

void require(bool holds) {
  if (!holds)
    std::abort();
}

template <typename Parse>
void checkRoundTrip(Parse parse, llvm::StringRef text) {
  auto first = parse(text);
  if (first)
    require(llvm::cantFail(parse(print(*first))) == *first);
  else
    require(!llvm::toString(first.takeError()).empty());
}

void check(llvm::StringRef text) {
  checkRoundTrip(parseGraph, text);
  checkRoundTrip(parseSchedule, text);
  auto opened = openText(text);
  auto planned = planText(text, {.ranks = 64, .bucketCapBytes = 1 << 20});
  if (opened && planned) {
    require(!explainAsJson(*opened, predict(*opened)).empty());
    require(!llvm::StringRef(explainAsHtml(*opened, predict(*opened), "")).contains("<script"));
    require(diff(*opened, *opened, DiffScope::Decisions).empty());
    require(!explain(*planned, predict(*planned)).empty());
  }
  auto repriced = planText(text, {.device = deviceWithRate(1e6), .microBatches = INT32_MAX});
  if (repriced)
    require(!answer(*repriced, predict(*repriced)).empty());
  llvm::consumeError(repriced.takeError());
  llvm::consumeError(opened.takeError());
  require(!llvm::StringRef(llvm::toString(planned.takeError())).contains("broke the schedule"));
}

} // namespace
} // namespace gradplan

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradplan::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
