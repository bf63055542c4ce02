#pragma once

#include <optional>

#include "kernels/operators/operator.h"
#include "kernels/operators/opset1/layout.h"
#include "kernels/problem/extent.h"

namespace convpack {

struct ConstantInput {
  const char* name;
  Shape shape;
};

// A further batch of images, in the layout of x and as long.
struct SideInput {
  // Read at `strides`, its images have the size of x's; or else they have one pixel.
  enum Size { kLikeX, kOnePixel };

  const char* name;
  int64_t channels;
  Size size = kLikeX;
  std::array<int, 2> strides{1, 1};
};

// What an operator's attributes say of its tensors. The inputs are x, the constants, the side
// inputs, and then the residual if there is one.
struct ImageSignature {
  std::optional<int64_t> channels;
  int frames = 1;  // The batch must be whole clips of so many images.
  std::array<Extent, kAxes> extents;
  std::vector<ConstantInput> constants;
  std::vector<SideInput> side_inputs;
  std::optional<Layout> residual;
  // Whether x, and whether y and the residual, must be NHWC. Either also calls for a 16-bit type,
  // and for tensors that are aligned to 16 bytes.
  bool needs_runs = false, writes_runs = false;
  bool drops_spatial_axes = false;  // Whether y_layout may be NC, whatever x_layout is.
  bool needs_whole_batch = false;
  std::optional<DataType> x_type, y_type;  // If they are not the operator's own.
};

struct Operands {
  const void* constant(int index) const { return inputs[1 + index].data; }

  DataType type;
  Volume x, y, residual;
  const std::vector<Tensor>& inputs;
  std::vector<Image> side_inputs;
};

// An operator from one batch of images to another. This class owns the layouts, the checks on
// shapes and the broadcasting of the residual, so that a subclass states a signature and launches.
class ImageOperator : public Operator {
 public:
  void visit_attributes(AttributeVisitor& visit) final;
  void prepare(const steps::Weights&) final;
  int input_count() const final;
  bool is_nchw(int position) const final;
  std::vector<SymbolicShape> output_shapes(const std::vector<SymbolicShape>& inputs) const final;
  void run(DataType type, const std::vector<Tensor>& inputs, Host& host,
           const cuda::Queue* queue) const final;
  std::vector<int> tactics(DataType type, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& outputs) const final;

 private:
  virtual void visit_own_attributes(AttributeVisitor& visit) = 0;
  virtual ImageSignature check_attributes(int spatial_rank) = 0;
  virtual bool takes_volumes() const { return false; }

  // No operand is empty, and y has the size that the signature's extents give for x.
  virtual void launch(const Operands& operands, const cuda::Queue* queue) const = 0;

  virtual std::vector<int> tactics_for(const Operands&) const { return {}; }

  template <class Function>
  void for_each_piece(DataType type, const std::vector<Tensor>& inputs, const Tensor& output,
                      const Function& function) const;
  Shape output_shape(const std::vector<Tensor>& inputs) const;
  Sizes result_sizes(const Sizes& x) const;
  int first_side_input() const { return 1 + static_cast<int>(signature_.constants.size()); }
  void check_side_inputs(const Sizes& x, const std::vector<Tensor>& inputs) const;
  void check_runs(DataType type, const std::vector<Tensor>& inputs, const Tensor& output) const;

  StringAttribute x_layout_attribute_{"x_layout"}, y_layout_attribute_{"y_layout"};
  Layout x_layout_, y_layout_;
  ImageSignature signature_;
};

}  // namespace convpack
