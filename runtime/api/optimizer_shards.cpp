#include "runtime/api/optimizer_shards.h"

#include "planner/ir/error.h"

#include <llvm/Support/xxhash.h>

#include <shared_mutex>

namespace gradplan {
namespace {

constexpr int kQuestionBits = 32;
constexpr std::chrono::seconds kQuietTime(3);

/// The optimizers that other ranks may ask about, by their serial numbers.
struct Served {
  struct Entry {
    std::shared_ptr<Session> session;
    const c10d::ProcessGroup* group;
    std::weak_ptr<OptimizerShards> optimizer;
    PeerRequests::Answer answer;
    pid_t process = getpid();
  };

  /// Held while a request is answered.
  std::shared_mutex mutex;
  std::map<int64_t, Entry> entries;
  int64_t nextSerial = 1;
  bool isClosed = false;
  std::atomic<int64_t> requests = 0;

  /// Never destroyed: the answers need Python.
  static Served& get() {
    static auto* const served = new Served;
    return *served;
  }

  static PeerRequests::Parts answer(int64_t question) {
    const std::shared_lock lock(get().mutex);
    TORCH_CHECK(!get().isClosed);
    get().requests += 1;
    return get().entries.at(question >> kQuestionBits).answer(static_cast<uint32_t>(question));
  }
};

bool mayShard(const WrappedModel& wrapper) {
  return wrapper.session->transport().size() > 1 &&
         wrapper.shardsOptimizer.value_or(static_cast<bool>(wrapper.replica.memory.gauge));
}

const char* inWords(WholeReason reason) {
  switch (reason) {
  case WholeReason::NotOnAllRanks:
    return "not every rank steps it";
  case WholeReason::Differs:
    return "its settings, or the parameters that have a gradient, differ between ranks";
  case WholeReason::NotAveraged:
    return "it has stepped with gradients that no round had averaged";
  case WholeReason::LoadedAlone:
    return "only some ranks have loaded a state into it";
  }
  llvm_unreachable("unknown reason");
}

} // namespace

std::optional<int64_t> OptimizerShards::occasion() {
  const auto lock = Coordinator::get().lock();
  std::optional<int64_t> sum;
  for (const auto& wrapper : Coordinator::get().connectedModels()) {
    if (mayShard(*wrapper))
      sum = sum.value_or(0) + static_cast<int64_t>(wrapper->watcher.serial() << kQuestionBits) +
            wrapper->replica.memory.reviews() + (wrapper->replica.counts().rounds > 0 ? 1 : 0);
  }
  return sum;
}

std::shared_ptr<OptimizerShards>
OptimizerShards::consider(const std::vector<at::Tensor>& parameters, std::string name) {
  const auto lock = Coordinator::get().lock();
  std::shared_ptr<WrappedModel> best;
  int64_t most = 0;
  for (auto& wrapper : Coordinator::get().connectedModels()) {
    // A step before any round only makes the state, as for a checkpoint to be loaded into.
    if (!mayShard(*wrapper) || wrapper->replica.counts().rounds == 0 ||
        !(wrapper->shardsOptimizer || wrapper->replica.memory.scarceHeadroom()))
      continue;
    int64_t elements = 0;
    for (const at::Tensor& parameter : parameters)
      elements += wrapper->model.find(parameter) ? parameter.numel() : 0;
    if (elements > 0 && elements >= most) {
      most = elements;
      best = std::move(wrapper);
    }
  }
  return best ? std::make_shared<OptimizerShards>(*best, parameters, std::move(name)) : nullptr;
}

OptimizerShards::OptimizerShards(const WrappedModel& wrapper,
                                 const std::vector<at::Tensor>& parameters, std::string name)
    : name_(std::move(name)), model_(wrapper.model), session_(wrapper.session),
      channel_(&channelOf(*session_)),
      headroom_(wrapper.shardsOptimizer ? std::nullopt : wrapper.replica.memory.scarceHeadroom()),
      shards_(model_.describe(), headroom_ ? ShardReason::NoRoom : ShardReason::Asked) {
  // The script may delete an adopted parameter that the optimizer lacks, such as an EMA copy's.
  const ParameterIds own = model_.findAll(parameters);
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (wrapper.late.isAdopted(id) && !llvm::is_contained(own, id))
      model_.release(id);
  }
}

BackwardPass::Models OptimizerShards::wrappers() const {
  BackwardPass::Models found = Coordinator::get().connectedModels();
  std::erase_if(found, [&](const auto& wrapper) {
    return wrapper->group != channel_->group() || !wrapper->model.find(model_.tensor(0));
  });
  return found;
}

// All ranks see these obstacles, or else the others find that this one does not come to the step.
std::optional<std::string> OptimizerShards::obstacleIn(const std::vector<at::Tensor>& parameters,
                                                       StepVote& vote) {
  const auto lock = Coordinator::get().lock();
  if (!channel_->side())
    return "the ranks have no side channel, over which one could read another's state";
  requests_ = &channel_->side()->requests(channel_->timeout(), Served::answer);
  vote.isAveraged = vote.stepped.empty();
  for (const auto& wrapper : wrappers()) {
    if (wrapper->replica.joinPolicy())
      return "under join(), a rank that is out of inputs does not step";
    if (wrapper->buffers.hasCommHook())
      return "a communication hook may leave the ranks with different gradients";
    const int64_t rounds = wrapper->replica.counts().rounds;
    const auto holdsMean = [&](const at::Tensor& parameter) {
      const std::optional<ParameterId> id = wrapper->model.find(parameter);
      return !parameter.grad().defined() ||
             (id && !wrapper->buffers.gradient(*id).hasContribution());
    };
    vote.isAveraged |= std::exchange(rounds_[wrapper->watcher.serial()], rounds) != rounds &&
                       llvm::all_of(parameters, holdsMean);
  }
  return std::nullopt;
}

