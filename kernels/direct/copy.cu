// Tiles over the target's fastest axis and the source's pass through shared memory, so that reads
// and writes are both coalesced.
#include "kernels/direct/copy.h"

#include <algorithm>

#include "kernels/families/support/launch.cuh"
#include "kernels/problem/divisor.h"

namespace convpack::direct {
namespace {

constexpr int kAxes = 6, kThreads = 256, kTileBits = 11, kTile = 1 << kTileBits, kNarrowestBits = 2;

struct Copy {
  struct Corner {
    int from, to;
    int sizes[2], valid[2];  // What is left of the first two axes.
  };

  CONVPACK_PORTABLE Corner corner(int tile) const {
    Corner corner{};
    bool exists = true;
    CONVPACK_UNROLL
    for (int i = 0; i < kAxes; ++i) {
      const auto [rest, own] = tiles[i].divide(tile);
      const int first = i < 2 ? own << bits[i] : own;
      tile = rest, exists &= first < axes[i].valid;
      corner.from += exists ? first * axes[i].from : 0, corner.to += first * axes[i].to;
      if (i < 2) corner.sizes[i] = axes[i].size - first, corner.valid[i] = axes[i].valid - first;
    }
    if (!exists) corner.valid[0] = 0;
    return corner;
  }

  template <class T>
  CONVPACK_PORTABLE T read(const Corner& at, int a, int b) const {
    return a < at.valid[0] && b < at.valid[1]
               ? static_cast<const T*>(source)[at.from + a * axes[0].from + b * axes[1].from]
               : T{};
  }

  template <class T>
  CONVPACK_PORTABLE void write(const Corner& at, int a, int b, T value) const {
    if (a < at.sizes[0] && b < at.sizes[1])
      static_cast<T*>(target)[at.to + a * axes[0].to + b * axes[1].to] = value;
  }

  const void* source;
  void* target;
  CopyAxis axes[kAxes];
  Divisor tiles[kAxes];
  int bits[2];
  bool transposes;
};

template <class T>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copy copy) {
  constexpr int kPadding = sizeof(T) == 2 ? 2 : 1;
  __shared__ T tile[kTile + kPadding * (kTile >> kNarrowestBits)];
  const Copy::Corner corner = copy.corner(blockIdx.x);
  const int width = 1 << copy.bits[0], height = 1 << copy.bits[1];
  cuda::wait_for_previous_kernel();
#pragma unroll
  for (int first = 0; first < kTile; first += kThreads) {
    const int i = first + threadIdx.x;
    const int a = copy.transposes ? i >> copy.bits[1] : i & (width - 1);
    const int b = copy.transposes ? i & (height - 1) : i >> copy.bits[0];
    tile[b * (width + kPadding) + a] = copy.read<T>(corner, a, b);
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kTile; first += kThreads) {
    const int i = first + threadIdx.x, a = i & (width - 1), b = i >> copy.bits[0];
    copy.write(corner, a, b, tile[b * (width + kPadding) + a]);
  }
}

template <class T>
void run(const Context& context, const Copy& copy) {
  int tiles = 1;
  for (const Divisor& count : copy.tiles) tiles *= count.value();
  if (context.queue)
    return cuda::launch<copy_kernel<T>>({dim3(tiles), dim3(kThreads)}, *context.queue, copy);
  for (int tile = 0; tile < tiles; ++tile) {
    const Copy::Corner corner = copy.corner(tile);
    for (int b = 0; b < std::min(1 << copy.bits[1], corner.sizes[1]); ++b) {
      for (int a = 0; a < std::min(1 << copy.bits[0], corner.sizes[0]); ++a)
        copy.write(corner, a, b, copy.read<T>(corner, a, b));
    }
  }
}

// From the target's fastest on, with those joined that follow each other on both sides.
std::vector<CopyAxis> joined(std::vector<CopyAxis> axes) {
  std::sort(axes.begin(), axes.end(),
            [](const CopyAxis& a, const CopyAxis& b) { return a.to < b.to; });
  std::vector<CopyAxis> fewer;
  for (const CopyAxis& axis : axes) {
    if (axis.size == 1) continue;
    CopyAxis* inner = fewer.empty() ? nullptr : &fewer.back();
    if (inner && inner->valid == inner->size && axis.from == int64_t{inner->from} * inner->size &&
        axis.to == int64_t{inner->to} * inner->size) {
      inner->valid *= axis.valid, inner->size *= axis.size;
    } else {
      fewer.push_back(axis);
    }
  }
  return fewer;
}

int bits_for(int size) {
  int bits = kNarrowestBits;
  while (bits < kTileBits - kNarrowestBits && 1 << bits < size) ++bits;
  return bits;
}

}  // namespace

void copy(const Context& context, DataType type, const void* source, void* target,
          std::vector<CopyAxis> axes) {
  if (std::any_of(axes.begin(), axes.end(), [](const CopyAxis& axis) { return axis.size == 0; }))
    return;
  axes = joined(std::move(axes));
  const auto reads_faster = [](const CopyAxis& a, const CopyAxis& b) {
    return std::pair{a.from == 0, std::abs(a.from)} < std::pair{b.from == 0, std::abs(b.from)};
  };
  axes.resize(kAxes, {1, 1, 0, 0});
  std::iter_swap(axes.begin() + 1, std::min_element(axes.begin() + 1, axes.end(), reads_faster));

  Copy copy{source, target};
  copy.transposes = reads_faster(axes[1], axes[0]);
  copy.bits[0] = std::min(bits_for(axes[0].size), std::max(6, kTileBits - bits_for(axes[1].size)));
  copy.bits[1] = kTileBits - copy.bits[0];
  for (int i = 0; i < kAxes; ++i) {
    copy.axes[i] = axes[i];
    copy.tiles[i] = Divisor(ceil_div(axes[i].size, i < 2 ? 1 << copy.bits[i] : 1));
  }
  if (size_of(type) == 2) return run<uint16_t>(context, copy);
  size_of(type) == 4 ? run<uint32_t>(context, copy) : run<uint64_t>(context, copy);
}

}  // namespace convpack::direct
