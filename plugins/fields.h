// An operator's attributes as TensorRT's fields, in both directions.
#pragma once

#include <deque>

#include "kernels/operators/operator.h"
#include "plugins/abi.h"

namespace convpack::trt {

// Of the serialized fields. A release reads every version up to its own.
constexpr int32_t kFormatVersion = 1;

// A region's weights, as 32-bit words.
using OwnedWeights = std::array<std::vector<int32_t>, steps::kBanks>;

// Fills in the attributes of `op` and prepares it. A stored engine must state its format version.
OwnedWeights read_fields(const FieldList& fields, Phase phase, Operator& op);

// Owns a copy of an operator's attributes, after the format version. It only points to weights.
class StoredFields : private AttributeVisitor {
 public:
  StoredFields(Operator& op, const OwnedWeights& weights);
  StoredFields(const StoredFields&) = delete;

  const FieldList& list() const { return list_; }

  // The same for two operators only if all their attributes are.
  std::string fingerprint() const;

 private:
  void operator()(const char* name, int64_t& value) override;
  void operator()(const char* name, float& value) override;
  void operator()(const char* name, std::string& value) override;
  void operator()(const char* name, std::vector<int64_t>& values) override;

  template <class Element>
  void add(const char* name, FieldType type, const Element* data, size_t length);

  std::deque<std::vector<char>> storage_;
  std::vector<Field> fields_;
  FieldList list_{};
};

}  // namespace convpack::trt
