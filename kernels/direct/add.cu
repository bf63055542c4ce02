#include "kernels/direct/calls.h"
#include "kernels/direct/each_element.cuh"

namespace convpack::direct {
namespace {

struct Scaled {
  CONVPACK_PORTABLE void operator()(Voxel voxel, int channel) const {
    const double value = x.read<double>(voxel, channel);
    y.store_one(voxel, channel, value);
  }

  Array x;
  Result y;
};

}  // namespace

void scale_and_add(Context& context, const Array& x, const Result& y) {
  for_each_element(context, y.y, Scaled{x, y});
}

}  // namespace convpack::direct
