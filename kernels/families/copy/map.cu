// The kernels for problems that count their own items: one thread for each.
#include "kernels/families/copy/compiled.h"
#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 256;

// Most programs run over dense tensors, whose axes merge into a few.
constexpr int kShortRank = 3;

LaunchShape shape_for(const AxisWalk& walk) {
  return {dim3(ceil_div(walk.items, kThreads)), dim3(kThreads)};
}

template <int Width, int Rank>
__global__ void __launch_bounds__(kThreads, 4) map_kernel(const __grid_constant__ Mapping mapping) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (item >= mapping.walk.items) return;
  // The interpreter waits for each load in turn.
  const auto position = mapping.walk.at<Rank>(item);
#pragma unroll 1
  for (int t = 1; t < Program::kMaxTensors && mapping.tensors[t].data != nullptr; ++t) {
    const Strided& tensor = mapping.tensors[t];
    if (!tensor.has_runs || tensor.strides[max(mapping.walk.rank - 1, 0)] == 0) continue;
    const int64_t offset = position.along(tensor.strides);
    prefetch_to_l2(static_cast<const char*>(tensor.data) + offset * size_of(tensor.format.type));
  }
  mapping.compute<Width, Rank>(item);
}

template <int Width>
void launch_map(const Mapping& mapping, const Queue& queue) {
  mapping.walk.rank <= kShortRank
      ? launch<map_kernel<Width, kShortRank>>(shape_for(mapping.walk), queue, mapping)
      : launch<map_kernel<Width, kMaxRank + 1>>(shape_for(mapping.walk), queue, mapping);
}

template <class Element, int Taps>
__global__ void __launch_bounds__(kThreads)
    resample_kernel(const __grid_constant__ Resampling resampling) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (item < resampling.walk.items) resampling.compute<Element, Taps>(item);
}

template <int Taps>
void launch_resample(const Resampling& r, const Queue& queue) {
  r.x.format.type == DataType::kFloat16&& r.y.format.type == DataType::kFloat16
      ? launch<resample_kernel<__half, Taps>>(shape_for(r.walk), queue, r)
      : launch<resample_kernel<void, Taps>>(shape_for(r.walk), queue, r);
}

}  // namespace

void run(const Mapping& mapping, const Queue& queue) {
  if (launch_byte_table(mapping, queue)) return;
  const std::optional<Chain> chain = Chain::of(mapping.program);
  if (chain &&
      (launch_chain(mapping, *chain, queue) || launch_transposition(mapping, *chain, queue)))
    return;
  mapping.width == 8 ? launch_map<8>(mapping, queue) : launch_map<4>(mapping, queue);
}

void run(const Resampling& r, const Queue& queue) {
  if (launch_image_resampling(r, queue)) return;
  if (r.most_taps() == 4) return launch<resample_kernel<void, 4>>(shape_for(r.walk), queue, r);
  r.most_taps() == 2 ? launch_resample<2>(r, queue) : launch_resample<1>(r, queue);
}

}  // namespace convpack::cuda
