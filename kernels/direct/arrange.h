// Brings a caller's arrays to the layouts that the kernels need. Those that have them are not
// copied.
#pragma once

#include "kernels/direct/array.h"
#include "kernels/direct/copy.h"

namespace convpack::direct {

constexpr int kRunChannels = 8;

// Dense and channels-last, with each group's channels padded to `padded`.
struct ChannelsLast {
  // `array` itself, or else scratch memory.
  Array room_for(Context& context, const Array& array) const;

  // The same, holding the values of `array`, and zeros in the padding.
  Array filled(Context& context, const Array& array) const;

  int groups, padded;
};

// A dense array of that size, in the layout of `like`, which is dense too.
Array scratch_like(Context& context, const Array& like);

// Between arrays whose `groups` may be padded differently. Nothing happens if they are the same.
void copy(const Context& context, const Array& source, const Array& target, int groups = 1);

bool has_same_layout(const Array& first, const Array& second);

// Whether its elements leave no gaps, in whichever order.
bool is_dense(const Array& array);

// Refuses scratch memory that an int cannot index.
int indexable(int64_t elements);

}  // namespace convpack::direct
