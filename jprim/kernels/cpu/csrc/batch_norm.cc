// The sums that batch norm takes over the rows of an x of shape [rows, channels], and the step that
// applies its statistics. A mean is an origin, within rounding of it, plus a small offset.

#include <cmath>

#include "activation.h"
#include "column_sums.h"
#include "epilogue.h"

namespace jprim {
namespace {

// The mean, and the sum of squared deviations, of the rows that have been added so far.
struct Tally {
  float *origin, *offset, *squares;
  int64_t rows = 0;

  // Takes the mean and the deviations of kCount rows in registers, and merges them in by the
  // formula of Chan, Golub and LeVeque. So x is read once, and no step subtracts two large sums.
  template <int kCount, typename T>
  void Add(const T* x, int64_t channels) {
    const float share = 1.0f * kCount / (rows + kCount), weight = share * rows;
    ForEachVector(0, channels,
                  [=, origin = origin, offset = offset, squares = squares](auto at) JPRIM_BODY {
                    Vec distances[kCount], sum{}, own_squares{};
                    for (int i = 0; i < kCount; ++i) {
                      at.Prefetch(x + (kCount + i) * channels);
                      sum += distances[i] = at.Load(x + i * channels) - at.Load(origin);
                    }
                    const Vec mean = sum / float{kCount}, shift = mean - at.Load(offset);
                    for (const Vec distance : distances)
                      own_squares += (distance - mean) * (distance - mean);
                    // The origin follows the mean, so an outlier that it started at is soon left
                    // behind.
                    const Vec moved = at.Load(offset) + shift * share, old = at.Load(origin),
                              next = old + moved;
                    at.Store(origin, next);
                    at.Store(offset, moved - (next - old));
                    at.Store(squares, at.Load(squares) + (own_squares + shift * weight * shift));
                  });
    rows += kCount;
  }
};

ffi::Future Moments(ffi::ThreadPool pool, Reals x_buffer, FloatsOut origin_buffer,
                    FloatsOut offset_buffer, FloatsOut variance_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), channels = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(rows > 0);
  JPRIM_REQUIRE(HaveSize(groups * channels, *origin_buffer, *offset_buffer, *variance_buffer));
  float *origins = origin_buffer->typed_data(), *offsets = offset_buffer->typed_data();
  float* variances = variance_buffer->typed_data();

  // A tally's rounding errors grow with its rows, and the tallies' memory with their number.
  constexpr int64_t kAtOnce = 8, kFewestRows = 64, kMostRows = 8192;
  const int64_t wanted = std::max(rows / kEnoughTasks, ItemsPerTask(groups * rows, channels));
  const int64_t step = std::clamp(wanted / kAtOnce * kAtOnce, kFewestRows, kMostRows);
  // The gap keeps two tasks' tallies out of one cache line.
  const int64_t parts = CeilDiv(rows, step), stride = 3 * channels + 16;
  const auto tallies = Allocate(groups * parts * stride);
  if (!tallies) return OutOfMemory();

  return WithElements(std::tie(x_buffer), [&](auto* xs) {
    const auto tally_part = [=](int64_t task) {
      const auto* x = xs + task / parts * rows * channels;
      float* own = tallies.get() + task * stride;
      Tally tally{own, own + channels, own + 2 * channels};
      std::fill_n(tally.offset, 2 * channels, 0);
      int64_t row = task % parts * step;
      ForEachVector(0, channels,
                    [=](auto at) JPRIM_BODY { at.Store(own, at.Load(x + row * channels)); });
      const int64_t end = std::min(row + step, rows);
      for (; row + kAtOnce <= end; row += kAtOnce) tally.Add<kAtOnce>(x + row * channels, channels);
      for (; row < end; ++row) tally.Add<1>(x + row * channels, channels);
    };
    const auto merge = [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t group = i / channels, channel = i % channels;
        const float* first = tallies.get() + group * parts * stride + channel;
        const auto mean_of = [=](auto term) {
          double total = 0;
          for (int64_t part = 0; part < parts; ++part) {
            total += term(std::min(step, rows - part * step), first + part * stride);
          }
          return total / rows;
        };
        // Means are measured from the first tally's origin.
        const auto place = [=](const float* tally) {
          return double{*tally} - *first + tally[channels];
        };
        const double mean =
            mean_of([=](double count, const float* tally) { return count * place(tally); });
        variances[i] = mean_of([=](double count, const float* tally) {
          return tally[2 * channels] + count * (place(tally) - mean) * (place(tally) - mean);
        });
        origins[i] = *first + mean;
        offsets[i] = mean - (double{origins[i]} - *first);
      }
    };
    return RunTasks(pool, groups * parts, tally_part,
                    InRanges(groups * channels, 32 * parts, merge));
  });
}

// (x - origin - offset) * factor + bias. The four are the rows of `terms`.
ffi::Future Normalize(ffi::ThreadPool pool, Reals x_buffer, Floats terms_buffer,
                      RealsOut y_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * 4 * n, terms_buffer) && HaveSize(Size(x_buffer), *y_buffer));
  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* x, auto* y) {
    return ParallelRows(pool, groups * rows, n, [=, all = terms_buffer.typed_data()](int64_t row) {
      const float* terms = all + row / rows * 4 * n;
      ForEachVector(0, n, [=](auto at) JPRIM_BODY {
        const Vec centered = at.Load(x + row * n) - at.Load(terms) - at.Load(terms + n);
        at.Store(y + row * n, centered * at.Load(terms + 2 * n) + at.Load(terms + 3 * n));
      });
    });
  });
}

