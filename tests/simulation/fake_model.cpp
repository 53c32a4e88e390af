#include "tests/simulation/fake_model.h"

#include <bit>

namespace gradplan::simulation {

FakeModel::FakeModel(const Graph& job, size_t index, bool hasCommHook, Dice* mishaps)
    : parameters_(job.parameters), link_(job.link.value_or(Link())), index_(index),
      hasCommHook_(hasCommHook), mishaps_(mishaps), gradients_(job.parameters.size()),
      holdsMean_(gradients_.size()) {}

Values FakeModel::values() const {
  Values all(size());
  llvm::transform(gradients_, all.begin(), std::mem_fn(&Entry::value));
  return all;
}

void FakeModel::write(ParameterId id, std::optional<double> value) {
  Entry& gradient = gradients_[id];
  if (gradient.value || value)
    gradient.hasChanged = gradient.hasChangedSinceLaunch = true;
  gradient.value = value;
  holdsMean_[id] = false;
}

void FakeModel::contribute(ParameterId id, double amount) {
  write(id, gradients_[id].value.value_or(0) + amount);
  gradients_[id].hasContribution = true;
}

void FakeModel::writeUnseen(ParameterId id, double amount) {
  if (std::optional<double>& value = gradients_[id].value; value && !isSparse(id)) {
    *value += amount;
    holdsMean_[id] = false;
  }
}

void FakeModel::zeroGrad() {
  for (ParameterId id = 0; id < size(); ++id)
    write(id, std::nullopt);
}

void FakeModel::follow(const Program& program) {
  buckets_.clear();
  for (const Bucket& bucket : program.buckets)
    buckets_.push_back({bucket.parameters()});
}

GradientState FakeModel::inspect(ParameterId id) const {
  using enum GradientState::Layout;
  const Entry& gradient = gradients_[id];
  const GradientState::Layout layout = isSparse(id) ? Sparse : Dense;
  return {.layout = gradient.value ? layout : Missing,
          .isTrainable = true,
          .hasContribution = gradient.hasContribution,
          .hasChanged = gradient.hasChanged,
          .hasChangedSinceLaunch = gradient.hasChangedSinceLaunch};
}

bool FakeModel::isStuck(size_t bucket) const {
  const Exchange* exchange = buckets_[bucket].inFlight;
  return exchange && !transport_->network().isDone(*exchange);
}

const Exchange* FakeModel::send(Exchange::Kind kind, const ParameterIds& ids, bool blank) const {
  uint64_t name = index_;
  Numbers shares;
  for (const ParameterId id : ids) {
    name = digest(name) + id;
    shares.push_back(blank ? 0 : gradients_[id].value.value_or(0) * transport_->share());
  }
  return transport_->sum({kind, name}, shares);
}

void FakeModel::launch(size_t bucket, bool blank) {
  auto& [ids, inFlight] = buckets_[bucket];
  if (inFlight) // An abandoned round leaves it running.
    transport_->await(inFlight);
  inFlight = send(Exchange::Kind::Bucket, ids, blank);
  for (const ParameterId id : ids)
    gradients_[id].hasChangedSinceLaunch = false;
}

void FakeModel::finishBucket(size_t bucket, llvm::ArrayRef<Route> routes) {
  const auto& [ids, inFlight] = buckets_[bucket];
  for (const auto& [id, mean] : llvm::zip(ids, transport_->await(inFlight))) {
    if (routes[id] == Route::Bucket)
      publish(id, mean);
  }
}

void FakeModel::average(Exchange::Kind kind, const ParameterIds& ids) {
  for (const auto& [id, mean] : llvm::zip(ids, transport_->await(send(kind, ids, /*blank=*/false))))
    publish(id, mean);
}

void FakeModel::publish(ParameterId id, double mean) {
  if (holdsMean_[id])
    rewritten_.push_back(id);
  write(id, mean);
  holdsMean_[id] = true;
}

ParameterIds FakeModel::findDrifted(const ParameterIds& ids) const {
  return transport_->maxOverRanks({hasMishap() ? 1 : 0}).front() == 1 ? ids : ParameterIds();
}

ParameterIds FakeModel::findDiffering(const ParameterIds& unchanged) const {
  Words own;
  for (const ParameterId id : unchanged)
    own.push_back(std::bit_cast<int64_t>(gradients_[id].value.value_or(0)));
  const std::vector<Words> all = transport_->gatherNumbers(own);
  ParameterIds differing;
  for (size_t i = 0; i < own.size(); ++i) {
    if (llvm::any_of(all, [&](const Words& theirs) { return theirs[i] != own[i]; }))
      differing.push_back(unchanged[i]);
  }
  return differing;
}

Link FakeModel::measureLink(int64_t /*gradientBytes*/, std::optional<int64_t> /*capBytes*/) const {
  Link slowest = link_;
  slowest.latency = transport_->maxOverRanks({link_.latency + transport_->rank()}).front();
  return slowest;
}

void FakeModel::settle(ParameterId id, std::optional<bool> /*isCopied*/) {
  gradients_[id] = {.value = gradients_[id].value};
}

void FakeModel::setAside() {
  if (setAside_.empty())
    setAside_ = values();
  gradients_.assign(size(), {});
  holdsMean_.assign(size(), false);
}

void FakeModel::restore() {
  for (ParameterId id = 0; id < setAside_.size(); ++id)
    write(id, setAside_[id]);
  setAside_.clear();
}

} // namespace gradplan::simulation
