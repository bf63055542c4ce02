// From one warp's sums to memory, in patches of kPatchRows pixels. The copy engine brings a patch
// of the residual to shared memory, the warp replaces it with results, and the engine takes it
// away.
#pragma once

#include "kernels/families/gemm_sm90/pipeline.cuh"
#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"

namespace convpack::cuda {

// Layers with edge biases have kernels of their own, which keeps the others' code short.
template <class T, class Function>
void with_edge_biases(const Convolution& conv, const Function& function) {
  if constexpr (kIsByte<T>) {
    if (conv.epilogue.bytes.edge_biases != nullptr) return function(std::true_type{});
  }
  function(std::false_type{});
}

template <class G, bool HasEdgeBiases>
class WarpEpilogue {
  using T = typename G::Element;
  using Sum = typename G::Sum;
  using Sums = Sum[G::kProducts][G::kFilters / 2];
  // A patch is adjacent pixels of the list of all, or else a rectangle.
  static constexpr bool kHasRectangles = !std::is_same_v<typename G::Place, BlockPlace>;
  // The registers take one part at a time. A patch of bytes is two parts wide.
  static constexpr int kColumns = sizeof(T) == 4 || G::kFilters < 64 ? 32 : 64;
  static constexpr int kAcross = G::kFilters / kColumns, kParts = G::kProducts * kAcross;
  static constexpr int kPartsPerPatch = kIsByte<T> && kAcross > 1 ? 2 : 1;
  static constexpr int kValues = kColumns / 2;  // Of a part, in each lane.
  static_assert(kAcross % kPartsPerPatch == 0);
  static constexpr int kSumBytes = 32 * sizeof(Sums);
  // Of two integers.
  static constexpr uint32_t kSigns = !std::is_signed_v<T> ? 0 : kIsByte<T> ? 0x8080 : 0x80008000;
  static constexpr int kPatches = kParts / kPartsPerPatch;
  static constexpr int kTableSharers = table_sharers(G::kFilters, G::kWarpgroups);

 public:
  // `warp` counts the multiplying warps of the block.
  __device__ WarpEpilogue(const typename G::Arguments& a, const Pipeline& pipeline, int warp)
      : a_(a),
        epilogue_(a.gemm.conv.epilogue),
        warp_(warp),
        memory_(pipeline.memory),
        delivered_(pipeline.delivered[warp]) {}

  // Starts the loads that `finish` needs. The whole warpgroup calls it.
  __device__ void prepare(const typename G::Place& place) {
    place_ = place;
    const bool is_first = table_filter_ < 0;
    table_is_new_ = place.first_filter != table_filter_;
    if (table_is_new_) load_table();
    if (is_first && has_residual()) wait_for_previous_kernel();
    if (lane() != 0 || !is_finisher() || !expects_delivery()) return;
    const int bytes = has_residual() ? load_residuals(0) : 0;
    delivered_.arrive_expecting(bytes + (splits() - 1) * kSumBytes);
  }

  // Whether the products have anything to add to. A bias that all pixels share is in the table.
  __device__ bool start_sums(Sums& sums) const {
    if constexpr (HasEdgeBiases) {
#pragma unroll
      for (int row = 0; row < 2 * G::kProducts; ++row) {
        const int* own = a_.gemm.conv.edge_biases_at(a_.overhangs,
                                                     output_of(pixel(row / 2 * kAcross), row % 2)) +
                         place_.first_filter + lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < G::kFilters / 8; ++i) {
          int* two = &sums[row / 2][4 * i + row % 2 * 2];
          load_pair_if(8 * i < place_.filters, two[0], two[1], own + 8 * i);
        }
      }
    }
    return HasEdgeBiases && (G::kTeams == 2 || blockIdx.y == 0);
  }

