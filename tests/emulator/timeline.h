#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace emulator {

/// One stream of one device.
struct StreamKey {
  int device = 0;
  int64_t id = 0;

  auto operator<=>(const StreamKey&) const = default;
};

/// What really moves a collective's bytes. It is the only work that outlasts its launch.
class Transfer {
public:
  virtual ~Transfer() = default;
  virtual bool isDone() const = 0;
  virtual void wait() const = 0;
};
/// Never drop one under a lock: Gloo's work holds Python objects, and so may need the GIL.
using Transfers = std::vector<std::shared_ptr<Transfer>>;

struct Kernel {
  std::string name;
  StreamKey stream;
  /// Its place on its stream, from 1.
  uint64_t tick = 0;
};

/// A vector clock, which holds each stream's last kernel that is known to have ended, and the
/// virtual time by which they all have.
struct Clock {
  std::map<StreamKey, uint64_t> ticks;
  double seconds = 0;

  void join(const Clock& other);
  bool follows(const Kernel& kernel) const;
};

/// Made up. They can compare two plans, and cannot predict a GPU's times.
struct Speeds {
  double launchSeconds = 8e-6;
  double flopsPerSecond = 150e12;
  double memoryBytesPerSecond = 1.5e12;
  double latencySeconds = 20e-6;
  double linkBytesPerSecond = 20e9;
};

using Counts = std::map<std::string, int>;

/// The order and the virtual times of all that the host and the streams do. Any thread may call it.
class Timeline {
public:
  Kernel launch(const std::string& name, StreamKey stream);
  /// Occupies the kernel's stream for the longer of its arithmetic and its traffic.
  void finish(const Kernel& kernel, size_t bytes, double flops);
  /// `bytes` is what each rank sends.
  void finishCollective(const Kernel& kernel, double bytes, std::shared_ptr<Transfer> transfer);
  void sleep(StreamKey stream, double seconds);

  /// The point that the stream will be at when its kernels so far have ended.
  Clock record(StreamKey stream);
  Clock recordDevice(int device);
  void streamWaits(StreamKey stream, const Clock& event);
  void hostWaits(const std::string& reason, const Clock& event);
  /// Whether the host's time has reached the event's. Asking takes time, so polling loops end.
  bool poll(const Clock& event);

  /// Makes a finding, unless `second` is sure to start after `first` has ended.
  void requireOrder(const std::string& kind, const Kernel& first, const Kernel& second);
  /// The stream's next kernel may be given the memory that `use` touches.
  void requireBeforeReuse(StreamKey stream, const Kernel& use);
  bool followsAllCollectives(StreamKey stream);

  Counts takeFindings();
  Counts takeSyncs();
  /// While on, the host's waits are not counted and order nothing. Returns the previous setting.
  bool ignoreSyncs(bool ignore);
  double hostSeconds();
  void setSpeeds(const Speeds& speeds);

private:
  Clock& clockOf(StreamKey stream);

  std::recursive_mutex mutex_;
  Speeds speeds_;
  Clock host_;
  std::map<StreamKey, Clock> streams_;
  std::map<StreamKey, std::vector<Kernel>> usesOfFreedMemory_;
  /// Each communicator has a stream of its own.
  std::map<StreamKey, Kernel> lastCollectives_;
  std::vector<std::pair<Kernel, std::shared_ptr<Transfer>>> running_;
  Counts findings_;
  Counts syncs_;
  bool ignoresSyncs_ = false;
};

Timeline& timeline();

} // namespace emulator
