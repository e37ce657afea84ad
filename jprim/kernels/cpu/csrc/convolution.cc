// A convolution is a matrix product, whose rows come from one of two sources. Patches give one deep
// product, which can have packed weights and an epilogue. Pairs of pixels give one for each tap,
// and spend no arithmetic on padding or on the gaps that a stride leaves.

#include "partition.h"
#include "patches.h"

namespace jprim {
namespace {

// The pixels of a range that one tap joins to the other side, and their partners there.
struct Pairs {
  Pairs(const Stencil& stencil, int64_t tap, Range pixels) {
    const Stencil::Axis last = stencil.axes[2];
    const int64_t tap_row = tap / last.taps, stride = last.stride;
    // The tap joins the output `n` to the input `n * stride + shift`.
    const int64_t shift = tap % last.taps * last.dilation - last.before;
    const int64_t own_step = last.forward ? 1 : stride, other_step = last.forward ? stride : 1;
    const auto first_output_from = [=](int64_t input) {
      return input > shift ? CeilDiv(input - shift, stride) : 0;
    };
    stencil.ForEachLine(pixels.begin, pixels.size, [&](int64_t line, int64_t begin, int64_t end) {
      const int64_t partner_line = stencil.PartnerLine(line, tap_row);
      if (partner_line < 0) return;
      const int64_t output =
          last.forward ? std::max(begin, first_output_from(0)) : first_output_from(begin);
      const int64_t input = output * stride + shift;
      int64_t i = last.forward ? output : input, j = last.forward ? input : output, n = count;
      for (; i < end && j < last.other; i += own_step, j += other_step, ++n) {
        own[n] = line * last.own + i;
        other[n] = partner_line * last.other + j;
      }
      count = n;
    });
  }

