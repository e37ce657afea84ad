// An inverted bottleneck: a 1x1 convolution that expands, a depthwise one, and perhaps a 1x1 that
// projects. A thread takes a few lines at a time through all three, so the wide images stay in its
// cache.

#include "depthwise.h"
#include "partition.h"

namespace jprim {
namespace bottleneck {

// A band of the expanded image holds about so many floats.
constexpr int64_t kBand = 48 << 10;
// A thread with fewer lines would mostly repeat its neighbours' work.
constexpr int64_t kFewestLines = 7;

struct Block {
  Stencil stencil;
  int64_t in, hidden, out;
  const float *x, *taps;
  Weights expansion;
  std::optional<Weights> projection;
  Epilogue expanded, filtered, projected;
  float* y;

  const Stencil::Axis& Down() const { return stencil.axes[1]; }
  const Stencil::Axis& Across() const { return stencil.axes[2]; }

  int64_t BandHeight(int64_t width) const {
    return std::clamp<int64_t>(kBand / (Down().stride * Across().other * width), 1, Down().own);
  }
  int64_t ExpandedSize(int64_t width) const {
    return ((BandHeight(width) - 1) * Down().stride + Down().Reach() + 1) * Across().other * width;
  }

  // The lines of x that some lines of one image see.
  Range Seen(Range lines) const {
    const int64_t top = lines.begin % Down().own * Down().stride - Down().before;
    const int64_t bottom = top + (lines.size - 1) * Down().stride + Down().Reach() + 1;
    const int64_t begin = std::clamp<int64_t>(top, 0, Down().other);
    return {lines.begin / Down().own * Down().other + begin,
            std::clamp(bottom, begin, Down().other) - begin};
  }

  void Filter(Range lines, Range seen, Range channels, RowsOf<const float> from,
              RowsOf<float> into) const {
    const auto convolve = RunConvolver(Across(), {hidden, hidden, 1});
    const int64_t length = Across().own;
    std::vector<Tap> rows;
    for (int64_t line = 0; line < lines.size; ++line) {
      rows.clear();
      for (int64_t row = 0; row < Down().taps; ++row) {
        const int64_t partner = stencil.PartnerLine(lines.begin + line, row);
        if (partner >= 0)
          rows.push_back({row * Across().taps, (partner - seen.begin) * Across().other});
      }
      for (int64_t i = 0; i < length; i += kPixelsForward) {
        convolve({rows.data(), rows.data() + rows.size(), line * length + i,
                  std::min<int64_t>(length - i, kPixelsForward),
                  i * Across().stride - Across().before, Across().other},
                 channels, from, {taps + channels.begin, hidden},
                 filtered.IsShort() ? &filtered : nullptr, into);
      }
    }
    if (filtered.IsLong()) filtered.Apply(into, lines.size * length, channels);
  }

  void Project(RowsOf<const float> from, Range pixels, Range columns) const {
    Multiply({pixels.size,
              columns.size,
              hidden,
              {from},
              projection->From(0, columns.begin),
              RowsOf<float>{y, out}.From(pixels.begin, columns.begin),
              false,
              false,
              0,
              &projected,
              columns.begin});
  }

