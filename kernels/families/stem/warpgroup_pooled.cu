// A first convolution at stride 2, with its max-pool. Here the filters are the rows of the products
// and stay in registers, and a row of results is their columns. So a lane pools its own sums, and
// the epilogue sees a quarter of them. With four channels to a pixel, adjacent windows start 16
// bytes apart, and the tensor cores read them from the picture's rows as they lie.
// Windows of bytes start 8 apart, so their even columns come first, and then the odd ones.
#include <limits>

#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/stem/picture.cuh"
#include "kernels/families/stem/pooled.h"
#include "kernels/families/stem/turns.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sizes.h"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kFilters = PooledLayout::kFilters;
constexpr int kSums = 32, kPooled = kSums / 2;  // Of a lane, for one row.

// The rows of x go round in a ring, a group for each row of the pool. A row lies there twice. The
// second copy of floats has zeros in its odd columns: the pixel after a window must not meet even a
// weight of zero, since it may be infinite. That of bytes starts with the first odd window.
constexpr int kGroupRows = 4, kRingRows = 16;

constexpr int ring_bytes(int element_bytes) {
  return kRingRows * 2 * 128 * Picture::kChannels * element_bytes;
}

// Shared memory holds each warpgroup's ring, these, and the filters.
struct Tables {
  float scales[kFilters], biases[kFilters];
  int integer_biases[kFilters];
};

struct PooledArguments {
  Convolution conv;
  Picture picture;
  PoolAfter pool;
  PooledLayout layout;
  PixelIndexer pieces;
  Sweep sweep;
  Divisor filter_runs;
  int piece_count;
};

template <class T, int Size>
class PooledStem {
  using Sum = SumOf<T>;
  using Weight = WeightOf<T>;
  static constexpr int kPixelBytes = Picture::kChannels * sizeof(T), kCopyBytes = 128 * kPixelBytes;
  static constexpr int kRowBytes = 2 * kCopyBytes, kRingBytes = ring_bytes(sizeof(T));
  static constexpr int kRowSteps = ceil_div(Size * kPixelBytes, kStepBytes),
                       kSteps = Size * kRowSteps;
  static constexpr Sum kLowest =
      kIsByte<T> ? std::numeric_limits<Sum>::lowest() : -std::numeric_limits<Sum>::infinity();
  static constexpr int kGroupsAhead = (Size + 1) / kGroupRows;

 public:
  __device__ PooledStem(const PooledArguments& a, char* shared, int warpgroup)
      : a_(a),
        ring_(shared + warpgroup * kRingBytes),
        tables_(*reinterpret_cast<Tables*>(shared + a.layout.warpgroups * kRingBytes)),
        warpgroup_(warpgroup) {
    const int index = blockIdx.x * a.layout.warpgroups + warpgroup;
    const Pixel piece = a.pieces(a.sweep(min(index, a.piece_count - 1)));
    corner_ = {piece.n, piece.h * a.layout.rows, piece.w * a.layout.columns};
    top_ = a.pool.window.origin(corner_);
    origin_ = a.conv.window.origin(top_), origin_.w += threadIdx.x % 128;
    rows_ = index < a.piece_count ? min(a.layout.rows, a.conv.epilogue.y.h - corner_.h) : 0;
  }

  __device__ void prefetch() const {
    constexpr int kFirstRows = Size + 4;
    a_.picture.prefetch({origin_.n, origin_.h + int(threadIdx.x % kFirstRows), origin_.w});
  }

