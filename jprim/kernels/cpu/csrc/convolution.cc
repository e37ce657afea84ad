// A convolution is a matrix product for each tap, over the pairs of pixels that the tap joins. No
// patch is copied out, and no arithmetic is spent on padding or on the gaps that a stride leaves.

#include "gemm.h"
#include "stencil.h"

namespace jprim {
namespace {

// The pixels of a range that one tap joins to the other side, and their partners there.
struct Pairs {
  Pairs(const Stencil& stencil, int64_t tap, Range pixels) {
    const Stencil::Axis last = stencil.axes[2];
    const int64_t end = pixels.begin + pixels.size, tap_row = tap / last.taps,
                  step = tap % last.taps;
    for (int64_t line = pixels.begin / last.own; line * last.own < end; ++line) {
      const int64_t partner_line = stencil.PartnerLine(line, tap_row), start = line * last.own;
      if (partner_line < 0) continue;
      const int64_t stop = std::min(end - start, last.own);
      for (int64_t i = std::max<int64_t>(pixels.begin - start, 0); i < stop; ++i) {
        const int64_t partner = last.Partner(i, step);
        if (partner < 0) continue;
        own[count] = start + i;
        other[count++] = partner_line * last.other + partner;
      }
    }
  }

  int64_t count = 0;
  int64_t own[Tasks::kMaxRows], other[Tasks::kMaxRows];
};

struct Channels {
  Channels(const Floats& x, const Floats& kernel)
      : in(AxisFromEnd(x, 0)),
        out(AxisFromEnd(kernel, 0)),
        group_in(AxisFromEnd(kernel, 1)),
        groups(std::max<int64_t>(in / group_in, 1)),
        group_out(out / groups) {}

  bool FormGroups() const { return groups * group_in == in && groups * group_out == out; }

  int64_t in, out, group_in, groups, group_out;
};

// A row of taps that never meets padding reads one run of memory, and so can be a single tap over
// more channels. That gives an image of three colours a product of useful depth.
void MergeTaps(Stencil::Axis& axis, Channels& channels) {
  const bool stays_inside = axis.before == 0 && axis.Partner(axis.own - 1, axis.taps - 1) >= 0;
  if (channels.groups == 1 && axis.dilation == 1 && stays_inside) {
    channels.group_in *= std::exchange(axis.taps, 1);
  }
}

// Sets each pixel of `result` to the sum, over the taps, of its partner in `source` times the tap's
// matrix. Going back, that matrix is transposed.
ffi::Future Correlate(ffi::ThreadPool& pool, Stencil stencil, Channels channels,
                      const float* source, const float* kernel, const float* bias, float* result) {
  const bool forward = stencil.axes[2].forward;
  const int64_t n = forward ? channels.group_out : channels.group_in;
  const int64_t k = forward ? channels.group_in : channels.group_out;
  const int64_t width = channels.groups * n, source_width = forward ? channels.in : channels.out;

  const auto correlate = [=](Tasks::Task task, float*) {
    const auto [group, pixels, columns, _] = task;
    const int64_t first = group * n + columns.begin;
    const RowsOf<float> block = RowsOf<float>{result, width}.From(pixels.begin, first);
    FillRows(block, pixels.size, columns.size, bias ? bias + first : nullptr);
    for (int64_t tap = 0; tap < stencil.Taps(); ++tap) {
      const Pairs pairs(stencil, tap, pixels);
      const float* weights = kernel + tap * channels.group_in * channels.out;
      const Factor matrix{{weights + group * channels.group_out, channels.out}, !forward};
      Multiply({pairs.count,
                columns.size,
                k,
                Factor{{source + group * k, source_width, pairs.other}},
                matrix.From(0, columns.begin),
                {result + first, width, pairs.own},
                true});
    }
  };
  return Tasks(channels.groups, stencil.Pixels(), n, k, stencil.Taps())
      .Run(pool, result, correlate);
}

// The bias is [out], or empty.
ffi::Future Conv(ffi::ThreadPool pool, Floats x, Floats kernel, Floats bias, Steps steps,
                 FloatsOut y) {
  JPRIM_REQUIRE(Stencil::Fits(x, kernel, *y, steps));
  Channels channels(x, kernel);
  JPRIM_REQUIRE(channels.FormGroups() && (Size(bias) == 0 || Size(bias) == channels.out));
  Stencil stencil(*y, kernel, x, steps, true);
  MergeTaps(stencil.axes[2], channels);
  return Correlate(pool, stencil, channels, x.typed_data(), kernel.typed_data(),
                   Size(bias) > 0 ? bias.typed_data() : nullptr, y->typed_data());
}

ffi::Future ConvInputGrad(ffi::ThreadPool pool, Floats dy, Floats kernel, Steps steps,
                          FloatsOut dx) {
  JPRIM_REQUIRE(Stencil::Fits(*dx, kernel, dy, steps));
  const Channels channels(*dx, kernel);
  JPRIM_REQUIRE(channels.FormGroups());
  return Correlate(pool, Stencil(*dx, kernel, dy, steps, false), channels, dy.typed_data(),
                   kernel.typed_data(), nullptr, dx->typed_data());
}

ffi::Future ConvKernelGrad(ffi::ThreadPool pool, Floats dy_buffer, Floats x_buffer, Steps steps,
                           FloatsOut dkernel) {
  JPRIM_REQUIRE(Stencil::Fits(x_buffer, *dkernel, dy_buffer, steps));
  Channels channels(x_buffer, *dkernel);
  JPRIM_REQUIRE(channels.FormGroups());
  Stencil stencil(dy_buffer, *dkernel, x_buffer, steps, true);
  MergeTaps(stencil.axes[2], channels);
  const float *x = x_buffer.typed_data(), *dy = dy_buffer.typed_data();
  const int64_t m = channels.group_in, n = channels.group_out;

  const auto sum_over_pixels = [=](Tasks::Task task, float* results) {
    const auto [product, rows, columns, pixels] = task;
    const int64_t tap = product / channels.groups, group = product % channels.groups;
    const int64_t first = group * n + columns.begin;
    const auto block = RowsOf<float>{results, channels.out}.From(tap * m + rows.begin, first);
    for (int64_t done = 0; done == 0 || done < pixels.size; done += Tasks::kMaxRows) {
      const Pairs pairs(stencil, tap,
                        {pixels.begin + done, std::min(Tasks::kMaxRows, pixels.size - done)});
      Multiply({rows.size, columns.size, pairs.count,
                Factor{{x + group * m + rows.begin, channels.in, pairs.other}, true},
                Factor{{dy + first, channels.out, pairs.own}}, block, done > 0});
    }
  };
  return Tasks(stencil.Taps() * channels.groups, m, n, stencil.Pixels())
      .Run(pool, dkernel->typed_data(), sum_over_pixels);
}

JPRIM_KERNEL(
    conv, Conv,
    WithPool().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(conv_input_grad, ConvInputGrad,
             WithPool().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(conv_kernel_grad, ConvKernelGrad,
             WithPool().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps").Ret<Floats>());

}  // namespace
}  // namespace jprim
