#include "kernels/plan/choice/candidates.h"

#include <map>
#include <unordered_map>

#include "generated/registry.h"
#include "kernels/families/depthwise/banded.h"
#include "kernels/families/depthwise/rolling.h"
#include "kernels/families/depthwise/tiled.h"
#include "kernels/families/gemm_sm80/shift_runs.h"
#include "kernels/families/gemm_sm90/halo_layout.h"
#include "kernels/families/grouped/grouped.h"
#include "kernels/families/int8/depthwise.h"
#include "kernels/families/int8/streamed.h"
#include "kernels/families/kernels.h"
#include "kernels/families/narrow/narrow.h"
#include "kernels/families/resident/layout.h"
#include "kernels/families/stem/pooled.h"
#include "kernels/families/stem/rolling.h"
#include "kernels/families/stem/stem.h"
#include "kernels/plan/choice/tuning.h"
#include "kernels/problem/require.h"

namespace convpack::cuda {
namespace {

void add_gemms(const Convolution& conv, const Queue& queue, std::vector<ConvPlan>& plans) {
  const Arithmetic arithmetic = arithmetic_of(conv, queue);
  const ConvPath on_warps = warp_path(conv, queue);
  const ConvPath on_warpgroups = conv.has<ShiftMap>()    ? ConvPath::kTmaShift
                                 : conv.adjusts_pixels() ? ConvPath::kTmaAdjusted
                                                         : ConvPath::kTma;
  const bool allows_warpgroups =
      queue.device.has_wgmma && on_warps != ConvPath::kAnyShift && suits_tensor_maps(conv);
  const bool allows_halo = queue.device.has_wgmma && suits_halo(conv);
  const bool can_split = !conv.is_wide() && !conv.is_mixed();
  const int most_splits =
      can_split ? std::clamp(depth_slices(conv), 1, queue.device.largest_cluster) : 1;
  for (int index = 0; index < int(std::size(kGemmInstances)); ++index) {
    const auto [kind, path, tile] = kGemmInstances[index];
    if (kind != arithmetic) continue;
    if (path == on_warps && !conv.has<PixelNorm>()) {
      if (kWarpTiles[tile].shared_bytes(depth_slices(conv), queue.device) >
          queue.device.shared_bytes_per_block) {
        continue;
      }
      for (int splits = 1; splits <= most_splits; splits *= 2)
        plans.push_back({path, tile, splits, index});
    } else if (path == ConvPath::kHalo && allows_halo) {
      if (HaloLayout(kWarpgroupHaloTiles[tile], conv, queue.device).fits)
        plans.push_back({path, tile, 1, index});
    } else if (path == on_warpgroups && allows_warpgroups) {
      for (int splits = 1;
           splits <= std::min(WarpgroupLayout::kMaxSplits, queue.device.largest_cluster);
           splits *= 2) {
        if (!WarpgroupLayout(kWarpgroupTiles[tile], splits, conv, queue.device).fits) break;
        plans.push_back({path, tile, splits, index});
      }
    }
  }
}

void add_stems(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  if (suits_pooled_stem(conv, device)) plans.push_back({ConvPath::kPooledStem});
  if (suits_rolling_stem(conv)) plans.push_back({ConvPath::kRollingStem});
  if (conv.pool_after() != nullptr && !is_half(conv.type)) return;
  for (int tile = 0; tile < int(std::size(kStemThreads)); ++tile) {
    const ConvPlan plan{ConvPath::kStem, tile};
    if (StemLayout(plan, conv, device).fits) plans.push_back(plan);
  }
}

void add_depthwise_tiles(const Convolution& conv, const Device& device,
                         std::vector<ConvPlan>& plans) {
  for (int tile = 0; tile < int(std::size(kDepthwiseTiles)); ++tile) {
    for (int chunks = 1; chunks <= 8; chunks *= 2) {
      const ConvPlan plan{ConvPath::kDepthwiseTiled, tile, chunks};
      if (!TiledLayout(plan, conv, device).fits) break;
      plans.push_back(plan);
    }
  }
}

void add_rolling(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  constexpr int kLeastWarps = 3;
  if (!suits_rolling(conv)) return;
  const int chunks = ceil_div(conv.groups, RollingLayout::kChunkChannels);
  for (int tile = 0; tile < int(std::size(kRollingRows)); ++tile) {
    for (int warps = std::min(chunks, kLeastWarps); warps <= RollingLayout::kMaxWarps; ++warps) {
      const ConvPlan plan{ConvPath::kDepthwiseRolling, tile, warps};
      // Fewer warps are better, if they need no more rounds.
      if (warps == ceil_div(chunks, ceil_div(chunks, warps)) &&
          RollingLayout(plan, conv, device).fits) {
        plans.push_back(plan);
      }
    }
    if (kRollingRows[tile] >= conv.epilogue.y.h) break;
  }
}

void add_narrow(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  for (int tile = 0; tile < int(std::size(kNarrowTiles)); ++tile) {
    const ConvPlan plan{ConvPath::kNarrow, tile};
    if (NarrowLayout(plan, conv, device).fits) plans.push_back(plan);
  }
}

void add_byte_strips(std::vector<ConvPlan>& plans) {
  for (int tile = 0; tile < int(std::size(kByteStripRows)); ++tile)
    plans.push_back({ConvPath::kDepthwiseBytes, tile});
}

void add_depthwise(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  plans.push_back({ConvPath::kDepthwiseAny});
  if (size_of(conv.type) > 1 && has_depthwise_vectors(conv) && has_unrolled_window(conv.window)) {
    plans.push_back({ConvPath::kDepthwisePixel});
    if (allows_strips(conv.window)) plans.push_back({ConvPath::kDepthwiseStrip});
  }
  if (suits_depthwise_tiles(conv)) add_depthwise_tiles(conv, device, plans);
  add_rolling(conv, device, plans);
  if (suits_bands(conv, device)) plans.push_back({ConvPath::kDepthwiseBanded});
  if (suits_depthwise_bytes(conv)) add_byte_strips(plans);
}

void add_streams(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  const int all = ceil_div(conv.epilogue.y.c, StreamLayout::kFilters);
  for (int groups = 1; groups <= StreamLayout::kMaxGroups; ++groups) {
    const ConvPlan plan{ConvPath::kStreamed, 0, groups};
    // Fewer groups are better, if they need no more blocks.
    const bool is_useful =
        streams_windows(conv) ? groups == 2 : groups == ceil_div(all, ceil_div(all, groups));
    if (is_useful && StreamLayout(plan, conv, device).bytes <= device.shared_bytes_per_block)
      plans.push_back(plan);
  }
}

void add_residents(const Convolution& conv, const Device& device, std::vector<ConvPlan>& plans) {
  const int all = ceil_div(conv.group_filters(), ResidentTile::kFilters);
  for (int tile = 0; tile < int(std::size(kResidentTiles)); ++tile) {
    for (int passes = 1; passes <= std::min(all, ResidentLayout::kMaxPasses); ++passes) {
      const ConvPlan plan{ConvPath::kResident, tile, passes};
      // Fewer passes are better, if they need no more blocks.
      if (passes == ceil_div(all, ceil_div(all, passes)) && ResidentLayout(plan, conv, device).fits)
        plans.push_back(plan);
    }
  }
}

// Few of the kernels that are not generated serve these types, or three dimensions.
void add_unusual(const Convolution& conv, const Queue& queue, std::vector<ConvPlan>& plans) {
  if (conv.depthwise() && suits_depthwise_bytes(conv)) return add_byte_strips(plans);
  // Two filters share a byte, and so must share a thread.
  const bool splits_bytes = bits_of(conv.type) == 4 && conv.group_filters() % 2 == 1 &&
                            !conv.epilogue.bytes.writes_floats;
  conv.depthwise() || splits_bytes ? plans.push_back({ConvPath::kPlain})
                                   : add_gemms(conv, queue, plans);
}

// Of the candidates, and of all that their estimates read.
uint64_t fingerprint(const std::vector<ConvPlan>& plans, const Convolution& conv,
                     const Device& device) {
  uint64_t hash = 0;
  const auto mix = [&](auto... numbers) {
    ((hash = (hash ^ hash >> 29 ^ static_cast<uint32_t>(numbers)) * 0x9e3779b97f4a7c15), ...);
  };
  for (const ConvPlan& plan : plans) mix(plan.tactic());
  for (const Image& image : {conv.x, conv.epilogue.y}) mix(image.n, image.c, image.h, image.w);
  const Planes planes = conv.planes_or_one();
  for (const WindowAxis& axis : {planes.window, conv.window.h, conv.window.w})
    mix(axis.size, axis.stride, axis.dilation, axis.pad_before, axis.pad_after);
  mix(device.id, conv.type, conv.groups, planes.count, conv.epilogue.is_lean(),
      conv.epilogue.activation.weight(), conv.epilogue.residual_place, conv.epilogue.post_affine);
  mix(conv.has<Join>(), conv.norm_before() != nullptr, conv.has<PixelNorm>());
  mix(conv.epilogue.bytes.lookup != nullptr, conv.epilogue.bytes.edge_biases != nullptr,
      conv.epilogue.bytes.x_zero_point != 0);
  mix(conv.expands(), conv.projects(), conv.wants_partial_means);
  if (const auto* block = conv.part<DepthwiseBlock>())
    mix(2, block->expansion.activation.weight(), block->depthwise.activation.weight());
  if (conv.shortcut()) mix(5, conv.shortcut()->x.c);
  if (const auto* next = conv.next()) {
    mix(4, next->epilogue.y.c, next->epilogue.activation.weight(),
        next->epilogue.bytes.lookup != nullptr, next->reads_alone);
  }
  if (conv.pool_after() != nullptr) mix(3, conv.pool_after()->height, conv.pool_after()->width);
  return hash;
}

// Remembered, since estimating them all takes the host longer than a launch does.
size_t cheapest(const std::vector<ConvPlan>& plans, const Convolution& conv, const Device& device) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::unordered_map<uint64_t, size_t> remembered;
  if (remembered.size() == kMostRemembered) remembered.clear();
  const auto [entry, is_new] = remembered.try_emplace(fingerprint(plans, conv, device), 0);
  double least = INFINITY;
  for (size_t i = 0; is_new && i < plans.size(); ++i) {
    const double cost = estimated_cost(plans[i], conv, device);
    if (cost < least) least = cost, entry->second = i;
  }
  return entry->second;
}

}  // namespace

