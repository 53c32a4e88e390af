#include "runtime/torch/replica.h"

#include "planner/ir/error.h"
#include "planner/schedule/schedule_text.h"
#include "runtime/protocol/status.h"

namespace gradplan {
namespace {

/// Gradients wait outside their bucket until it is full, so views save nothing in a huge one.
Options withDefaults(Options options) {
  if (options.gradientsAsViews && !options.bucketCapBytes)
    options.bucketCapBytes = kDdpBucketBytes;
  if (options.commHook)
    options.deferredCommHook = defer(std::exchange(options.commHook, nullptr));
  return options;
}

Model makeModel(const NamedTensors& parameters) {
  for (const auto& [name, tensor] : parameters) {
    TORCH_CHECK_VALUE(tensor.is_leaf(), "gradplan: parameter '", name, "' is not a leaf tensor");
    TORCH_CHECK_VALUE(!tensor.is_meta(), "gradplan: parameter '", name,
                      "' is on the meta device; load the weights before wrapping");
    TORCH_CHECK_VALUE(!tensor.requires_grad() || dtypeOf(tensor) != DType::Opaque,
                      "gradplan: cannot average the gradient of '", name, "', a ", tensor.layout(),
                      " tensor of ", tensor.scalar_type(), "; freeze it or have it ignored");
  }
  return Model(parameters);
}

} // namespace

Replica::Replica(const NamedTensors& parameters, Group group, Options options)
    : group_(std::move(group)), options_(withDefaults(std::move(options))),
      model_(makeModel(parameters)), reducer_(model_, options_), plans_(model_, reducer_, options_),
      idle_(model_.size()), drift_(model_) {}

void Replica::reconfigure(llvm::function_ref<void(Options&)> change) {
  TORCH_CHECK(!engine::currentTask(), "gradplan: cannot change an option during a backward pass");
  change(options_);
  plans_.followAfresh();
}

Counts Replica::counts() const {
  Counts counts = counts_;
  counts.bytes = reducer_.bytesSent();
  counts.plans = plans_.plansMade();
  return counts;
}

std::string Replica::describe() const {
  std::string text;
  for (ParameterId id = 0; id < model_.size(); ++id)
    text += reducer_.layoutOf(id) + '\n';
  text += options_.bucketCapBytes ? compose("a bucket cap of {0} bytes\n", *options_.bucketCapBytes)
                                  : "no bucket cap\n";
  text += compose("strict={0}\nsync_unwrapped={1}\n", options_.strict, options_.syncUnwrapped);
  text += compose("gradient_as_bucket_view={0}\n", options_.gradientsAsViews);
  text += describeCompression(options_);
  const auto& given = schedule();
  return text + (given ? "a plan\n" + print(*given) : "no plan\n");
}

void Replica::connect(uint64_t serial) {
  serial_ = serial;
  pendingConnection.reset();
  hooks_.refresh(shared_from_this());
}

void Replica::expectUnevenInputs(std::optional<UnevenInputs> policy) {
  unevenInputs_ = std::move(policy);
  for (ParameterId id = 0; id < ownGradients_.size(); ++id)
    model_.tensor(id).mutable_grad() = ownGradients_[id];
  ownGradients_.clear();
}

bool Replica::noteOptimizerStep(int64_t optimizer) {
  return syncFlag && group_->getSize() > 1 && drift_.noteStep(optimizer);
}

std::optional<std::string> Replica::complainOfStep(at::TensorList parameters) {
  for (const at::Tensor& parameter : parameters) {
    const std::optional<ParameterId> id = model_.find(parameter.unsafeGetTensorImpl());
    if (!id || !reducer_.gradient(*id).value().defined() || !reducer_.gradient(*id).hasChanged())
      continue;
    std::string complaint = drift_.reportUnaveragedStep(*id);
    if (options_.strict)
      throw std::runtime_error(complaint);
    return complaint;
  }
  return std::nullopt;
}

std::optional<Stopwatch> Replica::startTiming() const {
  return plans_.wantsTimes() ? std::optional(Stopwatch(model_.device())) : std::nullopt;
}

void Replica::logForward(LoggedForward forward) {
  static uint64_t forwardsInProcess = 0;
  lastForward_ = ++forwardsInProcess;
  if (forward.syncs && armed_ == Armed::No)
    armed_ = Armed::ByForward;
  // One rank alone may differentiate a frozen model by its input, for which DDP sends nothing.
  const auto isTrainable = [](const Gradient& entry) { return entry.parameter().requires_grad(); };
  if (!forward.syncs || llvm::any_of(gradients(), isTrainable))
    forwards_.add(std::move(forward));
}

void Replica::noteForwardInBackward() {
  if (role_ == Role::Excluded)
    mayNestRound_ |= syncFlag;
  else if (role_ == Role::Unfed || role_ == Role::Local)
    role_ = syncFlag ? Role::Synced : Role::Local;
}

void Replica::beginPass(const engine::GraphTask& task) {
  hooks_.refresh(shared_from_this());
  progress().beginRound();
  lapStart_ = Timeline::now();
  if (!hooks_.mayRunIn(task)) {
    forwards_.noteUse(task);
    return;
  }
  const bool revisits = forwards_.revisits(task);
  role_ = armed_ == Armed::ForNextPass ? Role::Synced : Role::Unfed;
  claimForwards(task);
  if (role_ == Role::Unfed) {
    revisited_ = revisits;
    targets_ = hooks_.targetsOf(task);
  }
  if (syncs() || !targets_.empty())
    hookDenseUses(task, shared_from_this(), reducer_.splitTables());
}

void Replica::beginShadow() {
  role_ = Role::Shadow;
  progress().beginRound();
  for (ParameterId id = 0; unevenInputs_ && id < model_.size(); ++id) {
    at::Tensor own = std::exchange(model_.tensor(id).mutable_grad(), {});
    if (id == ownGradients_.size())
      ownGradients_.push_back(std::move(own));
    reducer_.gradient(id).settle();
  }
}

void Replica::claimForwards(const engine::GraphTask& task) {
  if (role_ == Role::Excluded)
    return;
  for (LoggedForward& forward : forwards_.claim(task, wantsTrace())) {
    role_ = forward.syncs || role_ == Role::Synced ? Role::Synced : Role::Local;
    feeding_.push_back(std::move(forward));
  }
}

void Replica::prepareTrace() {
  carried_.emplace();
  for (ParameterId id = 0; id < model_.size(); ++id) {
    const Gradient& gradient = reducer_.gradient(id);
    if (gradient.value().defined() && gradient.hasChanged())
      carried_->push_back({id, gradient.isSparse()});
  }
}

void Replica::beforeContribution(ParameterId id) {
  reducer_.gradient(id).beforeContribution();
  weights_.before(id, model_.tensor(id));
}

// A node that returns no gradient for a parameter still runs its accumulator. That counts for the
// schedule, as it does in a trace, but adds nothing.
void Replica::afterContribution(ParameterId id, bool isDefined) {
  reducer_.gradient(id).isAccumulating = false;
  if (!reducer_.gradient(id).table)
    progress().contribute(id);
  if (backwardTime_ && plans_.timesCompletionOf(id))
    backwardTime_->lap(id);
  weights_.after(id, model_.tensor(id));
  if (!isDefined || !model_.tensor(id).requires_grad())
    return;
  const bool wasStepped = reducer_.gradient(id).afterContribution();
  if (role_ == Role::Excluded && !mayNestRound_)
    return;
  reached_.push_back(id);
  if (wasStepped)
    stepped_ = id;
}

void Replica::afterDenseUse(ParameterId table, const at::Tensor& part) {
  if (auto& split = reducer_.gradient(table).table)
    split->addDensePart(part);
  progress().contribute(table);
}

// A parameter in several wrappers answers to one whose forward feeds the pass, or else to the
// newest. So a wrapper that has been replaced, but not yet collected, never starts a round.
bool Replica::reachesOwnParameter(llvm::ArrayRef<Replica*> replicas) const {
  const auto isOurs = [&](ParameterId id) {
    return llvm::none_of(replicas, [&](const Replica* other) {
      const bool isFed = other->role_ == Role::Synced || other->role_ == Role::Local;
      return (isFed || other->serial_ > serial_) &&
             other->model_.find(model_.tensor(id).unsafeGetTensorImpl());
    });
  };
  return revisited_ || llvm::any_of(targets_, isOurs) || llvm::any_of(reached_, isOurs);
}

void Replica::claimIfArmed(llvm::ArrayRef<Replica*> replicas) {
  if (role_ == Role::Unfed && syncFlag && armed_ != Armed::No && reachesOwnParameter(replicas))
    role_ = Role::Synced;
}

void Replica::claimUnfed(llvm::ArrayRef<Replica*> replicas) {
  if (role_ == Role::Excluded && !reached_.empty())
    role_ = Role::Synced;
  claimIfArmed(replicas);
  if (role_ == Role::Unfed && syncFlag && options_.syncUnwrapped && isConnected() &&
      reachesOwnParameter(replicas))
    role_ = Role::Unwrapped;
}

std::optional<std::string> Replica::refusal() const {
  std::optional<ParameterId> stepped = stepped_;
  for (const ParameterId id : reached_) {
    const Gradient& gradient = reducer_.gradient(id);
    if (gradient.isInBucket())
      continue;
    if (!gradient.value().defined())
      stepped = id;
    else if (dtypeOf(gradient.parameter()) == DType::Opaque ||
             !(gradient.isDense() || gradient.isSparse()))
      return compose("cannot average a gradient of the type or layout of '{0}'", model_.name(id));
  }
  if (stepped)
    return compose("a hook stepped '{0}' or cleared its gradient during backward, before the ranks "
                   "had averaged it. Step the optimizer after backward() returns",
                   model_.name(*stepped));
  return std::nullopt;
}

void Replica::lap(const char* name) {
  if (timeline && isInvolved())
    timeline->add("step", name, std::exchange(lapStart_, Timeline::now()));
}

void Replica::endBackward() {
  lap("backward");
  if (backwardTime_)
    backwardTime_->stop();
  if (const auto changed = weights_.takeChanged())
    stepped_ = changed;
  // A round that no forward feeds stands for the one that armed it.
  if (role_ == Role::Synced)
    hasLeftForward_ = forwards_.takeLeftovers() > (feeding_.empty() ? 1U : 0U);
}

void Replica::endPass() {
  if (syncs()) {
    lap("finishing the round");
    armed_ = Armed::No;
  }
  if (role_ == Role::Local || (!syncFlag && !reached_.empty()))
    drift_.forgetSteps();
  hasLeftForward_ = mayNestRound_ = false;
  role_ = Role::Excluded;
  reducer_.endPass();
  feeding_.clear();
  revisited_ = false;
  targets_.clear();
  reached_.clear();
  stepped_.reset();
  sawOtherCallback_ = false;
  backwardTime_.reset();
  carried_.reset();
}

llvm::SmallVector<engine::NodeRange> Replica::forwardNodes() const {
  return llvm::to_vector(llvm::map_range(feeding_, [](auto& forward) { return forward.nodes; }));
}

void Replica::launch(const Channel& channel, size_t bucket, Moment moment) {
  const Microseconds start = Timeline::now();
  reducer_.launch(channel, bucket, /*blank=*/moment == Moment::AfterThrow);
  if (timeline)
    reducer_.slab(bucket).whenDone([timeline = timeline, name = reducer_.nameBucket(bucket),
                                    start] { timeline->add("link", name, start); });
  counts_.bucketsLaunched += 1;
  counts_.bucketsOverlapped += moment == Moment::InBackward ? 1 : 0;
}

std::optional<std::string> Replica::stuckBucket() const {
  for (size_t bucket = 0; bucket < reducer_.progress().launched(); ++bucket) {
    if (reducer_.slab(bucket).isStuck())
      return reducer_.nameBucket(bucket);
  }
  return std::nullopt;
}

Report Replica::report() const {
  Report report = reducer_.report();
  report.wrapper |= (syncs() ? kSyncs : 0) | (syncs() && carried_ ? kTraced : 0) |
                    (plans_.wouldMisfit() ? kReshaped : 0) |
                    (at::globalContext().deterministicAlgorithms() ? kDeterministic : 0);
  for (const ParameterId id : reached_)
    report.contributions += digest(id);
  // A kernel may have written to it. Ranks that are out of inputs have nothing to compare it with.
  for (ParameterId id = 0; unevenInputs_ && id < model_.size(); ++id)
    report.gradients[id] |= reducer_.progress().contributions(id) > 0 ? kChanged : 0;
  for (uint8_t& facts : report.gradients) {
    facts |= sawOtherCallback_ ? kPinned : 0;
    facts &= role_ == Role::Shadow ? ~kOffPlan : ~0;
  }
  drift_.vote(report);
  return report;
}

void Replica::reduce(const Channel& channel, const Report& merged) {
  const bool repaired = reducer_.finish(channel, merged);
  drift_.forgetSteps();
  counts_.rounds += 1;
  counts_.repairs += repaired && schedule() ? 1 : 0;
}

std::optional<std::string> Replica::violation(llvm::ArrayRef<uint8_t> facts) const {
  if (!options_.strict || !schedule())
    return std::nullopt;
  const auto* offPlan = llvm::find_if(facts, [](uint8_t fact) { return fact & kOffPlan; });
  if (offPlan == facts.end())
    return std::nullopt;
  const auto id = static_cast<ParameterId>(offPlan - facts.begin());
  return compose("'{0}' {1} (contributions: {2} planned, {3} on this rank)", model_.name(id),
                 *offPlan & kLate ? "changed after its bucket had gone" : "did not go as planned",
                 reducer_.progress().plannedContributions(id),
                 reducer_.progress().contributions(id));
}

void Replica::conclude(const Channel& channel, const Report& merged, const BackwardTracer* tracer) {
  reducer_.settle(merged.gradients);
  plans_.afterRound(channel, merged, timedStep(), [&] {
    return tracer && carried_ ? std::optional(buildTrace(*tracer)) : std::nullopt;
  });
  if (const auto& current = schedule()) {
    for (const std::string& warning : idle_.observe(merged.gradients, *current))
      TORCH_WARN(warning);
  }
}

std::optional<std::string> Replica::compareWeights(const Channel& channel, const Report& merged,
                                                   bool allHaveInputs) {
  if (!allHaveInputs) {
    drift_.skipRound();
    return std::nullopt;
  }
  std::optional<std::string> complaint = drift_.afterRound(channel, merged, counts_.rounds);
  if (!complaint || options_.strict)
    return complaint;
  TORCH_WARN(*complaint);
  return std::nullopt;
}

// What a callback itself wrote, such as a clipped mean, stays as under DDP.
void Replica::beginFollowUp() {
  progress().beginRound();
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (!reducer_.gradient(id).hasContribution())
      reducer_.gradient(id).settle();
  }
}

void Replica::followUp(const Channel& channel, const Report& merged) {
  reducer_.finish(channel, merged);
  for (ParameterId id = 0; id < model_.size(); ++id)
    reducer_.gradient(id).settle();
}

TimedStep Replica::timedStep() const {
  TimedStep step{.backward = backwardTime_};
  for (const LoggedForward& forward : feeding_) {
    if (forward.time)
      step.forwards.push_back(*forward.time);
  }
  return step;
}

Graph Replica::buildTrace(const BackwardTracer& tracer) const {
  Graph graph{.parameters = model_.describe(),
              .carried = carried_.value_or(std::vector<Accumulate>())};
  for (const LoggedForward& forward : feeding_)
    graph.forwards.push_back(forward.trace);
  tracer.build(model_, forwardNodes(), graph);
  return graph;
}

} // namespace gradplan
