// Convolutions in which each input channel is a group of its own, with one output or a few. The
// output channels lie along the vector.

#include "depthwise.h"

#include <vector>

#include "column_sums.h"

namespace jprim {
namespace {

constexpr int kPixelsBack = 4;
// Lines are cut into strips, so that one long line can still be shared out.
constexpr int64_t kStripPixels = 256;

// Evenly spaced pixels that have the same taps. All positions count floats.
struct PixelGroup {
  const Tap *begin, *end;
  int64_t own, own_step;
  // Is added to each tap's partner, to give that of the first pixel.
  int64_t other, other_step;
};

class Strips {
 public:
  Strips(const Stencil& stencil, const ConvChannels& channels)
      : stencil_(stencil),
        channels_(channels.out),
        own_width_(Last().forward ? channels.out : channels.in),
        other_width_(Last().forward ? channels.in : channels.out),
        per_line_(CeilDiv(Last().own, kStripPixels)) {
    // Between these, no tap falls off the other side.
    const auto [own, other, taps, stride, dilation, before, forward] = Last();
    const int64_t reach = Last().Reach();
    inner_begin_ = forward ? CeilDiv(before, stride) : reach - before;
    inner_end_ = forward ? CeilDiv(other + before - reach, stride) : other * stride - before;
  }

  int64_t Count() const { return stencil_.Lines() * per_line_; }
  int64_t Cost() const {
    return std::min(Last().own, kStripPixels) * channels_ * CeilDiv(stencil_.Taps(), 8);
  }

  int64_t FirstPixel(int64_t strip) const {
    return strip / per_line_ * Last().own + strip % per_line_ * kStripPixels;
  }

  // Runs `body(size, group)` over the pixels of some strips. The size is a compile-time constant.
  template <int kMost, typename Body>
  void ForEachGroup(int64_t first_strip, int64_t last_strip, Body body) const {
    // Going back, only every stride-th pixel has the same taps.
    const int64_t own_step = Last().forward ? 1 : Last().stride;
    const int64_t other_step = Last().forward ? Last().stride : 1;
    std::vector<Tap> rows, taps;
    for (int64_t strip = first_strip; strip < last_strip; ++strip) {
      const int64_t line = strip / per_line_, begin = strip % per_line_ * kStripPixels;
      const int64_t end = std::min(begin + kStripPixels, Last().own);
      ListTapRows(line, rows);
      for (int64_t phase = begin; phase < std::min(begin + own_step, end); ++phase) {
        for (int64_t i = phase; i < end;) {
          const bool is_inner = i >= inner_begin_ && i < inner_end_;
          const int64_t count = is_inner ? CeilDiv(std::min(end, inner_end_) - i, own_step) : 1;
          ListTaps(rows, i, taps);
          InGroups<kMost>(
              count, body,
              {taps.data(), taps.data() + taps.size(), (line * Last().own + i) * own_width_,
               own_step * own_width_, 0, other_step * other_width_});
          i += count * own_step;
        }
      }
    }
  }

  // Runs `body(run)` over the pixels of some strips, at most kPixelsForward at a time.
  template <typename Body>
  void ForEachRun(int64_t first_strip, int64_t last_strip, Body body) const {
    std::vector<Tap> rows;
    for (int64_t strip = first_strip; strip < last_strip; ++strip) {
      const int64_t line = strip / per_line_, begin = strip % per_line_ * kStripPixels;
      const int64_t end = std::min(begin + kStripPixels, Last().own);
      ListTapRows(line, rows);
      for (int64_t i = begin; i < end; i += kPixelsForward) {
        body(PixelRun{rows.data(), rows.data() + rows.size(), line * Last().own + i,
                      std::min<int64_t>(end - i, kPixelsForward), i * Last().stride - Last().before,
                      Last().other});
      }
    }
  }

  const Stencil::Axis& Last() const { return stencil_.axes[2]; }

 private:
  void ListTapRows(int64_t line, std::vector<Tap>& rows) const {
    rows.clear();
    for (int64_t row = 0; row < stencil_.TapRows(); ++row) {
      const int64_t partner = stencil_.PartnerLine(line, row);
      if (partner >= 0) rows.push_back({row * Last().taps, partner * Last().other});
    }
  }

  void ListTaps(const std::vector<Tap>& rows, int64_t pixel, std::vector<Tap>& taps) const {
    taps.clear();
    for (int64_t tap = 0; tap < Last().taps; ++tap) {
      const int64_t partner = Last().Partner(pixel, tap);
      if (partner < 0) continue;
      for (const auto& row : rows) {
        taps.push_back({(row.weights + tap) * channels_, (row.partner + partner) * other_width_});
      }
    }
  }

