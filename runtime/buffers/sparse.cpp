#include "runtime/buffers/sparse.h"

#include "planner/trace/model.h"

namespace gradplan {
namespace {

/// Pads the first dimension to `length`, gathers, and joins what each rank really had.
at::Tensor gatherUneven(const Channel& channel, const at::Tensor& entries,
                        llvm::ArrayRef<int64_t> counts, int64_t length, int64_t& bytes) {
  at::DimVector shape(entries.sizes());
  shape[0] = length;
  at::Tensor padded = at::zeros(shape, entries.options());
  if (padded.numel() == 0)
    return padded;
  padded.narrow(0, 0, entries.size(0)).copy_(entries);
  bytes += static_cast<int64_t>(padded.nbytes());

  std::vector<at::Tensor> parts = channel.gather(padded);
  for (size_t rank = 0; rank < parts.size(); ++rank)
    parts[rank] = parts[rank].narrow(0, 0, counts[rank]);
  return at::cat(parts);
}

Words column(llvm::ArrayRef<Words> ranks, size_t index) {
  Words values;
  for (const Words& rank : ranks)
    values.push_back(rank[index]);
  return values;
}

int64_t average(const Channel& channel, Gradient& gradient, at::Tensor local, const Words& dims,
                Words counts) {
  const at::Tensor& parameter = gradient.parameter();
  const auto options = at::dtype(gradientType(parameter)).device(parameter.device());

  // Ranks can split the dimensions differently between indices and values. The finest split holds
  // what any of them has.
  const int64_t sparseDims = std::ranges::max(dims);
  if (local.defined() && local.sparse_dim() != sparseDims)
    local = local.to_dense().to_sparse(sparseDims);
  if (!local.defined())
    local = at::_sparse_coo_tensor_with_dims(sparseDims, parameter.dim() - sparseDims,
                                             parameter.sizes(), options.layout(at::kSparse));
  for (size_t rank = 0; rank < dims.size(); ++rank) {
    if (counts[rank] > 0 && dims[rank] != sparseDims) {
      counts = column(channel.gatherNumbers({local._nnz()}), 0);
      break;
    }
  }
  const int64_t longest = std::ranges::max(counts);

  int64_t bytes = 0;
  const at::Tensor share = local._values().to(options.dtype()) * channel.share();
  const at::Tensor indices = gatherUneven(channel, local._indices().t(), counts, longest, bytes);
  const at::Tensor values = gatherUneven(channel, share, counts, longest, bytes);
  // Every rank sums the same entries in the same order, so the bits agree.
  gradient.publish(at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values,
                                                 parameter.sizes(), options.layout(at::kSparse))
                       .coalesce(),
                   /*mayBorrow=*/true);
  return bytes;
}

} // namespace

int64_t averageSparse(const Channel& channel, llvm::ArrayRef<Gradient*> gradients) {
  std::vector<at::Tensor> locals;
  Words own; // The sparse dimensions and the number of entries of each.
  for (const Gradient* gradient : gradients) {
    const at::Tensor& local =
        locals.emplace_back(gradient->isSparse() ? gradient->value().coalesce() : at::Tensor());
    own.push_back(local.defined() ? local.sparse_dim() : 0);
    own.push_back(local.defined() ? local._nnz() : 0);
  }
  const std::vector<Words> shapes = channel.gatherNumbers(own);
  int64_t bytes = 0;
  for (size_t i = 0; i < gradients.size(); ++i)
    bytes += average(channel, *gradients[i], std::move(locals[i]), column(shapes, 2 * i),
                     column(shapes, (2 * i) + 1));
  return bytes;
}

} // namespace gradplan
