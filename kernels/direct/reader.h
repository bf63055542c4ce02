// Reads a call's arguments, in the order in which python/convpack/_arrays/call.py writes them.
#pragma once

#include "kernels/direct/calls.h"
#include "kernels/problem/attribute.h"

namespace convpack::direct {

class Reader final : public AttributeVisitor {
 public:
  Reader(const int64_t* words, const double* reals) : words_(words), reals_(reals) {}

  int64_t word() { return *words_++; }
  int integer() { return static_cast<int>(word()); }
  double real() { return *reals_++; }

  template <class T = void>
  T* pointer() {
    return reinterpret_cast<T*>(*words_++);
  }

  Array array() {
    Array a{};
    a.data = pointer();
    a.type = DataType(integer());
    int* const sizes[] = {&a.n, &a.c, &a.d, &a.h, &a.w};
    int* const strides[] = {&a.stride_n, &a.stride_c, &a.stride_d, &a.stride_h, &a.stride_w};
    for (int* size : sizes) *size = integer();
    for (int axis = 0; axis < 5; ++axis) *strides[axis] = (*sizes[axis] > 1) * integer();
    return a;
  }

  // Braces keep the order of the reads.
  Result result() { return {array(), array(), pointer<float>(), real(), real(), real()}; }
  VolumeWindow window() { return {axis(), axis(), axis()}; }
  Layer layer() { return {window(), integer()}; }
  Pool pool() { return {window(), Reduction(integer()), integer() != 0}; }
  Indices indices() { return {pointer(), integer()}; }
  Norm norm() { return {array(), array(), pointer(), pointer(), Norm::Gate(integer()), real()}; }

  void operator()(const char*, int64_t& value) override { value = *words_++; }
  void operator()(const char*, float& value) override { value = real(); }
  void operator()(const char*, std::string& value) override { sequence(value); }
  void operator()(const char*, std::vector<int64_t>& values) override { sequence(values); }

 private:
  SpacedAxis axis() { return {{integer(), integer(), integer(), integer(), integer()}, integer()}; }

  template <class Sequence>
  void sequence(Sequence& values) {
    values.resize(integer());
    for (auto& value : values) value = *words_++;
  }

  const int64_t* words_;
  const double* reals_;
};

}  // namespace convpack::direct
