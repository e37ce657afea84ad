// A dense layer whose weights are integers of 4 or 8 bits, a word of them to each lane.
//
// In integer arithmetic each row of x is rounded to 14 bits as it comes. Two such products are one
// instruction, as fast on AVX2 as four of bytes are with the steps that widen those. Unlike bytes
// they cannot saturate, and an outlier leaves the rest of its row enough bits.

#include "blocks.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jprim {
namespace quantized {

using Shorts = VectorOf<int16_t, 2 * kLanes>::type;
using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::type;

// ops/quantization.py has these too. Weights of 4 bits have a scale of 8 bits for each group.
constexpr int64_t kGroup = 32;
constexpr float kLargestInput = 8191;

#if !defined(__AVX2__)
// In each lane, the sum of the products of two pairs of 16 bits.
JPRIM_INLINE Ints PairProducts(Ints a, Ints b) {
#if defined(__SSE2__)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return (a >> 16) * (b >> 16) + ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16);
#endif
}
#endif

// An arithmetic says how a row of x is prepared, and how a word becomes `kSteps` vectors that each
// meet one `Unit` of that row. Weight i of a word starts at bit `16 * (i % 2) + kBits * (i / 2)`.
template <int kWeightBits>
struct InIntegers {
  using Unit = int32_t;
  using Sums = Ints;
  static constexpr int kBits = kWeightBits, kInUnit = 2, kSteps = 16 / kBits;
  // No sum of so many products overflows.
  static constexpr int64_t kDepth = kBits == 8 ? 512 : 256;

  // Returns the row's scale, which is NaN if it has an infinity or a NaN.
  static float Prepare(const float* x, int64_t k, Unit* units) {
    Ints top{};
    ForEachVector(0, k, [&](auto at) JPRIM_BODY {
      const Ints size = (Ints)Abs(at.Load(x));
      top = size > top ? size : top;
    });
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = std::max(bits, top[lane]);
    const float largest = ((Vec)(Ints{} + bits))[0], factor = kLargestInput / largest;
    const bool is_ordinary = largest < kInfinity && factor < kInfinity;
    ForEachVector(0, k, [=, row = reinterpret_cast<uint16_t*>(units)](auto at) JPRIM_BODY {
      // Adding this rounds to a whole number, and leaves it in the low bits.
      const Vec rounded = at.Load(x) * factor + 0x1.8p23f;
      at.Store(row, Shortened((Bits)rounded & (is_ordinary ? 0xffffu : 0u)));
    });
    return is_ordinary ? largest / kLargestInput : largest * 0;
  }
  static JPRIM_INLINE Sums Scales(const Int8* group) {
    const Bits scales = (Bits) __builtin_convertvector(Full{0}.Load(group), Ints);
    return (Ints)(scales << 16 | (scales & 0xffff));
  }
  static JPRIM_INLINE Sums Decode(Ints word, int step, Sums scales) {
    const Shorts pairs =
        (Shorts)((UnsignedShorts)word << (16 - kBits * (step + 1))) >> (16 - kBits);
    return (Ints)(kBits == 8 ? pairs : pairs * (Shorts)scales);
  }
  static JPRIM_INLINE void Add(Sums& sums, Unit a, Sums b) {
#if defined(__AVX2__)
    // Left to itself, GCC starts more products than it has registers for.
    Ints products;
    asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(Ints{} + a), "v"(b));
#else
    sums += PairProducts(Ints{} + a, b);
#endif
  }
};

struct InFloats {
  using Unit = float;
  using Sums = Vec;
  static constexpr int kBits = 4, kInUnit = 1, kSteps = 8;
  static constexpr int64_t kDepth = kBlockDepth;

  static float Prepare(const float* x, int64_t k, Unit* units) {
    std::copy_n(x, k, units);
    return 1;
  }
  static JPRIM_INLINE Sums Scales(const Int8* group) { return Full{0}.Load(group); }
  static JPRIM_INLINE Sums Decode(Ints word, int step, Sums scales) {
    const Ints value = (Ints)((Bits)word << (28 - 16 * (step % 2) - 4 * (step / 2))) >> 28;
    return __builtin_convertvector(value, Vec) * scales;
  }
  static JPRIM_INLINE void Add(Sums& sums, Unit a, Sums b) { sums += a * b; }
};

