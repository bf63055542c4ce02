#include "kernels/steps/shapes.h"

#include <algorithm>

namespace convpack::steps {
namespace {

constexpr int64_t kMaxTensorElements = int64_t{1} << 40;

SymbolicShape broadcast(SymbolicShape a, SymbolicShape b) {
  if (a.size() < b.size()) std::swap(a, b);
  SymbolicShape result = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Size& size = result[a.size() - b.size() + i];
    if (b[i].is(1)) continue;
    require(size.is(1) || size.may_equal(b[i]), "shapes ", a, " and ", b, " do not broadcast");
    if (size.is(1) || b[i].is_known()) {
      size = b[i];
    } else if (!size.is_known()) {
      size = largest(size, b[i]);
    }
  }
  return result;
}

Size product(const SymbolicShape& shape) {
  Size count = 1;
  for (Size size : shape) count = count * size;
  return count;
}

// Empty axes count as 1, so that no stride overflows either.
void require_within(const SymbolicShape& shape, size_t first_axis, int64_t limit,
                    const char* what) {
  double elements = 1;
  for (size_t axis = first_axis; axis < shape.size(); ++axis) {
    require(shape[axis].may_reach(0), "a size is negative in ", shape);
    elements *= std::max<int64_t>(shape[axis].value(), 1);
  }
  require(elements <= limit, what, " ", shape, " holds more than the limit of ", limit,
          " elements");
}

// As ONNX's MatMul.
SymbolicShape multiplied(const SymbolicShape& a, const SymbolicShape& b) {
  constexpr int64_t kMaxSide = 1 << 26;
  require(a.back().may_equal(b[b.size() - 2]), "shapes ", a, " and ", b, " cannot be multiplied");
  SymbolicShape y = broadcast({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
  for (Size side : {a[a.size() - 2], a.back(), b.back()})
    require_within({side}, 0, kMaxSide, "a side of");
  SymbolicShape tiles = y;
  y.insert(y.end(), {a[a.size() - 2], b.back()});
  for (Size side : {y[y.size() - 2], y.back()}) tiles.push_back(floor_div(side + 63, 64));
  require_within(tiles, 0, kMaxElements, "in tiles of 64 by 64, a product of");
  return y;
}

// A symbolic size has no floats, so it gets the nearest small fraction.
Size scaled_down(Size size, float factor) {
  if (size.is_known()) {
    require(std::abs(double(size.value())) <= kMaxTensorElements, "a size is out of range");
    return int64_t(std::floor(float(size.value()) * factor));
  }
  int denominator = 1;
  while (denominator < 1024 &&
         float(std::rint(double{factor} * denominator) / denominator) != factor)
    ++denominator;
  return floor_div(size * std::llrint(double{factor} * denominator), denominator);
}

// The first element and the end, as ONNX's Slice clamps them.
std::pair<Size, Size> slice_bounds(Size length, Size start, Size end, bool backwards) {
  const auto placed = [&](Size index, int64_t lowest) {
    // A runtime's symbolic sizes may have fewer than 64 bits.
    const int64_t far = length.is_known() ? kMaxTensorElements : kMaxElements / 2;
    if (index.is_known()) index = std::clamp(index.value(), -far, far);
    index = index + one_if_less(index, 0) * length;
    return index.is(0) && !backwards ? index : smallest(largest(index, lowest), length - backwards);
  };
  return {placed(start, 0), placed(end, -backwards)};
}

}  // namespace

class Shapes::Rules {
 public:
  Rules(const Shapes& shapes, const Step& step, const std::vector<SymbolicShape>& inputs)
      : shapes_(shapes),
        step_(step),
        inputs_(inputs),
        x_(step.x == kNone ? SymbolicShape{} : shapes.results_[step.x]) {}

  SymbolicShape operator()(const Input& input) const {
    const SymbolicShape& shape = inputs_[input.position];
    require(int(shape.size()) == step_.rank, "the input has shape ", shape, ", but needs ",
            step_.rank, " axes");
    return shape;
  }

  SymbolicShape operator()(const Constant& c) const { return {c.shape.begin(), c.shape.end()}; }
  SymbolicShape operator()(const Output&) const { return x_; }
  SymbolicShape operator()(const Map&) const { return {}; }

  SymbolicShape operator()(const Product& product) const {
    SymbolicShape y = product.is_conv() ? slid(product.window) : x_;
    const int axis = product.is_conv() ? 1 : step_.core_rank - 1;
    require_channels(axis, product.channels);
    y[axis] = product.filters;
    require_images(y);
    return y;
  }

  SymbolicShape operator()(const Shift& shift) const {
    const ShiftAttributes& attributes = *shift.attributes;
    require_channels(1, attributes.channels());
    require(!x_[0].is_known() || x_[0].value() % attributes.frames() == 0, "x has ", x_[0].value(),
            " images, which are not whole clips of ", attributes.frames());
    require_within({attributes.frames(), x_[1], x_[2], x_[3]}, 0, kMaxElements, "one clip of");
    return {x_[0], x_[1], extended(2, attributes.extent(attributes.window().h)),
            extended(3, attributes.extent(attributes.window().w))};
  }

  SymbolicShape operator()(const Pool& pool) const {
    const SymbolicShape y = slid(pool.window, /*may_vanish=*/true);
    require_images(y);
    return y;
  }

  SymbolicShape operator()(const Reduce& reduce) const {
    SymbolicShape y = x_, reduced;
    for (int axis : reduce.axes) reduced.push_back(std::exchange(y[axis], 1));
    require_within(reduced, 0, kMaxElements, "the reduced part");
    return reduce.reducer >= Reducer::kSoftmax ? x_ : y;
  }

  SymbolicShape operator()(const BatchNorm&) const {
    require_within(x_, 0, kMaxElements, "the batch");
    return x_;
  }

  SymbolicShape operator()(const Norm& norm) const {
    SymbolicShape reduced;
    for (int axis : norm.axes) reduced.push_back(x_[axis]);
    if (norm.groups > 0) {
      require(!x_[1].is_known() || x_[1].value() % norm.groups == 0, "x has shape ", x_,
              ", whose channels are not ", norm.groups, " equal groups");
      reduced.push_back(x_[1]);
    }
    require_within(reduced, 0, kMaxElements, "the normalized part");
    return x_;
  }

  SymbolicShape operator()(const Multiplication& product) const {
    return multiplied(x_, shapes_.results_[product.y]);
  }

  SymbolicShape operator()(const Attention& attention) const {
    SymbolicShape k = shapes_.results_[attention.k];
    std::swap(k.back(), k[k.size() - 2]);
    SymbolicShape scores = multiplied(x_, k);
    for (int other : {attention.bias, attention.mask}) {
      if (other == kNone) continue;
      const SymbolicShape wider = broadcast(scores, shapes_.results_[other]);
      const auto stays = [](Size before, Size after) { return before.may_equal(after); };
      require(std::equal(scores.end() - 2, scores.end(), wider.end() - 2, stays), "shape ",
              shapes_.results_[other], " does not suit the scores, whose shape is ", scores);
      scores.insert(scores.erase(scores.begin(), scores.end() - 2), wider.begin(), wider.end() - 2);
    }
    return multiplied(scores, shapes_.results_[attention.v]);
  }

  SymbolicShape operator()(const Roll&) const {
    require_images(x_);
    return x_;
  }

  SymbolicShape operator()(const Resize& resize) const {
    SymbolicShape y = values(resize.sizes);
    for (float scale : resize.scales) y.push_back(scaled_down(x_[y.size()], scale));
    require_sources(y);
    return y;
  }

  SymbolicShape operator()(const Pad& pad) const {
    const SymbolicShape pads = values(pad.pads);
    SymbolicShape y, kept;
    for (size_t axis = 0; axis < x_.size(); ++axis) {
      const Size before = pads[axis], after = pads[x_.size() + axis];
      y.push_back(x_[axis] + before + after);
      kept.push_back(x_[axis] + smallest(before, 0) + smallest(after, 0));
      require(kept.back().may_reach(pad.sampling != Sampling::kConstant && !y.back().is(0)),
              "its pads leave nothing of x, whose shape is ", x_);
    }
    require_images(y);
    return y;
  }

  SymbolicShape operator()(const Gather& gather) const {
    for (int index : gather.indices) {
      require(x_[gather.axis].may_reach(index < 0 ? -index : index + 1), "index ", index,
              " lies outside x, whose shape is ", x_);
    }
    SymbolicShape y = x_;
    y[gather.axis] = gather.indices.size();
    require_images(y);
    return y;
  }

  SymbolicShape operator()(const Reshape& reshape) const {
    const SymbolicShape wanted = values(reshape.shape);
    SymbolicShape y = wanted;
    Size* open = nullptr;
    for (size_t axis = 0; axis < y.size(); ++axis) {
      if (y[axis].is(0) && !reshape.allows_zero && axis < x_.size()) y[axis] = x_[axis];
      if (y[axis].is(-1) && open == nullptr) *(open = &y[axis]) = 1;
    }
    if (open != nullptr && !product(y).is(0)) *open = floor_div(product(x_), product(y));
    require(product(y).may_equal(product(x_)), "x has shape ", x_, ", which cannot become ",
            wanted);
    return y;
  }

  SymbolicShape operator()(const Transpose& transpose) const {
    SymbolicShape y;
    for (int axis : transpose.order) y.push_back(x_[axis]);
    return y;
  }

  SymbolicShape operator()(const Slice& slice) const {
    const auto [start, end] = slice_bounds(x_[slice.axis], shapes_.size_of(slice.start),
                                           shapes_.size_of(slice.end), slice.step < 0);
    const Size distance = largest(slice.step < 0 ? start - end : end - start, 0);
    SymbolicShape y = x_;
    y[slice.axis] = floor_div(distance + (std::abs(slice.step) - 1), std::abs(slice.step));
    return y;
  }

  SymbolicShape operator()(const Expand& expand) const {
    return broadcast(x_, values(expand.shape));
  }

  SymbolicShape operator()(const Concat& concat) const {
    const SymbolicShape& first = shapes_.results_[concat.parts[0]];
    SymbolicShape y = first;
    y[concat.axis] = 0;
    for (int part : concat.parts) {
      const SymbolicShape& shape = shapes_.results_[part];
      for (int axis = 0; axis < step_.rank; ++axis) {
        require(axis == concat.axis || shape[axis].may_equal(y[axis]), "shapes ", first, " and ",
                shape, " cannot be joined");
      }
      y[concat.axis] = y[concat.axis] + shape[concat.axis];
    }
    return y;
  }

  SymbolicShape operator()(const Dim& dim) const { return {x_[dim.axis]}; }

  SymbolicShape operator()(const Arithmetic& arithmetic) const {
    const Size a = shapes_.size_of(arithmetic.a), b = shapes_.size_of(arithmetic.b);
    if (arithmetic.kind <= Arithmetic::kMax) return {Size::combine(SizeOp(arithmetic.kind), a, b)};
    const Size below = floor_div(a, b), rest = a - below * b;
    if (arithmetic.kind == Arithmetic::kFloorDiv) return {below};
    if (arithmetic.kind == Arithmetic::kMod) return {rest};
    return {below + one_if_less(below, 0) * (one_if_less(rest, 0) + one_if_less(0, rest))};
  }

  SymbolicShape operator()(const Scaled& scaled) const {
    return {scaled_down(shapes_.size_of(scaled.size), scaled.factor)};
  }

 private:
  SymbolicShape values(const std::vector<SizeOperand>& sizes) const {
    SymbolicShape shape;
    for (SizeOperand size : sizes) shape.push_back(shapes_.size_of(size));
    return shape;
  }

  void require_channels(int axis, int channels) const {
    require(x_[axis].may_equal(channels), "x has shape ", x_, ", but needs ", channels,
            " channels");
  }

  // A batch can be cut into pieces, and an image cannot.
  void require_images(const SymbolicShape& y) const {
    const bool is_product = step_.is<Product>() && !step_.as<Product>()->is_conv();
    const size_t first = is_product ? std::max(1, step_.core_rank - 2) : y.size() > 1;
    for (const SymbolicShape* shape : {&x_, &y})
      require_within(*shape, first, kMaxElements, "one image of");
  }

  void require_sources(const SymbolicShape& y) const {
    require(!product(x_).is(0) || product(y).may_equal(0), "x is empty");
    require_images(y);
  }

  Size extended(int axis, const Extent& extent) const {
    require(x_[axis].may_reach(extent.smallest_input), "x has shape ", x_,
            ", which is smaller than the window");
    return extent.of(x_[axis]);
  }

  // In ONNX Runtime, a pool's window that overhangs by one more stride gives an empty result.
  SymbolicShape slid(const SlidingWindow& window, bool may_vanish = false) const {
    SymbolicShape y = x_;
    for (int i = 0; i < window.rank(); ++i) {
      const int index = SlidingWindow::kAxes - window.rank() + i;
      const int64_t lack =
          x_[2 + i].is_known() ? window.extent(index).smallest_input - x_[2 + i].value() : 0;
      const bool vanishes = may_vanish && lack > 0 && lack <= window.declared(index).stride;
      y[2 + i] = vanishes ? Size(0) : extended(2 + i, window.extent(index));
    }
    return y;
  }

  const Shapes& shapes_;
  const Step& step_;
  const std::vector<SymbolicShape>& inputs_;
  const SymbolicShape x_;
};

Shapes::Shapes(const Region& region, const std::vector<SymbolicShape>& inputs) : region_(region) {
  require(inputs.size() == region.inputs.size(), "it has ", inputs.size(),
          " inputs, but its steps call for ", region.inputs.size());
  for (const Step& step : region.steps) {
    in_step(results_.size(), step.kind, [&] {
      SymbolicShape shape = cores_.emplace_back(std::visit(Rules(*this, step, inputs), step.what));
      for (const Instruction& instruction : step.program) {
        for (const Operand& operand : instruction.operands) {
          if (operand.kind == Operand::kTensor) shape = broadcast(shape, results_[operand.index]);
        }
      }
      if (!step.is_size()) {
        for (const SymbolicShape* each : {&cores_.back(), &shape})
          require_within(*each, 0, kMaxTensorElements, "a result of");
      }
      results_.push_back(std::move(shape));
    });
  }
}

int64_t Shapes::first_of_slice(int number) const {
  const Step& step = region_.steps[number];
  const Slice& slice = *step.as<Slice>();
  return slice_bounds(results_[step.x][slice.axis], size_of(slice.start), size_of(slice.end),
                      slice.step < 0)
      .first.value();
}

}  // namespace convpack::steps
