#include "runtime/c10d/side/sigpipe_guard.h"

#include <gtest/gtest.h>

#include <array>
#include <thread>
#include <unistd.h>

namespace gradplan {
namespace {

void writeToClosedPipe() {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  EXPECT_EQ(write(ends[1], "x", 1), -1);
  close(ends[1]);
}

TEST(SigpipeGuard, CoversItsScopeAndTheThreadsStartedInIt) {
  const auto before = std::signal(SIGPIPE, SIG_DFL);
  {
    const SigpipeGuard guard;
    writeToClosedPipe();
    std::thread(writeToClosedPipe).join();
  }
  EXPECT_EXIT(writeToClosedPipe(), testing::KilledBySignal(SIGPIPE), "");
  EXPECT_EQ(std::signal(SIGPIPE, before), SIG_DFL);
}

} // namespace
} // namespace gradplan
