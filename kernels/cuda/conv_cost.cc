#include "kernels/cuda/conv_plan.h"
#include "kernels/cuda/depthwise.h"
#include "kernels/cuda/gemm/tiles.h"

namespace convpack::cuda {
namespace {

// Microseconds, fitted to scripts/time_kernels.cc on an H100. A unit tile is 64x64.
constexpr double kBlockSetup = 0.33;
constexpr double kLoadSlice = 0.24;  // Of a unit tile. Loads, not products, bound this main loop.
constexpr double kLoadWords = 0.14, kLoadElements = 0.55;  // Extra, for 64 pixels.
constexpr double kExchangeSums = 0.8;                      // Of a unit tile, within a cluster.
constexpr double kSliceLatency = 0.056, kSliceLatencyPerTile = 0.041;
constexpr double kEpilogueLatency = 0.83, kClusterLatency = 1.18;
constexpr double kBytesPerMultiprocessor = 22700;  // From DRAM, in a microsecond.
constexpr double kRefetchPerFilterTile = 0.1, kRefetchOnRefill = 0.05;

// The busiest multiprocessor does the work of all its blocks, and waits out one block's latency
// for each wave of them.
double gemm_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const GemmTile& tile = kGemmTiles[plan.tile];
  const int slices = ceil_div(depth_slices(conv), plan.splits);
  const int64_t all_blocks = int64_t{ceil_div(conv.epilogue.y.pixels(), tile.pixels)} *
                             ceil_div(conv.group_filters(), tile.filters) * conv.groups *
                             plan.splits;
  const int64_t blocks = ceil_div<int64_t>(all_blocks, device.multiprocessors);
  const int resident =
      std::min(tile.resident_blocks, device.resident_blocks(tile.shared_bytes(slices)));
  const int64_t waves = ceil_div<int64_t>(blocks, resident);

  const double area = tile.pixels * tile.filters / (64.0 * 64.0);
  const bool by_element = plan.path == ConvPath::kGather || plan.path == ConvPath::kAnyShift;
  const double narrow_loads =
      by_element * kLoadElements + (plan.path == ConvPath::kWindowWords) * kLoadWords;
  const double load =
      kLoadSlice * (tile.pixels + tile.filters) / 128 + narrow_loads * tile.pixels / 64;
  const bool split = plan.splits > 1;
  const double work = kBlockSetup + slices * load + split * kExchangeSums * area;
  const double latency = slices * (kSliceLatency + kSliceLatencyPerTile * area) +
                         kEpilogueLatency * area / plan.splits + split * kClusterLatency;
  return blocks * work + waves * latency;
}

// Once memory bounds a shift-conv, what counts is how far apart in time the parts of a cache line
// are fetched: they belong to different slices of different pixels.
double shift_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const GemmTile& tile = kGemmTiles[plan.tile];
  const Image& y = conv.epilogue.y;
  const int output_passes = 1 + (conv.epilogue.residual_place != Residual::kNone);
  const double bytes = 1.0 * y.pixels() * (conv.x.c + output_passes * y.c) * size_of(conv.type);
  const bool refills = ceil_div(depth_slices(conv), plan.splits) > tile.stages;
  const double refetching =
      kRefetchPerFilterTile * (ceil_div(y.c, tile.filters) - 1) + kRefetchOnRefill * refills;
  const double memory =
      bytes / (kBytesPerMultiprocessor * device.multiprocessors) * (1 + refetching);
  const double gemm = gemm_microseconds(plan, conv, device);
  return std::max(gemm, memory) + gemm / 1000;  // The last term breaks ties.
}

// Strips save loads, but leave a quarter of the threads: too few for a small problem.
bool fills_device_with_strips(const Convolution& conv, const Device& device) {
  const Image& y = conv.epilogue.y;
  const int64_t runs = int64_t{y.pixels()} * y.c * size_of(conv.type) / kVectorBytes;
  return runs / kDepthwiseStrip >= 64 * device.multiprocessors;
}

}  // namespace

double estimated_cost(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const Image& y = conv.epilogue.y;
  switch (plan.path) {
    case ConvPath::kStem:  // Its tiles never span images, so tiny images leave them empty.
      return y.h * y.w >= 16 ? 0 : INFINITY;
    case ConvPath::kDepthwiseStrip:
      return fills_device_with_strips(conv, device) ? 0 : 2;
    case ConvPath::kDepthwisePixel:
      return 1;
    case ConvPath::kDepthwiseAny:
      return 3;
    case ConvPath::kShift:
      return shift_microseconds(plan, conv, device);
    default:
      return gemm_microseconds(plan, conv, device);
  }
}

}  // namespace convpack::cuda