  __device__ void load_filters() {
    const Epilogue& epilogue = a_.conv.epilogue;
    const int count = epilogue.y.c;
    const Weight* staged = reinterpret_cast<const Weight*>(&tables_ + 1);
    for (int item = threadIdx.x; item < kFilters * a_.filter_runs.value(); item += blockDim.x) {
      const auto [row, run] = a_.filter_runs.divide(item);
      const int filter = blockIdx.y * kFilters + row;
      copy_global_to_shared<kVectorBytes>(shared_address(staged) + item * kVectorBytes,
                                          static_cast<const Weight*>(a_.conv.weights) +
                                              filter * a_.conv.filter_stride +
                                              run * kVectorWidth<T>,
                                          filter < count);
    }
    commit_copies();
    if (const int filter = blockIdx.y * kFilters + threadIdx.x;
        threadIdx.x < kFilters && filter < count) {
      tables_.scales[threadIdx.x] = epilogue.table[filter];
      tables_.biases[threadIdx.x] = epilogue.table[count + filter];
      if constexpr (kIsByte<T>) tables_.integer_biases[threadIdx.x] = epilogue.bytes.bias[filter];
    }
    wait_for_copies<0>();
    __syncthreads();

    const int pitch = a_.filter_runs.value() * kVectorWidth<T>;
    if constexpr (kIsByte<T>) {
      take_bytes(staged + filter() * pitch, pitch);
    } else {
      take_floats(staged + filter() * pitch, pitch);
    }
  }

  // A row of the pool has an odd row of sums, and the even ones on both sides of that.
  __device__ void run() {
    const Turns turns(warpgroup_, a_.layout.warpgroups);
    PictureColumn<T, kGroupRows> column;
    Sum odd[kSums] = {}, even[kSums] = {};
    // The first rounds only load.
#pragma unroll 1
    for (int row = -1 - kGroupsAhead; row < a_.layout.rows; ++row) {
      const int group = row + 1 + kGroupsAhead;
      const bool loads = row + 1 < rows_;
      if (loads)
        column.fetch(a_.picture, {origin_.n, origin_.h + kGroupRows * group - 1, origin_.w}, 1,
                     INT_MAX);
      if (row >= 0) {
        turns.take(), multiply(odd, 2 * row + 1), turns.pass();
        if (top_.h + 2 * row >= 0) include(odd, even);
      }
      if (row >= -1) multiply(even, 2 * row + 2);
      // Before the results are stored, or the fence would wait for those.
      if (loads) store(column, group);
      fence_for_engines();
      synchronize_warpgroups<1>(warpgroup_);
      if (in_range(row, rows_)) include(odd, even), finish(odd, row);
    }
    turns.end();
  }

 private:
  // The first of the lane's two, within the block's.
  static __device__ int filter() { return threadIdx.x % 128 / 4 * 2; }

  // The pixel before the pool that a sum belongs to, less twice the lane's place among four for
  // floats, and less four times that for bytes.
  static __device__ constexpr int column_of(int sum) {
    return kIsByte<T> ? sum % kPooled / 4 * 16 + sum % 2 * 2 + sum / kPooled
                      : sum / 4 * 8 + sum % 2;
  }

  __device__ bool is_negative(int i) const { return tables_.scales[filter() + i] < 0; }