  __device__ void finish(Sums& sums) {
    if (!is_finisher()) send(sums);
    if (table_is_new_) {
      wait_for_copies<0>();
      synchronize_table();
    }
    if (!is_finisher()) return;
    if (expects_delivery()) delivered_.wait(parity_), parity_ ^= 1;
    if (splits() > 1) add_received(sums);
    if (lane() == 0) wait_for_stores();
    __syncwarp();
    // A loop, so that the activations' code is there once.
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      if (reuses_patches()) free_patch(part);
      if (!exists(part)) continue;
      float values[kValues];
      take<0>(values, sums, part);
      finish_part(values, part);
    }
  }

  // Shared memory must outlive the engine's reads.
  __device__ void leave() const {
    if (lane() == 0) wait_for_stores();
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int splits() { return G::kTeams == 1 ? gridDim.y : 1; }

  // Where blocks share a tile, each finishes the rows of some of the warps.
  __device__ int finisher() const { return warp_ & (splits() - 1); }
  __device__ bool is_finisher() const { return splits() == 1 || finisher() == blockIdx.y; }

  __device__ bool has_residual() const { return epilogue_.residual_place != Residual::kNone; }
  __device__ bool expects_delivery() const { return has_residual() || splits() > 1; }

  // The first of its patch.
  __device__ auto pixel(int part) const {
    const int product = warp_ / 4 % G::kWarpgroups * G::kProducts + part / kAcross;
    if constexpr (kHasRectangles) {
      return G::patch_of(place_, product, warp_);
    } else {
      return place_.first_pixel + 64 * product + warp_ % 4 * kPatchRows;
    }
  }

  // The lane's pixel in one half of a patch, or the nearest that exists.
  __device__ Pixel output_of(int first, int half) const {
    return a_.gemm.indexer(min(first + 8 * half + lane() / 4, epilogue_.y.pixels() - 1));
  }

  __device__ Pixel output_of(Pixel first, int half) const {
    const Image& y = epilogue_.y;
    return {first.n, min(first.h + half, y.h - 1), min(first.w + lane() / 4, y.w - 1)};
  }

  __device__ bool is_inside(int pixel) const { return pixel < place_.first_pixel + place_.pixels; }
  __device__ bool is_inside(Pixel pixel) const { return epilogue_.y.contains(pixel.h, pixel.w); }

  __device__ int filter(int part) const { return place_.first_filter + part % kAcross * kColumns; }

  __device__ bool exists(int part) const {
    return is_inside(pixel(part)) && part % kAcross * kColumns < place_.filters;
  }

  // Then a warp has only kReusedPatches, which leaves room for another stage.
  __device__ bool reuses_patches() const {
    return !kIsByte<T> && kPatches > kReusedPatches && a_.layout.warp_patches < kPatches;
  }

  // Of the patch that holds it.
  __device__ uint32_t address(int part) const {
    const int patch = reuses_patches() ? warp_ * kReusedPatches + (part & (kReusedPatches - 1))
                                       : (warp_ * kParts + part) / kPartsPerPatch;
    return shared_address(memory_) + a_.layout.patches_at + patch * kPatchBytes;
  }

  // For as many parts from `first` on as there is room for. Gives their bytes.
  __device__ int load_residuals(int first) const {
    const int end = reuses_patches() ? min(first + kReusedPatches, kParts) : kParts;
    int bytes = 0;
    wait_for_stores();
#pragma unroll 1
    for (int part = first; part < end; part += kPartsPerPatch) {
      if (!exists(part)) continue;
      load_box(address(part), a_.maps.residual, delivered_, filter(part), pixel(part));
      bytes += kPatchBytes;
    }
    return bytes;
  }

  __device__ void free_patch(int part) {
    if (!has_residual()) {
      if (lane() == 0) exists(part) ? wait_for_stores<kReusedPatches - 1>() : store_nothing();
    } else if (part > 0 && part % kReusedPatches == 0) {
      if (lane() == 0) delivered_.arrive_expecting(load_residuals(part));
      delivered_.wait(parity_), parity_ ^= 1;
    }
    __syncwarp();
  }

  // Two scales and two biases for each pair of filters. Then the same for the post-affine, or the
  // integer biases in the place of its scales.
  __device__ int table_halves() const { return 1 + (kIsByte<T> || epilogue_.post_affine); }

  __device__ float4* table() const {
    const int bytes = table_bytes(G::kFilters, kIsByte<T>, epilogue_.post_affine);
    return reinterpret_cast<float4*>(memory_ + a_.layout.table_at +
                                     warp_ / (4 * kTableSharers) * bytes);
  }

  __device__ uint32_t lookup() const { return shared_address(table() + G::kFilters); }

  __device__ void synchronize_table() const {
    synchronize_warpgroups<kTableSharers>(warp_ / (4 * kTableSharers));
  }

  __device__ void load_table() {
    constexpr int kThreads = 128 * kTableSharers;
    if (table_filter_ >= 0) synchronize_table();
    table_filter_ = place_.first_filter;
    for (int i = threadIdx.x % kThreads; i < table_halves() * G::kFilters; i += kThreads) {
      const int row = i / G::kFilters * 2 + i % 2, column = i % G::kFilters / 2 * 2;
      const float* source = kIsByte<T> && row >= 2
                                ? reinterpret_cast<const float*>(epilogue_.bytes.bias)
                                : epilogue_.table + row * epilogue_.y.c;
      copy_global_to_shared<8>(shared_address(table()) + 8 * i, source + table_filter_ + column,
                               column < place_.filters);
    }
    if constexpr (kIsByte<T>) {
      const int byte = threadIdx.x % kThreads * 8;
      if (epilogue_.bytes.lookup != nullptr && byte < Requantization::kLookupBytes)
        copy_global_to_shared<8>(lookup() + byte, epilogue_.bytes.lookup + byte, true);
    }
    commit_copies();
  }

  // Where the sums of the finisher's `sender`th neighbour go, from the start of shared memory.
  __device__ int inbox(int sender) const {
    const int own_warp = warp_ >> (__ffs(splits()) - 1);
    return a_.layout.inbox_at + (own_warp * (splits() - 1) + sender) * kSumBytes + 16 * lane();
  }

  __device__ void send(const Sums& sums) const {
    const int sender = blockIdx.y - (blockIdx.y > finisher());
    const uint32_t target = in_block(finisher(), shared_address(memory_) + inbox(sender));
    const uint32_t barrier = in_block(finisher(), delivered_.address);
#pragma unroll
    for (int i = 0; i < G::kProducts * G::kFilters / 2; i += 4) {
      send_four(target + 128 * i, &sums[i / (G::kFilters / 2)][i % (G::kFilters / 2)], barrier);
    }
  }

  __device__ void add_received(Sums& sums) const {
#pragma unroll 1
    for (int sender = 0; sender < splits() - 1; ++sender) {
#pragma unroll
      for (int i = 0; i < G::kProducts * G::kFilters / 2; i += 4) {
        const auto theirs =
            Run<Sum, 4>::load(reinterpret_cast<const Sum*>(memory_ + inbox(sender) + 128 * i));
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[i / (G::kFilters / 2)][i % (G::kFilters / 2) + j] += theirs.element[j];
      }
    }
  }

  // Registers have no addresses, so each part has a branch of its own.
  template <int Part>
  __device__ void take(float (&values)[kValues], Sums& sums, int part) const {
    if constexpr (Part + 1 < kParts) {
      if (part != Part) return take<Part + 1>(values, sums, part);
    }
    constexpr int kFirstPair = Part % kAcross * kColumns / 2;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const Sum sum = copy_of(sums[Part / kAcross][Part % kAcross * kValues + i]);
      if constexpr (kIsByte<T> && !HasEdgeBiases) {
        const int2 bias = reinterpret_cast<const int2&>(
            table()[G::kFilters / 2 + kFirstPair + lane() % 4 + i / 4 * 4]);
        values[i] = biased(sum, i % 2 ? bias.y : bias.x);
      } else {
        values[i] = sum;
      }
    }
    with_table(values, kFirstPair,
               [](float x, float scale, float bias) { return x * scale + bias; });
  }

  template <class Step>
  __device__ void with_table(float (&values)[kValues], int first_pair, const Step& step) const {
    const float4* pairs = table() + first_pair + lane() % 4;
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float4 pair = pairs[i / 4 * 4];
      values[i] = step(values[i], pair.x, pair.z),
      values[i + 1] = step(values[i + 1], pair.y, pair.w);
    }
  }

  // Of the four fragments that hold `values[first]` and the seven after it.
  __device__ uint32_t fragments_at(int part, int first) const {
    return address(part) + swizzled(lane() % 16, 4 * first + lane() / 16 * 16);
  }

  // Of `values[i]` and the one after it. Written so, many pairs share the arithmetic.
  template <class Pair>
  __device__ Pair& pair_at(int part, int i) const {
    const int column = part % kPartsPerPatch * kColumns + lane() % 4 * 2,
              byte = i / 4 * 8 * sizeof(T);
    const uint32_t first = address(part) + swizzled(lane() / 4, column * sizeof(T));
    char* run = static_cast<char*>(__cvta_shared_to_generic(first ^ byte / 16 * 16));
    return *reinterpret_cast<Pair*>(run + byte % 16 + i % 4 * 4 * kSliceBytes);
  }

  __device__ void add_pair(float* values, float2 pair) const {
    values[0] += epilogue_.residual_factor * pair.x,
        values[1] += epilogue_.residual_factor * pair.y;
  }

  __device__ void add_residual(float (&values)[kValues], int part) const {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const float2 pair = pair_at<float2>(part, i);
        add_pair(values + i, pair);
      }
    } else {
      add_halves(values, part);
    }
  }

  __device__ void add_halves(float (&values)[kValues], int part) const {
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      uint32_t fragments[4];
      load_fragments(fragments, fragments_at(part, first));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* two = values + first + 2 * i;
        if constexpr (kIsShort<T>) {
          two[0] += epilogue_.bytes.short_addend(fragments[i] ^ kSigns, 0);
          two[1] += epilogue_.bytes.short_addend(fragments[i] ^ kSigns, 1);
        } else {
          add_pair(two, widened<T>(fragments[i]));
        }
      }
    }
  }

  __device__ void finish_part(float (&values)[kValues], int part) const {
    if constexpr (kIsByte<T>) {
      finish_bytes(values, part);
    } else if constexpr (kIsShort<T>) {
      finish_shorts(values, part);
    } else {
      finish_floats(values, part);
    }
    if ((part + 1) % kPartsPerPatch != 0 && exists(part + 1)) return;
    fence_for_engines();
    __syncwarp();
    if (lane() == 0) {
      const int first = filter(part - part % kPartsPerPatch);
      if constexpr (kHasRectangles) {
        store_box(a_.maps.y, address(part), first, pixel(part));
      } else if (a_.maps.y_is_rows) {
        store_box(a_.maps.y, address(part), first, pixel(part));
      } else {
        store_pixels(a_.maps.y, address(part), first, a_.gemm.indexer(pixel(part)));
      }
    }
    if constexpr (kIsHalf<T> && !kHasRectangles) {
      if (epilogue_.patch_moments != nullptr) emit_moments(part);
    }
  }

  // A lane takes two filters of the stored results. Distances from the first keep the squares
  // small.
  __device__ void emit_moments(int part) const {
    const char* patch = memory_ + (address(part) - shared_address(memory_));
    const auto read = [&](int row) {
      return widened<T>(*reinterpret_cast<const uint32_t*>(patch + swizzled(row, 4 * lane())));
    };
    const int rows = min(kPatchRows, place_.first_pixel + place_.pixels - pixel(part));
    if (2 * lane() < min(kColumns, place_.first_filter + place_.filters - filter(part))) {
      const float2 first = read(0);
      float2 sum{}, squares{};
#pragma unroll 5
      for (int row = 1; row < rows; ++row) {
        const float2 pair = read(row), distance{pair.x - first.x, pair.y - first.y};
        sum.x += distance.x, squares.x += distance.x * distance.x;
        sum.y += distance.y, squares.y += distance.y * distance.y;
      }
      const float2 mean{sum.x / rows, sum.y / rows};
      reinterpret_cast<float4*>(epilogue_.patch_moments + pixel(part) / kPatchRows * epilogue_.y.c +
                                filter(part))[lane()] = {
          first.x + mean.x, squares.x - mean.x * sum.x, first.y + mean.y,
          squares.y - mean.y * sum.y};
    }
    __syncwarp();  // The next residual will land here.
  }

  __device__ void finish_bytes(float (&values)[kValues], int part) const {
    const Requantization& bytes = epilogue_.bytes;
    const auto pair = [&](int i) -> uint16_t& { return pair_at<uint16_t>(part, i); };
    const auto add_bytes = [&] {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const uint32_t two = pair(i) ^ kSigns;
        values[i] += bytes.unsigned_addend(two, 0), values[i + 1] += bytes.unsigned_addend(two, 1);
      }
    };
    bytes.round_inner(values);
    if (epilogue_.residual_place == Residual::kBefore) add_bytes();
    epilogue_.activation.apply(values);
    if (epilogue_.residual_place == Residual::kAfter) add_bytes();
    bytes.to_steps(values);
    uint32_t twos[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues; i += 2)
      twos[i / 2] = Requantization::shifted_in(0, values[i], values[i + 1]);
    if (bytes.lookup != nullptr) {
#pragma unroll
      for (uint32_t& two : twos)
        two = (looked_up(lookup(), two, 0) + 256 * looked_up(lookup(), two, 1)) ^ kSigns;
    }
