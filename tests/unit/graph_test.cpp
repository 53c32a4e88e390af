#include "tests/unit/support.h"

namespace gradplan {
namespace {

constexpr const char* kEveryConstruct = R"(gradplan graph 3

parameter table f32[10,4] alias=head.weight
parameter "odd name" bf16[] device=1
parameter base opaque[8] frozen

carried sparse @table

forward {
  read @table
  read no-grad @"odd name"
  call Checkpoint detached @table @"odd name"
}
forward

backward duration=90 {
  node CheckpointBackward at=0 forward=1 {
    recompute at=1 duration=5 operators=3 @table
    task at=10 {
      node MmBackward0 at=11 @table {
        collective allreduce at=12
      }
      accumulate sparse at=20 @table
    }
  }
  accumulate at=80 @table
}

end
)";

TEST(Graph, RoundTrips) {
  const Graph graph = valueOf(parseGraph(kEveryConstruct));
  EXPECT_EQ(print(graph), kEveryConstruct);
  EXPECT_EQ(graph.parameters[0].bytes(), 160);
  EXPECT_EQ(graph.parameters[1].elements(), 1);
  EXPECT_EQ(graph.forwards[0].calls[0], (Call{"Checkpoint", true, {0, 1}}));
}

TEST(Graph, NestedOpsInheritTheirForward) {
  std::vector<std::pair<uint32_t, int>> places;
  walk(valueOf(parseGraph(kEveryConstruct)).backward, [&](const Op& op, Place place) {
    if (op.as<Accumulate>())
      places.emplace_back(place.depth, place.forward.value_or(-1));
  });
  EXPECT_THAT(places, ElementsAre(testing::Pair(1, 1), testing::Pair(0, -1)));
}

TEST(Graph, RejectsBadDeclarations) {
  for (const auto& [body, error] : std::vector<Rejection>{
           {"parameter w", "line 2: 'parameter' needs a type"},
           {"parameter w f33[2]", "line 2: 'f33[2]' is not a type"},
           {"parameter w f32[2,]", "is not a type"},
           {"parameter w f32[-2]", "negative extent"},
           {"parameter w f32[4000000000,4000000000]", "past 2^50 bytes"},
           {"parameter w opaque[2]", "must be frozen"},
           {"parameter w f32[2] frozn", "line 2: unexpected 'frozn'"},
           {"parameter w f32[2] device=-1", "device=-1 must be a whole number"},
           {"parameter w f32[2]\nparameter w f32[2]", "line 3: parameter 'w' is declared twice"},
           {"carried @w", "line 2: parameter 'w' is not declared above"},
           {"backward duration=1", "line 3: 'backward' does not belong here"},
       })
    EXPECT_THAT(errorOf(graphOf(body + "\nbackward duration=9")), HasSubstr(error));
  EXPECT_THAT(errorOf(graphOf("")), HasSubstr("has no 'backward'"));
}

TEST(Graph, RejectsBadOps) {
  for (const auto& [body, error] : std::vector<Rejection>{
           {"node A", "line 4: 'node' needs at="},
           {"accumulate at=1", "line 4: expected exactly one @parameter"},
           {"node A at=5\nnode B at=4", "starts before the one above it"},
           {"node A at=10", "starts after backward ends"},
           {"node A at=1 forward=0", "names forward 0, which is missing"},
           {"task at=1", "can only stand inside a node"},
           {"node A at=1 {\naccumulate at=2 @w\n}", "needs a task"},
           {"accumulate at=1 @w {\nnode A at=2\n}", "cannot have a body"},
           {"accumulate at=1 @w\naccumulate at=2 @w", "accumulates into 'w' twice"},
       })
    EXPECT_THAT(errorOf(graphOf("parameter w f32[2]\nbackward duration=9 {\n" + body + "\n}")),
                HasSubstr(error));
}

TEST(Graph, VerifierCatchesAnUndeclaredParameter) {
  const Graph graph{.backward = {{Accumulate{.parameter = 3}}}};
  EXPECT_EQ(llvm::toString(verify(graph)), "parameter 3 is not declared");
}

TEST(Parameters, FirstDifferenceIgnoresFreezing) {
  const std::vector<Parameter> left{{.name = "a", .shape = {2}}, {.name = "b", .shape = {3, 4}}};
  std::vector<Parameter> right = left;
  right[0].frozen = true;
  EXPECT_EQ(firstDifference(left, "L", right, "R"), std::nullopt);
  right[1].dtype = DType::F16;
  EXPECT_EQ(firstDifference(left, "L", right, "R"),
            "parameter 1 is 'b' f32[3,4] in L, but 'b' f16[3,4] in R");
  right.pop_back();
  EXPECT_EQ(firstDifference(left, "L", right, "R"),
            "parameter 1 is 'b' f32[3,4] in L, but missing in R");
}

} // namespace
} // namespace gradplan
