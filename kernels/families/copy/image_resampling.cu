// Nearest and bilinear resizes, pads and rolls of images. Finding a source costs more than copying
// it, so a thread keeps its columns for several rows, and a block finds those rows once.
#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 256, kRows = 4;

// A thread has a run of one pixel's channels. If y is planar, it has two columns of each of so many
// channels in turn.
constexpr int kChannels = Resampling::kWidth;

struct ImageArguments {
  Resampling r;
  PixelIndexer blocks;  // Images, groups of rows, and segments of them.
  Divisor inner;        // The runs of a pixel, or the pairs of a row.
  int items;            // Of a group of rows.
  Sweep sweep;
};

template <class X, int Width, int Count>
__device__ __forceinline__ void sample(float* sums, const Resampling& r, const X* x,
                                       const Taps<Count>& columns, const Taps<Count>& rows) {
  const bool is_fill = Count == 1 && (columns.index[0] | rows.index[0]) < 0;
#pragma unroll
  for (int tap = 0; tap < Count * Count; ++tap) {
    const auto run = Run<X, Width>::load_or_zero(x + (columns.index[tap % Count] * r.x.strides[1] +
                                                      rows.index[tap / Count] * r.x.strides[2]),
                                                 !is_fill);
    const float weight = columns.weight[tap % Count] * rows.weight[tap / Count];
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      sums[i] =
          Count == 1 ? (is_fill ? r.fill : run[i]) : (tap > 0 ? sums[i] : 0) + weight * run[i];
    }
  }
}

template <class X, class Y, int Count, bool IsPlanar>
__global__ void __launch_bounds__(kThreads)
    image_resampling_kernel(const __grid_constant__ ImageArguments a) {
  constexpr int kColumns = IsPlanar ? 2 : 1, kWidth = IsPlanar ? 1 : kChannels;
  __shared__ Taps<Count> rows[kRows];
  const Resampling& r = a.r;
  const auto [image, group, segment] = a.blocks(a.sweep(blockIdx.x));
  const int item = segment * blockDim.x + threadIdx.x, height = r.axes[1].outputs - group * kRows;
  const auto [outer, inner] = a.inner.divide(min(item, a.items - 1));
  const int column = IsPlanar ? 2 * inner : outer, first = (IsPlanar ? outer : inner) * kChannels;
  wait_for_previous_kernel();
  if (threadIdx.x < kRows)
    rows[threadIdx.x] = r.axes[1].at<Count>(group * kRows + min(int(threadIdx.x), height - 1));
  Taps<Count> columns[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) columns[i] = r.axes[0].at<Count>(column + i);
  __syncthreads();
  if (item >= a.items) return;

  const X* x = static_cast<const X*>(r.x.data) + image * r.x.strides[4];
  Y* y = static_cast<Y*>(r.y.data) +
         (image * r.y.strides[4] + group * kRows * r.y.strides[2] + column * r.y.strides[1]);
#pragma unroll 1
  for (int channel = first; channel < min(first + kChannels, r.channels); channel += kWidth) {
    float sums[kRows][kColumns * kWidth];
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      sample<X, kWidth>(&sums[i / kColumns][i % kColumns], r, x + channel * r.x.step,
                        columns[i % kColumns], rows[i / kColumns]);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < height)
        Run<Y, kColumns * kWidth>::rounded(sums[row]).store(
            y + (channel * r.y.step + row * r.y.strides[2]));
    }
  }
}

template <class X, class Y, bool IsPlanar>
void launch_with(const Resampling& r, const Queue& queue) {
  const int runs = ceil_div(r.channels, kChannels), width = r.axes[0].outputs / (1 + IsPlanar);
  const int items = runs * width, segments = ceil_div(items, kThreads);
  const int groups = ceil_div(r.axes[1].outputs, kRows), images = r.walk.sizes[4].value();
  const LaunchShape shape{dim3(images * groups * segments),
                          dim3(round_up(ceil_div(items, segments), 32))};
  const ImageArguments a{r, PixelIndexer(groups, segments), Divisor(IsPlanar ? width : runs), items,
                         Sweep::next(shape.blocks.x)};
  r.most_taps() == 1 ? launch<image_resampling_kernel<X, Y, 1, IsPlanar>>(shape, queue, a)
                     : launch<image_resampling_kernel<X, Y, 2, IsPlanar>>(shape, queue, a);
}

// Integers that only move can do so as the bits of floats.
std::optional<Resampling> as_words(Resampling r) {
  const int pack = sizeof(float) / size_of(r.x.format.type), run = pack * kChannels;
  const auto fills = [](const AxisSampler& axis) { return axis.sampling == Sampling::kConstant; };
  if (r.x.format != r.y.format || r.most_taps() > 1 || std::any_of(r.axes, r.axes + 3, fills) ||
      (r.channels | r.padded_channels) % run != 0) {
    return std::nullopt;
  }
  r.channels /= pack, r.padded_channels /= pack;
  for (Strided* tensor : {&r.x, &r.y}) {
    if (!tensor->has_runs || !is_aligned(tensor->data, sizeof(float) * kChannels))
      return std::nullopt;
    tensor->format = {};
    for (int axis = 1; axis < 5; ++axis) {
      if (tensor->strides[axis] % run != 0) return std::nullopt;
      tensor->strides[axis] /= pack;
    }
  }
  return r;
}

}  // namespace

bool launch_image_resampling(const Resampling& r, const Queue& queue) {
  if (is_integer(r.x.format.type)) {
    const std::optional<Resampling> words = as_words(r);
    return words && launch_image_resampling(*words, queue);
  }
  const DataType from = r.x.format.type, to = r.y.format.type;
  const bool has_runs = r.x.has_runs && r.y.has_runs && from == to;
  const bool has_pairs =
      r.y.strides[1] == 1 && is_aligned(r.y.data, 2 * size_of(to)) &&
      (r.axes[0].outputs | r.y.step | r.y.strides[2] | r.y.strides[4]) % 2 == 0 &&
      (from == to || to == DataType::kFloat32);
  if (!(has_runs || has_pairs) || r.channels != r.padded_channels || r.most_taps() > 2 ||
      r.axes[0].taps() != r.axes[1].taps() || r.axes[2].sampling != Sampling::kSame ||
      r.axes[2].outputs > 1 || int64_t{r.axes[0].outputs} * r.channels < 32 * kChannels) {
    return false;
  }
  with_float_type(from, [&](auto element) {
    using X = decltype(element);
    has_runs     ? launch_with<X, X, false>(r, queue)
    : from == to ? launch_with<X, X, true>(r, queue)
                 : launch_with<X, float, true>(r, queue);
  });
  return true;
}

}  // namespace convpack::cuda