// Some rows of x by some groups of one panel.
template <typename A>
struct Tile {
  static constexpr int64_t kWordsInGroup = kGroup * A::kBits / 32,
                           kStepsInGroup = kGroup / A::kInUnit;
  using Sums = typename A::Sums;

  // Calls `use(first step of a word, step in that, vectors)` for each step in turn.
  template <typename Use>
  JPRIM_INLINE void Decode(Use use) const {
    constexpr int64_t kWordsAhead = 512;
    const int32_t* word = words;
    for (int64_t group = 0; group < groups; ++group) {
      Sums group_scales[kTileVectors] = {};
      for (int v = 0; A::kBits == 4 && v < kTileVectors; ++v)
        group_scales[v] = A::Scales(scales + group * kPanel + v * kLanes);
#pragma GCC unroll 2
      for (int64_t i = 0; i < kWordsInGroup; ++i, word += kPanel) {
        for (int line = 0; line < kPanel; line += 16)
          __builtin_prefetch(word + kWordsAhead + line, 0, 2);
#pragma GCC unroll 8
        for (int step = 0; step < A::kSteps; ++step) {
          Sums b[kTileVectors];
#pragma GCC unroll 3
          for (int v = 0; v < kTileVectors; ++v)
            b[v] = A::Decode(Full{v * kLanes}.Load(word), step, group_scales[v]);
          use(group * kStepsInGroup + i * A::kSteps, step, b);
        }
      }
    }
  }

  // Without `decoded` vectors, it decodes them as it goes.
  template <int kRows, bool kDecodes>
  __attribute__((noinline)) void Run(const Sums* decoded) const {
    // A single row's sums take turns among several registers, so that each has time to finish.
    constexpr int kPhases = kRows == 1 && A::kInUnit == 1 ? 4 : 1;
    Sums sums[kPhases][kRows][kTileVectors] = {};
    const auto add = [&, a = a](int64_t first, int step, const Sums* b) JPRIM_BODY {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
        for (int v = 0; v < kTileVectors; ++v)
          A::Add(sums[step % kPhases][i][v], a.data[i * a.stride + first + step], b[v]);
      }
    };
    if constexpr (kDecodes) {
      Decode(add);
    } else {
#pragma GCC unroll 1
      for (int64_t i = 0; i < groups * kStepsInGroup; ++i) add(i, 0, decoded + i * kTileVectors);
    }
    const auto finish = [&, c = c](auto at, int v) JPRIM_BODY {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        Sums total = sums[0][i][v];
        for (int phase = 1; phase < kPhases; ++phase) total += sums[phase][i][v];
        const Vec product = __builtin_convertvector(total, Vec) * row_scales[i];
        float* row = c.data + i * c.stride;
        at.Store(row, accumulates ? at.Load(row) + product : product);
      }
    };
#pragma GCC unroll 3
    for (int v = 0; v < kTileVectors; ++v) {
      const int lanes = columns - v * kLanes;
      if (lanes >= kLanes)
        finish(Full{v * kLanes}, v);
      else if (lanes > 0)
        finish(Tail{v * kLanes, lanes}, v);
    }
  }

  template <int kRows, bool kDecodes>
  JPRIM_INLINE void RunRows(int64_t rows, const Sums* decoded) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return RunRows<kRows - 1, kDecodes>(rows, decoded);
    }
    Run<kRows, kDecodes>(decoded);
  }

  // A few rows decode the weights in registers. More share a copy in the first-level cache.
  void RunAll(int64_t rows) {
    constexpr int kDecodingRows = 2;
    if (rows <= kDecodingRows) return RunRows<kDecodingRows, true>(rows, nullptr);
    Sums decoded[A::kDepth / A::kInUnit * kTileVectors];
    Decode([&](int64_t first, int step, const Sums* b) JPRIM_BODY {
      for (int v = 0; v < kTileVectors; ++v) decoded[(first + step) * kTileVectors + v] = b[v];
    });
    for (; rows > 0; rows -= kTileRows, row_scales += kTileRows) {
      RunRows<kTileRows, false>(rows, decoded);
      a.data += kTileRows * a.stride, c.data += kTileRows * c.stride;
    }
  }

  RowsOf<const typename A::Unit> a;
  const float* row_scales;
  const int32_t* words;
  const Int8* scales;
  int64_t groups;
  RowsOf<float> c;
  int64_t columns;
  bool accumulates;
};

