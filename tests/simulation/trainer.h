#pragma once

#include "runtime/protocol/session.h"
#include "tests/simulation/fake_model.h"
#include "tests/simulation/script.h"

#include <map>

namespace gradplan::simulation {

/// What one rank had of one wrapper's gradients, around one pass.
struct Outcome {
  /// Counted by the trainer, apart from the model. Nothing on a rank that is out of inputs.
  std::optional<Values> local;
  Values result;
  ParameterIds rewritten;
};

/// By step, by pass within it, by wrapper, and then by rank.
using Ledger = std::map<std::tuple<size_t, size_t, size_t>, std::map<int, Outcome>>;

/// How often each thing happened, which shows that the seeds reach it.
using Coverage = std::map<std::string, int64_t, std::less<>>;

struct World {
  Dice& dice;
  const Script& script;
  Fibers& fibers;
  Network& network;
  Ledger& ledger;
  Coverage& coverage;
};

/// One rank. It stands in for the training loop and for autograd, and decides nothing of a round.
class Trainer final : public Host {
public:
  Trainer(const World& world, int rank);
  ~Trainer() override;

  /// Returns the error that it ended with, if any.
  std::string play();
  bool hasDied() const { return hasDied_; }

private:
  class Wrapped;

  void warn(const std::string& message) const override;
  bool isDeterministic() const override { return world_.script.isDeterministic; }
  std::string describe(const std::exception& error) const override { return error.what(); }
  bool isOutOfMemory(const std::exception& /*error*/) const override { return false; }

  void take(const Step& step);
  void wrap(size_t index);
  /// Garbage collection frees a dropped wrapper at different moments on different ranks.
  void collectGarbage();
  const Exchange* issue(Exchange::Kind kind, double number);
  void join(const Step& step);
  void backward(const Pass& pass, size_t number);
  void begin(const Pass& pass);
  void run(llvm::ArrayRef<Event> events);
  void record(size_t number, bool hasInputs);
  void checkThatRepairsEnd() const;

  World world_;
  int rank_;
  size_t step_ = 0;
  int64_t generation_ = 0;
  bool hasDied_ = false;
  std::map<size_t, std::shared_ptr<Wrapped>> wrappers_;
  std::vector<std::shared_ptr<Wrapped>> garbage_;
  std::unique_ptr<Session> session_;
  FakeTransport* transport_ = nullptr;
};

} // namespace gradplan::simulation
