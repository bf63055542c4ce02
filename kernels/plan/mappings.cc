#include "kernels/plan/mappings.h"

#include <algorithm>

namespace convpack::plan {
namespace {

// One loop over several tensors at once. The first is the result.
struct Loop {
  // Its reach in whichever tensor that is largest.
  int64_t reach() const {
    int64_t widest = 1;
    for (int64_t stride : strides) widest = std::max(widest, std::abs(stride));
    return (size - 1) * widest;
  }

  int64_t size;
  std::vector<int64_t> strides;
  int64_t spare = 0;  // Of the result.
};

using Loops = std::vector<Loop>;

// In the order of `strides[by]`, and as few as possible.
Loops merged(Loops loops, int by) {
  std::stable_sort(loops.begin(), loops.end(), [by](const Loop& a, const Loop& b) {
    return std::abs(a.strides[by]) < std::abs(b.strides[by]);
  });
  Loops result;
  for (const Loop& loop : loops) {
    const auto continues = [&](int64_t outer, int64_t inner) {
      return outer == inner * result.back().size;
    };
    if (!result.empty() && result.back().spare == 0 &&
        std::equal(loop.strides.begin(), loop.strides.end(), result.back().strides.begin(),
                   continues)) {
      result.back().size *= loop.size;
    } else {
      result.push_back(loop);
    }
  }
  return result;
}

std::optional<Loops> common_loops(std::vector<Spans> all) {
  Loops loops;
  while (!all[0].empty()) {
    Loop loop{INT64_MAX};
    for (const Spans& spans : all) loop.size = std::min(loop.size, spans.back().size);
    for (Spans& spans : all) {
      Span& span = spans.back();
      if (span.size % loop.size != 0) return std::nullopt;
      loop.strides.push_back(span.stride);
      span = {span.size / loop.size, span.stride * loop.size};
      if (span.size == 1) spans.pop_back();
    }
    loops.push_back(loop);
  }
  return loops;
}

// Calls `use(loops, tensors)` for parts whose offsets fit an int, with `reach` to spare.
template <class Use>
void for_each_piece(Loops loops, std::vector<Strided> tensors, int64_t reach, const Use& use) {
  double items = 1, total = reach;
  for (const Loop& loop : loops) items *= loop.size + loop.spare, total += loop.reach();
  const auto widest = std::max_element(loops.begin(), loops.end(),
                                       [](auto& a, auto& b) { return a.reach() < b.reach(); });
  // Rounding the items up to whole runs may quadruple them.
  if ((total <= kMaxElements && items <= kMaxElements / 2) || widest == loops.end() ||
      widest->size == 1)
    return use(loops, tensors);
  const Loop whole = *widest;
  const int64_t half = whole.size > 64 ? whole.size / 64 * 32 : whole.size / 2;
  widest->size = half, widest->spare = 0;
  for_each_piece(loops, tensors, reach, use);
  widest->size = whole.size - half, widest->spare = whole.spare;
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].data = static_cast<char*>(tensors[i].data) +
                      half * whole.strides[i] * size_of(tensors[i].format.type);
  }
  for_each_piece(loops, tensors, reach, use);
}

// The loop along which a tensor that is read across the result's runs has its elements adjacent.
int transposed_loop(const Loops& loops, int along) {
  for (size_t tensor = 1; tensor < loops[0].strides.size(); ++tensor) {
    for (size_t i = 0; i < loops.size() && std::abs(loops[along].strides[tensor]) > 1; ++i) {
      if (loops[i].strides[tensor] == 1) return i;
    }
  }
  return -1;
}

Mapping mapping_of(const Program& program, const Loops& loops, std::vector<Strided> tensors,
                   const std::vector<View>& views) {
  int along = std::find_if(loops.begin(), loops.end(),
                           [](const Loop& loop) { return loop.spare > 0 || loop.size >= 4; }) -
              loops.begin();
  if (along == int(loops.size())) along = 0;
  Mapping mapping;
  mapping.program = program;
  mapping.columns = loops[along].size,
  mapping.padded_columns = mapping.columns + loops[along].spare;
  const int padded = mapping.padded_columns;
  const int width = mapping.width = padded <= 4 || padded % 8 == 4 ? 4 : 8;

  const auto walk_along = [&](int index, int size, int64_t unit) {
    if (size == 1) return;
    for (size_t i = 0; i < tensors.size(); ++i)
      tensors[i].strides[mapping.walk.rank] = loops[index].strides[i] * unit;
    if (index == along) mapping.column_strides[mapping.walk.rank] = unit;
    mapping.walk.append(size);
  };
  // In a transposition, a warp takes a patch, so that it uses whole sectors on both sides.
  const int runs = ceil_div(padded, width), across = transposed_loop(loops, along);
  const int together = across < 0 ? runs : std::min(runs, 4);
  for (int index = 0; index < int(loops.size()); ++index) {
    if (index == along) {
      walk_along(along, together, width);
      if (across > along) walk_along(across, loops[across].size, 1);
      walk_along(along, ceil_div(runs, together), together * width);
    } else if (index != across || across < along) {
      walk_along(index, loops[index].size, 1);
    }
  }

  for (size_t i = 0; i < tensors.size(); ++i) {
    const View& view = views[i];
    const bool is_padded = view.channels == mapping.columns && view.spare > 0 &&
                           view.channels + view.spare >= round_up(mapping.columns, width);
    tensors[i].step = loops[along].strides[i];
    if (i > 0 && is_padded && mapping.columns == 1) tensors[i].step = 1;
    tensors[i].find_runs(width,
                         i == 0      ? padded
                         : is_padded ? width
                                     : mapping.columns,
                         mapping.walk.rank);
    (i == 0 ? mapping.y : mapping.tensors[i - 1]) = tensors[i];
  }
  return mapping;
}

}  // namespace

