#include "kernels/families/depthwise/banded.h"
#include "kernels/families/depthwise/rolling.h"
#include "kernels/families/depthwise/tiled.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {
namespace {

double direct_microseconds(ConvPath path, const Convolution& conv, const Device& device) {
  constexpr double kDirectLaunch = 1.03;
  constexpr double kStripTap = 0.0609, kPixelTap = 0.0154, kDirectFinish = 0.0963;  // For a block.
  constexpr double kStripLatency = 0.0372, kPixelLatency = 0.0374;                  // For each tap.
  constexpr double kSlowdownOfAny = 2.14;

  const Image& y = conv.epilogue.y;
  const bool strips = path == ConvPath::kDepthwiseStrip;
  const double columns = strips ? ceil_div(y.w, kDepthwiseStrip) : y.w;
  const double runs = 1.0 * y.c * size_of(conv.type) / run_bytes(conv.type);
  const double blocks = std::ceil(columns * y.n * y.h * runs / 128 / device.multiprocessors);
  const int taps = conv.window.taps();
  const double work =
      taps * (strips ? kStripTap * std::sqrt(conv.window.w.stride) : kPixelTap) + kDirectFinish;
  const double latency = taps * (strips ? kStripLatency : kPixelLatency);
  const double time = blocks * work + std::ceil(blocks / 4) * latency;
  return kDirectLaunch + overlapped(time * (path == ConvPath::kDepthwiseAny ? kSlowdownOfAny : 1),
                                    memory_microseconds(conv, device));
}

double tiled_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kTiledLaunch = 1.27;
  // For each warp.
  constexpr double kWarpSetup = 0.011, kChunkSetup = 0.0103, kFetchTap = 0.0002, kCopy = 0.00157;
  constexpr double kProduct = 0.000356, kFinishStrip = 0.000355;
  constexpr double kExpandRows = 0.0189, kExpandStep = 0.00584, kProject = 0.0299;
  // For each block. A warp alone issues instructions more slowly than a multiprocessor does.
  constexpr double kTiledLatency = 0.0258, kChunkLatency = 0.924, kLoadLatency = 0.0272,
                   kAlone = 8.34;
  constexpr double kGatherSums = 0.867, kGatherWork = 0.168, kStore = 0.0111;

  const DepthwiseTile& tile = kDepthwiseTiles[plan.tile];
  const TiledLayout layout(plan, conv, device);
  const Image &x = conv.x, &y = conv.epilogue.y;
  const int warps = tile.threads / 32, taps = conv.window.taps();
  const double blocks = std::ceil(1.0 * y.n * layout.tile_rows * layout.tile_columns *
                                  layout.chunk_groups / device.multiprocessors);
  const int by_registers =
      resident_tiled_blocks(conv.window.w.size, layout.projects) * kMaxTiledThreads / tile.threads;
  const double waves =
      std::ceil(blocks / std::min(by_registers, device.resident_blocks(layout.bytes)));

  const double patch = layout.patch_height * layout.patch_width;
  const double inputs = std::min(layout.patch_height, x.h) * std::min(layout.patch_width, x.w);
  const double fill = layout.expands
                          ? std::ceil(inputs / 16) * (kExpandRows + layout.steps * kExpandStep) +
                                2 * layout.steps * kCopy
                          : patch / 8 * kCopy;
  // The last tile of a row or a column may be partly empty.
  const double strips =
      1.0 * y.h / layout.tile_rows * ceil_div(y.w, tile.strip) / layout.tile_columns;
  const double strip = taps * (tile.strip + conv.window.w.stride) * kProduct + kFinishStrip +
                       !layout.projects * kStore;
  const double chunk = warps * (kChunkSetup + taps * kFetchTap + layout.projects * kProject) + fill;
  const bool gathers = layout.projects && layout.chunk_groups > 1;
  const double setup =
      warps * (kWarpSetup + gathers * kGatherWork) + inputs * layout.steps / 16 * kCopy;
  const double work =
      setup + 1.0 * layout.chunks / layout.chunk_groups * (chunk + strips / 2 * strip);