const char* name_of(ConvPath path) {
  constexpr const char* kPaths[] = {"pointwise",
                                    "window",
                                    "words",
                                    "gather",
                                    "shift",
                                    "anyshift",
                                    "stem",
                                    "depthwise_strip",
                                    "depthwise_pixel",
                                    "depthwise_any",
                                    "depthwise",
                                    "depthwise_banded",
                                    "grouped",
                                    "join",
                                    "gated",
                                    "tma",
                                    "tmashift",
                                    "volume",
                                    "anyvolume",
                                    "unpack",
                                    "pairs",
                                    "plain",
                                    "streamed",
                                    "depthwise_bytes",
                                    "halo",
                                    "shorts",
                                    "depthwise_rolling",
                                    "narrow",
                                    "hidden",
                                    "pooled_stem",
                                    "tmaadjusted",
                                    "resident",
                                    "rolling_stem"};
  return kPaths[static_cast<int>(path)];
}

ConvPath warp_path(const Convolution& conv, const Queue& queue) {
  // The rarer kinds of arithmetic have only some of the loaders.
  const bool is_common = arithmetic_of(conv, queue) != Arithmetic::kFp32 && !conv.is_wide();
  if (conv.has<Join>()) return ConvPath::kJoin;
  if (conv.has<Gate>()) return ConvPath::kGated;
  if (conv.is_mixed() && !conv.is_wide()) return ConvPath::kUnpack;
  if (conv.has<ShiftMap>()) {
    return is_common && ShiftRuns::of(conv) ? ConvPath::kShift : ConvPath::kAnyShift;
  }
  const auto allows = [&](int bytes) {
    return conv.x.has_runs_of(bytes, conv.type) &&
           (conv.group_channels() | conv.planes_or_one().stride) * size_of(conv.type) % bytes == 0;
  };
  if (conv.has<Planes>()) return allows(kVectorBytes) ? ConvPath::kVolume : ConvPath::kAnyVolume;
  if (allows(kVectorBytes)) {
    if (conv.is_wide() && conv.has_usual_epilogue() && conv.depth() <= kMostShortDepth)
      return ConvPath::kShorts;
    return conv.window.is_pointwise() && is_common ? ConvPath::kPointwise : ConvPath::kWindow;
  }
  return is_common && allows(4) ? ConvPath::kWindowWords : ConvPath::kGather;
}