Program copying(Program::Operand operand) { return {1, {{Op::kCopy, false, {operand}}}}; }

std::vector<Mapping> mappings(const Program& program, const View& y,
                              const std::vector<View>& tensors) {
  std::vector<View> views{y};
  views.insert(views.end(), tensors.begin(), tensors.end());
  std::vector<Spans> spans;
  std::vector<Strided> strided;
  for (const View& view : views)
    spans.push_back(view.spans), strided.push_back({view.data, view.format});
  std::optional<Loops> common = common_loops(spans);
  if (!common) return {};

  std::vector<Mapping> result;
  if (y.spare > 0 ? y.channels == 1 : common->empty()) {
    common->push_back({1, std::vector<int64_t>(views.size())});
    common->back().strides[0] = 1;
  }
  if (y.spare > 0) {
    const auto padded = std::find_if(common->begin(), common->end(), [&](const Loop& loop) {
      return loop.size == y.channels && loop.strides[0] == 1;
    });
    if (padded != common->end()) {
      padded->spare = y.spare;
    } else {
      // A shuffle has split the channels, so the zeros after them take a launch of their own.
      result = mappings(copying({Program::Operand::kNumber}), y.padding(), {});
    }
  }
  const Loops loops = merged(*common, 0);
  if (loops.size() > kMaxRank) return {};
  for_each_piece(loops, strided, 64, [&](const Loops& own, const std::vector<Strided>& starts) {
    result.push_back(mapping_of(program, own, starts, views));
  });
  return result;
}

std::vector<Reducing> reducings(Reducer reducer, const std::vector<int>& axes, const View& x,
                                const View& y) {
  constexpr int kWidth = Reducing::kWidth;
  const Tensor from = *x.plain(), to = *y.plain();
  Loops inner, outer;
  for (int axis = 0; axis < x.shape.rank; ++axis) {
    if (x.shape[axis] == 1) continue;
    (has(axes, axis) ? inner : outer)
        .push_back({x.shape[axis], {to.strides[axis], from.strides[axis]}});
  }
  inner = inner.empty() ? Loops{{1, {0, 0}}} : merged(inner, 1);
  double reach = 0, elements = 1;
  for (const Loop& loop : inner) reach += loop.reach(), elements *= loop.size;
  if (inner.size() > Reducing::kInnerRank || reach > kMaxElements) return {};

  const bool is_padded = x.spare > 0 && inner[0].size == x.channels &&
                         x.channels + x.spare >= round_up<int64_t>(x.channels, kWidth);
  std::vector<Reducing> result;
  const auto add = [&](const Loops& loops, std::vector<Strided> tensors) {
    Reducing r{reducer};
    r.columns = inner[0].size, r.padded_columns = r.columns + y.spare, r.elements = elements;
    for (const Loop& loop : inner) {
      const int unit = r.inner.rank == 0 ? kWidth : 1;
      const int size = r.inner.rank == 0 ? ceil_div(r.padded_columns, kWidth) : loop.size;
      for (int i : {0, 1}) tensors[i].strides[r.inner.rank] = size > 1 ? loop.strides[i] * unit : 0;
      r.inner.append(size);
    }
    for (const Loop& loop : loops) {
      r.y_strides[r.outer.rank] = loop.strides[0], r.x_strides[r.outer.rank] = loop.strides[1];
      r.outer.append(loop.size);
    }
    for (int i : {0, 1}) {
      tensors[i].step = inner[0].strides[i];
      tensors[i].find_runs(kWidth,
                           i == 0      ? r.padded_columns
                           : is_padded ? kWidth
                                       : r.columns,
                           r.inner.rank);
      for (const Loop& loop : loops) tensors[i].has_runs &= loop.strides[i] % kWidth == 0;
    }
    r.y = tensors[0], r.x = tensors[1];
    result.push_back(r);
  };
  for_each_piece(merged(outer, 1), {{y.data, y.format}, {x.data, x.format}}, reach, add);
  return result;
}

}  // namespace convpack::plan
