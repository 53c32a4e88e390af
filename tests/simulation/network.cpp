#include "tests/simulation/network.h"

#include "planner/ir/error.h"
#include "runtime/protocol/errors.h"

namespace gradplan::simulation {
namespace {

class FakeMessage final : public Transport::Message {
public:
  /// A message with no words goes nowhere.
  FakeMessage(Network& network, const Exchange* exchange)
      : network_(network), exchange_(exchange) {}

  bool isDue() const override { return !exchange_ || network_.isDone(*exchange_); }
  Words receive() override {
    if (!exchange_)
      return {};
    network_.await(*exchange_);
    return exchange_->words;
  }

private:
  Network& network_;
  const Exchange* exchange_;
};

} // namespace

const Exchange& Network::issue(int rank, Exchange::Name name, const Words& words,
                               const Numbers& numbers) {
  const size_t place = issued_[rank]++;
  if (place == order_.size())
    return order_.emplace_back(Exchange{name, place, words, numbers, 1});
  Exchange& exchange = order_[place];
  // It can never complete, and the ranks give up at different points.
  if (dead_ && place >= end_)
    return exchange;
  if (exchange.name != name || exchange.words.size() != words.size() ||
      exchange.numbers.size() != numbers.size()) {
    if (fault_.empty())
      fault_ = compose("rank {0} is out of order at collective {1}: kind {2} meets kind {3}", rank,
                       place, static_cast<int>(name.first), static_cast<int>(exchange.name.first));
    throw std::logic_error(fault_);
  }
  for (auto&& [into, word] : llvm::zip(exchange.words, words))
    into = name.first == Exchange::Kind::Or ? into | word : std::max(into, word);
  for (auto&& [into, number] : llvm::zip(exchange.numbers, numbers))
    into += number;
  exchange.arrivals += 1;
  return exchange;
}

void Network::await(const Exchange& exchange) {
  fibers_.waitUntil([&] { return isDone(exchange) || exchange.place >= end_; });
  if (!isDone(exchange))
    throw LostContact("a connection has closed");
}

Rendezvous& Network::rendezvous(int64_t generation, int rank) {
  const auto send = [this, generation, rank](int peer, Rendezvous::Notice notice) {
    notices_.push_back({&rendezvous(generation, peer), rank, notice});
  };
  return rendezvous_.try_emplace({generation, rank}, hopsOf(rank, size()), send).first->second;
}

void Network::deliverNotices() {
  for (; !notices_.empty(); notices_.pop_front())
    notices_.front().to->hear(notices_.front().from, notices_.front().notice);
}

bool Network::awaitOutcome(const Rendezvous& rendezvous) {
  deliverNotices();
  fibers_.waitUntil([&] { return !rendezvous.awaitedPeer() || dead_; });
  if (rendezvous.awaitedPeer())
    throw LostContact("a connection has closed");
  return rendezvous.outcome() == Rendezvous::Outcome::Met;
}

void Network::leave(int rank, bool hasDied) {
  end_ = std::min(end_, issued_[rank]);
  if (hasDied)
    dead_ = rank;
}

std::unique_ptr<Transport::Message> FakeTransport::merge(Words words, Combine combine) const {
  const Exchange::Kind kind = combine == Combine::Or ? Exchange::Kind::Or : Exchange::Kind::Max;
  return std::make_unique<FakeMessage>(
      network_, words.empty() ? nullptr : &network_.issue(rank_, {kind, 0}, words, {}));
}

const Numbers& FakeTransport::await(const Exchange* exchange) const {
  network_.await(*exchange);
  return exchange->numbers;
}

void FakeTransport::moveTo(Position position) {
  rendezvous_.moveTo(position);
  network_.deliverNotices();
}

bool FakeTransport::meet(Position position) {
  rendezvous_.arrive(position);
  return network_.awaitOutcome(rendezvous_);
}

void FakeTransport::attendAll(bool on) {
  rendezvous_.attendAll(on);
  network_.deliverNotices();
}

} // namespace gradplan::simulation
