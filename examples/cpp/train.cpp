// Trains a model with tied weights and checkpointed blocks, with no Python in the process.
//
//   torchrun --no-python --nproc-per-node 2 train PLAN [WEIGHTS]
//
// It follows the file PLAN if there is one, and otherwise plans from its first step and saves that.

#include <gradplan/checkpoint.h>
#include <gradplan/world.h>
#include <gradplan/wrapper.h>

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <iostream>

namespace {

constexpr int64_t kVocabulary = 64;
constexpr int64_t kWidth = 32;
constexpr int kBlocks = 3;
constexpr int kSteps = 20;

class TiedModel : public torch::nn::Module {
public:
  TiedModel() : table_(register_module("table", torch::nn::Embedding(kVocabulary, kWidth))) {
    for (int i = 0; i < kBlocks; ++i)
      blocks_.emplace_back(
          register_module("block" + std::to_string(i), torch::nn::Linear(kWidth, kWidth)));
  }

  at::Tensor forward(const at::Tensor& tokens) {
    at::Tensor hidden = table_(tokens);
    for (torch::nn::Linear& block : blocks_) {
      const auto residual = [&block, this](const at::Tensor& x) {
        return x + at::dropout(block(x).tanh(), 0.1, is_training());
      };
      hidden = gradplan::checkpoint(residual, hidden);
    }
    return at::linear(hidden, table_->weight) / kWidth;
  }

private:
  torch::nn::Embedding table_;
  std::vector<torch::nn::Linear> blocks_;
};

void train(const std::filesystem::path& planFile, const char* weightsFile) {
  gradplan::Options options;
  if (exists(planFile))
    options.plan = gradplan::readPlan(planFile);

  const gradplan::World world = gradplan::joinWorld(at::kCPU);
  at::manual_seed(world.rank()); // Each rank has its own data, and gets rank 0's weights.
  const auto model = std::make_shared<TiedModel>();
  model->to(world.device);
  gradplan::PlannedDataParallel net(model, world.group, options);
  torch::optim::SGD optimizer(model->parameters(), 1.0);

  const auto microBatch = [&] {
    const at::Tensor tokens = at::randint(kVocabulary, {32}, at::kLong).to(world.device);
    const at::Tensor loss = at::cross_entropy_loss(net(tokens), (tokens + 1) % kVocabulary);
    loss.backward();
    return loss.item<float>();
  };
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    {
      const auto local = net.noSync();
      microBatch();
    }
    const float loss = microBatch();
    optimizer.step();
    if (world.rank() == 0)
      std::cout << "step " << step << ": loss " << loss << '\n';
  }

  if (world.rank() != 0)
    return;
  const gradplan::Counts counts = net.counts();
  std::cout << counts.rounds << " rounds, " << counts.plans << " plans made, " << counts.repairs
            << " repairs, " << counts.bucketsOverlapped << " of " << counts.bucketsLaunched
            << " buckets overlapped\n";
  if (!options.plan)
    net.savePlan(planFile);
  if (weightsFile)
    torch::save(model, weightsFile);
}

} // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 2 || argc > 3)
      throw std::invalid_argument("usage: train PLAN [WEIGHTS]");
    train(argv[1], argv[2]);
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