  template <int kSize, typename Body>
  static void InGroups(int64_t count, const Body& body, PixelGroup group) {
    for (; count >= kSize; count -= kSize) {
      body(std::integral_constant<int, kSize>(), group);
      group.own += kSize * group.own_step;
      group.other += kSize * group.other_step;
    }
    if constexpr (kSize > 1) InGroups<kSize / 2>(count, body, group);
  }

  Stencil stencil_;
  int64_t channels_, own_width_, other_width_, per_line_, inner_begin_, inner_end_;
};

// Lane `i` of the result is lane `lanes[i] % kLanes` of `x`.
JPRIM_INLINE Vec Picked(Vec x, Ints lanes) {
#if defined(__clang__)
  Vec picked{};
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = x[lanes[lane] & (kLanes - 1)];
  return picked;
#else
  return __builtin_shuffle(x, lanes);
#endif
}

// The position, in a pixel of the input, of a vector of outputs that has several for each input.
class Repeated {
 public:
  JPRIM_INLINE Repeated(int64_t output, const ConvChannels& channels)
      : copies_(channels.group_out),
        skipped_(static_cast<int>(output) % copies_),
        outputs_(std::min<int64_t>(channels.out - output, kLanes)),
        inputs_{static_cast<int>(output) / copies_, (skipped_ + outputs_ - 1) / copies_ + 1} {
    const Vec places = __builtin_convertvector(LaneNumbers() + skipped_, Vec);
    sources_ = __builtin_convertvector((places + 0.5f) / static_cast<float>(copies_), Ints);
  }

  JPRIM_INLINE Vec Load(const float* pixel) const { return Picked(inputs_.Load(pixel), sources_); }

  // Gives each input the sum of its outputs' terms. Vectors must be stored in order.
  JPRIM_INLINE void Store(float* pixel, Vec terms) const {
    Vec sums{};
    if (skipped_ > 0) sums[0] = pixel[inputs_.offset];
    for (int copy = 0; copy < copies_; ++copy) {
      const Ints lanes = LaneNumbers() * copies_ + (copy - skipped_);
      sums += ((lanes >= 0) & (lanes < outputs_)) ? Picked(terms, lanes) : Vec{};
    }
    inputs_.Store(pixel, sums);
  }

