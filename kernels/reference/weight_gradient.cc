#include <vector>

#include "kernels/problem/any_type.h"
#include "kernels/reference/kernels.h"

namespace convpack::reference {

template <class Sum>
void weight_gradient(const Convolution& conv, Sum* sums) {
  using Exact = std::conditional_t<std::is_integral_v<Sum>, Sum, double>;
  const Image &x = conv.x, &y = conv.epilogue.y;
  const Planes planes = conv.planes_or_one();
  const PixelIndexer indexer(y.h, y.w);
  const int channels = conv.group_channels(), depth = conv.depth(), filters = conv.group_filters();
  std::vector<Exact> totals(size_t{1} * y.c * depth), window(depth);
  for (int index = 0; index < y.pixels(); ++index) {
    for (int filter = 0; filter < y.c; ++filter) {
      if (filter % filters == 0) {
        planes.for_each_tap(x, conv.window, indexer(index), [&](int tap, Planes::Source source) {
          for (int c = 0; c < channels; ++c)
            window[tap * channels + c] =
                source.exists ? load_any<Exact>(conv.type, x.data,
                                                source.offset + filter / filters * channels + c)
                              : 0;
        });
      }
      const auto gradient = load_any<Exact>(conv.type, y.data, index * y.c + filter);
      for (int column = 0; column < depth; ++column)
        totals[filter * depth + column] += gradient * window[column];
    }
  }
  std::copy(totals.begin(), totals.end(), sums);
}

template void weight_gradient(const Convolution&, float*);
template void weight_gradient(const Convolution&, double*);
template void weight_gradient(const Convolution&, int64_t*);

}  // namespace convpack::reference
