// A network's first convolution, and the max-pool after it.
#include "kernels/families/stem/stem.h"
#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

// With these, a tile fits the shared memory of every GPU.
constexpr int kMaxSpan = 8, kMaxStride = 4;

class ConvMaxPool final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_, filters_, pool_shape_, pool_strides_, pool_pads_);
    window_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    signature.writes_runs = true;
    signature.channels = checked(channels_, 1, cuda::StemLayout::kChannels);
    const int filters = checked_runs(filters_);
    signature.extents[kC] = Extent::constant(filters);
    window_.check_convolution(spatial_rank, signature);
    signature.constants.push_back({"weights", {filters, packed_length()}});
    epilogue_.check(spatial_rank, filters, signature);
    require(!signature.residual, "it cannot have a residual");

    const auto sizes = checked(pool_shape_, 2, 1), strides = checked(pool_strides_, 2, 1);
    const auto pads = checked(pool_pads_, 4, 0);
    pool_ = {{sizes[0], strides[0], 1, pads[0], pads[2]},
             {sizes[1], strides[1], 1, pads[1], pads[3]}};
    conv_extents_ = {signature.extents[kH], signature.extents[kW]};
    signature.extents[kH] = pooled(conv_extents_[0], window_.declared().h, pool_.h);
    signature.extents[kW] = pooled(conv_extents_[1], window_.declared().w, pool_.w);
    return signature;
  }

  static Extent pooled(Extent extent, const WindowAxis& conv, const WindowAxis& pool) {
    require(conv.span() <= kMaxSpan && std::max(conv.stride, pool.stride) <= kMaxStride &&
                pool.size <= PoolAfter::kMaxSize,
            "the window may span ", kMaxSpan, " pixels and the pool ", PoolAfter::kMaxSize,
            ", at strides up to ", kMaxStride);
    require(std::max(pool.pad_before, pool.pad_after) < pool.size,
            "the pool's padding is as wide as its window");
    const int overhang = pool.size - pool.pad_before - pool.pad_after;
    extent.smallest_input =
        std::max(extent.smallest_input, overhang * extent.divisor - extent.offset);
    extent.offset += (pool.stride - overhang) * extent.divisor;
    extent.divisor *= pool.stride;
    return extent;
  }

  void describe(const Operands& operands, const Use& use) const override {
    const PoolAfter pool{pool_, static_cast<int>(conv_extents_[0](operands.x.h)),
                         static_cast<int>(conv_extents_[1](operands.x.w))};
    Operands unpooled = operands;
    unpooled.y.h = pool.height, unpooled.y.w = pool.width;
    Convolution conv{operands.type,          operands.x,
                     operands.constant(0),   packed_length(),
                     window_.bind(unpooled),
                     /*groups=*/1,           epilogue_.bind(operands)};
    const Variation ends = StemEnds{std::nullopt, pool};
    conv.variation = &ends;
    use(conv);
  }

  int packed_length() const {
    return round_up<int64_t>(window_.declared().taps() * channels_.value, kFilterAlignment);
  }

  IntAttribute channels_{"channels"}, filters_{"filters"};
  IntsAttribute pool_shape_{"pool_shape"}, pool_strides_{"pool_strides"}, pool_pads_{"pool_pads"};
  WindowAttributes window_;
  EpilogueAttributes epilogue_;
  Window pool_;
  std::array<Extent, 2> conv_extents_;
};

}  // namespace

OperatorType conv_max_pool_type() {
  return {"ConvMaxPool", {{"x"}, {"weights"}, kTableSlot}, make_operator<ConvMaxPool>};
}

}  // namespace convpack