  int64_t count = 0;
  int64_t own[Tasks::kMaxRows], other[Tasks::kMaxRows];
};

bool SharesProducts(const ConvChannels& channels, int64_t taps) {
  return channels.group_in < Patches::kFewChannels && taps > 1;
}

// Sets each pixel of `result` to the sum, over the taps, of its partner in `source` times the tap's
// matrix. Going back, that matrix is transposed.
ffi::Future Correlate(ffi::ThreadPool& pool, Stencil stencil, ConvChannels channels,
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
  return Tasks(Threads(pool), channels.groups, stencil.Pixels(), n, k * stencil.Taps())
      .Run(pool, result, correlate);
}

ffi::Future MultiplyPatches(ffi::ThreadPool& pool, Stencil stencil, ConvChannels channels,
                            const float* x, Weights weights, Epilogue epilogue, float* y) {
  const Patches patches(stencil, channels);
  const int64_t k = patches.Length(), step = EvenStep(k, Patches::kColumns, kGroup);
  const auto multiply = [=](Tasks::Task task, float*) {
    const auto [group, rows, columns, _] = task;
    const int64_t first = group * channels.group_out + columns.begin;
    for (int64_t i = 0; i * step < k; ++i) {
      const Range depth = Piece(i, step, k);
      Multiply({rows.size, columns.size, depth.size,
                Factor{patches.Gather(x + group * channels.group_in, rows, depth)},
                weights.From(depth.begin, first),
                RowsOf<float>{y, channels.out}.From(rows.begin, first), i > 0,
                stencil.Pixels() <= kFewRows, 0, (i + 1) * step >= k ? &epilogue : nullptr, first});
    }
  };
  constexpr Tasks::Operands kGathered{2, 1, Patches::kRows, 384};
  return Tasks(Threads(pool), channels.groups, stencil.Pixels(), channels.group_out, k, kGathered)
      .Run(pool, y, multiply);
}

ffi::Future SpreadPatches(ffi::ThreadPool& pool, Stencil stencil, ConvChannels channels,
                          const float* dy, const float* kernel, float* dx) {
  const Patches patches(stencil, channels);
  // A task fills a block of patches, and shares few of them with its neighbours.
  const Stencil::Axis last = stencil.axes[2];
  const int64_t step = std::max({Tasks::kMaxRows, Patches::kRows * last.stride, 4 * last.Reach()});
  const int64_t pieces = CeilDiv(stencil.Pixels(), step);
  return RunTasks(pool, channels.groups * pieces, [=](int64_t i) {
    const int64_t in = i / pieces * channels.group_in, out = i / pieces * channels.group_out;
    const Range pixels = Piece(i % pieces, step, stencil.Pixels());
    FillRows(RowsOf<float>{dx, channels.in}.From(pixels.begin, in), pixels.size, channels.group_in);
    patches.Spread(dy + out, kernel + out, dx + in, pixels);
  });
}

// Sets a block of the kernel's gradient. There is a product for each tap and group.
void SumPairs(const Stencil& stencil, const ConvChannels& channels, const float* dy, const float* x,
              Tasks::Task task, float* dkernel) {
  const auto [product, rows, columns, pixels] = task;
  const int64_t tap = product / channels.groups, group = product % channels.groups;
  const int64_t m = channels.group_in, first = group * channels.group_out + columns.begin;
  const auto block = RowsOf<float>{dkernel, channels.out}.From(tap * m + rows.begin, first);
  for (int64_t i = 0; i == 0 || i * Tasks::kMaxRows < pixels.size; ++i) {
    const Pairs pairs(stencil, tap, PieceOf(pixels, i, Tasks::kMaxRows));
    Multiply({rows.size, columns.size, pairs.count,
              Factor{{x + group * m + rows.begin, channels.in, pairs.other}, true},
              Factor{{dy + first, channels.out, pairs.own}}, block, i > 0});
  }
}

ffi::Future SumPatches(ffi::ThreadPool& pool, Stencil stencil, ConvChannels channels,
                       const float* dy, const float* x, float* dkernel) {
  const Patches patches(stencil, channels);
  const auto sum_over_pixels = [=](Tasks::Task task, float* results) {
    const auto [group, taps, columns, pixels] = task;
    const int64_t first = group * channels.group_out + columns.begin;
    for (int64_t i = 0; i * Patches::kColumns < taps.size; ++i) {
      const Range rows = PieceOf(taps, i, Patches::kColumns);
      for (int64_t j = 0; j == 0 || j * Patches::kRows < pixels.size; ++j) {
        const Range depth = PieceOf(pixels, j, Patches::kRows);
        Multiply({rows.size, columns.size, depth.size,
                  Factor{patches.Gather(x + group * channels.group_in, depth, rows), true},
                  Factor{{dy, channels.out}}.From(depth.begin, first),
                  RowsOf<float>{results, channels.out}.From(rows.begin, first), j > 0});
      }
    }
    for (int64_t row = taps.begin; row < taps.begin + taps.size; ++row) {
      if (AreFinite({results + row * channels.out + first, 0}, 1, columns.size)) continue;
      const int64_t product = row / channels.group_in * channels.groups + group;
      SumPairs(stencil, channels, dy, x, {product, {row % channels.group_in, 1}, columns, pixels},
               results);
    }
  };
  return Tasks(Threads(pool), channels.groups, patches.Length(), channels.group_out,
               stencil.Pixels(), Tasks::kUnpacked, true)
      .Run(pool, dkernel, sum_over_pixels);
}

// The bias is [out], or empty.
ffi::Future Conv(ffi::ThreadPool pool, Floats x, Floats kernel, Floats bias, Steps steps,
                 FloatsOut y) {
  JPRIM_REQUIRE(Stencil::Fits(x, kernel, *y, steps));
  const ConvChannels channels(x, kernel);
  JPRIM_REQUIRE(channels.FormGroups() && (Size(bias) == 0 || Size(bias) == channels.out));
  const Stencil stencil(*y, kernel, x, steps, true);
  // Patches hold the padding as zeros, which would turn an infinity into NaN. Pairs pass over it.
  const float *weights = kernel.typed_data(),
              *biases = Size(bias) > 0 ? bias.typed_data() : nullptr;
  if (!SharesProducts(channels, stencil.Taps()) || !AreFinite({weights, 0}, 1, Size(kernel)))
    return Correlate(pool, stencil, channels, x.typed_data(), weights, biases, y->typed_data());
  return MultiplyPatches(pool, stencil, channels, x.typed_data(), Factor{{weights, channels.out}},
                         Epilogue({nullptr, biases}), y->typed_data());
}

// The weights are [taps * in, out], and `window` holds the taps along each of the three axes.
ffi::Future FusedConv(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer kernel, Floats scale,
                      Floats bias, Floats second_scale, Floats second_bias, Floats residual,
                      EpilogueOptions options, int32_t layout, Steps steps, Steps window,
                      FloatsOut y) {
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *y);
  JPRIM_REQUIRE(epilogue.fits && Stencil::Fits(x, window, *y, steps));
  const Stencil stencil(*y, window, x, steps, true);
  const ConvChannels channels(AxisFromEnd(x, 0), AxisFromEnd(*y, 0), AxisFromEnd(x, 0));
  const auto weights = Weights::In(kernel, layout, stencil.Taps() * channels.in, channels.out);
  JPRIM_REQUIRE(weights && weights->Takes(0));
  return MultiplyPatches(pool, stencil, channels, x.typed_data(), *weights, epilogue,
                         y->typed_data());
}

ffi::Future ConvInputGrad(ffi::ThreadPool pool, Floats dy, Floats kernel, Steps steps,
                          FloatsOut dx) {
  JPRIM_REQUIRE(Stencil::Fits(*dx, kernel, dy, steps));
  const ConvChannels channels(*dx, kernel);
  JPRIM_REQUIRE(channels.FormGroups());
  const Stencil stencil(*dx, kernel, dy, steps, false);
  if (SharesProducts(channels, stencil.axes[2].taps)) {
    return SpreadPatches(pool, stencil, channels, dy.typed_data(), kernel.typed_data(),
                         dx->typed_data());
  }
  return Correlate(pool, stencil, channels, dy.typed_data(), kernel.typed_data(), nullptr,
                   dx->typed_data());
}

ffi::Future ConvKernelGrad(ffi::ThreadPool pool, Floats dy_buffer, Floats x_buffer, RunsAfter,
                           Steps steps, FloatsOut dkernel) {
  JPRIM_REQUIRE(Stencil::Fits(x_buffer, *dkernel, dy_buffer, steps));
  const ConvChannels channels(x_buffer, *dkernel);
  JPRIM_REQUIRE(channels.FormGroups());
  const Stencil stencil(dy_buffer, *dkernel, x_buffer, steps, true);
  const float *x = x_buffer.typed_data(), *dy = dy_buffer.typed_data();
  if (SharesProducts(channels, stencil.Taps())) {
    return SumPatches(pool, stencil, channels, dy, x, dkernel->typed_data());
  }
  const auto sum_over_pixels = [=](Tasks::Task task, float* results) {
    SumPairs(stencil, channels, dy, x, task, results);
  };
  return Tasks(Threads(pool), stencil.Taps() * channels.groups, channels.group_in,
               channels.group_out, stencil.Pixels(), Tasks::kUnpacked, true)
      .Run(pool, dkernel->typed_data(), sum_over_pixels);
}

JPRIM_KERNEL(
    conv, Conv,
    WithPool().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(conv_fused, FusedConv,
             WithEpilogue()
                 .Attr<int32_t>("layout")
                 .Attr<Steps>("steps")
                 .Attr<Steps>("window")
                 .Ret<Floats>());
JPRIM_KERNEL(conv_input_grad, ConvInputGrad,
             WithPool().Arg<Floats>().Arg<Floats>().Attr<Steps>("steps").Ret<Floats>());
JPRIM_KERNEL(
    conv_kernel_grad, ConvKernelGrad,
    WithPool().Arg<Floats>().Arg<Floats>().RemainingArgs().Attr<Steps>("steps").Ret<Floats>());

// A transposed convolution is made of the same three.
const Registration kTransposedNames[] = {
    {"jprim_conv_transpose", conv_input_grad_handler},
    {"jprim_conv_transpose_input_grad", conv_handler},
    {"jprim_conv_transpose_kernel_grad", conv_kernel_grad_handler}};

}  // namespace
}  // namespace jprim
