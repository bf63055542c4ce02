#include "kernels/direct/arrange.h"

#include <algorithm>
#include <array>

#include "kernels/problem/require.h"

namespace convpack::direct {
namespace {

// The stride and the size of each.
std::array<std::pair<int, int>, 5> axes_of(const Array& a) {
  return {{{a.stride_n, a.n},
           {a.stride_c, a.c},
           {a.stride_d, a.d},
           {a.stride_h, a.h},
           {a.stride_w, a.w}}};
}

}  // namespace

int indexable(int64_t elements) {
  require(elements <= kMaxElements,
          "with its channels padded, an operand has more than the limit of ", kMaxElements,
          " elements");
  return static_cast<int>(elements);
}

bool has_same_layout(const Array& first, const Array& second) {
  return axes_of(first) == axes_of(second);
}

bool is_dense(const Array& array) {
  auto axes = axes_of(array);
  std::sort(axes.begin(), axes.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride != expected) return false;
    expected *= size;
  }
  return true;
}

Array scratch_like(Context& context, const Array& like) {
  Array scratch = like;
  scratch.data = context.take(like.elements() * size_of(like.type));
  return scratch;
}

Array ChannelsLast::room_for(Context& context, const Array& array) const {
  Array dense = array;
  dense.c = indexable(int64_t{groups} * padded);
  int64_t stride = 1;
  const auto next = [&](int size) {
    return (size > 1) * indexable(std::exchange(stride, stride * size));
  };
  dense.stride_c = next(dense.c), dense.stride_w = next(dense.w), dense.stride_h = next(dense.h);
  dense.stride_d = next(dense.d), dense.stride_n = next(dense.n);
  indexable(stride);
  return has_same_layout(dense, array) && is_aligned(array.data, kVectorBytes)
             ? array
             : scratch_like(context, dense);
}

Array ChannelsLast::filled(Context& context, const Array& array) const {
  const Array room = room_for(context, array);
  copy(context, array, room, groups);
  return room;
}

void copy(const Context& context, const Array& source, const Array& target, int groups) {
  if (source.data == target.data) return;
  const int from = source.c / groups, to = target.c / groups;
  copy(
      context, source.type, source.data, target.data,
      {{target.n, target.n, source.stride_n, target.stride_n},
       {groups, groups, (groups > 1) * from * source.stride_c, (groups > 1) * to * target.stride_c},
       {to, std::min(from, to), source.stride_c, target.stride_c},
       {target.d, target.d, source.stride_d, target.stride_d},
       {target.h, target.h, source.stride_h, target.stride_h},
       {target.w, target.w, source.stride_w, target.stride_w}});
}

}  // namespace convpack::direct
