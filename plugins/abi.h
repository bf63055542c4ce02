// The binary layout of TensorRT's plugin interfaces, which has not changed since 10.0. Declaring
// just this lets the library build without TensorRT, and load into any release of it.
//
// Only the order of members and of virtual functions matters; the names are ours. Nothing may
// throw, and a status of 0 is success.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace convpack::trt {

enum class ElementType : int32_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kBool = 4,
  kUInt8 = 5,
  kBFloat16 = 7
};
enum class Format : int32_t { kLinear = 0, kChannelsLastBy8 = 2, kChannelsLast = 8 };
enum class FieldType : int32_t { kFloat32 = 1, kInt32 = 5, kChar = 6, kInt64 = 10 };
enum class Capability : int32_t { kCore = 0, kBuild = 1, kRuntime = 2 };
enum class Phase : int32_t { kBuild = 0, kRuntime = 1 };
enum class Arithmetic : int32_t {
  kSum = 0,
  kProduct = 1,
  kMax = 2,
  kMin = 3,
  kSubtract = 4,
  kLess = 6,
  kFloorDivide = 7
};

struct Dims {
  int32_t rank;
  int64_t sizes[8];
};

struct TensorDesc {
  Dims dims;
  ElementType type;
  Format format;
  float scale;
};

struct DynamicDesc {
  TensorDesc desc;  // Open sizes are -1.
  Dims smallest, largest, optimal;
};

struct Field {
  const char* name;
  const void* data;
  FieldType type;
  int32_t length;
};

struct FieldList {
  int32_t count;
  const Field* fields;
};

struct SizeExpression;

struct ShapeExpression {
  int32_t rank;
  const SizeExpression* sizes[8];
};

struct ExpressionFactory {
  virtual ~ExpressionFactory() = default;
  virtual const SizeExpression* constant(int64_t value) = 0;
  virtual const SizeExpression* combine(Arithmetic, const SizeExpression&,
                                        const SizeExpression&) = 0;
};

struct ExpressionBuilder {
  void* vtable;
  ExpressionFactory* factory;
};

struct Interface {
  struct Identity {
    const char* kind;
    int32_t major_version = 1, minor_version = 0;
  };

  virtual int32_t language() const noexcept { return 0; }  // C++
  virtual Identity identity() const noexcept = 0;
  virtual ~Interface() = default;
};

struct Plugin : Interface {
  Identity identity() const noexcept override { return {"PLUGIN"}; }
  virtual Interface* capability(Capability which) noexcept = 0;
  virtual Plugin* clone() noexcept = 0;
};

struct CoreCapability : Interface {
  Identity identity() const noexcept override { return {"PLUGIN_V3ONE_CORE"}; }
  virtual const char* name() const noexcept = 0;
  virtual const char* version() const noexcept = 0;
  virtual const char* name_space() const noexcept = 0;
};

struct BuildCapability : Interface {
  Identity identity() const noexcept override { return {"PLUGIN_V3ONE_BUILD"}; }
  virtual int32_t configure(const DynamicDesc* inputs, int32_t input_count,
                            const DynamicDesc* outputs, int32_t output_count) noexcept = 0;
  virtual int32_t output_types(ElementType* outputs, int32_t output_count,
                               const ElementType* inputs, int32_t input_count) const noexcept = 0;
  virtual int32_t output_shapes(const ShapeExpression* inputs, int32_t input_count,
                                const ShapeExpression* shape_inputs, int32_t shape_input_count,
                                ShapeExpression* outputs, int32_t output_count,
                                ExpressionBuilder& builder) noexcept = 0;
  // `tensors` lists the inputs, then the outputs. Only those up to `position` are decided.
  virtual bool supports_format(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                               int32_t output_count) noexcept = 0;
  virtual int32_t output_count() const noexcept = 0;
  virtual size_t workspace_bytes(const DynamicDesc* inputs, int32_t input_count,
                                 const DynamicDesc* outputs,
                                 int32_t output_count) const noexcept = 0;
  virtual int32_t list_tactics(int32_t* tactics, int32_t count) noexcept = 0;
  virtual int32_t tactic_count() noexcept = 0;
  virtual const char* timing_cache_id() noexcept = 0;
  virtual int32_t format_combination_limit() noexcept = 0;
  virtual const char* metadata() noexcept = 0;
};

struct RuntimeCapability : Interface {
  Identity identity() const noexcept override { return {"PLUGIN_V3ONE_RUNTIME"}; }
  virtual int32_t set_tactic(int32_t tactic) noexcept = 0;
  virtual int32_t on_shape_change(const TensorDesc* inputs, int32_t input_count,
                                  const TensorDesc* outputs, int32_t output_count) noexcept = 0;
  virtual int32_t enqueue(const TensorDesc* input_descs, const TensorDesc* output_descs,
                          const void* const* inputs, void* const* outputs, void* workspace,
                          CUstream_st* stream) noexcept = 0;
  virtual Plugin* attach_to_context(void* resources) noexcept = 0;
  virtual const FieldList* fields_to_serialize() noexcept = 0;
};

struct Creator : Interface {
  Identity identity() const noexcept override { return {"PLUGIN CREATOR_V3ONE"}; }
  virtual Plugin* create(const char* layer_name, const FieldList* fields, Phase phase) noexcept = 0;
  virtual const FieldList* field_names() noexcept = 0;
  virtual const char* name() const noexcept = 0;
  virtual const char* version() const noexcept = 0;
  virtual const char* name_space() const noexcept = 0;
};

}  // namespace convpack::trt
