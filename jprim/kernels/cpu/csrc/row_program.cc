// Runs dense layers and the elementwise work between them, once or for each step of a sequence.
// Rows do not depend on each other, so a team of threads takes some through the whole program.

#include "row_program.h"

#include <deque>

#include "partition.h"
#include "team.h"

namespace jprim {
namespace row_program {

constexpr int64_t kMostRows = 144;

struct Program {
  std::vector<ffi::AnyBuffer> buffers;
  std::vector<Step> steps;
  int64_t operands, rows, length, scratch_width;
  bool is_reversed;

  // Whether a place's elements lie inside its buffer, in every row and at every time.
  bool Holds(const Place& p, int64_t groups, int64_t columns) const {
    const auto has = [&](int64_t buffer, ffi::DataType type, int64_t last) {
      return buffer >= 0 && buffer < std::ptrdiff_t(buffers.size()) &&
             TypeOf(buffers[buffer]) == type && last < Size(buffers[buffer]);
    };
    const bool is_indexed = p.index_buffer != Place::kAbsent;
    const int64_t last = p.offset + (groups - 1) * p.group_stride + (columns - 1) * p.column_stride;
    if (p.buffer == Place::kScratch) return last < scratch_width;
    if (is_indexed && !has(p.index_buffer, ffi::S32, (length - 1) * p.index_stride)) return false;
    const int64_t latest = is_indexed ? p.last_index : length - 1;
    return has(p.buffer, ffi::F32, last + (rows - 1) * p.row_stride + latest * p.time_stride);
  }

  std::optional<Weights> WeightsOf(const Step& step) const {
    if (std::max(step.weights, step.group_scales) >= operands) return {};
    const auto* scales = step.group_scales >= 0 ? &buffers[step.group_scales] : nullptr;
    return Weights::In(buffers[step.weights], step.layout, step.inputs, step.columns, scales);
  }

  bool Fits(const Step& step) const {
    const auto is_fine = [&](const Place& p) {
      return p.buffer == Place::kAbsent || Holds(p, step.groups, step.columns);
    };
    if (!Holds(step.result, step.groups, step.kind == kSum ? 1 : step.columns)) return false;
    if (step.kind != kProduct) return is_fine(step.left) && is_fine(step.right);
    const auto weights = WeightsOf(step);
    return weights && weights->Takes(step.bits) && Holds(step.left, 1, step.inputs) &&
           std::all_of(step.affine, step.affine + 4, is_fine);
  }
};

bool IsProduct(const Step& step) { return step.kind == kProduct; }

EpilogueOptions OptionsOf(const Step& step) {
  const auto as_float = [](int64_t bits) { return ((Vec)(Bits{} + uint32_t(bits)))[0]; };
  return {int32_t(step.activation), as_float(step.low), as_float(step.high)};
}

// Some rows on their way through a program.
class Pass {
 public:
  Pass(const Program& program, Range rows, float* scratch)
      : program_(program), rows_(rows), scratch_(scratch) {}

  void Run(Team& team) {
    std::vector<std::pair<Weights, Tasks>> products;
    for (const Step& step : program_.steps) {
      if (step.kind != kProduct) continue;
      const Weights weights = *program_.WeightsOf(step);
      products.emplace_back(
          weights, Tasks(team.Size(), 1, rows_.size, step.columns, step.inputs,
                         Tasks::OfLayer(program_.rows, weights, step.bits), false, Tasks::kAwake));
    }
    for (int64_t turn = 0; turn < program_.length; ++turn) {
      time_ = program_.is_reversed ? program_.length - 1 - turn : turn;
      auto product = products.begin();
      for (const Step *step = program_.steps.data(), *end = step + program_.steps.size();
           step != end;) {
        if (step->kind == kProduct) {
          if (program_.length == 1 && product + 1 != products.end()) {
            const ffi::AnyBuffer& next =
                program_.buffers[std::find_if(step + 1, end, IsProduct)->weights];
            team.Expect(next.untyped_data(), next.size_bytes());
          }
          team.Run(product->second.Count(),
                   [&](int64_t i) { Multiply(*step, product->first, product->second.At(i)); });
          ++step, ++product;
          continue;
        }
        const Step* const first = step;
        int64_t cost = 0;
        for (; step != end && step->kind != kProduct; ++step) cost += step->groups * step->columns;
        const int64_t parts = std::min(team.Size(), 1 + rows_.size * cost / kFewestElements);
        const int64_t height = CeilDiv(rows_.size, parts);
        team.Run(CeilDiv(rows_.size, height), [&](int64_t i) {
          for (const Step* each = first; each != step; ++each)
            Apply(*each, Piece(i, height, rows_.size));
        });
      }
    }
  }

