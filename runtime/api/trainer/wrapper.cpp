#include "gradplan/wrapper.h"

#include "gradplan/world.h"
#include "planner/ir/text/text_file.h"
#include "planner/trace/model.h"
#include "planner/trace/values.h"

#include <llvm/Support/MemoryBuffer.h>

namespace gradplan {

std::string readPlan(const std::filesystem::path& path) {
  const auto buffer = llvm::MemoryBuffer::getFile(path.string());
  TORCH_CHECK_VALUE(buffer, "gradplan: cannot read ", path, ": ", buffer.getError().message());
  return (*buffer)->getBuffer().str();
}

Wrapper::Wrapper(const std::function<NamedTensors()>& parameters,
                 std::function<NamedTensors()> buffers, const Group& group, const Options& options)
    : DataParallel(parameters(), group, options), group_(group), buffers_(std::move(buffers)) {
  connectWith(makeSideGloo, buffers_());
  watchParameters(parameters);
  copyFromRank(group_, DataParallel::parameters());
  syncBuffers();
}

void Wrapper::savePlan(const std::filesystem::path& path) const {
  const std::optional<std::string> text = plan();
  if (!text)
    throw std::runtime_error("gradplan: there is no plan until a backward pass has synced");
  if (llvm::Error error = writeText(path.string(), *text))
    throw std::runtime_error("gradplan: cannot write " + llvm::toString(std::move(error)));
}

void Wrapper::syncBuffers() {
  if (buffersAreDue_)
    copyFromRank(group_, Model(buffers_()).tensors());
}

void Wrapper::finish(Forward& scope, const std::vector<c10::IValue>& outputs) {
  buffersAreDue_ = at::GradMode::is_enabled() && syncsGradients();
  scope.finish(tensorsIn(c10::ivalue::Tuple::create(outputs)));
}

} // namespace gradplan
