#include "kernels/plan/packing.h"

#include <cstring>
#include <numeric>

namespace convpack::plan {
namespace {

using steps::Product;

enum Purpose {
  kWeights,
  kSplitWeights,
  kAfterNorm,
  kIntegerBias,
  kEdgeBiases,
  kTable,
  kLookup,
  kIsExact,
  kPaddedRows,
  kPlain
};

void extend(Constants::Key& key, const Filters& filters) {
  const auto append = [&](const std::vector<int>& list) {
    key.push_back(list.size());
    key.insert(key.end(), list.begin(), list.end());
  };
  append({filters.step, int(filters.type), filters.groups, filters.has_taps_inside,
          int(filters.addends.size())});
  append(filters.channels), append(filters.filters), append(filters.taps);
  for (const Addend& addend : filters.addends) {
    std::vector<int> factors(addend.factors.size() * sizeof(double) / sizeof(int));
    std::copy_n(reinterpret_cast<const char*>(addend.factors.data()), factors.size() * sizeof(int),
                reinterpret_cast<char*>(factors.data()));
    append({addend.step, addend.is_identity}), append(addend.taps), append(factors);
  }
}

// Calls `visit(row, column, index)` for each weight that is not padding. A column counts the taps,
// and within each the channels of a group. `index` is into the step's constant.
template <class Visit>
void for_each_weight(const Product& product, const Filters& part, const Visit& visit) {
  const int channels = product.channels / product.groups,
            filters = product.filters / product.groups;
  const int columns = part.channels.size() / part.groups, rows = part.filters.size() / part.groups;
  const bool filters_first =
      product.kind == Product::kConv || product.kind == Product::kMatMulTransposed;
  const int taps = part.taps.size(), own_taps = product.taps();
  const int next_filter = (filters_first ? channels : 1) * own_taps,
            next_channel = (filters_first ? 1 : filters) * own_taps;
  const int next_tap = part.has_taps_inside ? 1 : columns,
            next_column = part.has_taps_inside ? taps : 1;
  // A strip of columns at a time keeps transposed weights in the cache.
  constexpr int kStrip = 128;
  for (int first = 0; first < columns; first += kStrip) {
    for (int row = 0; row < int(part.filters.size()); ++row) {
      if (part.filters[row] == kNone) continue;
      const int group = part.filters[row] / filters, filter = part.filters[row] % filters;
      const int start = group * filters * channels * own_taps + filter * next_filter;
      const int* order = &part.channels[row / rows * columns];
      for (int tap = 0; tap < taps; ++tap) {
        const int own_tap = part.taps[tap],
                  end = own_tap == kNone ? 0 : std::min(first + kStrip, columns);
        for (int column = first; column < end; ++column) {
          const int channel = order[column] - group * channels;
          if (in_range(channel, channels))
            visit(row, tap * next_tap + column * next_column,
                  start + channel * next_channel + own_tap);
        }
      }
    }
  }
}

// Calls `visit(row, column, weight)`, with the weights' zero points taken out.
template <class Visit>
void for_each_integer(const Graph& graph, const Filters& part, const Visit& visit) {
  const Product& product = graph.product(part.step);
  const steps::Constant& weights = graph.job.region.constant(product.weights);
  const auto* zeros = product.zeros == kNone ? nullptr : &graph.job.region.constant(product.zeros);
  const int limit = size_of(part.type) == 1 ? 128 : 32768;
  for_each_weight(product, part, [&](int row, int column, int index) {
    const float zero = zeros ? (*zeros)[zeros->elements > 1 ? part.filters[row] : 0] : 0;
    const float weight = weights[index] - zero;
    require(weight >= -limit && weight < limit, "a weight of ", weight, " is too large for its x");
    visit(row, column, int(weight));
  });
}

int64_t depth_of(const Filters& part) {
  return int64_t(part.taps.size()) * (part.channels.size() / part.groups);
}

template <class Value>
void put(std::vector<char>& bytes, int64_t index, Value value) {
  std::memcpy(bytes.data() + index * sizeof value, &value, sizeof value);
}

// What takes x's zero point out of sums whose weights add up to these.
std::vector<char> shares_of(int zero_point, const std::vector<int64_t>& weights, DataType type) {
  const bool is_wide = size_of(type) == 2;
  std::vector<char> shares(weights.size() * (is_wide ? 8 : 4));
  for (size_t i = 0; i < weights.size(); ++i) {
    const int64_t share = -zero_point * weights[i];
    is_wide ? put(shares, i, share) : put(shares, i, uint32_t(share));
  }
  return shares;
}

template <class T, class Place>
void put_sums(std::vector<char>& packed, const Graph& graph, const Filters& part,
              const Place& place) {
  std::vector<float> sums(packed.size() / sizeof(T));
  for (const Addend& addend : part.addends) {
    const Product& product = graph.product(addend.step);
    const T* source = static_cast<const T*>(graph.job.region.constant(product.weights).data);
    const int channels = product.channels / product.groups;
    Filters own = part;
    for (int& tap : own.taps) tap = tap == kNone ? kNone : addend.taps[tap];
    for_each_weight(product, own, [&](int row, int column, int index) {
      const int filter = part.filters[row];
      const float weight = addend.is_identity
                               ? index / product.taps() % channels == filter % channels
                               : static_cast<float>(source[index]);
      sums[place(row, column)] += weight * (addend.factors.empty() ? 1 : addend.factors[filter]);
    });
  }
  // The rest of the rows may hold another part.
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != 0) put(packed, i, static_cast<T>(sums[i]));
  }
}