 private:
  // Fewer elements are not worth moving to another core's cache.
  static constexpr int64_t kFewestElements = 1 << 14;

  // The rows from `first` on, which is counted among this pass's own.
  RowsOf<float> At(const Place& p, int64_t first, int64_t group = 0) const {
    const int64_t offset = p.offset + group * p.group_stride, width = program_.scratch_width;
    if (p.buffer == Place::kScratch) return {scratch_ + first * width + offset, width};
    if (p.buffer == Place::kAbsent) return {nullptr, 0};
    int64_t time = time_;
    if (p.index_buffer != Place::kAbsent) {
      const int64_t index =
          DataOf<int32_t>(program_.buffers[p.index_buffer])[time * p.index_stride];
      time = std::clamp<int64_t>(index, 0, p.last_index);
    }
    float* data = static_cast<float*>(program_.buffers[p.buffer].untyped_data());
    return {data + time * p.time_stride + (rows_.begin + first) * p.row_stride + offset,
            p.row_stride};
  }

  void Multiply(const Step& step, const Weights& weights, Tasks::Task task) const {
    const auto [_, rows, columns, depth] = task;
    const auto affine = [&](int i) { return At(step.affine[i], 0).data; };
    const Epilogue epilogue({affine(0), affine(1), affine(2), affine(3)}, OptionsOf(step));
    jprim::Multiply({rows.size,
                     columns.size,
                     step.inputs,
                     {At(step.left, rows.begin)},
                     weights.From(0, columns.begin),
                     At(step.result, rows.begin).From(0, columns.begin),
                     false,
                     Streams(program_.rows, weights),
                     int32_t(step.bits),
                     &epilogue,
                     columns.begin});
  }

  template <typename Function>
  JPRIM_INLINE void Map(const Step& step, Range rows, Function function) const {
    const Place& other = step.right.buffer == Place::kAbsent ? step.left : step.right;
    for (int64_t group = 0; group < step.groups; ++group) {
      const auto as = At(step.left, rows.begin, group), bs = At(other, rows.begin, group);
      const auto results = At(step.result, rows.begin, group);
      for (int64_t i = 0; i < rows.size; ++i) {
        const float *a = as[i], *b = bs[i];
        ForEachVector(0, step.columns,
                      [&, y = results[i], a_moves = step.left.column_stride,
                       b_moves = other.column_stride](auto at) JPRIM_BODY {
                        at.Store(y, function(a_moves ? at.Load(a) : Splat(*a),
                                             b_moves ? at.Load(b) : Splat(*b)));
                      });
      }
    }
  }

  void Apply(const Step& step, Range rows) const {
    switch (step.kind) {
      case kAdd:
        return Map(step, rows, std::plus());
      case kSubtract:
        return Map(step, rows, std::minus());
      case kMultiply:
        return Map(step, rows, std::multiplies());
      case kDivide:
        return Map(step, rows, std::divides());
      case kMaximum:
        return Map(step, rows, [](Vec a, Vec b) JPRIM_BODY { return b != b ? b : AtLeast(a, b); });
      case kMinimum:
        return Map(step, rows, [](Vec a, Vec b) JPRIM_BODY { return b != b ? b : AtMost(a, b); });
      case kInverseRoot:
        return Map(step, rows, [](Vec a, Vec) JPRIM_BODY { return 1 / Sqrt(a); });
      case kCopy:
        return Copy(step, rows);
      case kActivate:
        return Activate(step, rows);
      case kSum:
        return AddUp(step, rows);
    }
  }

