#include "runtime/api/wrapped_model.h"

#include "planner/cost/cost_model.h"
#include "planner/ir/error.h"
#include "planner/ir/text/schedule_text.h"
#include "planner/report/words.h"
#include "runtime/buffers/plain_means.h"
#include "runtime/c10d/collective_tap.h"
#include "runtime/memory/budget.h"
#include "runtime/memory/meters.h"

namespace gradplan {
namespace {

Model makeModel(const NamedTensors& parameters) {
  for (const auto& [rawName, tensor] : parameters) {
    const std::string name = printable(rawName);
    TORCH_CHECK_VALUE(tensor.is_leaf(), "gradplan: parameter '", name, "' is not a leaf tensor");
    TORCH_CHECK_VALUE(!tensor.is_meta(), "gradplan: parameter '", name,
                      "' is on the meta device; load the weights before wrapping");
    TORCH_CHECK_VALUE(!tensor.requires_grad() || dtypeOf(tensor) != DType::Opaque,
                      "gradplan: cannot average the gradient of '", name, "', a ", tensor.layout(),
                      " tensor of ", tensor.scalar_type(), "; freeze it or have it ignored");
    const c10::Device first = parameters.front().second.device();
    TORCH_CHECK_VALUE(tensor.device().type() == first.type(),
                      "gradplan: the parameters are on several kinds of device: ", first, ", and ",
                      tensor.device(), " for '", name, "'");
  }
  return Model(parameters);
}

/// Gradients wait outside their bucket until it is full, so views save nothing in a huge one.
std::optional<int64_t> bucketCapOf(const Options& options) {
  TORCH_CHECK_VALUE(options.bucketCapBytes.value_or(1) > 0,
                    "gradplan: the bucket cap must be positive");
  return options.gradientsAsViews && !options.bucketCapBytes ? kDdpBucketBytes
                                                             : options.bucketCapBytes;
}

BufferSettings bufferSettingsOf(const Options& options) {
  return {.capBytes = bucketCapOf(options),
          .gradientsAsViews = options.gradientsAsViews,
          .lazyBuckets = options.lazyBuckets,
          .wireType = options.wireType,
          .commHook = options.deferredCommHook};
}

std::string describeOptions(const Options& options) {
  const std::optional<int64_t> cap = bucketCapOf(options);
  return compose("{0}\nstrict={1}\nsync_unwrapped={2}\ngradient_as_bucket_view={3}\n{4} to check\n",
                 cap ? compose("a bucket cap of {0} bytes", *cap) : "no bucket cap", options.strict,
                 options.syncUnwrapped, options.gradientsAsViews,
                 counted(options.auditedRounds, "round"));
}

} // namespace

WrappedModel::WrappedModel(const NamedTensors& parameters, Group group, const Options& options,
                           const std::weak_ptr<ContributionListener>& listener)
    : group(std::move(group)), model(makeModel(parameters)), weights(model),
      buffers(model, weights, bufferSettingsOf(options)),
      replica(weights, buffers, torchHost(),
              {bucketCapOf(options), options.plan, options.strict, options.gradientsAsViews}),
      watcher(model, replica, listener, options.syncUnwrapped),
      late(model, replica, std::bind_front(&WrappedModel::takeIn, this)),
      options_(describeOptions(options)) {
  replica.late = &late;
  if (options.auditedRounds > 0)
    replica.audit = std::make_unique<PlainMeans>(weights, buffers, options.auditedRounds);
  if (options.timesRounds)
    clock_.emplace();
  if (const auto& given = replica.plans.schedule(); given && given->program.sharding)
    shardsOptimizer = true;
}

void WrappedModel::useBudget(const std::shared_ptr<Budget>& used) {
  if (group->getSize() > 1)
    used->context().tracker->awaitReading();
  budget_ = used;
  replica.memory.gauge = [budget = budget_] {
    const std::shared_ptr<Budget> held = budget.lock();
    return held ? held->read() : std::nullopt;
  };
}

// A later optimizer takes over the parameters of an earlier one.
void WrappedModel::showSharding(int64_t optimizer, const Sharding& sharding) {
  if (std::exchange(shardings_[optimizer], sharding) == sharding)
    return;
  replica.memory.noteSharding();
  std::optional<Sharding> all;
  llvm::BitVector isShown(model.size());
  for (const auto& [serial, each] : llvm::reverse(shardings_)) {
    for (Broadcast broadcast : each.broadcasts) {
      std::erase_if(broadcast.parameters, [&](ParameterId id) { return isShown[id]; });
      for (const ParameterId id : broadcast.parameters)
        isShown.set(id);
      if (!broadcast.parameters.empty())
        (all ? *all : all.emplace(each.reason)).broadcasts.push_back(std::move(broadcast));
    }
  }
  replica.plans.setSharding(std::move(all));
}

std::string WrappedModel::describe(const NamedTensors& moduleBuffers) const {
  std::string text;
  for (ParameterId id = 0; id < model.size(); ++id)
    text += weights.describeLayout(id) + '\n';
  text += options_ + buffers.describeCompression();
  const std::optional<Schedule>& given = replica.plans.schedule();
  text += given ? "a plan\n" + print(*given) : "no plan\n";
  for (const auto& [name, buffer] : moduleBuffers)
    text += c10::str("buffer '", printable(name), "' (", buffer.scalar_type(), ", shape ",
                     buffer.sizes(), ")\n");
  return text;
}

void WrappedModel::join(std::shared_ptr<Session> joined) {
  session = std::move(joined);
  weights.channel = buffers.channel = session ? &channelOf(*session) : nullptr;
}

void WrappedModel::reconfigure(llvm::function_ref<void(BufferSettings&)> change) {
  TORCH_CHECK(!engine::currentTask(), "gradplan: cannot change an option during a backward pass");
  change(buffers.settings);
  replica.plans.followAfresh();
}

void WrappedModel::adoptLateParameters() {
  if (!session || !channelOf(*session).canMeet() || engine::currentTask())
    return;
  late.refresh();
  session->adoptLateParameters(replica);
}

void WrappedModel::takeIn(const ParameterIds& changed) {
  for (const ParameterId id : changed)
    buffers.adopt(id);
  watcher.refreshHooks();
  if (model.isReleased(changed.front()))
    return;
  replica.noteNewParameters(changed);
  const OwnCollectives own;
  const at::NoGradGuard noGrad;
  if (session->transport().size() > 1)
    copyFromRank(group, model.tensors(changed));
}

void WrappedModel::beginPass(const engine::GraphTask& task, bool createsGraph) {
  lapStart_ = Timeline::now();
  watcher.beginPass(task, createsGraph);
}

void WrappedModel::endBackward() {
  lap("backward");
  watcher.endBackward();
  if (replica.participant.syncs())
    late.refresh();
  if (clock_ && watcher.isInvolved())
    clock_->endBackward(model.device());
}

// An audited round takes far longer than others.
void WrappedModel::afterAveraging() {
  if (clock_ && replica.participant.syncs() && !replica.participant.pass.isAudited)
    clock_->endRound(model.device(), replica.counts().rounds);
}

void WrappedModel::endPass() {
  if (replica.participant.syncs())
    lap("finishing the round");
  replica.endPass();
  watcher.endPass();
}

RunRecord WrappedModel::record(std::string title, DdpSetting setting) const {
  RunRecord run{.model = std::move(title),
                .ranks = group->getSize(),
                .rounds = replica.counts().rounds,
                .repairs = replica.counts().repairs,
                .times = clock_ ? clock_->medians() : std::nullopt,
                .peakBytes = peakBytes(model.device()),
                .device = model.device().str()};
  const std::optional<Schedule>& schedule = replica.plans.schedule();
  if (schedule)
    run.savings = namedSavings(schedule->findings, schedule->program);
  // A given plan may have the loss in chunks, but only the budget knows how it ran.
  std::erase_if(run.savings, [](auto& saving) { return saving.kind == Saving::ChunkedLoss; });
  if (const std::shared_ptr<Budget> budget = budget_.lock())
    budget->addTo(run);
  if (!schedule)
    return run;
  const Findings& findings = schedule->findings;
  for (const ParameterId id : replica.neverTrained())
    run.neverTrained.push_back(findings.parameters[id].name);
  for (const DdpVerdict& verdict : findings.verdicts) {
    if (verdict.setting == setting) {
      run.ddp = verdict;
      run.ddpParameter = verdict.parameter ? findings.parameters[*verdict.parameter].name : "";
    }
  }
  return run;
}

void WrappedModel::startTimeline() {
  TORCH_CHECK(!timeline_, "gradplan: a timeline is being recorded already");
  timeline_ = std::make_shared<Timeline>();
  buffers.watchLaunch = [this](size_t bucket) {
    return [timeline = timeline_, name = replica.reducer.nameBucket(bucket),
            start = Timeline::now()] { timeline->add("link", name, start); };
  };
}

std::shared_ptr<Timeline> WrappedModel::takeTimeline() {
  TORCH_CHECK(timeline_, "gradplan: call startTimeline() first");
  buffers.watchLaunch = nullptr;
  return std::exchange(timeline_, nullptr);
}

void WrappedModel::lap(const char* name) {
  if (timeline_ && watcher.isInvolved())
    timeline_->add("step", name, std::exchange(lapStart_, Timeline::now()));
}

} // namespace gradplan
