#include "runtime/torch/inquest.h"

#include <future>
#include <numeric>
#include <thread>

namespace gradplan {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatience = 2s;
constexpr auto kPause = 50ms;

std::string keyOf(int rank) {
  return "inquest/" + std::to_string(rank);
}

std::vector<int> callRoll(c10d::Store& store, int own, std::vector<int> silent) {
  store.set(keyOf(own), "");
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [&] { return std::chrono::steady_clock::now() - start; };
  try {
    while (!silent.empty() && waited() < kPatience) {
      std::this_thread::sleep_for(kPause);
      std::erase_if(silent, [&](int rank) { return store.check({keyOf(rank)}); });
    }
  } catch (const std::exception&) {
    // The rank that serves the store may have begun sooner, heard enough, and left.
    if (waited() < kPatience / 2)
      throw;
  }
  return silent;
}

} // namespace

std::vector<int> findSilentRanks(const Channel& channel) {
  std::vector<int> others(channel.size());
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, channel.rank());
  if (others.size() == 1)
    return others;

  // The store may be behind the same broken link, so it is asked on a thread that can be left.
  std::packaged_task ask([store = channel.sharedStore(), own = channel.rank(), others] {
    return callRoll(*store, own, others);
  });
  auto answer = ask.get_future();
  std::thread(std::move(ask)).detach();
  try {
    return answer.wait_for(kPatience + 1s) == std::future_status::ready ? answer.get()
                                                                        : std::vector<int>();
  } catch (const std::exception&) {
    return {};
  }
}

} // namespace gradplan