  void Copy(const Step& step, Range rows) const {
    Map(step, rows, [](Vec a, Vec) JPRIM_BODY { return a; });
  }

  void Activate(const Step& step, Range rows) const {
    Copy(step, rows);
    const Epilogue activation({}, OptionsOf(step));
    for (int64_t group = 0; group < step.groups; ++group)
      activation.Apply(At(step.result, rows.begin, group), rows.size, {0, step.columns});
  }

  void AddUp(const Step& step, Range rows) const {
    for (int64_t group = 0; group < step.groups; ++group) {
      const auto terms = At(step.left, rows.begin, group),
                 totals = At(step.result, rows.begin, group);
      for (int64_t i = 0; i < rows.size; ++i)
        *totals[i] =
            Sum(step.columns, [row = terms[i]](auto at) JPRIM_BODY { return at.Load(row); });
    }
  }

  const Program& program_;
  Range rows_;
  float* scratch_;
  int64_t time_ = 0;
};

ffi::Future Run(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::Span<const int64_t> code,
                int64_t rows, int64_t length, bool is_reversed, int64_t scratch_width,
                ffi::RemainingRets results) {
  Program program{{}, {}, int64_t(operands.size()), rows, length, scratch_width, is_reversed};
  for (size_t i = 0; i < operands.size(); ++i)
    program.buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i)
    program.buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  program.steps.resize(code.size() * sizeof(int64_t) / sizeof(Step));
  std::memcpy(program.steps.data(), code.begin(), program.steps.size() * sizeof(Step));
  JPRIM_REQUIRE(rows > 0 && length > 0);
  int64_t weights = 0;
  for (const Step& step : program.steps) {
    JPRIM_REQUIRE(program.Fits(step));
    weights += step.inputs * step.columns;
  }

  // Each team reads all the weights. Fewer rows repay that if they stay in its cache.
  constexpr int64_t kCachedWeights = 5 << 16;
  const int64_t fewest_rows = length > 1 && weights <= kCachedWeights ? kTileRows : 48;
  const int64_t cost = length * weights * (rows + kFewRows) / 16;
  const int64_t threads = ThreadsFor(pool, cost);
  int64_t teams = std::clamp<int64_t>(rows / fewest_rows, 1, threads);
  while (threads % teams != 0) --teams;
  const int64_t share = CeilDiv(rows, teams), height = EvenStep(share, kMostRows, 1);
  const auto scratch = Allocate(teams * height * scratch_width);
  if (!scratch) return OutOfMemory();
  std::deque<Team> all;
  for (int64_t i = 0; i < teams; ++i) all.emplace_back(threads / teams);
  RunAndWait(pool, threads, [&](int64_t thread) {
    const int64_t team = thread / (threads / teams);
    all[team].Join([&] {
      const Range own = Piece(team, share, rows);
      for (int64_t i = 0; i * height < own.size; ++i)
        Pass(program, PieceOf(own, i, height), scratch.get() + team * height * scratch_width)
            .Run(all[team]);
    });
  });
  return RunTasks(pool, 0, nullptr);
}

JPRIM_KERNEL(linear_rows, Run,
             WithPool()
                 .RemainingArgs()
                 .Attr<ffi::Span<const int64_t>>("code")
                 .Attr<int64_t>("rows")
                 .Attr<int64_t>("length")
                 .Attr<bool>("is_reversed")
                 .Attr<int64_t>("scratch_width")
                 .RemainingRets());

}  // namespace row_program
}  // namespace jprim
