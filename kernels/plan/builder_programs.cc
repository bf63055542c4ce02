#include "kernels/plan/builder.h"

namespace convpack::plan {

using namespace steps;

void Builder::map(const Program& program, const View& y, std::vector<View> tensors) {
  for (View& tensor : tensors) tensor = expanded(tensor, y.shape);
  std::vector<Mapping> found = mappings(program, y, tensors);
  if (found.empty()) {
    for (View& tensor : tensors) tensor = plain(tensor);
    found = mappings(program, y, tensors);
  }
  for (Mapping& mapping : found) add(mapping);
}

void Builder::copy(const View& x, const View& y) {
  if (x.has_elements_of(y)) return;
  const bool quantizes_picture =
      x.format.type == DataType::kFloat32 && size_of(y.format.type) == 1 && y.format.fills_type() &&
      x.shape.rank == 4 && x.plain() && y.width(1) == 4 && has_runs(y, 1, 4);
  if (!quantizes_picture) return map(copying(), y, {x});
  for_each_piece({images_of(x, 1, x.shape[1]), images_of(y, 1, 4)}, 1, [&](const auto& images) {
    add(Requantizing{{images[0], x.format.type}, on_grid(images[1], y.format)});
  });
}

View Builder::build_program(int step, const std::optional<View>& core) {
  const Step& own = graph_[step];
  Program program = own.program.empty() ? copying() : Program{int(own.program.size())};
  std::vector<View> tensors;
  std::vector<int> numbers;
  const auto index_of = [&](int number) -> uint8_t {
    const size_t index = std::find(numbers.begin(), numbers.end(), number) - numbers.begin();
    if (index == numbers.size())
      numbers.push_back(number), tensors.push_back(number == kNone ? *core : view_of(number));
    return index;
  };
  if (core) index_of(kNone);
  for (size_t at = 0; at < own.program.size(); ++at) {
    Program::Instruction& instruction = program.instructions[at];
    Program::Operand* target = instruction.operands;
    instruction.op = own.program[at].op;
    for (const auto& [kind, index, number] : own.program[at].operands) {
      if (kind == Operand::kNumber) {
        *target++ = {Program::Operand::kNumber, 0, number};
      } else if (kind == Operand::kTensor || index == 0) {
        *target++ = {Program::Operand::kTensor, index_of(kind == Operand::kTensor ? index : kNone)};
      } else {
        *target++ = {Program::Operand::kResult, uint8_t(index - 1)};
        program.instructions[index - 1].is_kept |= size_t(index) < at;
      }
    }
  }

  const Shape& shape = graph_.shape(step);
  const auto whole = std::find_if(tensors.begin(), tensors.end(),
                                  [&](const View& tensor) { return tensor.shape == shape; });
  const View y = placement_.room(
      step, whole != tensors.end() ? whole->inner_axis() : std::max(shape.rank - 1, 0));
  const int source = core ? kNone : source_of_map(graph_, step);
  if (program.length == 1 && program.instructions[0].op == Op::kCopy && whole != tensors.end() &&
      tensors.size() == 1 &&
      program.instructions[0].operands[0].kind == Program::Operand::kTensor) {
    copy(*whole, y);
  } else if (source == kNone || !build_compiled_program(step, source, view_of(source), y)) {
    map(program, y, tensors);
  }
  return y;
}

// A norm with its activation, between images that need no arranging.
bool Builder::build_compiled_program(int step, int source, const View& x, const View& y) {
  const DataType type = y.format.type;
  if (is_integer(type) || y.shape.rank != 4 || y.shape[1] > kMaxAttribute ||
      y.shape.elements(1) > kMaxElements / 64) {
    return false;
  }
  const int64_t width = y.width(1);
  const auto serves = [&](const View& view) {
    return view.format == y.format && view.shape == y.shape && has_runs(view, 1, width);
  };
  if (width % 8 != 0 || (y.spare > 0 && width == y.shape[1]) || !serves(x) || !serves(y))
    return false;
  const auto finish = match_finish(graph_, step, source, 1, Affine(y.shape[1]));
  if (!finish || (finish->residual != kNone && !serves(view_of(finish->residual)))) return false;

  const View& residual = finish->residual != kNone ? view_of(finish->residual) : y;
  Epilogue epilogue = float_epilogue(*finish, in_order(y.shape[1], width));
  for_each_piece({images_of(x, 1, width), images_of(y, 1, width), images_of(residual, 1, width)}, 1,
                 [&](const auto& images) {
                   epilogue.y = images[1];
                   if (finish->residual != kNone) epilogue.residual = images[2];
                   add(Normalization{type, images[0], epilogue});
                 });
  return true;
}

Epilogue Builder::float_epilogue(const Finish& finish, const ChannelOrder& order) const {
  Epilogue epilogue;
  epilogue.table = packer_.table({&finish.before, finish.after ? &*finish.after : nullptr}, order);
  epilogue.activation = finish.compiled();
  epilogue.residual_place = finish.place;
  epilogue.post_affine = finish.after.has_value();
  if (finish.after_is_slopes) epilogue.post_limit = 0;
  return epilogue;
}

}  // namespace convpack::plan
