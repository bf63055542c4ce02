// A first convolution at stride 2, with its max-pool. Here the filters are the rows of the products
// and stay in registers, and a row of results is their columns. So a lane pools its own sums, and
// the epilogue sees a quarter of them. With four channels to a pixel, adjacent windows start 16
// bytes apart, and the tensor cores read them from the picture's rows as they lie.
// Bytes are multiplied as halves, whose sums are exact at this depth.
#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/stem/picture.cuh"
#include "kernels/families/stem/pooled.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = PooledLayout::kThreads, kFilters = PooledLayout::kFilters;
constexpr int kSums = 32, kPooled = kSums / 2;  // Of a lane, for one row.

// The rows of x go round in a ring, a group for each row of the pool. A row lies there twice, the
// second time with zeros in its odd columns: the pixel after a window must not meet even a weight
// of zero, since it may be infinite.
constexpr int kGroupRows = 4, kRingRows = 16, kPixelBytes = 8;
constexpr int kCopyBytes = kThreads * kPixelBytes, kRowBytes = 2 * kCopyBytes;
constexpr int kRingBytes = kRingRows * kRowBytes;

struct PooledArguments {
  Convolution conv;
  Picture picture;
  PoolAfter pool;
  PooledLayout layout;
  PixelIndexer pieces;
  Sweep sweep;
  Divisor filter_runs;
};

template <class T, int Size>
class PooledStem {
  using Operand = std::conditional_t<kIsByte<T>, __half, T>;
  using Weight = WeightOf<T>;
  static constexpr int kRowSteps = (Size + 1) / 4, kSteps = Size * kRowSteps;

 public:
  __device__ PooledStem(const PooledArguments& a, char* shared) : a_(a), shared_(shared) {
    const Pixel piece = a.pieces(a.sweep(blockIdx.x));
    corner_ = {piece.n, piece.h * a.layout.rows, piece.w * a.layout.columns};
    top_ = a.pool.window.origin(corner_);
    origin_ = a.conv.window.origin(top_), origin_.w += threadIdx.x;
  }

  __device__ void prefetch() const {
    constexpr int kFirstRows = Size + 4;
    a_.picture.prefetch({origin_.n, origin_.h + int(threadIdx.x % kFirstRows), origin_.w});
  }

  // A filter with a negative scale is negated, so that its largest sum gives its largest result.
  __device__ void load_filters() {
    const int count = a_.conv.epilogue.y.c, channels = a_.conv.x.c;
    for (int item = threadIdx.x; item < kFilters * a_.filter_runs.value(); item += kThreads) {
      const auto [row, run] = a_.filter_runs.divide(item);
      const int filter = blockIdx.y * kFilters + row;
      copy_global_to_shared<kVectorBytes>(
          shared_address(shared_) + kRingBytes + item * kVectorBytes,
          static_cast<const Weight*>(a_.conv.weights) + filter * a_.conv.filter_stride +
              run * kVectorWidth<T>,
          filter < count);
    }
    commit_copies();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      signs_[i] = filter() < count && a_.conv.epilogue.table[filter() + i] < 0 ? -1 : 1;
    wait_for_copies<0>();
    __syncthreads();

    const int pixel = threadIdx.x / 2 % 2, channel = threadIdx.x % 2 * 2;
    const int pitch = a_.filter_runs.value() * kVectorWidth<T>;
    const uint32_t exists = (channel < channels) * 0xffffu + (channel + 1 < channels) * 0xffff0000u;
    const Weight* own = reinterpret_cast<const Weight*>(shared_ + kRingBytes) +
                        filter() % kFilters * pitch + pixel * channels + channel;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, column = step % kRowSteps * 4 + i % 4 / 2 * 2;
      const Weight* two = own + i % 2 * pitch + (step / kRowSteps * Size + column) * channels;
      const uint32_t word = as_bits(PairOf<Operand>(Operand(two[0]), Operand(two[1])));
      filters_[step][i % 4] =
          (word & (column + pixel < Size ? exists : 0)) ^ (signs_[i % 2] < 0 ? 0x80008000 : 0);
    }
  }

  __device__ void run() {
    const int rows = 2 * min(a_.layout.rows, a_.conv.epilogue.y.h - corner_.h) + 1;
    PictureColumn<T, kGroupRows> column;
    float sums[kSums] = {}, largest[kSums];
#pragma unroll
    for (float& value : largest) value = -INFINITY;
    // The first rounds only load.
#pragma unroll 1
    for (int row = -1 - 2 * kRowSteps; row < rows; ++row) {
      const int group = (row + 1 + 2 * kRowSteps) / 2;
      const bool loads = row + 2 < rows;
      if (row % 2 != 0 && loads)
        column.fetch(a_.picture, {origin_.n, origin_.h + kGroupRows * group - 1, origin_.w}, 1,
                     INT_MAX);
      if (row >= 0) {
        multiply(sums, row);
        include(largest, sums, row);
      }
      if (row % 2 != 0) continue;
      if (loads) store(column, group);
      fence_for_engines();
      __syncthreads();
    }
  }

 private:
  // The first of the lane's two.
  static __device__ int filter() { return blockIdx.y * kFilters + threadIdx.x / 4 * 2; }

  __device__ void store(const PictureColumn<T, kGroupRows>& column, int group) const {
    char* first = shared_ + kGroupRows * group % kRingRows * kRowBytes + threadIdx.x * kPixelBytes;
    column.template hand_over<Operand>(a_.picture, [&](int i, const auto& pixel) {
      const uint2 words = reinterpret_cast<const uint2&>(pixel);
      *reinterpret_cast<uint2*>(first + i * kRowBytes) = words;
      *reinterpret_cast<uint2*>(first + i * kRowBytes + kCopyBytes) =
          threadIdx.x % 2 ? uint2{} : words;
    });
  }

  __device__ void multiply(float (&sums)[kSums], int row) {
    pin_all(sums), pin_all(filters_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t slot = unsigned(2 * row + 1 + step / kRowSteps) % kRingRows;
      const bool ends_window = step % kRowSteps == kRowSteps - 1;
      const uint64_t first = unswizzled_operand_at(shared_address(shared_) + step % kRowSteps * 32,
                                                   16 + ends_window * kCopyBytes);
      start_product(Operand{}, sums, filters_[step], first + slot * (kRowBytes / 16), step > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin_all(sums), pin_all(filters_);
  }

  // An even row ends one window of the pool, and starts the next.
  __device__ void include(float (&largest)[kSums], const float (&sums)[kSums], int row) const {
    if (in_range(top_.h + row, a_.pool.height)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) largest[i] = larger(largest[i], sums[i]);
    }
    if (row % 2 != 0 || row == 0) return;
    finish(largest, row / 2 - 1);
#pragma unroll
    for (int i = 0; i < kSums; ++i) largest[i] = sums[i];
  }

  // Of every 8 columns a lane has two, and gets the third of their window from its neighbour.
  __device__ void finish(float (&largest)[kSums], int row) const {
    const Epilogue& epilogue = a_.conv.epilogue;
    const int place = threadIdx.x % 4;
    if (top_.w < 0 || top_.w + 2 * a_.layout.columns >= a_.pool.width) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        if (!in_range(top_.w + 2 * place + i / 4 * 8 + i % 2, a_.pool.width))
          largest[i] = -INFINITY;
      }
    }
    SumOf<T> pooled[kPooled];
