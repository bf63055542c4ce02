#pragma once

#include "kernels/operators/opset1/image_operator.h"
#include "kernels/problem/variation.h"

namespace convpack {

class ActivationAttributes {
 public:
  ActivationAttributes(const char* kind, const char* alpha, const char* beta)
      : kind_{kind}, alpha_{alpha}, beta_{beta} {}

  void visit(AttributeVisitor& visit) { visit_each(visit, kind_, alpha_, beta_); }

  Activation check() const {
    const auto kind =
        checked_choice<Activation::Kind>(kind_, {
                                                    {"identity", Activation::kIdentity},
                                                    {"relu", Activation::kRelu},
                                                    {"clip", Activation::kClip},
                                                    {"leaky_relu", Activation::kLeakyRelu},
                                                    {"hard_sigmoid", Activation::kHardSigmoid},
                                                    {"hard_swish", Activation::kHardSwish},
                                                    {"sigmoid", Activation::kSigmoid},
                                                    {"silu", Activation::kSilu},
                                                    {"gelu", Activation::kGelu},
                                                    {"gelu_tanh", Activation::kGeluTanh},
                                                });
    return {kind, alpha_.value, beta_.value};
  }

 private:
  StringAttribute kind_;
  FloatAttribute alpha_, beta_;
};

// A layer before an operator's last one: its activation, and its two constant inputs.
class InnerLayerAttributes {
 public:
  struct Names {
    const char *activation, *alpha, *beta, *weights, *table;
  };

  explicit InnerLayerAttributes(const Names& names)
      : names_(names), attributes_(names.activation, names.alpha, names.beta) {}

  void visit(AttributeVisitor& visit) { attributes_.visit(visit); }

  // Checks the attributes, and appends the weights and the table to `signature`.
  void check(const Shape& weights, int64_t filters, ImageSignature& signature) {
    activation_ = attributes_.check();
    index_ = static_cast<int>(signature.constants.size());
    signature.constants.push_back({names_.weights, weights});
    signature.constants.push_back({names_.table, {2, filters}});
  }

  InnerLayer bind(const Operands& operands) const {
    return {operands.constant(index_), static_cast<const float*>(operands.constant(index_ + 1)),
            activation_};
  }

 private:
  Names names_;
  ActivationAttributes attributes_;
  Activation activation_;
  int index_ = 0;
};

}  // namespace convpack