  // Some channels of some lines go into `image`. Without one they are all, and are projected.
  void Run(Range all_lines, Range channels, float* image, int64_t width, float* scratch) const {
    const int64_t line_size = Across().other * width, end = all_lines.begin + all_lines.size;
    Range held{0, 0};
    for (Range lines{all_lines.begin, 0}; (lines.begin += lines.size) < end;) {
      lines.size =
          std::min({BandHeight(width), end - lines.begin, Down().own - lines.begin % Down().own});
      const Range seen = Seen(lines);
      const int64_t kept = std::clamp<int64_t>(held.begin + held.size - seen.begin, 0, held.size);
      std::memmove(scratch, scratch + (held.size - kept) * line_size,
                   kept * line_size * sizeof(float));
      held = seen;
      Multiply({(seen.size - kept) * Across().other,
                channels.size,
                in,
                {{x + (seen.begin + kept) * Across().other * in, in}},
                expansion.From(0, channels.begin),
                {scratch + kept * line_size, width},
                false,
                false,
                0,
                &expanded,
                channels.begin});
      const Range pixels{lines.begin * Across().own, lines.size * Across().own};
      const RowsOf<float> into =
          image ? RowsOf<float>{image, hidden}.From(pixels.begin, channels.begin)
                : RowsOf<float>{scratch + ExpandedSize(width), width};
      Filter(lines, seen, channels, {scratch, width}, into);
      if (!image) Project(into, pixels, {0, out});
    }
  }
};

ffi::Future Run(ffi::ThreadPool& pool, const Block& block) {
  const int64_t lines = block.stencil.Lines(), pixels = block.stencil.Pixels(),
                hidden = block.hidden;
  const int64_t cost = pixels * hidden * (block.in + block.out + 32) / 16;
  const int64_t threads = ThreadsFor(pool, cost);
  // Threads that cannot have lines of their own share out the channels.
  int64_t down = std::clamp<int64_t>(lines / kFewestLines, 1, threads);
  while (threads % down != 0) --down;
  const int64_t width = RoundUp(CeilDiv(hidden, threads / down), kPanel),
                across = CeilDiv(hidden, width);
  if (threads > 1 && lines >= 4 * kFewestLines * threads) down = 2 * threads;
  const int64_t height = CeilDiv(lines, down);

  const bool projects_later = block.projection && across > 1;
  const auto filtered = Allocate(projects_later ? pixels * hidden : 0);
  if (!filtered) return OutOfMemory();
  float* const image = projects_later ? filtered.get() : block.projection ? nullptr : block.y;
  const auto task = [=](int64_t i, float* scratch) {
    block.Run(Piece(i / across, height, lines), Piece(i % across, width, hidden), image, width,
              scratch);
  };
  const Tasks tasks(threads, 1, pixels, block.out, hidden, Tasks::kPacked);
  const auto project = [=](int64_t i) {
    const Tasks::Task task = tasks.At(i);
    block.Project({filtered.get() + task.rows.begin * hidden, hidden}, task.rows, task.columns);
  };
  const int64_t scratch =
      block.ExpandedSize(width) + block.BandHeight(width) * block.Across().own * width;
  return RunWithScratch(pool, down * across, threads * kElementsPerTask, scratch, task,
                        {projects_later ? tasks.Count() : 0, project});
}

// The operands are the weights, the scales and the biases of each layer, and then the residual.
// Without a projection, its weights are empty.
ffi::Future Bottleneck(ffi::ThreadPool pool, Floats x, ffi::RemainingArgs operands,
                       EpilogueOptions first, EpilogueOptions second, EpilogueOptions third,
                       Steps steps, FloatsOut y) {
  constexpr int kInLayer = 5;
  JPRIM_REQUIRE(operands.size() == 3 * kInLayer + 1);
  for (size_t i = 0; i < operands.size(); ++i) JPRIM_REQUIRE(operands.get<Floats>(i).has_value());
  const auto floats = [&](int i) { return *operands.get<Floats>(i); };
  const Floats taps = floats(kInLayer);
  const int64_t in = AxisFromEnd(x, 0), hidden = AxisFromEnd(taps, 0), out = AxisFromEnd(*y, 0);
  JPRIM_REQUIRE(taps.dimensions().size() == 5 && AxisFromEnd(taps, 1) == 1 && hidden > 0);
  JPRIM_REQUIRE(Stencil::Fits(x, Steps(taps.dimensions().begin(), 3), *y, steps));
  const Stencil stencil(*y, taps, x, steps, true);
  JPRIM_REQUIRE(stencil.IsFlat() && RunConvolver(stencil.axes[2], {hidden, hidden, 1}));

  const auto weights = [&](int layer, int64_t k, int64_t n) {
    return Weights::In(*operands.get<ffi::AnyBuffer>(layer * kInLayer), Weights::kPanels, k, n);
  };
  bool fits = true;
  const auto inner = [&](int layer, EpilogueOptions options) {
    std::array<const float*, 4> affine{};
    for (int i = 0; i < 4; ++i) {
      const Floats vector = floats(layer * kInLayer + 1 + i);
      fits &= Size(vector) == 0 || Size(vector) == hidden;
      if (Size(vector) > 0) affine[i] = vector.typed_data();
    }
    return Epilogue(affine, options);
  };
  const auto expansion = weights(0, in, hidden), projection = weights(2, hidden, out);
  const Epilogue expanded = inner(0, first), filtered = inner(1, second);
  const auto last = [&](int i) { return floats(2 * kInLayer + 1 + i); };
  const Epilogue projected(last(0), last(1), last(2), last(3), last(4), third, *y);
  JPRIM_REQUIRE(fits && projected.fits && expansion && (projection || out == hidden));
  return Run(pool, {stencil, in, hidden, out, x.typed_data(), taps.typed_data(), *expansion,
                    projection, expanded, filtered, projected, y->typed_data()});
}

JPRIM_KERNEL(conv_bottleneck, Bottleneck,
             WithPool()
                 .Arg<Floats>()
                 .RemainingArgs()
                 .Attr<EpilogueOptions>("first")
                 .Attr<EpilogueOptions>("second")
                 .Attr<EpilogueOptions>("third")
                 .Attr<Steps>("steps")
                 .Ret<Floats>());

}  // namespace bottleneck
}  // namespace jprim