#pragma unroll
    for (int i = 0; i < kPooled; ++i) {
      const float offered = place == 0 ? largest[(2 * i + 4) % kSums] : largest[2 * i];
      const float third = __shfl_sync(~0u, offered, place + 1, 4);
      pooled[i] = signs_[i % 2] * larger(larger(largest[2 * i], largest[2 * i + 1]), third);
    }
    if (filter() >= epilogue.y.c) return;
    float values[kPooled];
    epilogue.transform<T>(values, pooled, filter(), VectorAccess<2>{});
    const int columns = min(a_.layout.columns, epilogue.y.w - corner_.w);
    T* target = epilogue.y.at<T>({corner_.n, corner_.h + row, corner_.w + place}, filter());
    const auto results = epilogue.rounded<T, kPooled>(values);
#pragma unroll
    for (int i = 0; i < kPooled / 2; ++i, target += 4 * epilogue.y.stride_w)
      Run<T, 2>{{results.element[2 * i], results.element[2 * i + 1]}}.store_if(
          4 * i + place < columns, target);
  }

  const PooledArguments& a_;
  char* shared_;
  Pixel corner_, top_, origin_;  // Of the piece: in y, before the pool, and for this thread in x.
  uint32_t filters_[kSteps][4];
  float signs_[2];
};

template <class T, int Size>
__global__ void __launch_bounds__(kThreads, PooledLayout::kResidentBlocks)
    pooled_stem_kernel(const __grid_constant__ PooledArguments a) {
  extern __shared__ __align__(128) char pooled_memory[];
  PooledStem<T, Size> stem(a, pooled_memory);
  stem.prefetch();
  wait_for_weights(a.conv.has_constant_weights);
  stem.load_filters();
  wait_for_previous_kernel();
  stem.run();
}

}  // namespace

void launch_pooled_stem(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const PooledLayout layout(conv, queue.device);
  const int pieces = y.n * layout.down * layout.across;
  const int filter_bytes = conv.padded_depth() * size_of(conv.type);
  const PooledArguments a{conv,
                          Picture(conv),
                          *conv.pool_after(),
                          layout,
                          PixelIndexer(layout.down, layout.across),
                          Sweep::next(pieces),
                          Divisor(filter_bytes / kVectorBytes)};
  // Lanes read a little beyond the last filter, and drop that.
  const LaunchShape shape{dim3(pieces, ceil_div(y.c, kFilters)), dim3(kThreads),
                          kRingBytes + kFilters * filter_bytes + kVectorBytes};
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    conv.window.w.size == 3 ? launch<pooled_stem_kernel<T, 3>>(shape, queue, a)
                            : launch<pooled_stem_kernel<T, 7>>(shape, queue, a);
  };
  is_half(conv.type) ? with_half_type(conv.type, launch_for)
                     : with_byte_type(conv.type, launch_for);
}

}  // namespace convpack::cuda
