// How the blocks of a norm divide its images. Each has a strip of the channels, and a part of the
// pixels.
#pragma once

#include <numeric>

#include "kernels/device/queue.h"
#include "kernels/families/support/sizes.h"
#include "kernels/problem/standardization.h"

namespace convpack::cuda {

struct NormLayout {
  static constexpr int kThreads = 256, kMostChannels = 128;
  static constexpr int kWidth = Standardization::kWidth;
  static constexpr int kPixels =
      Standardization::kStrip;                    // Adjacent ones, that a thread takes at once.
  static constexpr int kClusterBytes = 30 << 10;  // At most, besides the staged part.

  NormLayout(const Standardization& s, const Device& device) {
    constexpr int kMostPartBytes = 32 << 10;  // So that three blocks share a multiprocessor.
    const int width = s.channels / s.groups, enough_blocks = 4 * device.multiprocessors;
    const int cluster = device.largest_cluster;
    const auto bytes_of = [&](int strip) {
      return int64_t{ceil_div(s.x.w, cluster)} * strip * size_of(s.x_type);
    };
    constexpr int kMostWholeBytes = 64 << 10;
    if (s.groups == 1 && s.x.c <= kThreads * kWidth && bytes_of(s.x.c) <= kMostWholeBytes) {
      channels = s.x.c;
      is_one_launch = is_whole = stage(s, device);
      if (is_whole) return;
    }
    channels = std::min(std::lcm(width, 2 * kWidth), s.x.c);
    is_one_launch = channels <= kMostChannels && bytes_of(channels) <= kMostPartBytes;
    if (is_one_launch) {
      while (2 * channels <= std::min(kMostChannels, s.x.c) &&
             bytes_of(2 * channels) <= kMostPartBytes &&
             int64_t{s.x.n} * cluster * (s.x.c / channels) >= 2 * enough_blocks) {
        channels *= 2;
      }
      is_one_launch = stage(s, device);
      if (is_one_launch) return;
    }
    channels = kWidth * ceil_div(s.x.c / kWidth, ceil_div(s.x.c, kMostChannels));
    pooled = std::gcd(std::gcd(width, channels), 32);
    const int64_t passes = int64_t{s.x.n} * ceil_div(s.x.c, channels) * ceil_div(s.x.w, pass());
    divide(s.x, pass() * std::clamp<int64_t>(passes / (2 * enough_blocks), 1, 8));
  }

  // Gives each block of a cluster one part, and tells whether that fits.
  bool stage(const Standardization& s, const Device& device) {
    divide(s.x, round_up(ceil_div(s.x.w, device.largest_cluster), pass()));
    staged_bytes = part_pixels * channels * size_of(s.x_type);
    return kClusterBytes + staged_bytes <= device.shared_bytes_per_block;
  }

  int rows() const { return kThreads / (channels / kWidth); }
  int pass() const { return rows() * kPixels; }

  void divide(const Image& x, int pixels) {
    part_pixels = pixels;
    strips = Divisor(ceil_div(x.c, channels)), parts = Divisor(ceil_div(x.w, pixels));
  }

  // It holds four floats for each image and channel, and then the moments of each part.
  int64_t scratch_bytes(const Image& x) const {
    return is_one_launch
               ? 0
               : int64_t{x.n} * (2 * x.c + int64_t{parts.value()} * x.c / pooled) * sizeof(Moments);
  }

  bool is_one_launch;     // Then a strip has whole groups, and its parts are one cluster.
  bool is_whole = false;  // Then it is the one group, however wide.
  int channels, part_pixels;
  int staged_bytes = 0;  // One launch keeps its part in shared memory.
  int pooled = 1;        // Adjacent channels that share their moments in the scratch memory.
  Divisor strips, parts;
};

}  // namespace convpack::cuda