std::optional<std::vector<std::optional<int>>>
OptimizerShards::beginStep(const std::vector<at::Tensor>& parameters, const std::string& settings,
                           bool hasLoaded) {
  StepVote vote{llvm::xxHash64(name_), llvm::xxHash64(settings)};
  vote.hasLoaded = hasLoaded;
  ParameterIds ids;
  for (const at::Tensor& parameter : parameters) {
    const std::optional<ParameterId> id = model_.find(parameter);
    TORCH_INTERNAL_ASSERT(id);
    vote.optimizer = digest(vote.optimizer) + ids.emplace_back(*id);
    if (parameter.grad().defined())
      vote.stepped.push_back(*id);
  }
  std::optional<std::string> obstacle = obstacleIn(parameters, vote);
  const bool isFirst = !shards_.hasStepped();
  if (isFirst)
    shards_.serial = Served::get().nextSerial;
  const auto lock = Coordinator::get().lock();
  try {
    if (const auto reason = obstacle ? std::nullopt : shards_.beginStep(*session_, vote))
      obstacle = inWords(*reason);
  } catch (const Interruption& interruption) {
    channel_->giveUp();
    interruption.rethrow_nested();
  } catch (const LostContact& error) {
    throw std::runtime_error(compose("gradplan: lost contact with another rank before a step of "
                                     "{0}, whose state is sharded: {1}",
                                     name_, error.what()));
  }
  if (obstacle) {
    keepWhole(*obstacle);
    return std::nullopt;
  }
  if (isFirst)
    startServing();
  show(shards_.sharding());
  std::vector<std::optional<int>> owners(ids.size());
  llvm::transform(ids, owners.begin(), [&](ParameterId id) { return shards_.ownerOf(id); });
  return owners;
}

// All ranks are here, so they also find the earlier optimizers that none of them has any longer.
void OptimizerShards::startServing() {
  Served& served = Served::get();
  std::vector<Served::Entry> dropped;
  const std::unique_lock lock(served.mutex);
  served.nextSerial = shards_.serial + 1;
  Words isAlive(shards_.serial);
  for (const auto& [serial, entry] : served.entries)
    isAlive[serial] = entry.optimizer.expired() ? 0 : 1;
  served.entries[shards_.serial] = {session_, channel_->group().get(), weak_from_this(), answer};
  isAlive = channel_->maxOverRanks(std::move(isAlive));
  for (int64_t serial = 0; serial < shards_.serial; ++serial) {
    const auto found = served.entries.find(serial);
    if (found != served.entries.end() && isAlive[serial] == 0 &&
        found->second.group == channel_->group().get())
      dropped.push_back(std::move(served.entries.extract(found).mapped()));
  }
}

void OptimizerShards::show(const Sharding& sharding) const {
  for (const auto& wrapper : wrappers()) {
    Sharding own = sharding;
    for (Broadcast& broadcast : own.broadcasts)
      broadcast.parameters = wrapper->model.findAll(model_.tensors(broadcast.parameters));
    wrapper->showSharding(shards_.serial, own);
  }
}

void OptimizerShards::keepWhole(const std::string& reason) {
  const std::string words =
      compose("The state of {0} stays whole, since {1}.", printable(name_), reason);
  const auto lock = Coordinator::get().lock();
  for (const auto& wrapper : wrappers())
    wrapper->wholeOptimizers.insert(words);
  show({});
  if (!headroom_ || shards_.hasStepped())
    warning = "gradplan: " + words;
}

void OptimizerShards::endStep() const {
  for (const auto& [owner, ids] : shards_.due())
    copyFromRank(channel_->group(), model_.tensors(ids), static_cast<int>(owner));
}

PeerRequests::Parts OptimizerShards::ask(int owner, uint32_t question) const {
  TORCH_CHECK(process_ == getpid(),
              "gradplan: a forked process cannot read sharded optimizer state");
  try {
    return requests_->ask(owner, (shards_.serial << kQuestionBits) + question);
  } catch (const std::exception& error) {
    throw std::runtime_error(compose("gradplan: cannot read the state of {0} that rank {1} owns. "
                                     "That rank, or one between, may have died or left: {2}",
                                     name_, owner,
                                     llvm::StringRef(messageOf(error)).split('\n').first));
  }
}

// The meeting is missed as soon as another rank begins a collective, which this one would never
// join. So a rank that has ended too early does not leave the others waiting for it.
void OptimizerShards::beforeExit(bool hasFailed) {
  Served& served = Served::get();
  if (served.isClosed || served.entries.empty() ||
      served.entries.begin()->second.process != getpid())
    return;
  llvm::SetVector<Session*> sessions;
  for (const Served::Entry& entry : llvm::make_second_range(served.entries))
    sessions.insert(entry.session.get());
  bool haveAllEnded = !hasFailed;
  try {
    for (Session* session : sessions)
      haveAllEnded &= !hasFailed && session->meetFor(Meeting::Exit);
  } catch (const std::exception&) {
    haveAllEnded = false;
  }
  // Ranks that fail together may save on their way out.
  for (int64_t seen = -1; !haveAllEnded && std::exchange(seen, served.requests) != served.requests;)
    std::this_thread::sleep_for(kQuietTime);
  const std::unique_lock lock(served.mutex);
  served.isClosed = true;
}

} // namespace gradplan