 private:
  // `skipped_` of the first input's outputs lie before the vector.
  int copies_, skipped_, outputs_;
  Tail inputs_;
  Ints sources_;
};

// The side of a stencil whose channels are repeated.
enum class Side { kNeither, kOwn, kOther };

template <Side kSide, Side kRepeated, typename Position>
JPRIM_INLINE auto OnSide(Position at, const ConvChannels& channels) {
  if constexpr (kSide == kRepeated) {
    return Repeated(at.offset, channels);
  } else {
    return at;
  }
}

template <int kSize, Side kRepeated>
void ConvolveGroup(PixelGroup group, const ConvChannels& channels, const float* x,
                   const float* kernel, float* y) {
  ForEachVector(0, channels.out, [=](auto at) JPRIM_BODY {
    const auto own = OnSide<Side::kOwn, kRepeated>(at, channels);
    const auto other = OnSide<Side::kOther, kRepeated>(at, channels);
    Vec sums[kSize] = {};
    for (const auto* tap = group.begin; tap != group.end; ++tap) {
      const Vec weight = at.Load(kernel + tap->weights);
      const float* partners = x + group.other + tap->partner;
      for (int p = 0; p < kSize; ++p)
        sums[p] += weight * other.Load(partners + p * group.other_step);
    }
    for (int p = 0; p < kSize; ++p) own.Store(y + group.own + p * group.own_step, sums[p]);
  });
}

// Both gradients need the same elements of dy, so one pass makes both.
template <int kSize, Side kRepeated>
void DifferentiateGroup(PixelGroup group, const ConvChannels& channels, const float* dy,
                        const float* x, const float* kernel, float* dx, float* dkernel) {
  ForEachVector(0, channels.out, [=](auto at) JPRIM_BODY {
    const auto own = OnSide<Side::kOwn, kRepeated>(at, channels);
    const auto other = OnSide<Side::kOther, kRepeated>(at, channels);
    Vec inputs[kSize], sums[kSize] = {};
    for (int p = 0; p < kSize; ++p) inputs[p] = own.Load(x + group.own + p * group.own_step);
    for (const auto* next = group.begin; next != group.end; ++next) {
      const Tap tap = *next;
      const Vec weight = at.Load(kernel + tap.weights);
      Vec dweight = at.Load(dkernel + tap.weights);
      for (int p = 0; p < kSize; ++p) {
        const Vec g = other.Load(dy + group.other + tap.partner + p * group.other_step);
        sums[p] += weight * g;
        dweight += inputs[p] * g;
      }
      at.Store(dkernel + tap.weights, dweight);
    }
    for (int p = 0; p < kSize; ++p) own.Store(dx + group.own + p * group.own_step, sums[p]);
  });
}

// Whether the kernel takes `x` to `y`, or `y` to `x` if the convolution is transposed.
bool IsDepthwise(const Floats& x, const Floats& kernel, const Floats& y, Steps steps,
                 bool transposed) {
  if (transposed) return IsDepthwise(y, kernel, x, steps, false);
  if (!Stencil::Fits(x, kernel, y, steps)) return false;
  const ConvChannels channels(x, kernel);
  // `Repeated` counts lanes in floats and ints.
  const bool is_countable =
      channels.group_out == 1 || (channels.group_out < 1 << 16 && channels.out < 1ll << 31);
  return channels.group_in == 1 && channels.FormGroups() && is_countable;
}

template <bool kTransposed>
ffi::Future Depthwise(ffi::ThreadPool pool, Floats x, Floats kernel, Floats scale, Floats bias,
                      Floats second_scale, Floats second_bias, Floats residual,
                      EpilogueOptions options, Steps steps, FloatsOut y_buffer) {
  const Floats y = *y_buffer;
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, y);
  JPRIM_REQUIRE(epilogue.fits && IsDepthwise(x, kernel, y, steps, kTransposed));
  const ConvChannels channels(kTransposed ? y : x, kernel);
  const float *x_data = x.typed_data(), *kernel_data = kernel.typed_data();
  float* const y_data = y.typed_data();
  const auto convolve = [=](auto size, PixelGroup group) {
    constexpr Side kInput = kTransposed ? Side::kOwn : Side::kOther;
    if (channels.group_out > 1)
      return ConvolveGroup<size, kInput>(group, channels, x_data, kernel_data, y_data);
    ConvolveGroup<size, Side::kNeither>(group, channels, x_data, kernel_data, y_data);
  };
  const Strips strips(Stencil(y, kernel, x, steps, !kTransposed), channels);
  const auto convolve_run = RunConvolver(strips.Last(), channels);
  return ParallelRanges(pool, strips.Count(), strips.Cost(), [=](int64_t begin, int64_t end) {
    if (convolve_run) {
      const Epilogue* in_registers = epilogue.IsShort() ? &epilogue : nullptr;
      strips.ForEachRun(begin, end, [&](PixelRun run) {
        convolve_run(run, {0, channels.out}, {x_data, channels.out}, {kernel_data, channels.out},
                     in_registers, {y_data, channels.out});
      });
      if (in_registers) return;
    } else {
      strips.ForEachGroup<kPixelsForward>(begin, end, convolve);
    }
    epilogue.Apply({strips.FirstPixel(begin), strips.FirstPixel(end) - strips.FirstPixel(begin)});
  });
}

template <bool kTransposed>
ffi::Future DepthwiseGrad(ffi::ThreadPool pool, Floats dy, Floats x, Floats kernel, Steps steps,
                          FloatsOut dx, FloatsOut dkernel) {
  JPRIM_REQUIRE(IsDepthwise(x, kernel, dy, steps, kTransposed));
  JPRIM_REQUIRE(HaveSize(Size(x), *dx) && HaveSize(Size(kernel), *dkernel));
  const ConvChannels channels(kTransposed ? dy : x, kernel);
  const Strips strips(Stencil(x, kernel, dy, steps, kTransposed), channels);
  const auto add_strips = [strips, channels, dy = dy.typed_data(), x = x.typed_data(),
                           kernel = kernel.typed_data(), dx = dx->typed_data()](
                              int64_t, int64_t begin, int64_t end, std::array<float*, 1> sums) {
    strips.ForEachGroup<kPixelsBack>(begin, end, [&](auto size, PixelGroup group) {
      constexpr Side kInput = kTransposed ? Side::kOther : Side::kOwn;
      if (channels.group_out > 1)
        return DifferentiateGroup<size, kInput>(group, channels, dy, x, kernel, dx, sums[0]);
      DifferentiateGroup<size, Side::kNeither>(group, channels, dy, x, kernel, dx, sums[0]);
    });
  };
  return SumOverRows<1>(pool, {1, strips.Count(), Size(kernel), strips.Cost()},
                        {dkernel->typed_data()}, add_strips);
}

auto WithThreeArrays() {
  return WithPool().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps");
}

JPRIM_KERNEL(conv_depthwise, Depthwise<false>,
             WithEpilogue<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(conv_depthwise_grad, DepthwiseGrad<false>,
             WithThreeArrays().Ret<Floats>().Ret<Floats>());
JPRIM_KERNEL(conv_transpose_depthwise, Depthwise<true>,
             WithEpilogue<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(conv_transpose_depthwise_grad, DepthwiseGrad<true>,
             WithThreeArrays().Ret<Floats>().Ret<Floats>());

}  // namespace
}  // namespace jprim
