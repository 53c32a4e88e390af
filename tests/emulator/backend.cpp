#include "tests/emulator/backend.h"

#include "tests/emulator/device.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/tensors.h"

#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>

namespace emulator {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class GlooTransfer : public Transfer {
public:
  explicit GlooTransfer(WorkPtr work) : work_(std::move(work)) {}
  bool isDone() const override { return work_->isCompleted(); }
  void wait() const override { work_->wait(); }

private:
  WorkPtr work_;
};

/// As NCCL's: `wait` orders the caller's stream and lets the host go on, and the future is complete
/// from the start, on the communicator's stream.
class Work : public c10d::Work {
public:
  Work(c10::Stream stream, WorkPtr transfer, Tensors outputs, Tensors inputs)
      : stream_(stream), end_(timeline().record(keyOf(stream))), transfer_(std::move(transfer)),
        outputs_(std::move(outputs)), inUse_(std::move(inputs)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{stream.device()})) {
    inUse_.insert(inUse_.end(), outputs_.begin(), outputs_.end());
    const c10::StreamGuard guard(stream);
    future_->markCompleted(outputs_);
  }
  /// If nobody has waited, NCCL's watchdog holds the tensors until the collective ends.
  ~Work() override {
    for (const at::Tensor& tensor : inUse_)
      memory().recordStream(tensor.storage().data_ptr(), keyOf(stream_));
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }
  void synchronize() override {
    timeline().streamWaits(keyOf(currentStream(stream_.device())), end_);
    Tensors released; // Outlives the lock.
    const std::scoped_lock lock(mutex_);
    released.swap(inUse_);
  }
  bool isCompleted() override { return transfer_->isCompleted(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return transfer_->exception(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

private:
  c10::Stream stream_;
  Clock end_;
  WorkPtr transfer_;
  Tensors outputs_;
  Tensors inUse_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

Tensors hostAliases(const std::string& collective, const Tensors& tensors) {
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(isOnDevice(tensor) && !tensor.is_sparse() && tensor.is_non_overlapping_and_dense(),
                "emu: ", collective, " needs dense tensors on the device");
    aliases.push_back(hostAlias(tensor.is_complex() ? at::view_as_real(tensor) : tensor));
  }
  return aliases;
}

/// Returns the bytes of the outputs.
size_t touchAll(const Tensors& outputs, const Tensors& inputs, const Kernel& kernel,
                const std::shared_ptr<Transfer>& transfer) {
  for (const at::Tensor& tensor : inputs)
    touch(tensor, kernel, /*writes=*/false, transfer);
  size_t bytes = 0;
  for (const at::Tensor& tensor : outputs)
    bytes += touch(tensor, kernel, /*writes=*/true, transfer);
  return bytes;
}

/// Its collectives share one stream, so they run in the order of issue. It calls Gloo's backend
/// directly, because through a ProcessGroup the dispatcher would see each collective twice.
class Backend : public c10d::Backend {
public:
  explicit Backend(c10::intrusive_ptr<c10d::Backend> gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  const std::string getBackendName() const override { return "emucl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return issue("allreduce", options.asyncOp, tensors, {},
                 [&](Tensors& to, Tensors&) { return gloo_->allreduce(to, options); });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return issue("broadcast", options.asyncOp, tensors, {},
                 [&](Tensors& to, Tensors&) { return gloo_->broadcast(to, options); });
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return issue("allgather", options.asyncOp, outputs.at(0), inputs,
                 [&](Tensors& to, Tensors& from) {
                   std::vector<Tensors> lists{to};
                   return gloo_->allgather(lists, from, options);
                 });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return issue("allgather", options.asyncOp, {output.view(-1)}, {input.view(-1)},
                 [&](Tensors& to, Tensors& from) {
                   return gloo_->_allgather_base(to[0], from[0], options);
                 });
  }
  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    Tensors token{at::zeros({1}, at::device(kDeviceType))};
    WorkPtr work = allreduce(token, {});
    timeline().hostWaits("barrier", timeline().record(keyOf(streamOn(kDeviceType, streamId_))));
    return work;
  }

private:
  /// `start` gets the host's aliases of the outputs and of the inputs.
  WorkPtr issue(const std::string& name, bool isAsync, const Tensors& outputs,
                const Tensors& inputs, c10::function_ref<WorkPtr(Tensors&, Tensors&)> start) const {
    Tensors to = hostAliases(name, outputs);
    Tensors from = hostAliases(name, inputs);
    const c10::Stream stream = streamOn(outputs.at(0).device(), streamId_);
    timeline().streamWaits(keyOf(stream), timeline().record(keyOf(currentStream(stream.device()))));
    const Kernel kernel = timeline().launch(name, keyOf(stream));

    // Booked twice: first to wait for earlier transfers, then for later kernels to wait for this.
    const size_t bytes = touchAll(outputs, inputs, kernel, nullptr);
    const WorkPtr started = start(to, from);
    const auto transfer = std::make_shared<GlooTransfer>(started);
    touchAll(outputs, inputs, kernel, transfer);
    const double tripsRoundTheRing = name == "allreduce" ? 2 : 1;
    timeline().finishCollective(kernel, tripsRoundTheRing * bytes * (size_ - 1) / size_, transfer);

    WorkPtr work = c10::make_intrusive<Work>(stream, started, outputs, inputs);
    if (!isAsync)
      work->wait();
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::StreamId streamId_ = newStreamId();
};

} // namespace

c10::intrusive_ptr<c10d::Backend> makeBackend(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<Backend>(std::move(gloo));
}

} // namespace emulator