template <int kCount, typename T>
void AddTerms(const T* dy, const T* x, const float* origin, const float* offset, int64_t channels,
              std::array<float*, 2> sums) {
  ForEachVector(0, channels, [=](auto at) JPRIM_BODY {
    Vec total{}, correlation{};
    for (int i = 0; i < kCount; ++i) {
      at.Prefetch(dy + (kCount + i) * channels);
      at.Prefetch(x + (kCount + i) * channels);
      const Vec g = at.Load(dy + i * channels);
      total += g;
      correlation += g * (at.Load(x + i * channels) - at.Load(origin) - at.Load(offset));
    }
    at.Store(sums[0], at.Load(sums[0]) + total);
    at.Store(sums[1], at.Load(sums[1]) + correlation);
  });
}

// The sums of dy, and of dy * (x - origin - offset).
ffi::Future GradientSums(ffi::ThreadPool pool, Reals dy_buffer, Reals x_buffer,
                         Floats origin_buffer, Floats offset_buffer, FloatsOut total,
                         FloatsOut correlation) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dy_buffer));
  JPRIM_REQUIRE(HaveSize(groups * n, origin_buffer, offset_buffer, *total, *correlation));
  const float *origins = origin_buffer.typed_data(), *offsets = offset_buffer.typed_data();

  return WithElements(std::tie(dy_buffer, x_buffer), [&](auto* dy, auto* x) {
    const auto add_rows = [=](int64_t group, int64_t row, int64_t end, std::array<float*, 2> sums) {
      constexpr int kAtOnce = 4;
      const float *origin = origins + group * n, *offset = offsets + group * n;
      for (; row + kAtOnce <= end; row += kAtOnce) {
        AddTerms<kAtOnce>(dy + row * n, x + row * n, origin, offset, n, sums);
      }
      for (; row < end; ++row) AddTerms<1>(dy + row * n, x + row * n, origin, offset, n, sums);
    };
    return SumOverRows<2>(pool, {groups, rows, n, 2 * n},
                          {total->typed_data(), correlation->typed_data()}, add_rows);
  });
}

// The same sums, where an activation follows the norm: `dy` is the gradient of that, and `dz`
// becomes the gradient of the norm's result. That result is computed again, as in Normalize.
ffi::Future SumsThroughActivation(ffi::ThreadPool pool, Floats dy_buffer, Floats x_buffer,
                                  Floats terms_buffer, EpilogueOptions options, FloatsOut dz_buffer,
                                  FloatsOut total, FloatsOut correlation) {
  const int64_t rows = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dy_buffer, *dz_buffer) && HaveSize(4 * n, terms_buffer));
  JPRIM_REQUIRE(HaveSize(n, *total, *correlation));
  const float *dy = dy_buffer.typed_data(), *x = x_buffer.typed_data(),
              *terms = terms_buffer.typed_data();
  float* dz = dz_buffer->typed_data();

  const auto run = [&](auto through_activation) {
    const auto add_rows = [=](int64_t, int64_t first, int64_t end, std::array<float*, 2> sums) {
      constexpr int64_t kAtOnce = 8;
      for (; first < end; first += kAtOnce) {
        const int64_t begin = first * n, stop = std::min(first + kAtOnce, end) * n;
        ForEachVector(0, n, [=](auto at) JPRIM_BODY {
          const Vec origin = at.Load(terms), offset = at.Load(terms + n);
          const Vec factor = at.Load(terms + 2 * n), bias = at.Load(terms + 3 * n);
          Vec own_total{}, own_correlation{};
          for (int64_t row = begin; row < stop; row += n) {
            at.Prefetch(x + row + kAtOnce * n);
            at.Prefetch(dy + row + kAtOnce * n);
            const Vec centered = at.Load(x + row) - origin - offset;
            const Vec g = through_activation(at.Load(dy + row), centered * factor + bias);
            at.Store(dz + row, g);
            own_total += g;
            own_correlation += g * centered;
          }
          at.AddShared(sums[0], own_total);
          at.AddShared(sums[1], own_correlation);
        });
      }
    };
    return SumOverRows<2>(pool, {1, rows, n, 3 * n},
                          {total->typed_data(), correlation->typed_data()}, add_rows);
  };
  if (options.activation == kSilu)
    return run([](Vec g, Vec z) JPRIM_BODY { return g * Silu::Slope(z); });
  JPRIM_REQUIRE(options.activation == kClamp);
  // Without an upper limit, infinity passes too.
  const float low = options.low, high = options.high < kInfinity ? options.high : std::nanf("");
  return run([=](Vec g, Vec z) JPRIM_BODY { return (z > low) & ~(z >= high) ? g : Vec{}; });
}

JPRIM_KERNEL(batch_norm_activation_grad, SumsThroughActivation,
             WithPool()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<EpilogueOptions>("epilogue")
                 .Ret<Floats>()
                 .Ret<Floats>()
                 .Ret<Floats>());
JPRIM_KERNEL(batch_norm_moments, Moments,
             WithPool().Arg<Reals>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
JPRIM_KERNEL(batch_norm, Normalize, WithPool().Arg<Reals>().Arg<Floats>().Ret<Reals>());
JPRIM_KERNEL(
    batch_norm_grad, GradientSums,
    WithPool().Arg<Reals>().Arg<Reals>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>());

}  // namespace
}  // namespace jprim