// A table is small, and so is part of its key.
void append_table(Constants::Key& key, std::initializer_list<const Affine*> rows,
                  const ChannelOrder& order, double divisor) {
  for (const Affine* affine : rows) {
    if (affine == nullptr) continue;
    for (const std::vector<double>* row : {&affine->scale, &affine->bias}) {
      int* next = &*key.insert(key.end(), order.size(), 0);
      for (int channel : order) {
        const float value = channel == kNone ? 0
                            : divisor == 1   ? (*row)[channel]
                                             : (*row)[channel] / divisor;
        std::memcpy(next++, &value, sizeof value);
      }
    }
  }
}

// Gives a filter the norm's scales, and for a layer norm takes its mean out. A power of two then
// keeps its weights far from both ends of their type.
template <class T>
void fold_norm(T* weights, const ChannelOrder& channels, const FoldedNorm& norm, float& scale,
               float& bias) {
  const size_t count = channels.size();
  Row scaled(count), shifts(count);
  for (size_t i = 0; i < count; ++i) {
    if (channels[i] == kNone) continue;
    const double weight = float(weights[i]);
    scaled[i] = weight * norm.affine.scale[channels[i]],
    shifts[i] = weight * norm.affine.bias[channels[i]];
  }
  const double mean =
      norm.standardizes ? std::accumulate(scaled.begin(), scaled.end(), 0.0) / count : 0;
  double largest = 0;
  for (double& weight : scaled) weight -= mean, largest = std::max(largest, std::abs(weight));
  const double unit = std::isnormal(largest) ? std::exp2(std::ilogb(largest)) : 1;
  for (size_t i = 0; i < count; ++i) weights[i] = float(scaled[i] / unit);
  // A bias may cancel a large mean of x, which it does only if it shares its weight's rounding.
  constexpr double kWidestRounding = 1.0 / 128;
  for (size_t i = 0; i < count && !norm.standardizes; ++i) {
    const double rounding = float(weights[i]) * unit / scaled[i];
    if (std::abs(rounding - 1) < kWidestRounding) shifts[i] *= rounding;
  }
  bias += scale * std::accumulate(shifts.begin(), shifts.end(), 0.0), scale *= unit;
}

}  // namespace

std::vector<int> all_taps(const Product& product) {
  return in_order(product.taps(), product.taps());
}

