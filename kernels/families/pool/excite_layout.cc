#include "kernels/families/pool/excite_layout.h"

#include <algorithm>

namespace convpack::cuda {
namespace {

LayerShare share_of(int filters, int runs, int images) {
  int bits = 0;
  while (bits < 5 && 2 << bits <= runs && images * filters << (bits + 1) <= ExciteLayout::kThreads)
    ++bits;
  return {Divisor(filters), runs, bits};
}

}  // namespace

ExciteLayout::ExciteLayout(const Excitation& e, const Device& device)
    : hidden(round_up(e.hidden, kWidth)) {
  // One block reads so much in the time that a cluster takes to exchange its sums.
  constexpr int kMostBytesAlone = 32 << 10;
  constexpr int kMostImages = 8, kMostInboxFloats = 8192, kLeastSliceRuns = 4;
  const int element = size_of(e.type), runs = e.x.c / kWidth, pixels = e.x.h * e.x.w;
  cluster = int64_t{e.x.c} * (pixels + 2 * e.hidden) * element <= kMostBytesAlone
                ? 1
                : device.largest_cluster;
  while (cluster > 1 && cluster * hidden.value() > kMostInboxFloats) cluster /= 2;
  int count = cluster;
  while (count > 1 && runs < kLeastSliceRuns * count) count /= 2;
  slices = Divisor(count), slice_runs = Divisor(ceil_div(runs, count));

  // Images share the loads of the weights, once each multiprocessor has a block.
  images = std::min<int64_t>({ceil_div<int64_t>(int64_t{e.x.n} * cluster, device.multiprocessors),
                              kMostImages, kThreads / slice_runs.value(),
                              kMostInboxFloats / (cluster * hidden.value())});
  columns = Divisor(images * slice_runs.value());
  const int in_flight = kPixelBytesInFlight / (kWidth * element);
  sharers = std::min(kThreads / columns.value(), ceil_div(pixels, cluster / count * in_flight));
  squeeze = share_of(e.hidden, slice_runs.value(), images);
  excite = share_of(ceil_div(e.x.c, cluster), hidden.value() / kWidth, images);

  inbox_at = sharers * columns.value() * kWidth * sizeof(float);
  barrier_at = inbox_at + cluster * images * hidden.value() * sizeof(float);
  tables_at = barrier_at + kVectorBytes;
  const auto end_of = [&](const LayerShare& share) {
    return share.staged_at + share.filters.value() * (share.runs | 1) * kWidth * element;
  };
  squeeze.staged_at =
      tables_at +
      round_up<int>(2 * (e.hidden + excite.filters.value()) * sizeof(float), kVectorBytes);
  excite.staged_at = end_of(squeeze);
  stages = end_of(excite) <= device.shared_bytes_per_block;
  bytes = stages ? end_of(excite) : tables_at;
}

}  // namespace convpack::cuda
