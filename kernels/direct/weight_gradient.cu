#include "kernels/direct/describe.h"
#include "kernels/direct/each_element.cuh"
#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/families/gradient/plan.h"
#include "kernels/reference/kernels.h"

namespace convpack::direct {
namespace {

constexpr int kThreads = 256;

// Narrow groups would leave a tile almost empty. So several count as one, and of the sums between
// them only those on the diagonal are kept.
int groups_to_join(int groups, int channels, int filters) {
  constexpr int kWidest = 64;
  int best = 1;
  const auto needs_no_copy = [&](int count) {
    return (count * channels | count * filters) % kRunChannels == 0;
  };
  for (int count = 2; count <= std::min(groups, kWidest / std::max(channels, filters)); ++count) {
    if (groups % count == 0 && needs_no_copy(count) >= needs_no_copy(best)) best = count;
  }
  return best;
}

// From the splits' sums to the caller's gradient.
struct Totals {
  CONVPACK_PORTABLE int offset(Voxel weight, int channel) const {
    const auto [group, filter] = joined_filters.divide(weight.n);
    const int tap = (weight.d * dw.y.h + weight.h) * dw.y.w + weight.w;
    return ((group * padded_filters + filter) * taps + tap) * padded_channels +
           filters.divide(filter).quotient * dw.y.c + channel;
  }

  template <class Sum, int Width>
  CONVPACK_PORTABLE Run<Sum, Width> sum(int offset, int first_split, int step) const {
    Run<Sum, Width> total{};
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int split = first_split; split < splits; split += step)
      add(total,
          Run<Sum, Width>::load(static_cast<const Sum*>(partial) + split * split_size + offset));
    return total;
  }

  template <class Sum, int Width>
  static CONVPACK_PORTABLE void add(Run<Sum, Width>& total, const Run<Sum, Width>& part) {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) total.element[i] += part.element[i];
  }

  template <class Sum, int Width>
  CONVPACK_PORTABLE void store(Voxel weight, int channel, const Run<Sum, Width>& total) const {
    std::conditional_t<sizeof(Sum) == 4, float, double> values[Width];
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = total.element[i];
    dw.store(weight, channel, values);
  }

  Result dw;
  ElementIndexer indexer;
  Divisor filters, joined_filters;
  int padded_filters, padded_channels, taps;
  const void* partial;
  int splits;
  int64_t split_size;
};

// The rows of a block share the splits.
template <class Sum, int Width>
__global__ void __launch_bounds__(kThreads) totals_kernel(const __grid_constant__ Totals totals) {
  __shared__ Run<Sum, Width> parts[kThreads];
  const int item = blockIdx.x * blockDim.x + threadIdx.x;
  const auto [weight, channel] = totals.indexer(min(item, totals.indexer.items - 1));
  const int offset = totals.offset(weight, channel);
  cuda::wait_for_previous_kernel();
  auto total = totals.sum<Sum, Width>(offset, threadIdx.y, blockDim.y);
  if (blockDim.y > 1) {
    parts[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
  }
  if (threadIdx.y > 0 || item >= totals.indexer.items) return;
  for (int row = 1; row < blockDim.y; ++row)
    totals.add(total, parts[row * blockDim.x + threadIdx.x]);
  totals.store(weight, channel, total);
}

template <class Sum, int Width>
void add_splits(const Context& context, const Totals& totals) {
  const int items = totals.indexer.items;
  if (context.queue == nullptr) {
    for (int item = 0; item < items; ++item) {
      const auto [weight, channel] = totals.indexer(item);
      totals.store(weight, channel, totals.sum<Sum, Width>(totals.offset(weight, channel), 0, 1));
    }
    return;
  }
  int rows = 1;
  while (rows < 16 && 8 * rows < totals.splits) rows *= 2;
  cuda::launch<totals_kernel<Sum, Width>>(
      {dim3(ceil_div(items, kThreads / rows)), dim3(kThreads / rows, rows)}, *context.queue,
      totals);
}

template <class Sum>
void compute(Context& context, Convolution conv, Totals totals, int width) {
  cuda::ConvPlan plan{};
  if (conv.x.n > 0 && context.queue) plan = cuda::choose_gradient_plan(conv, *context.queue);
  totals.splits = conv.x.n > 0 ? plan.splits : 0;
  auto* sums = static_cast<Sum*>(context.take(totals.splits * totals.split_size * sizeof(Sum)));
  conv.weights = totals.partial = sums;
  if (totals.splits > 0)
    context.queue ? cuda::gradient_launcher(plan.instance)(conv, plan.splits, *context.queue)
                  : reference::weight_gradient(conv, sums);
  width == 4 ? add_splits<Sum, 4>(context, totals) : add_splits<Sum, 1>(context, totals);
}

}  // namespace

void weight_gradient(Context& context, const Layer& layer, const Array& x, const Array& dy,
                     const Result& dw) {
  const int channels = x.c / layer.groups, filters = dy.c / layer.groups;
  const int together = groups_to_join(layer.groups, channels, filters),
            groups = layer.groups / together;
  const ChannelsLast inputs{groups, padded_channels(layer, x, dy, together * channels)};
  const ChannelsLast outputs{groups, round_up(together * filters, kRunChannels)};
  const Described described({layer.window, groups, layer.shift}, inputs.filled(context, x),
                            outputs.filled(context, dy));
  const Convolution& conv = described.conv;

  const bool has_runs =
      dw.y.has_runs_of(4 * size_of(dw.y.type), dw.y.type) && dw.y.stride_d % 4 == 0;
  const int width = has_runs ? 4 : 1;
  Volume in_order_of_sums = dw.y;
  in_order_of_sums.stride_c = 1;
  const Totals totals{dw,
                      ElementIndexer(in_order_of_sums, width),
                      Divisor(filters),
                      Divisor(together * filters),
                      outputs.padded,
                      inputs.padded,
                      conv.taps(),
                      nullptr,
                      0,
                      int64_t{conv.epilogue.y.c} * conv.depth()};
  if (is_integer(x.type)) return compute<int64_t>(context, conv, totals, width);
  x.type == DataType::kFloat64 ? compute<double>(context, conv, totals, width)
                               : compute<float>(context, conv, totals, width);
}

}  // namespace convpack::direct