const void* Packer::weights(const Filters& first, const Filters* second) const {
  Constants::Key key{kWeights};
  extend(key, first);
  if (second != nullptr) extend(key, *second);
  return graph_.job.constants.get(key, [&] {
    const int element = size_of(first.type);
    const int64_t rows = first.filters.size(),
                  depth = depth_of(first) + (second ? depth_of(*second) : 0);
    const bool by_tap = is_depthwise(first.channels.size(), first.groups);
    const int64_t pitch =
        by_tap ? depth
               : round_up<int64_t>(depth, element == 1 ? kByteFilterAlignment : kFilterAlignment);
    require(rows * pitch <= kMaxElements, "its padded weights exceed ", kMaxElements, " elements");
    std::vector<char> packed(rows * pitch * element);
    const auto pack = [&](const Filters& part, int64_t start) {
      const auto place = [&](int row, int column) {
        return by_tap ? column * rows + row : row * pitch + start + column;
      };
      if (!part.addends.empty()) {
        return with_float_type(
            part.type, [&](auto type) { put_sums<decltype(type)>(packed, graph_, part, place); });
      }
      if (is_integer(part.type)) {
        return for_each_integer(graph_, part, [&](int row, int column, int weight) {
          element == 1 ? put(packed, place(row, column), int8_t(weight))
                       : put(packed, place(row, column), int16_t(weight));
        });
      }
      const Product& product = graph_.product(part.step);
      const void* source = graph_.job.region.constant(product.weights).data;
      for_each_weight(product, part, [&](int row, int column, int index) {
        element == 2 ? put(packed, place(row, column), static_cast<const uint16_t*>(source)[index])
                     : put(packed, place(row, column), static_cast<const float*>(source)[index]);
      });
    };
    pack(first, 0);
    if (second != nullptr) pack(*second, depth_of(first));
    return packed;
  });
}

const void* Packer::split_weights(const Filters& filters) const {
  constexpr int kRun = Requantization::kSplitChannels;
  Constants::Key key{kSplitWeights};
  extend(key, filters);
  const int channels = filters.channels.size() / filters.groups, width = round_up(channels, kRun);
  const int64_t taps = filters.taps.size(), elements = filters.filters.size() * taps * width;
  if (elements > kMaxElements) return nullptr;
  return graph_.job.constants.get(key, [&] {
    std::vector<char> packed(2 * elements);
    for_each_integer(graph_, filters, [&](int row, int column, int weight) {
      const int channel = column % channels;
      const int64_t run = (row * taps + column / channels) * width + channel / kRun * kRun;
      char* low = &packed[2 * run + Requantization::split_place(channel % kRun)];
      low[0] = weight, low[kRun] = weight >> 8;
    });
    return packed;
  });
}

std::pair<const void*, const float*> Packer::after_norm(const Filters& filters,
                                                        const FoldedNorm& norm,
                                                        const Finish& finish) const {
  Constants::Key key{kAfterNorm, norm.step};
  extend(key, filters);
  const size_t table_start = key.size();
  append_table(key, {&finish.before, finish.after ? &*finish.after : nullptr}, filters.filters, 1);
  const int64_t rows = filters.filters.size(), depth = depth_of(filters);
  require(rows * depth <= kMaxElements, "its padded weights exceed ", kMaxElements, " elements");
  const int64_t table_at = rows * depth * size_of(filters.type);
  const auto* both = static_cast<const char*>(graph_.job.constants.get(key, [&] {
    const size_t table_bytes = (key.size() - table_start) * sizeof(float);
    std::vector<char> packed(table_at + table_bytes);
    auto* table =
        static_cast<float*>(std::memcpy(&packed[table_at], &key[table_start], table_bytes));
    with_half_type(filters.type, [&](auto element) {
      using T = decltype(element);
      const Product& product = graph_.product(filters.step);
      const T* source = static_cast<const T*>(graph_.job.region.constant(product.weights).data);
      T* weights = reinterpret_cast<T*>(packed.data());
      for_each_weight(product, filters, [&](int row, int column, int index) {
        weights[row * depth + column] = source[index];
      });
      for (int64_t row = 0; row < rows; ++row)
        fold_norm(weights + row * depth, filters.channels, norm, table[row], table[rows + row]);
    });
    return packed;
  }));
  return {both, reinterpret_cast<const float*>(both + table_at)};
}