  // A filter with a negative scale is negated, so that its largest sum gives its largest result.
  __device__ void take_floats(const Weight* own, int pitch) {
    const int pixel = threadIdx.x / 2 % 2, channel = threadIdx.x % 2 * 2, channels = a_.conv.x.c;
    const uint32_t exists = (channel < channels) * 0xffffu + (channel + 1 < channels) * 0xffff0000u;
    const uint32_t signs[] = {is_negative(0) * 0x80008000, is_negative(1) * 0x80008000};
    own += pixel * channels + channel;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, column = step % kRowSteps * 4 + i % 4 / 2 * 2;
      const Weight* two = own + i % 2 * pitch + (step / kRowSteps * Size + column) * channels;
      const uint32_t word = as_bits(PairOf<T>(two[0], two[1]));
      filters_[step][i % 4] = (word & (column + pixel < Size ? exists : 0)) ^ signs[i % 2];
    }
  }

  // -128 cannot be negated, so the sums of such a filter have their bits flipped instead.
  __device__ void take_bytes(const Weight* own, int pitch) {
    const int channels = a_.conv.x.c;
    const uint32_t exists = ~0u >> (32 - 8 * channels);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int column = i % 4 / 2 * 4 + threadIdx.x % 4;
      const Weight* four = own + i % 2 * pitch + (i / 4 * Size + min(column, Size - 1)) * channels;
      const Run<Weight, 4> run{{four[0], four[1], four[2], four[3]}};
      filters_[i / 4][i % 4] = as_bits(run) & (column < Size ? exists : 0);
    }
    flips_ = __any_sync(~0u, is_negative(0) || is_negative(1));
  }

  __device__ void store(const PictureColumn<T, kGroupRows>& column, int group) const {
    const int thread = threadIdx.x % 128;
    char* first = ring_ + kGroupRows * group % kRingRows * kRowBytes + thread * kPixelBytes;
    column.hand_over(a_.picture, [&](int i, const Run<T, Picture::kChannels>& pixel) {
      T* target = reinterpret_cast<T*>(first + i * kRowBytes);
      pixel.store(target);
      target += kCopyBytes / sizeof(T);
      if constexpr (kIsByte<T>) {
        if (thread >= 2) pixel.store(target - 2 * Picture::kChannels);
      } else {
        *reinterpret_cast<uint2*>(target) =
            thread % 2 ? uint2{} : reinterpret_cast<const uint2&>(pixel);
      }
    });
  }

  // For a row that does not exist, the nearest that does changes no maximum.
  __device__ void multiply(Sum (&sums)[kSums], int row) {
    row = min(max(row, -top_.h), a_.pool.height - 1 - top_.h);
    __syncwarp();
    pin_all(sums), pin_all(filters_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t slot = unsigned(2 * row + 1 + step / kRowSteps) % kRingRows;
      const bool reads_copy = !kIsByte<T> && step % kRowSteps == kRowSteps - 1;
      const uint64_t pixels = unswizzled_operand_at(shared_address(ring_) + step % kRowSteps * 32,
                                                    16 + reads_copy * kCopyBytes) +
                              slot * (kRowBytes / 16);
      if constexpr (kIsByte<T>) {
        start_product(Weight{}, T{}, sums, filters_[step], pixels, step > 0);
      } else {
        start_product(T{}, sums, filters_[step], pixels, step > 0);
      }
    }
    commit_products();
    wait_for_products<0>();
    pin_all(sums), pin_all(filters_);
    if constexpr (kIsByte<T>) {
      if (flips_) flip(sums);
    }
  }

  template <int Count>
  __device__ void flip(int (&sums)[Count]) const {
    const int masks[] = {-is_negative(0), -is_negative(1)};
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] ^= masks[i / 2 % 2];
  }

  static __device__ Sum larger_sum(Sum a, Sum b) {
    if constexpr (kIsByte<T>) {
      return max(a, b);
    } else {
      return larger(a, b);
    }
  }

  static __device__ void include(Sum (&largest)[kSums], const Sum (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) largest[i] = larger_sum(largest[i], sums[i]);
  }

  // Among the sums whose column_of is below `End`.
  template <int End>
  __device__ void hide_outer_columns(Sum (&sums)[kSums]) const {
    const int first = top_.w + threadIdx.x % 4 * (kIsByte<T> ? 4 : 2);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (column_of(i) < End && !in_range(first + column_of(i), a_.pool.width)) sums[i] = kLowest;
    }
  }

  // A lane has two adjacent sums of floats, or four of bytes. The last window that starts among
  // those ends with the next lane's first.
  __device__ void pool_columns(Sum (&pooled)[kPooled], const Sum (&sums)[kSums]) const {
    const int place = threadIdx.x % 4;
    const auto next_lanes = [&](int i) {
      return __shfl_sync(~0u, place == 0 ? sums[(i + 4) % kSums] : sums[i], place + 1, 4);
    };
#pragma unroll
    for (int i = 0; i < kPooled; ++i) {
      if constexpr (kIsByte<T>) {
        pooled[i] = max(max(sums[i], sums[kPooled + i]), i % 2 ? next_lanes(i - 1) : sums[i + 1]);
      } else {
        pooled[i] = larger(larger(sums[2 * i], sums[2 * i + 1]), next_lanes(2 * i));
      }
    }
  }

  __device__ void finish(Sum (&largest)[kSums], int row) const {
    const Epilogue& epilogue = a_.conv.epilogue;
    const int own_filter = blockIdx.y * kFilters + filter();
    hide_outer_columns<4>(largest);
    if (top_.w + 2 * a_.layout.columns >= a_.pool.width) hide_outer_columns<INT_MAX>(largest);
    Sum pooled[kPooled];
    pool_columns(pooled, largest);
    if constexpr (kIsByte<T>) {
      if (flips_) flip(pooled);
    }
    float values[kPooled];  // Both filters of one pixel after another.
#pragma unroll
    for (int i = 0; i < kPooled; ++i) {
      const float scale = tables_.scales[filter() + i % 2], bias = tables_.biases[filter() + i % 2];
      if constexpr (kIsByte<T>) {
        const int sum = pooled[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
        values[i] = biased(sum, tables_.integer_biases[filter() + i % 2]) * scale + bias;
      } else {
        values[i] = pooled[i] * fabsf(scale) + bias;
      }
    }
    epilogue.activation.template apply_common<T>(values);
    const int columns =
        own_filter < epilogue.y.c ? min(a_.layout.columns, epilogue.y.w - corner_.w) : 0;
    const int first = threadIdx.x % 4 * (kIsByte<T> ? 2 : 1);
    T* target = epilogue.y.at<T>({corner_.n, corner_.h + row, corner_.w + first}, own_filter);
    const auto results = epilogue.rounded<T, kPooled>(values);
#pragma unroll
    for (int i = 0; i < kPooled / 2; ++i) {
      const int column = kIsByte<T> ? i / 2 * 8 + i % 2 : 4 * i;
      Run<T, 2>{{results.element[2 * i], results.element[2 * i + 1]}}.store_if(
          first + column < columns, target + column * epilogue.y.stride_w);
    }
  }

  const PooledArguments& a_;
  char* ring_;
  Tables& tables_;
  int warpgroup_, rows_;
  Pixel corner_, top_, origin_;  // Of the piece: in y, before the pool, and for this thread in x.
  uint32_t filters_[kSteps][4];
  bool flips_ = false;  // Whether any of the warp's filters does.
};

template <class T, int Size>
__global__ void __launch_bounds__(128 * PooledLayout::kMostWarpgroups, 1)
    pooled_stem_kernel(const __grid_constant__ PooledArguments a) {
  extern __shared__ __align__(128) char pooled_memory[];
  PooledStem<T, Size> stem(a, pooled_memory, __shfl_sync(~0u, threadIdx.x / 128, 0));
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
                          Divisor(filter_bytes / kVectorBytes),
                          pieces};
  // Lanes read a little beyond the last filter, and drop that.
  const int bytes = layout.warpgroups * ring_bytes(size_of(conv.type)) + sizeof(Tables) +
                    kFilters * filter_bytes + kVectorBytes;
  const LaunchShape shape{dim3(ceil_div(pieces, layout.warpgroups), ceil_div(y.c, kFilters)),
                          dim3(128 * layout.warpgroups), bytes};
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    conv.window.w.size == 3 ? launch<pooled_stem_kernel<T, 3>>(shape, queue, a)
                            : launch<pooled_stem_kernel<T, 7>>(shape, queue, a);
  };
  is_half(conv.type) ? with_half_type(conv.type, launch_for)
                     : with_byte_type(conv.type, launch_for);
}

}  // namespace convpack::cuda