#pragma unroll
    for (int i = 0; i < kValues; i += 2) pair(i) = twos[i / 2] ^ kSigns;
  }

  __device__ void finish_shorts(float (&values)[kValues], int part) const {
    epilogue_.bytes.round_inner(values);
    if (epilogue_.residual_place == Residual::kBefore) add_halves(values, part);
    epilogue_.activate_with_rounded_gate(values);
    if (epilogue_.residual_place == Residual::kAfter) add_halves(values, part);
    put_halves(values, part);
  }

  __device__ void finish_floats(float (&values)[kValues], int part) const {
    if (epilogue_.residual_place == Residual::kBefore) add_residual(values, part);
    epilogue_.activation.template apply<T>(values);
    if (epilogue_.post_affine) {
      with_table(values, (G::kFilters + part % kAcross * kColumns) / 2,
                 [&](float x, float scale, float bias) { return epilogue_.post(x, scale, bias); });
    }
    if (epilogue_.residual_place == Residual::kAfter) add_residual(values, part);
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) pair_at<float2>(part, i) = {values[i], values[i + 1]};
    } else {
      put_halves(values, part);
    }
  }

  __device__ void put_halves(const float (&values)[kValues], int part) const {
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      uint32_t fragments[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = values + first + 2 * i;
        if constexpr (kIsShort<T>) {
          fragments[i] = packed_shorts<T>(epilogue_.bytes, two);
        } else {
          fragments[i] = narrowed<T>(two[0], two[1]);
        }
      }
      store_fragments(fragments_at(part, first), fragments);
    }
  }

  const typename G::Arguments& a_;
  const Epilogue& epilogue_;
  int warp_;
  char* memory_;
  Barrier delivered_;
  typename G::Place place_;
  int parity_ = 0, table_filter_ = -1;
  bool table_is_new_;
};

}  // namespace convpack::cuda
