// A tuning file may know a layer from before it was padded, arranged or flattened.
#pragma once

#include "kernels/plan/layers.h"
#include "kernels/problem/image_batch.h"

namespace convpack::plan {

// A 3-D layer that runs as a 2-D one.
struct FlattenedVolume {
  ImageBatch x, y;
  Window window;
  Planes planes;
};

std::vector<std::string> earlier_texts(const Graph& graph, const Layer& layer, Convolution conv,
                                       const std::optional<FlattenedVolume>& volume);

}  // namespace convpack::plan
