// What each pass prints is pinned in tests/golden. These are the properties behind it.

#include "passes/pipeline.h"

#include "tests/unit/support.h"

#include <random>

namespace gradplan {
namespace {

Schedule randomAnalysis(std::mt19937& random) {
  Schedule schedule;
  Completion completion{.contributions = 1};
  for (ParameterId id = 0; id < 40; ++id) {
    schedule.parameters.push_back({.name = "p" + std::to_string(id),
                                   .dtype = random() % 4 == 0 ? DType::BF16 : DType::F32,
                                   .shape = {static_cast<int64_t>(random() % 900)},
                                   .device = random() % 8 == 0 ? 1U : 0U});
    completion.parameter = id;
    completion.at += static_cast<Microseconds>(random() % 300);
    completion.after += random() % 16 == 0 ? 1 : 0;
    completion.sparse = random() % 16 == 0;
    if (random() % 8 != 0)
      schedule.completions.push_back(completion);
  }
  schedule.duration = completion.at;
  return schedule;
}

TEST(Buckets, HoldEveryDenseGradientWithinTheCap) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto cap = static_cast<int64_t>(4 + (random() % 8000));
    const Schedule schedule = valueOf(Pipeline::standard().decide(randomAnalysis(random), {cap}));

    ParameterIds dense;
    for (const Completion& completion : schedule.completions) {
      if (!completion.sparse)
        dense.push_back(completion.parameter);
    }
    ParameterIds placed;
    for (const Bucket& bucket : schedule.buckets) {
      EXPECT_LE(schedule.pieceBytes(bucket), cap);
      llvm::append_range(placed, bucket.parameters);
    }
    EXPECT_THAT(placed, testing::UnorderedElementsAreArray(dense));
    EXPECT_EQ(valueOf(parseSchedule(print(schedule))), schedule);
  }
}

TEST(Pipeline, NamesThePassThatBrokeTheSchedule) {
  const Pipeline pipeline({{.name = "vandal", .analyze = [](const Graph&, Schedule& schedule) {
                              schedule.buckets.emplace_back();
                            }}});
  EXPECT_EQ(errorOf(pipeline.analyze({})), "pass 'vandal' broke the schedule: bucket 0 is empty");
}

TEST(Pipeline, RefusesTracesOfDifferentModels) {
  const std::vector<Schedule> ranks{{.parameters = {{.name = "a"}}},
                                    {.parameters = {{.name = "b"}}}};
  EXPECT_THAT(errorOf(Pipeline::standard().decide(ranks, {})),
              HasSubstr("'a' f32[] in trace 0, but 'b' f32[] in trace 1"));
}

} // namespace
} // namespace gradplan
