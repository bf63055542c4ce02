// An integer that is known, or else is an expression of a runtime whose shapes are symbolic.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

namespace convpack {

enum class SizeOp { kAdd, kSub, kMul, kMin, kMax, kFloorDiv, kLess };

class SizeAlgebra {
 public:
  using Symbol = const void*;

  virtual Symbol constant(int64_t value) = 0;
  virtual Symbol combine(SizeOp op, Symbol a, Symbol b) = 0;

 protected:
  ~SizeAlgebra() = default;
};

class Size {
 public:
  Size(int64_t value = 0) : value_(value) {}
  Size(SizeAlgebra& algebra, SizeAlgebra::Symbol symbol) : algebra_(&algebra), symbol_(symbol) {}

  bool is_known() const { return algebra_ == nullptr; }
  int64_t value() const { return value_; }
  SizeAlgebra::Symbol symbol(SizeAlgebra& algebra) const {
    return is_known() ? algebra.constant(value_) : symbol_;
  }

  // A check passes until the sizes are known.
  bool is(int64_t value) const { return is_known() && value_ == value; }
  bool may_equal(Size other) const { return !is_known() || !other.is_known() || is(other.value_); }
  bool may_reach(int64_t least) const { return !is_known() || value_ >= least; }

  // Refuses an overflow, and a division by zero.
  static Size combine(SizeOp op, Size a, Size b);

 private:
  int64_t value_ = 0;
  SizeAlgebra* algebra_ = nullptr;
  SizeAlgebra::Symbol symbol_ = nullptr;
};

inline Size operator+(Size a, Size b) { return Size::combine(SizeOp::kAdd, a, b); }
inline Size operator-(Size a, Size b) { return Size::combine(SizeOp::kSub, a, b); }
inline Size operator*(Size a, Size b) { return Size::combine(SizeOp::kMul, a, b); }
inline Size floor_div(Size a, Size b) { return Size::combine(SizeOp::kFloorDiv, a, b); }
inline Size smallest(Size a, Size b) { return Size::combine(SizeOp::kMin, a, b); }
inline Size largest(Size a, Size b) { return Size::combine(SizeOp::kMax, a, b); }
inline Size one_if_less(Size a, Size b) { return Size::combine(SizeOp::kLess, a, b); }

using SymbolicShape = std::vector<Size>;

std::ostream& operator<<(std::ostream& out, const SymbolicShape& shape);

}  // namespace convpack