const int* Packer::integer_bias(const Filters& filters, int zero_point) const {
  Constants::Key key{kIntegerBias, zero_point};
  extend(key, filters);
  return static_cast<const int*>(graph_.job.constants.get(key, [&] {
    std::vector<int64_t> sums(filters.filters.size());
    for_each_integer(graph_, filters, [&](int row, int, int weight) { sums[row] += weight; });
    return shares_of(zero_point, sums, filters.type);
  }));
}

const int* Packer::edge_biases(const Filters& filters, const Window& window, int zero_point) const {
  constexpr int kMostOverhangs = 81;  // Those of a 5x5 window.
  const Overhangs overhangs(window);
  if (zero_point == 0 || overhangs.count() == 1 || overhangs.count() > kMostOverhangs ||
      is_depthwise(filters.channels.size(), filters.groups)) {
    return nullptr;
  }
  Constants::Key key{kEdgeBiases,        zero_point,          overhangs.h.befores,
                     overhangs.h.afters, overhangs.w.befores, overhangs.w.afters};
  extend(key, filters);
  return static_cast<const int*>(graph_.job.constants.get(key, [&] {
    const int64_t rows = filters.filters.size(), taps = filters.taps.size();
    const int channels = filters.channels.size() / filters.groups;
    std::vector<int64_t> by_tap(rows * taps), inside(overhangs.count() * rows);
    for_each_integer(graph_, filters, [&](int row, int column, int weight) {
      by_tap[row * taps + column / channels] += weight;
    });
    for (size_t at = 0; at < inside.size(); ++at) {
      for (int tap = 0; tap < taps; ++tap)
        inside[at] += overhangs.is_outside(at / rows, tap) ? 0 : by_tap[at % rows * taps + tap];
    }
    return shares_of(zero_point, inside, filters.type);
  }));
}

const float* Packer::table(std::initializer_list<const Affine*> rows, const ChannelOrder& order,
                           double divisor) const {
  Constants::Key key{kTable};
  append_table(key, rows, order, divisor);
  return static_cast<const float*>(graph_.job.constants.get(key, [&] {
    return std::vector<char>(reinterpret_cast<const char*>(key.data() + 1),
                             reinterpret_cast<const char*>(key.data() + key.size()));
  }));
}

const uint8_t* Packer::lookup(const Lookup& lookup) const {
  Constants::Key key{kLookup};
  key.insert(key.end(), lookup.bytes.begin(), lookup.bytes.end());
  return static_cast<const uint8_t*>(graph_.job.constants.get(
      key, [&] { return std::vector<char>(lookup.bytes.begin(), lookup.bytes.end()); }));
}

bool Packer::is_exact_in(DataType type, int step) const {
  return graph_.job.constants.holds({kIsExact, step, int(type)}, [&] {
    const steps::Constant& constant = graph_.job.region.constant(step);
    int index = 0;
    with_float_type(type, [&](auto element) {
      const auto is_exact = [](float value) { return float(decltype(element)(value)) == value; };
      while (index < constant.elements && is_exact(constant[index])) ++index;
    });
    return index == constant.elements;
  });
}

const void* Packer::padded_rows(int step, DataType type, int64_t length, int64_t width) const {
  return graph_.job.constants.get({kPaddedRows, step, int(type), int(width)}, [&] {
    const steps::Constant& constant = graph_.job.region.constant(step);
    const int64_t rows = constant.elements / length;
    std::vector<char> padded(rows * width * size_of(type));
    with_float_type(type, [&](auto element) {
      auto* target = reinterpret_cast<decltype(element)*>(padded.data());
      for (int64_t row = 0; row < rows; ++row, target += width) {
        for (int64_t i = 0; i < length; ++i) target[i] = constant[row * length + i];
      }
    });
    return padded;
  });
}

const void* Packer::plain(int step, const void* data, int64_t bytes) const {
  return graph_.job.constants.get({kPlain, step}, [&] {
    return std::vector<char>(static_cast<const char*>(data),
                             static_cast<const char*>(data) + bytes);
  });
}

}  // namespace convpack::plan
