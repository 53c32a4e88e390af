#include "planner/cost/cost_model.h"
#include "planner/ir/text/printable.h"
#include "planner/report/diff.h"
#include "planner/report/explain.h"
#include "planner/report/job/budget_words.h"
#include "planner/report/names.h"
#include "planner/report/words.h"
#include "tests/unit/support.h"

namespace gradplan {
namespace {

using testing::Not;

TEST(Names, FoldWithoutLosingOrGainingOne) {
  EXPECT_THAT(
      foldNames({"l.0.q.w", "l.0.v.w", "l.1.q.w", "l.1.v.w", "l.2.q.w", "l.4.q.w", "l.4.v.w"}),
      ElementsAre("l.{0..1,4}.{q,v}.w", "l.2.q.w"));
  EXPECT_THAT(foldNames({"a.007", "a.8", "a.8"}), ElementsAre("a.{007,8}"));
}

TEST(Words, CannotDriveATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\xC2\x9B\n權"), "a\\1B[2J\\9B\\0A權");
  EXPECT_EQ(printable("\xC2"), "\xEF\xBF\xBD");
}

TEST(Words, OnAnUnmetBudgetSayWhatHoldsTheMemoryAndWhatToChange) {
  EXPECT_THAT(unmetBudgetInWords(500, 900, true), testing::EndsWith("(900 bytes)."));
  const MemoryParts parts{.weights = 500, .temporaries = 400};
  EXPECT_THAT(unmetBudgetInWords(800, 900, true, parts),
              testing::EndsWith("holds weights 500 B, temporaries 400 B. Raise the budget, or try "
                                "a smaller batch or shorter samples."));
  EXPECT_THAT(unmetBudgetInWords(100, 900, true, parts, Stage::Update),
              testing::EndsWith("try an 8-bit optimizer, or more ranks to shard its state; "
                                "quantized or sharded weights."));
}

TEST(Page, KeepsEveryNameAsText) {
  const Schedule plan = valueOf(scheduleOf(R"(
    assume <script>
    parameter <script>.w f32[4,4] source=<script>
    parameter <script>.idle f32[4]
    segment reentrant <script> recompute=1 {
      @<script>.w
    }
    shared tied uses=2 forwards=1 @<script>.w
    unused unread @<script>.idle
    ddp default unused @<script>.idle
    backward duration=9
    complete at=5 contributions=1 @<script>.w
    table split lookups=1 dense-uses=1 @<script>.w
    bucket rest {
      @<script>.w
    })"));
  const std::string page = explainAsHtml(plan, predict(plan), "<script>");
  EXPECT_THAT(page, Not(HasSubstr("<script")));
  EXPECT_THAT(page, HasSubstr("&lt;script&gt;.idle"));
}

TEST(Diff, LeavesOutTimesAndSeesOrder) {
  const auto plan = [](const std::string& body) { return valueOf(scheduleOf(body)); };
  const std::string model = "parameter a f32[1]\nparameter b f32[1]\n";
  const Schedule before = plan(model + "complete at=1 contributions=1 @a");
  EXPECT_EQ(diff(before, plan(model + "complete at=7 contributions=1 @a"), DiffScope::Decisions),
            "");
  EXPECT_EQ(diff(before, plan(model + "complete at=1 contributions=2 @a"), DiffScope::Findings),
            "contributions: 1 -> 2\n    a\n");
  EXPECT_THAT(
      diff(plan(model), plan("parameter b f32[1]\nparameter a f32[1]"), DiffScope::Findings),
      HasSubstr("in another place"));
}

/// Its one bucket outlasts backward by 2 ms.
Schedule oneBucketWith(const std::string& linkFields) {
  return valueOf(scheduleOf(
      "parameter a f32[1000]\nlink ranks=2 latency=0 bandwidth=1000 " + linkFields +
      "\nbackward duration=3000\ncomplete at=1000 contributions=1 @a\nbucket rest {\n@a\n}"));
}

TEST(Prediction, IgnoresTheCpuShareOfOldFiles) {
  EXPECT_EQ(predict(oneBucketWith("cpu=10")).planned.exposed, 2000);
}

TEST(Prediction, RunsTheStatusMessageBesideTheLastBucketAndSparesDdp) {
  EXPECT_EQ(predict(oneBucketWith("status=1500")).planned.exposed, 2000);
  EXPECT_EQ(predict(oneBucketWith("status=2500")).planned.exposed, 2500);
  EXPECT_EQ(predict(oneBucketWith("status=2500")).withDdpBuckets.exposed, 2000);
}

TEST(Json, GivesEveryFigureOfTheLink) {
  const Schedule plan = oneBucketWith("status=7 sync=8 memory=9");
  const std::string json = explainAsJson(plan, predict(plan));
  for (const char* field :
       {R"("status_us": 7)", R"("sync_us": 8)", R"("memory_bytes_per_second": 9000)"})
    EXPECT_THAT(json, HasSubstr(field));
}

TEST(DdpBuckets, CloseAtOneMebibyteAndThenAtTwentyFive) {
  Findings findings;
  for (ParameterId id = 0; id < 30; ++id) {
    findings.parameters.push_back({.name = std::to_string(id), .shape = {1 << 18}});
    findings.completions.push_back({.parameter = id, .at = id});
  }
  std::vector<size_t> sizes;
  for (const Bucket& bucket : ddpBuckets(findings).buckets)
    sizes.push_back(bucket.operands.size());
  EXPECT_THAT(sizes, ElementsAre(1, 25, 4));
}

} // namespace
} // namespace gradplan
