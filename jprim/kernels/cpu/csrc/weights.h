// The right operand of a product, in any type and layout.
#pragma once

#include <optional>

#include "panels.h"

namespace jprim {

// Weights of 4 bits have a scale for each group of inputs. ops/quantization.py has this too.
constexpr int64_t kGroup = 32;

// A matrix [k, n]. One of type S32 holds words, each with neighbouring inputs of one output. They
// have 4 bits if there are `group_scales`, and otherwise 8.
struct Weights {
  enum Layout : int32_t {
    // [k, n]
    kRows,
    // [n, k]
    kColumns,
    // [n / kPanel, k, kPanel], with the last panel filled up.
    kPanels
  };

  const void* data;
  ffi::DataType type;
  Layout layout;
  // The elements from one row, column or panel to the next.
  int64_t stride;
  // As in `RowsOf`, for a matrix in rows.
  const int64_t* picks = nullptr;
  // In panels, with a row for each group.
  const Int8* group_scales = nullptr;

  static Weights Panels(const float* data, int64_t stride) {
    return {data, ffi::F32, kPanels, stride};
  }

  // Nothing, unless the buffers hold such a matrix.
  static std::optional<Weights> In(const ffi::AnyBuffer& buffer, int32_t layout, int64_t k,
                                   int64_t n, const ffi::AnyBuffer* scales = nullptr) {
    const ffi::DataType type = buffer.element_type();
    Weights weights{buffer.untyped_data(), type, static_cast<Layout>(layout), layout ? k : n};
    bool fits = type == ffi::F32 || type == ffi::BF16 || type == ffi::F16 || type == ffi::S8;
    if (type == ffi::S32) {
      fits = layout == kPanels, k = RoundUp(k, kGroup);
      if (scales && Size(*scales) > 0) {
        fits &= TypeOf(*scales) == ffi::S8 && Size(*scales) == k / kGroup * RoundUp(n, kPanel);
        weights.group_scales = DataOf<Int8>(*scales);
      }
    }
    if (layout == kPanels) {
      k /= weights.InElement(), n = RoundUp(n, kPanel), weights.stride = k * kPanel;
      fits &= AxisFromEnd(buffer, 0) == kPanel;
    }
    if (!fits || layout < kRows || layout > kPanels || Size(buffer) != k * n) return {};
    return weights;
  }

  int64_t InElement() const { return type != ffi::S32 ? 1 : group_scales ? 8 : 4; }
  // Whether a microkernel multiplies them by integers of so many bits, or with 0 by floats.
  bool Takes(int32_t bits) const {
    return bits == 0   ? InElement() != 4
           : bits == 8 ? InElement() == 4
                       : bits == 16 && type == ffi::S32;
  }
  int64_t ElementSize() const { return ffi::ByteWidth(type); }

  template <typename T>
  RowsOf<const T> As() const {
    return {static_cast<const T*>(data), stride, picks};
  }

  // In panels, `column` must be the first of one. In words, `row` must be the first of a group.
  Weights From(int64_t row, int64_t column) const {
    Weights rest = *this;
    int64_t offset = layout == kColumns ? column * stride + row : row * stride + column;
    if (picks) offset = column, rest.picks += row;
    if (layout == kPanels) offset = column / kPanel * stride + row * kPanel / InElement();
    if (group_scales) rest.group_scales += offset / (kGroup / 8);
    rest.data = static_cast<const char*>(data) + offset * ElementSize();
    return rest;
  }

  // The first `k` rows and `n` columns as float32 panels. If they are not that, `room` gets a copy.
  Weights AsPanels(int64_t k, int64_t n, float* room) const;
};

}  // namespace jprim
