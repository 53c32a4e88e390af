// Runs the real memory tracker on random tapes, with numbers for tensors.

#include "runtime/recompute/memory_tracker.h"
#include "tests/unit/random_tape.h"

#include <gtest/gtest.h>

namespace gradplan {
namespace {

class FakeMemory : public Meter {
public:
  Data allocate(int64_t bytes, uint64_t contents) {
    *used_ += bytes;
    tracker->makeRoom();
    tracker->noteAllocation();
    peak = std::max(peak, *used_);
    return std::shared_ptr<uint64_t>(new uint64_t(contents),
                                     [used = used_, bytes](const uint64_t* number) {
                                       *used -= bytes;
                                       delete number;
                                     });
  }

  int64_t inUse() const override { return *used_; }

  MemoryTracker* tracker = nullptr;
  int64_t peak = 0;

private:
  std::shared_ptr<int64_t> used_ = std::make_shared<int64_t>(0);
};

uint64_t contentsOf(const Data& data) {
  return *static_cast<const uint64_t*>(data.get());
}

struct FakeKernels : Kernels {
  FakeKernels(Tape tape, uint64_t input, FakeMemory& memory, int64_t& time)
      : tape(std::move(tape)), input(input), memory(memory), time(time) {}

  void run(uint32_t op, Values& values) const override {
    uint64_t hash = op;
    for (const ValueId id : tape.operators[op].inputs)
      hash = llvm::hash_combine(hash, contentsOf(values.at(id)));
    time += tape.operators[op].time;
    for (ValueId id = 0; id < values.size(); ++id) {
      if (tape.values[id].producer == op && !values[id])
        values[id] = memory.allocate(tape.values[id].bytes, hash + id);
    }
  }

  /// It is the forward too.
  void rerun(Values& values) const override {
    values[0] = memory.allocate(kInputBytes, input);
    replay(tape, saved(), values, [&](uint32_t op) { run(op, values); });
  }

  std::vector<ValueId> saved() const {
    std::vector<ValueId> ids;
    for (ValueId id = 0; id < tape.values.size(); ++id) {
      if (tape.values[id].isSaved)
        ids.push_back(id);
    }
    return ids;
  }

  static constexpr int64_t kInputBytes = 10;
  Tape tape;
  uint64_t input;
  FakeMemory& memory;
  int64_t& time;
};

struct Outcome {
  int64_t peak = 0;
  /// Of the last step's replays.
  int64_t time = 0;
};

void runStep(unsigned seed, MemoryTracker& tracker, FakeMemory& memory, int64_t& time) {
  std::mt19937 random(seed);
  std::vector<std::pair<MemoryTracker::SegmentId, std::map<ValueId, uint64_t>>> calls;
  for (auto left = 1 + (random() % 8); left > 0; --left) {
    Tape tape = randomTape(random, 20);
    tape.values[0].isSaved = true;
    tape.canRerun = random() % 4 == 0;
    tape.obstacleBytes = FakeKernels::kInputBytes;
    const auto kernels = std::make_shared<FakeKernels>(tape, random(), memory, time);
    RecordedSegment segment{.tape = tape, .values = Values(tape.values.size()), .kernels = kernels};
    kernels->rerun(segment.values);
    std::map<ValueId, uint64_t> expected;
    for (const ValueId id : kernels->saved())
      expected[id] = contentsOf(segment.values[id]);
    calls.emplace_back(tracker.add(std::move(segment)), std::move(expected));
  }
  memory.allocate(static_cast<int64_t>(random() % 1000), 0); // The loss.
  time = 0;
  for (auto passes = 1 + (random() % 2); passes-- > 0;) {
    for (const auto& [segment, expected] : llvm::reverse(calls)) {
      for (const auto& [id, contents] : llvm::reverse(expected)) {
        ASSERT_EQ(contentsOf(tracker.fetch(segment, id, passes == 0)), contents);
        memory.allocate(static_cast<int64_t>(random() % 50), 0); // A gradient.
        if (passes == 0)
          tracker.release(segment, id);
      }
      if (passes == 0)
        tracker.remove(segment);
    }
  }
}

Outcome train(unsigned seed, int64_t budget) {
  auto meter = std::make_unique<FakeMemory>();
  FakeMemory& memory = *meter;
  MemoryTracker tracker(std::move(meter));
  memory.tracker = &tracker;
  tracker.setLimits(budget, kMaxBytes);
  Outcome outcome;
  for (int step = 0; step < 3; ++step)
    runStep(seed, tracker, memory, outcome.time);
  EXPECT_EQ(memory.inUse(), 0);
  EXPECT_EQ(tracker.totals().peak, memory.peak);
  outcome.peak = memory.peak;
  return outcome;
}

TEST(Memory, AnyBudgetGivesTheSameValuesAndIsMetIfItCanBe) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const Outcome frugal = train(seed, 1);
    const Outcome loose = train(seed, kMaxBytes);
    ASSERT_EQ(loose.time, 0);
    for (const int64_t tenths : {0, 3, 6, 9}) {
      const int64_t budget = frugal.peak + ((loose.peak - frugal.peak) * tenths / 10);
      const Outcome outcome = train(seed, budget);
      ASSERT_LE(outcome.peak, std::max(budget, frugal.peak));
      ASSERT_LE(outcome.time, frugal.time);
    }
  }
}

} // namespace
} // namespace gradplan