using Words = ffi::Buffer<ffi::S32>;
using Scales = ffi::Buffer<ffi::S8>;

template <typename A>
ffi::Future Run(ffi::ThreadPool& pool, const Floats& x, const Words& weights, const Scales& scales,
                Epilogue epilogue, const Floats& y) {
  using T = Tile<A>;
  const int64_t m = OuterSize(x, 1), k = AxisFromEnd(x, 0), n = AxisFromEnd(y, 0);
  const int64_t groups = CeilDiv(k, kGroup), in_panels = RoundUp(n, kPanel) * groups;
  JPRIM_REQUIRE(AxisFromEnd(weights, 0) == kPanel && Size(weights) == in_panels * T::kWordsInGroup);
  JPRIM_REQUIRE(k > 0 && Size(scales) == (A::kBits == 4 ? in_panels : 0));

  // Rows do not start a power of two apart.
  const int64_t stride = groups * T::kStepsInGroup + 16;
  const auto scratch = Allocate(m * stride + m);
  if (!scratch) return OutOfMemory();
  const RowsOf<typename A::Unit> a{reinterpret_cast<typename A::Unit*>(scratch.get()), stride};
  float* row_scales = scratch.get() + m * stride;
  const Phase prepare = InRanges(m, 2 * k, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::memset(a[i] + (groups - 1) * T::kStepsInGroup, 0, T::kStepsInGroup * sizeof(float));
      row_scales[i] = A::Prepare(x.typed_data() + i * k, k, a[i]);
    }
  });
  RunAndWait(pool, prepare.count, prepare.task);

  const layers::Blocks blocks(m, n, k, Threads(pool));
  const int64_t step = EvenStep(groups, A::kDepth / kGroup, 1), depths = CeilDiv(groups, step);
  const int32_t* words = weights.typed_data();
  const Int8* group_scales = reinterpret_cast<const Int8*>(scales.typed_data());
  const RowsOf<float> result{y.typed_data(), n};
  return RunTasks(pool, blocks.Count(), [=, held = scratch](int64_t task) {
    const auto [rows, columns] = blocks.At(task);
    const int64_t panels = CeilDiv(columns.size, kPanel);
    for (int64_t i = 0; i < panels * depths; ++i) {
      // A few rows read the weights from end to end. More keep a block of x in the cache.
      const bool is_stream = m <= kFewRows;
      const Range panel = PieceOf(columns, is_stream ? i / depths : i % panels, kPanel);
      const Range depth = Piece(is_stream ? i % depths : i / panels, step, groups);
      const int64_t first = panel.begin * groups + depth.begin * kPanel;
      T{{a[rows.begin] + depth.begin * T::kStepsInGroup, stride},
        row_scales + rows.begin,
        words + first * T::kWordsInGroup,
        A::kBits == 4 ? group_scales + first : nullptr,
        depth.size,
        result.From(rows.begin, panel.begin),
        panel.size,
        depth.begin > 0}
          .RunAll(rows.size);
    }
    epilogue.Apply(rows, columns);
  });
}

// The weights have 4 bits if there are scales for their groups, and otherwise 8.
ffi::Future Dense(ffi::ThreadPool pool, Floats x, Words weights, Floats scale, Floats bias,
                  Floats second_scale, Floats second_bias, Floats residual, EpilogueOptions options,
                  Scales groups, bool in_integers, FloatsOut y) {
  const Epilogue epilogue(scale, bias, second_scale, second_bias, residual, options, *y);
  JPRIM_REQUIRE(epilogue.fits && OuterSize(x, 1) == OuterSize(*y, 1));
  const auto run = !in_integers   ? Run<InFloats>
                   : Size(groups) ? Run<InIntegers<4>>
                                  : Run<InIntegers<8>>;
  return run(pool, x, weights, groups, epilogue, *y);
}

JPRIM_KERNEL(linear_quantized, Dense,
             WithEpilogue<Words>().Arg<Scales>().Attr<bool>("in_integers").Ret<Floats>());

}  // namespace quantized
}  // namespace jprim
