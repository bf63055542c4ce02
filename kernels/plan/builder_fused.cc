// The launches that stand for several layers, or for a layer and the steps around it.
#include "kernels/plan/product_builder.h"

namespace convpack::plan {

void Builder::ProductBuilder::add_excitation() {
  const int count = product_.channels;
  const ChannelOrder hidden = in_order(count, count);
  Excitation e{layer_.type,
               {},
               {},
               count,
               inner(first_, channels_, hidden, 1),
               inner(layer_, hidden, filters_, 1),
               /*has_constant_weights=*/true};
  builder_.for_each_piece({x_, y_}, 1, [&](const auto& images) {
    e.x = images[0], e.y = images[1];
    builder_.add(e);
  });
}

StemEnds Builder::ProductBuilder::stem_ends() const {
  StemEnds ends{layer_.conversion};
  if (layer_.pool != kNone) {
    const SlidingWindow& window = graph_[layer_.pool].as<steps::Pool>()->window;
    const Shape& own = graph_.shape(layer_.step);
    ends.after = {{window.bound(1, own[2]), window.bound(2, own[3])}, int(own[2]), int(own[3])};
  }
  return ends;
}

void Builder::ProductBuilder::add_block() {
  const Layer& middle = depthwise();
  const int count = graph_.product(middle.step).filters, width = padded_width(count);
  const ChannelOrder hidden = in_order(count, width);
  Convolution conv = described(filters_of(layer_, hidden, filters_, layer_.depthwise ? 1 : width));
  DepthwiseBlock block;
  if (layer_.expansion) block.expansion = inner(first_, channels_, hidden, 1);
  if (layer_.depthwise) {
    block.depthwise = inner(middle, hidden, hidden, width);
    block.projection = std::exchange(conv.weights, block.depthwise.weights);
  }
  conv.groups = width, conv.window = window_of(middle, x_);
  add(conv, {}, 1, [&](Convolution&, const Volume&) { return block; });
}

void Builder::ProductBuilder::add_mlp() {
  const ChannelOrder middle = in_order(product_.channels, padded_width(product_.channels));
  const HiddenLayer hidden{inner(first_, channels_, middle, 1), int(middle.size())};
  add(described(filters_of(layer_, middle, filters_, 1)), {}, 1,
      [&](Convolution&, const Volume&) { return hidden; });
}

void Builder::ProductBuilder::add_normed() {
  Convolution conv{layer_.type};
  conv.groups = 1, conv.has_constant_weights = true;
  conv.epilogue = builder_.float_epilogue(finish_, filters_);
  std::tie(conv.weights, conv.epilogue.table) =
      packer_.after_norm(filters_of(layer_, channels_, filters_, 1), *layer_.folded_norm, finish_);
  add(conv, {}, 1, [&](Convolution&, const Volume&) { return layer_.folded_norm->standardizes; });
}

void Builder::ProductBuilder::add_joined() {
  const Layer& other = *layer_.shortcut;
  const int count = graph_.product(other.step).channels, width = padded_width(count);
  const bool swaps = reads_shortcut_first();
  ImageBatch side = images_of(
      builder_.arranged(builder_.view_of(other.x), 1, other.operand, width, swaps), 1, width);
  Filters first = filters_of(layer_, channels_, filters_, 1),
          last = filters_of(other, in_order(count, width), filters_, 1);
  if (swaps) std::swap(first, last), std::swap(x_, side);
  const Window strides = window_of(swaps ? layer_ : other, side);
  add(described(first, &last), side, 1, [&](Convolution& own, const Volume& second) {
    const Join join{{own.x, second}, strides};
    own.x.c += second.c;
    return join;
  });
}

InnerLayer Builder::ProductBuilder::inner(const Layer& layer, const ChannelOrder& from,
                                          const ChannelOrder& to, int groups) const {
  return {packer_.weights(filters_of(layer, from, to, groups)),
          packer_.table({&layer.finish.before}, to), layer.finish.compiled()};
}

}  // namespace convpack::plan