std::string ConvPlan::name() const {
  using std::to_string;
  const std::string base = name_of(path);
  if (path == ConvPath::kStreamed) return base + "_by" + to_string(splits);
  if (path == ConvPath::kResident) {
    return base + (kResidentTiles[tile].has_halo ? "_halo_" : "_") +
           to_string(kResidentTiles[tile].pixels) + "_by" + to_string(splits);
  }
  if (path == ConvPath::kDepthwiseBytes) return base + "_" + to_string(kByteStripRows[tile]);
  if (path == ConvPath::kHalo) return base + "_" + kWarpgroupHaloTiles[tile].name;
  if (path == ConvPath::kDepthwiseRolling)
    return base + "_" + to_string(kRollingRows[tile]) + "_by" + to_string(splits);
  if (path == ConvPath::kNarrow) {
    const auto [rows, columns] = kNarrowTiles[tile];
    return base + "_" + to_string(rows) + "x" + to_string(columns);
  }
  if (instance >= 0) {
    return base + "_" + (uses_warpgroups() ? kWarpgroupTiles[tile].name : kWarpTiles[tile].name) +
           (splits > 1 ? "_split" + to_string(splits) : "");
  }
  if (path == ConvPath::kDepthwiseTiled) {
    const DepthwiseTile& shape = kDepthwiseTiles[tile];
    return base + "_" + to_string(shape.rows) + "x" + to_string(shape.width()) + "_warps" +
           to_string(shape.threads / 32) + (splits > 1 ? "_by" + to_string(splits) : "");
  }
  return path == ConvPath::kStem && tile > 0 ? base + "_small" : base;
}

