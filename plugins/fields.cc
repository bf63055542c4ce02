#include "plugins/fields.h"

#include <cstring>
#include <string_view>

#include "kernels/problem/require.h"

namespace convpack::trt {
namespace {

constexpr char kVersionField[] = "format_version";

class FieldReader final : public AttributeVisitor {
 public:
  explicit FieldReader(const FieldList& list) : list_(list) {}

  const Field* find(std::string_view name) const {
    for (int i = 0; i < list_.count; ++i) {
      if (list_.fields[i].name != nullptr && name == list_.fields[i].name) return &list_.fields[i];
    }
    return nullptr;
  }

  void operator()(const char* name, int64_t& value) override {
    std::vector<int64_t> values;
    (*this)(name, values);
    value = only(name, values);
  }

  void operator()(const char* name, float& value) override {
    value = only(name, elements<float>(expect(name, {FieldType::kFloat32}, "a float")));
  }

  // The parser counts the terminator, and other callers may leave it out.
  void operator()(const char* name, std::string& value) override {
    const auto letters = elements<char>(expect(name, {FieldType::kChar}, "a string"));
    value.assign(letters.begin(), std::find(letters.begin(), letters.end(), '\0'));
  }

  void operator()(const char* name, std::vector<int64_t>& values) override {
    const Field& field = expect(name, {FieldType::kInt32, FieldType::kInt64}, "integers");
    if (field.type == FieldType::kInt64) {
      values = elements<int64_t>(field);
    } else {
      const auto narrow = elements<int32_t>(field);
      values.assign(narrow.begin(), narrow.end());
    }
  }

  // The field may be left out.
  std::vector<int32_t> words(const char* name) const {
    const Field* field = find(name);
    if (field == nullptr || field->length == 0) return {};
    return elements<int32_t>(expect(name, {FieldType::kInt32}, "32-bit words"));
  }

 private:
  const Field& expect(const char* name, std::initializer_list<FieldType> types,
                      const char* kind) const {
    const Field* field = find(name);
    require(field != nullptr, "field '", name, "' is missing");
    require(std::count(types.begin(), types.end(), field->type), "field '", name, "' must hold ",
            kind);
    require(field->data != nullptr && field->length > 0, "field '", name, "' is empty");
    return *field;
  }

  // Copied, because a stored engine promises no alignment.
  template <class Element>
  static std::vector<Element> elements(const Field& field) {
    std::vector<Element> values(field.length);
    std::memcpy(values.data(), field.data, values.size() * sizeof(Element));
    return values;
  }

  template <class Element>
  static Element only(const char* name, const std::vector<Element>& values) {
    require(values.size() == 1, "field '", name, "' has ", values.size(), " values, but needs 1");
    return values[0];
  }

  const FieldList& list_;
};

}  // namespace

OwnedWeights read_fields(const FieldList& fields, Phase phase, Operator& op) {
  require(fields.count == 0 || fields.fields != nullptr, "its list of fields is missing");
  FieldReader reader(fields);
  if (phase == Phase::kRuntime || reader.find(kVersionField) != nullptr) {
    int64_t version = 0;
    reader(kVersionField, version);
    require(version >= 1 && version <= kFormatVersion, "field '", kVersionField, "' is ", version,
            ", but this release reads up to ", kFormatVersion, ": upgrade convpack");
  }
  op.visit_attributes(reader);
  OwnedWeights owned;
  steps::Weights weights;
  for (int bank = 0; bank < steps::kBanks; ++bank) {
    owned[bank] = reader.words(steps::kBankNames[bank]);
    weights[bank] = {owned[bank].data(), int64_t(sizeof(int32_t) * owned[bank].size())};
  }
  op.prepare(weights);
  return owned;
}

StoredFields::StoredFields(Operator& op, const OwnedWeights& weights) {
  add(kVersionField, FieldType::kInt32, &kFormatVersion, 1);
  op.visit_attributes(*this);
  for (int bank = 0; bank < steps::kBanks; ++bank) {
    if (weights[bank].empty()) continue;
    fields_.push_back({steps::kBankNames[bank], weights[bank].data(), FieldType::kInt32,
                       int32_t(weights[bank].size())});
  }
  list_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
}

template <class Element>
void StoredFields::add(const char* name, FieldType type, const Element* data, size_t length) {
  const char* bytes = reinterpret_cast<const char*>(data);
  const auto& copy = storage_.emplace_back(bytes, bytes + length * sizeof(Element));
  fields_.push_back({name, copy.data(), type, static_cast<int32_t>(length)});
}

// Every operator limits its integers to far less than 32 bits, which is what the parser passes.
void StoredFields::operator()(const char* name, std::vector<int64_t>& values) {
  const std::vector<int32_t> narrow(values.begin(), values.end());
  add(name, FieldType::kInt32, narrow.data(), narrow.size());
}

void StoredFields::operator()(const char* name, int64_t& value) {
  std::vector<int64_t> values{value};
  (*this)(name, values);
}

void StoredFields::operator()(const char* name, float& value) {
  add(name, FieldType::kFloat32, &value, 1);
}

void StoredFields::operator()(const char* name, std::string& value) {
  add(name, FieldType::kChar, value.c_str(), value.size() + 1);
}

std::string StoredFields::fingerprint() const {
  std::string text;
  for (const std::vector<char>& bytes : storage_) {
    for (unsigned char byte : bytes) text += {char('a' + byte / 16), char('a' + byte % 16)};
    text += '.';
  }
  return text;
}

}  // namespace convpack::trt