  const int chunks = std::min(layout.chunks, layout.chunks_per_block);
  const int rounds = ceil_div(
      std::min(tile.rows, y.h) * std::min(tile.strips, ceil_div(y.w, tile.strip)), 2 * warps);
  const double latency = kTiledLatency + gathers * kGatherSums +
                         chunks * (layout.expands ? kChunkLatency : kLoadLatency) +
                         kAlone * ((setup + chunks * chunk) / warps + chunks * rounds * strip);
  return kTiledLaunch +
         overlapped(blocks * work + waves * latency, memory_microseconds(conv, device));
}

double rolling_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kRollingLaunch = 0.776;
  // For each warp.
  constexpr double kWarpSetup = 0.00584, kFetchTap = 0.00117, kCopy = 0.003, kInputRow = 0.00138;
  constexpr double kRead = 0.00027, kExpand = 0.000571, kExpandStep = 0.000332, kProduct = 0.00012;
  constexpr double kOutputRow = 0.0169, kStoreRow = 0.0045, kActivate = 0.000134;
  constexpr double kProject = 0.0673, kProjectChunk = 0.00474;
  // For each block.
  constexpr double kLatency = 0.671, kAlone = 10.3;

  const RollingLayout layout(plan, conv, device);
  const int warps = plan.splits, taps = conv.window.taps();
  const double blocks = std::ceil(1.0 * ceil_div(layout.pieces, RollingLayout::kPieces) *
                                  layout.chunk_groups / device.multiprocessors);
  const double waves =
      std::ceil(blocks / std::min(resident_rolling_warps(conv.window.w.size) / warps,
                                  device.resident_blocks(layout.bytes)));
  const DepthwiseBlock block = conv.block();
  const Activation& last = layout.projects ? block.depthwise.activation : conv.epilogue.activation;
  const double expansion =
      kExpand + layout.runs / 2 * kExpandStep + block.expansion.activation.weight() * kActivate;
  const double input_row = kInputRow + layout.columns * (layout.expands ? expansion : kRead);
  const double output_row = kOutputRow + !layout.projects * kStoreRow +
                            layout.strip * (taps * kProduct + last.weight() * kActivate);
  const double chunk = taps * kFetchTap + layout.input_rows * input_row + layout.rows * output_row;
  const double copies = layout.runs * (layout.input_rows * layout.columns / 8.0 +
                                       layout.expands * layout.block_chunks);
  const double projection = layout.projects * ceil_div(layout.rows * layout.strip, 8) *
                            (kProject + layout.chunks * kProjectChunk);
  const double shared = warps * kWarpSetup + copies * kCopy + projection;
  const double work = shared + 1.0 * layout.chunks / layout.chunk_groups * chunk;
  const double latency =
      kLatency + kAlone * (shared / warps + ceil_div(layout.block_chunks, warps) * chunk);
  return kRollingLaunch +
         overlapped(blocks * work + waves * latency, memory_microseconds(conv, device));
}

double banded_microseconds(const Convolution& conv, const Device& device) {
  constexpr double kBandedLaunch = 1.59, kBandedSetup = 0.126, kBandStep = 0.00704,
                   kLoadPlane = 0.00263;
  constexpr int kSize = BandedLayout::kTileSize;

  const Image& y = conv.epilogue.y;
  const BandedLayout layout(conv.window);
  const double blocks = std::ceil(1.0 * y.n * ceil_div(y.h, kSize) * ceil_div(y.w, kSize) * y.c /
                                  BandedLayout::kChannels / device.multiprocessors);
  const double rows = y.h <= 16 ? 0.5 : 1;
  return kBandedLaunch +
         blocks * (kBandedSetup + rows * (conv.window.h.size * layout.steps * kBandStep +
                                          layout.plane_size * kLoadPlane));
}

}  // namespace

double depthwise_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  if (plan.path == ConvPath::kDepthwiseTiled) return tiled_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kDepthwiseRolling) return rolling_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kDepthwiseBanded) return banded_microseconds(conv, device);
  return direct_microseconds(plan.path, conv, device);
}

}  // namespace convpack::cuda