std::vector<ConvPlan> conv_candidates(const Convolution& conv, const Queue& queue) {
  std::vector<ConvPlan> plans;
  plans.reserve(64);
  if (conv.has<DepthwiseBlock>()) {
    add_depthwise_tiles(conv, queue.device, plans);
    add_rolling(conv, queue.device, plans);
  } else if (conv.has<HiddenLayer>()) {
    plans.push_back({ConvPath::kHidden});
  } else if (conv.has<Chained>()) {
    if (suits_resident(conv, queue.device)) add_residents(conv, queue.device, plans);
  } else if (conv.has<StemEnds>()) {
    add_stems(conv, queue.device, plans);
  } else if (conv.has<Planes>() || conv.is_wide() || conv.is_mixed()) {
    add_unusual(conv, queue, plans);
  } else if (conv.depthwise()) {
    add_depthwise(conv, queue.device, plans);
  } else {
    if (suits_stem(conv) && arithmetic_of(conv, queue) != Arithmetic::kFp32)
      add_stems(conv, queue.device, plans);
    if (suits_grouped(conv, queue.device)) plans.push_back({ConvPath::kGrouped});
    if (suits_streams(conv)) add_streams(conv, queue.device, plans);
    if (suits_resident(conv, queue.device)) add_residents(conv, queue.device, plans);
    if (suits_narrow(conv, queue)) add_narrow(conv, queue.device, plans);
    add_gemms(conv, queue, plans);
  }
  return plans;
}

std::vector<ConvPlan> ranked_candidates(const Convolution& conv, const Queue& queue) {
  std::multimap<double, ConvPlan> by_cost;
  for (const ConvPlan& plan : conv_candidates(conv, queue))
    by_cost.emplace(estimated_cost(plan, conv, queue.device), plan);
  std::vector<ConvPlan> plans;
  for (const auto& [cost, plan] : by_cost) plans.push_back(plan);
  return plans;
}

ConvPlan choose_conv_plan(const Convolution& conv, const Queue& queue,
                          const std::vector<std::string>& aliases) {
  const std::vector<ConvPlan> plans = conv_candidates(conv, queue);
  // Only a merged operator of the first release can meet this. A region would not merge the layers.
  require(!plans.empty(), "this GPU has too little shared memory for it: rewrite the model again");
  const KernelChoice& choice = queue.choice;
  for (const ConvPlan& plan : plans) {
    if (plan.tactic() == choice.tactic) return plan;
    if (!choice.preferred_kernel.empty() && plan.name() == choice.preferred_kernel) return plan;
  }
  if (choice.tuning != nullptr) {
    if (const ConvPlan* tuned = choice.tuning->pick(plans, conv, queue, aliases)) return *tuned;
  }
  return plans.at(cheapest(plans, conv, queue.device));
}

std::vector<int> conv_tactics(const Convolution& conv) {
  // An engine may be built for a GPU that is not there, so this ranks them for a large one of each
  // kind. Timing more than the first few would slow a build down and gain nothing.
  constexpr size_t kTacticsOfEach = 4;
  const KernelChoice none;
  std::vector<int> tactics;
  for (const Device& device : nominal_devices()) {
    std::vector<ConvPlan> plans =
        ranked_candidates(conv, {device, nullptr, /*allow_tf32=*/true, none});
    plans.resize(std::min(plans.size(), kTacticsOfEach));
    for (const ConvPlan& plan : plans) {
      if (std::count(tactics.begin(), tactics.end(), plan.tactic()) == 0)
        tactics.push_back(plan.tactic());
    }
  }
  return tactics;
}

}  // namespace convpack::cuda
