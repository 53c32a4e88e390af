#pragma once

#include "tests/unit/random_job.h"

namespace gradplan::simulation {

/// A contribution to a wrapper's parameter, or else one of the model's collectives.
struct Event {
  size_t wrapper = 0;
  std::optional<ParameterId> parameter;
};

/// One rank's part in a backward pass.
struct Pass {
  enum class Feed : uint8_t { SyncingForward, NoSyncForward, InnerModule };
  enum class End : uint8_t { Returns, Throws, Dies };

  Feed feed = Feed::SyncingForward;
  std::vector<Event> events;
  End end = End::Returns;
  /// What backward passes in final callbacks add, after the average.
  std::vector<Event> inCallbacks;
};

/// Something that all ranks get to, and may each do differently.
struct Step {
  enum class Kind : uint8_t { Wrap, Drop, Barrier, Backward, Join };

  Kind kind = Kind::Backward;
  size_t wrapper = 0;
  /// For each rank, its passes. Outside `Join` there is at most one.
  std::vector<std::vector<Pass>> passes;
  bool zeroesGradients = false;
  bool countsIdleRanks = true;
  /// All rounds so far have been alike.
  bool isSteady = false;
};

struct Wrapper {
  Graph job;
  std::optional<std::string> plan;
  int64_t bucketCapBytes = 0;
  bool hasCommHook = false;
};

struct Script {
  int ranks = 0;
  bool isDeterministic = false;
  bool hasMishaps = false;
  /// Some ranks have a memory budget, and all read other figures.
  bool hasBudgets = false;
  std::vector<Wrapper> wrappers;
  std::vector<Step> steps;
  /// Part of the error that every rank that lives must end with. Empty if none may get one.
  std::string error;
};

/// A job with wrong plans and ranks that deviate, which keeps to the protocol's contract.
Script randomScript(Dice& dice);

} // namespace gradplan::simulation
