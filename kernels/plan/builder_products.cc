// A layer's operands and its result, and the launches of a plain one.
#include <numeric>

#include "kernels/families/depthwise/rolling.h"
#include "kernels/families/stem/stem.h"
#include "kernels/plan/product_builder.h"

namespace convpack::plan {
namespace {

using steps::Product;

// The fewest of a layer's groups that together fill whole runs on both sides, or 0.
int groups_to_join(const Product& product) {
  const auto needed = [&](int count) { return 8 / std::gcd(8, count / product.groups); };
  const int together = std::max(needed(product.channels), needed(product.filters));
  return product.groups % together == 0 ? together : 0;
}

}  // namespace

View Builder::ProductBuilder::build() {
  choose_orders();
  x_ = images_of_x();
  const View y = place_result();
  y_ = images_of(y.reshaped(folded(y.shape)), axis_, filters_.size());
  if (finish_.residual != kNone) residual_ = images_of_residual();
  layer_.squeeze                          ? add_excitation()
  : layer_.blocks                         ? add_shuffled()
  : layer_.upsamples                      ? add_upsampled()
  : product_.kind == Product::kTransposed ? add_transposed()
                                          : add_forward();
  return layer_.leaves_program ? builder_.build_program(result_, y) : y;
}

// A product's rows are the pixels of images with one or two axes.
Shape Builder::ProductBuilder::folded(const Shape& shape) const {
  if (product_.is_conv() || shape.rank <= 3 || layer_.shift != kNone) return shape;
  const int last = shape.rank - 1;
  return {shape.elements() / shape.elements(last - 1), shape[last - 1], shape[last]};
}

// Zero weights fill the channels up to whole runs, and join narrow groups.
void Builder::ProductBuilder::choose_orders() {
  constexpr int kMostJoinedChannels = 256;
  const int channels = graph_.product(first_.step).channels;
  const int filters = layer_.blocks ? shape_[1] : product_.filters;
  int x_width = padded_width(channels), y_width = padded_width(filters);
  if (is_depthwise(product_.channels, product_.groups)) {
    groups_ = filters == product_.channels ? y_width : product_.groups;
    if (filters != product_.channels) x_width = channels, y_width = filters;
  } else if (product_.groups > 1 && (groups_to_join(product_) || channels > kMostJoinedChannels)) {
    groups_ = product_.groups / std::max(groups_to_join(product_), 1);
    x_width = channels, y_width = filters;
  } else if (channels <= cuda::StemLayout::kChannels && product_.groups == 1 && is_stem()) {
    x_width = size_of(layer_.type) == 1 && !layer_.conversion ? 4 : channels;
  }
  channels_ = layer_.x_order.empty() ? in_order(channels, x_width) : layer_.x_order;
  filters_ = layer_.y_order.empty() ? in_order(filters, y_width) : layer_.y_order;
}

bool Builder::ProductBuilder::standardizes() const {
  return layer_.folded_norm && layer_.folded_norm->standardizes;
}

bool Builder::ProductBuilder::is_flat(int index) const {
  const WindowAxis& axis = product_.window.declared(index);
  return axis.size == 1 && axis.stride == 1 && axis.pad_before + axis.pad_after == 0;
}

bool Builder::ProductBuilder::is_stem() const {
  const bool is_alone = !layer_.is_fused() || layer_.conversion || layer_.pool != kNone;
  const bool is_short = is_integer(layer_.type) && size_of(layer_.type) == 2;
  return product_.is_conv() && is_alone && !is_short &&
         (product_.window.rank() < 3 || (product_.kind == Product::kConv && is_flat(0)));
}

// The first layer of a vision transformer. The stem has no room for such windows.
bool Builder::ProductBuilder::cuts_patches() const {
  constexpr int kLeastTaps = 50;
  const auto tiles = [&](int index) {
    const WindowAxis axis = product_.window.bound(index, graph_.shape(layer_.x)[1 + index]);
    return axis.size == axis.stride && axis.dilation == 1 && axis.pad_before + axis.pad_after == 0;
  };
  return product_.kind == Product::kConv && product_.window.rank() == 2 && product_.groups == 1 &&
         product_.channels <= cuda::StemLayout::kChannels && product_.taps() >= kLeastTaps &&
         !layer_.is_fused() && !is_integer(layer_.type) && tiles(1) && tiles(2);
}

// Each window becomes one pixel's channels.
ImageBatch Builder::ProductBuilder::images_of_patches() {
  const int64_t images = shape_[0], rows = shape_[2], columns = shape_[3];
  const auto [h, w] = std::pair{product_.window.declared(1).size, product_.window.declared(2).size};
  const View whole = builder_.plain(builder_.view_of(layer_.x));
  const View used = *whole.sliced(2, 0, rows * h)->sliced(3, 0, columns * w);
  const int depth = product_.channels * h * w, width = round_up(depth, kFilterAlignment);
  const View patches = builder_.transposed(
      used.reshaped({images, product_.channels, rows, h, columns, w}), {0, 1, 3, 5, 2, 4});
  return images_of(
      builder_.arranged(patches.reshaped({images, depth, rows, columns}), 1, layer_.operand, width),
      1, width);
}

const Layer& Builder::ProductBuilder::depthwise() const {
  return layer_.depthwise ? *layer_.depthwise : layer_;
}

View Builder::ProductBuilder::rows_as_pixels(const View& x) {
  const Shape& wide = graph_.shape(graph_[depthwise().step].x);
  const Shape pixels{wide[0], wide[2], wide[3], x.shape[x.shape.rank - 1]};
  return builder_.transposed(x.reshaped(pixels), {0, 3, 1, 2});
}

ImageBatch Builder::ProductBuilder::images_of_x() {
  if (cuts_patches()) return images_of_patches();
  View x = layer_.squeeze ? builder_.to_average(layer_.x) : builder_.view_of(layer_.x);
  if (layer_.expansion && !graph_.product(first_.step).is_conv()) x = rows_as_pixels(x);
  const bool is_image = product_.is_conv() || layer_.shift != kNone || layer_.squeeze;
  if (!is_image) x = x.reshaped(folded(x.shape));
  const int axis = is_image ? 1 : x.shape.rank - 1;
  int width = channels_.size();
  const bool reads_any_layout = width == x.shape[axis] && width <= 4 && is_stem() &&
                                !is_integer(layer_.type) && product_.window.rank() < 3;
  if (layer_.conversion || (reads_any_layout && x.format == layer_.operand))
    return images_of(builder_.plain(x), axis, width);
  if (groups_ == 1 && product_.groups == 1 && !layer_.is_fused()) {
    if (const auto found = unshuffled(x, axis)) {
      std::tie(x, channels_) = *found;
      channels_.resize(width = std::max<int>(width, channels_.size()), kNone);
    }
  }
  const bool is_dense =
      layer_.squeeze || standardizes() || (layer_.shortcut && !reads_shortcut_first());
  return images_of(builder_.arranged(x, axis, layer_.operand, width == 3 ? 4 : width, is_dense),
                   axis, width);
}

ImageBatch Builder::ProductBuilder::images_of_residual() {
  const View& given = builder_.view_of(finish_.residual);
  // Along the other axes, the kernels broadcast by themselves.
  Shape own = shape_;
  const int axis = product_.is_conv() ? 1 : shape_.rank - 1;
  for (int i = 0, missing = own.rank - given.shape.rank; i < own.rank; ++i) {
    if (i != axis && own.rank == 4 && product_.is_conv() &&
        (i < missing || given.shape[i - missing] == 1))
      own[i] = 1;
  }
  const View wide = builder_.expanded(given, own).reshaped(folded(own));
  return images_of(builder_.arranged(wide, axis_, wide.format, filters_.size()), axis_,
                   filters_.size());
}

// A light layer writes any layout itself. A heavy one is faster with a copy after it.
bool Builder::ProductBuilder::is_light() const {
  const double products =
      1.0 * shape_.elements() * product_.taps() * product_.channels / product_.groups;
  return groups_ == 1 && !layer_.expansion && !layer_.depthwise && layer_.pool == kNone &&
         !layer_.squeeze && !layer_.hidden && !layer_.blocks && !standardizes() &&
         (products < 1 << 26 || (product_.taps() == 1 && product_.filters <= 32));
}

View Builder::ProductBuilder::place_result() {
  const int axis = product_.is_conv() ? 1 : shape_.rank - 1;
  const Format format = !layer_.leaves_program    ? graph_.format(result_)
                        : is_integer(layer_.type) ? Format{}
                                                  : layer_.operand;
  Shape shape = shape_;
  if (!layer_.y_order.empty()) shape[axis] = filters_.size();
  format_ = format;
  const auto home = layer_.leaves_program || !layer_.y_order.empty()
                        ? std::nullopt
                        : builder_.placement_.home(result_, axis);
  if (home && home->reshaped(folded(shape)).is_regular() &&
      (!layer_.blocks || even_pitch(*home, axis) == shape[axis]) &&
      (product_.window.rank() < 3 || home->sliced(1, 0, 1)->spans.size() <= 1)) {
    if (is_written_by(*home, axis, filters_.size())) return *home;
    if (is_light() && (home->spare == 0 || home->inner_axis() == axis)) {
      filters_ = in_order(product_.filters, home->width(axis));
      return *home;
    }
  }
  return builder_.placement_.fresh(format, shape, axis, filters_.size());
}

// All but the images and the window.
Convolution Builder::ProductBuilder::described(const Filters& filters,
                                               const Filters* second) const {
  Convolution conv{layer_.type};
  conv.weights = packer_.weights(filters, second);
  conv.groups = filters.groups, conv.has_constant_weights = true;
  conv.epilogue = is_integer(layer_.type) ? builder_.integer_epilogue(layer_, filters, format_)
                                          : builder_.float_epilogue(finish_, filters_);
  return conv;
}

Filters Builder::ProductBuilder::filters_of(const Layer& layer, const ChannelOrder& from,
                                            const ChannelOrder& to, int groups) const {
  return {layer.step,
          layer.type,
          from,
          to,
          groups,
          all_taps(graph_.product(layer.step)),
          /*has_taps_inside=*/false,
          layer.addends};
}

// Only the last input of a join can have strides.
bool Builder::ProductBuilder::reads_shortcut_first() const {
  const SlidingWindow& window = product_.window;
  return window.declared(1).stride > 1 || window.declared(2).stride > 1;
}

Window Builder::ProductBuilder::window_of(const Layer& layer, const ImageBatch& x) const {
  const SlidingWindow& window = graph_.product(layer.step).window;
  return {window.bound(1, x.sizes[kH]), window.bound(2, x.sizes[kW])};
}

void Builder::ProductBuilder::add_forward() {
  if (layer_.expansion || layer_.depthwise) return add_block();
  if (layer_.hidden) return add_mlp();
  if (layer_.shortcut) return add_joined();
  if (layer_.folded_norm) return add_normed();
  if (cuts_patches()) {
    Filters filters =
        filters_of(layer_, in_order(product_.channels, product_.channels), filters_, 1);
    filters.has_taps_inside = true;
    return add(described(filters));
  }
  const Filters filters = filters_of(layer_, channels_, filters_, groups_);
  Convolution conv = described(filters);
  conv.window = layer_.shift != kNone ? shift_window(graph_, layer_) : window_of(layer_, x_);
  const int width = channels_.size();
  if (layer_.shift != kNone) {
    const ShiftAttributes& shift = *graph_[layer_.shift].as<steps::Shift>()->attributes;
    add(conv, {}, shift.frames(), [&](Convolution& own, const Volume&) {
      return reordered(shift.bind(own.x), shift.channels(), channels_);
    });
  } else if (layer_.gate != kNone) {
    const View gate =
        builder_.arranged(builder_.view_of(layer_.gate), 1, layer_.operand, width, true);
    add(conv, images_of(gate, 1, width), 1,
        [](Convolution&, const Volume& side) { return Gate{side.data}; });
  } else if (layer_.norm) {
    const float* norm = packer_.table({&*layer_.norm}, channels_);
    add(conv, {}, 1, [&](Convolution& own, const Volume&) { return Join{{own.x}, {}, norm}; });
  } else if (layer_.conversion || layer_.pool != kNone) {
    add(conv, {}, 1, [ends = stem_ends()](Convolution&, const Volume&) { return ends; });
  } else if (product_.window.rank() == 3 && (is_flat(0) || (is_flat(1) && is_flat(2)))) {
    add_flattened(conv);
  } else if (product_.window.rank() == 3) {
    add_volume(conv, Planes{product_.window.bound(0, x_.sizes[kD])});
  } else {
    Requantization& bytes = conv.epilogue.bytes;
    bytes.edge_biases = packer_.edge_biases(filters, conv.window, bytes.x_zero_point);
    if (conv.is_wide() && graph_.job.queue.device.has_wgmma &&
        !is_depthwise(channels_.size(), groups_)) {
      bytes.split_weights = packer_.split_weights(filters);
    }
    add(conv);
  }
}

// Images have more kernels than volumes. Planes are images of their own, or else their rows.
void Builder::ProductBuilder::add_flattened(Convolution conv) {
  const Planes planes{product_.window.bound(0, x_.sizes[kD]), int(x_.sizes[kD])};
  volume_ = {x_, y_, conv.window, planes};
  if (!is_flat(0)) conv.window = {planes.window, {}};
  for (ImageBatch* batch : {&x_, &y_, &residual_})
    *batch = is_flat(0) ? planes_as_images(*batch) : planes_as_rows(*batch);
  add(conv);
}

void Builder::ProductBuilder::add_volume(const Convolution& conv, Planes planes) {
  planes.output_rows = Divisor(y_.sizes[kH]);
  add(conv, x_, 1, [&](Convolution&, const Volume& x) {
    planes.count = x.d, planes.stride = x.stride_d;
    return planes;
  });
}

void Builder::ProductBuilder::add(const Convolution& conv) {
  add(conv, {}, 1, [](Convolution&, const Volume&) { return std::optional<Variation>(); });
}

// `vary` gets each piece of the batch, with that of `side`, and gives its variation.
void Builder::ProductBuilder::add(const Convolution& whole, const ImageBatch& side, int frames,
                                  const Vary& vary) {
  builder_.for_each_piece(
      {y_, x_, residual_, side}, frames, [&](const std::vector<Volume>& images) {
        Convolution conv = whole;
        conv.x = images[1], conv.epilogue.y = images[0].stacked().value();
        if (finish_.residual != kNone) conv.epilogue.residual = images[2].stacked().value();
        const std::optional<Variation> variation = vary(conv, images[3]);
        const auto owned = variation ? std::make_shared<Variation>(*variation) : nullptr;
        conv.variation = owned.get();
        conv.filter_stride = conv.has<DepthwiseBlock>() ? 0 : conv.padded_depth();
        conv.wants_partial_means =
            layer_.is_averaged && layer_.y_order.empty() && conv.x.n == shape_[0];
        const cuda::ConvPlan kernel = cuda::choose_conv_plan(
            conv, graph_.job.queue, earlier_texts(graph_, layer_, conv, volume_));
        if (conv.wants_partial_means && kernel.path == cuda::ConvPath::kDepthwiseRolling)
          conv.partial_means = place_partial_means({kernel, conv, graph_.job.queue.device});
        Launch& launch = builder_.add(conv);
        launch.variation = owned, launch.kernel = kernel;
      });
}

Image Builder::ProductBuilder::place_partial_means(const cuda::RollingLayout& layout) {
  const int width = filters_.size();
  const View means = builder_.placement_.fresh(
      format_, {shape_[0], shape_[1], layout.down, layout.across}, 1, width);
  builder_.partial_means_.emplace(result_, means);
  return images_of(means, 1, width).narrow();
}

View Builder::build_layer(int step) {
  steps_ = layers_.at[step]->steps;
  std::sort(steps_.begin(), steps_.end());
  return ProductBuilder(*this, step).build();
}

}  // namespace convpack::plan
