// Attention. The backward kernel computes the weights, and dropout's mask, again.

#include "attention.h"

#include <cmath>

#include "softmax.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jprim::AttentionOptions, StructMember<bool>("shares_dropout"),
                                      StructMember<int32_t>("uniform_bits"),
                                      StructMember<float>("soft_cap"),
                                      StructMember<float>("mask_value"),
                                      StructMember<int32_t>("rounding"));

namespace jprim {
namespace attention {

using Predicates = ffi::Buffer<ffi::PRED>;
using Integers = ffi::Buffer<ffi::S32>;
using Keys = ffi::Buffer<ffi::U32>;
using Number = ffi::BufferR0<ffi::S32>;

// Hands out consecutive pieces of a thread's scratch.
struct Arena {
  float* next;
  RowsOf<float> Take(int64_t rows, int64_t stride) {
    return {std::exchange(next, next + rows * stride), stride};
  }
};

JPRIM_INLINE Vec FiniteOrZero(Vec x) { return Abs(x) < kInfinity ? x : Vec{}; }

// A weight of 0 would not keep an inf or a NaN out of a product.
RowsOf<const float> Cleaned(RowsOf<const float> rows, int64_t count, int64_t dim,
                            RowsOf<float> copy) {
  for (int64_t i = 0; i < count; ++i) {
    ForEachVector(0, dim, [row = rows[i], into = copy[i]](auto at) JPRIM_BODY {
      at.Store(into, FiniteOrZero(at.Load(row)));
    });
  }
  return copy;
}

// result = weights @ rows, over the block's span. Under a mask, that is done again without the infs
// and NaNs of `rows` if any have shown up, and the answer is then false.
bool SumOverKeys(const Attention& all, const Block& block, RowsOf<float> weights,
                 RowsOf<const float> rows, int64_t dim, RowsOf<float> copy, RowsOf<float> result) {
  const Range span = block.Span();
  Product product{block.Count(),
                  dim,
                  span.size,
                  Factor{weights.From(0, span.begin)},
                  Factor{rows.From(span.begin, 0)},
                  result};
  all.MultiplyByKeys(product);
  if (!all.IsMasked() || AreFinite(result, block.Count(), dim)) return true;
  product.b = Factor{Cleaned(rows.From(span.begin, 0), span.size, dim, copy)};
  all.MultiplyByKeys(product);
  return false;
}

// Adds each inf and NaN among the values to the queries that attend to it.
void AddFlaws(const Block& block, RowsOf<const float> values, int64_t dim, RowsOf<float> output) {
  for (int64_t key = block.Span().begin; key < block.Span().begin + block.Span().size; ++key) {
    if (AreFinite(values.From(key, 0), 1, dim)) continue;
    for (int64_t i = 0; i < block.Count(); ++i) {
      const Reach& reach = block.ReachOf(i);
      const int64_t place = key - reach.keys.begin;
      if (place < 0 || place >= reach.keys.size || !reach.Allows(place)) continue;
      for (int64_t d = 0; d < dim; ++d)
        output[i][d] += std::isfinite(values[key][d]) ? 0 : values[key][d];
    }
  }
}

ffi::Future Attend(ffi::ThreadPool& pool, const Attention& all, float* output,
                   Normalizers<float> found) {
  const int64_t blocks = CeilDiv(all.queries, kQueryBlock), stride = all.WeightStride();
  const int64_t dim = all.value_dim, scratch = kQueryBlock * stride + all.keys * dim;

  return RunWithScratch(
      pool, all.batch * all.heads * blocks, all.Cost(), scratch, [=](int64_t task, float* space) {
        Arena arena{space};
        const auto weights = arena.Take(kQueryBlock, stride), copy = arena.Take(all.keys, dim);
        Block block(all, task / blocks, Piece(task % blocks, kQueryBlock, all.queries));
        block.Weigh(weights, found);
        for (int64_t i = 0; all.dropout && i < block.Count(); ++i) {
          block.Drop(i, [row = weights[i], factor = all.dropout_factor](auto at, Ints kept)
                            JPRIM_BODY { at.Store(row, (kept ? at.Load(row) : Vec{}) * factor); });
        }
        const auto values = block.OfKeys(all.value, dim);
        const auto result = block.OfQueries(output, dim);
        if (!SumOverKeys(all, block, weights, values, dim, copy, result))
          AddFlaws(block, values, dim, result);
      });
}

// Turns one query's `slopes` from the gradient of its weights after dropout into that of its
// logits, times `scale`, and applies dropout to its weights.
void BackThroughSoftmax(const Attention& all, const Block& block, int64_t i, float scale,
                        float* weights, float* all_slopes, float* spare) {
  const float* all_shares = weights;
  if (all.dropout) {
    block.Drop(i, [=, factor = all.dropout_factor](auto at, Ints kept) JPRIM_BODY {
      const Vec share = at.Load(weights);
      at.Store(spare, share);
      at.Store(weights, (kept ? share : Vec{}) * factor);
      at.Store(all_slopes, (kept ? at.Load(all_slopes) : Vec{}) * factor);
    });
    all_shares = spare;
  }

  const Reach reach = block.ReachOf(i);
  const int64_t first = block.Span().begin, last = first + block.Span().size;
  const int64_t begin = reach.keys.size > 0 ? reach.keys.begin : last,
                end = begin + reach.keys.size;
  // The keys outside the run share the weight, but have no logit that a gradient could reach.
  double outside_mean = 0;
  for (const Range part : {Range{first, begin - first}, Range{end, last - end}}) {
    float* slopes = all_slopes + part.begin;
    if (reach.outside != 0) {
      outside_mean += reach.outside * Sum(part.size, [=](auto at) JPRIM_BODY {
                        return FiniteOrZero(at.Load(slopes));
                      });
    }
    std::fill_n(slopes, part.size, 0);
  }

  const float* shares = all_shares + begin;
  float* slopes = all_slopes + begin;
  const auto sums = Sums<3>(reach.keys.size, [=](auto at) JPRIM_BODY {
    const Vec slope = at.Load(slopes);
    return SoftmaxTerms(at.Load(shares), reach.Or(at, slope, FiniteOrZero(slope)));
  });
  const float mean = sums[0] + outside_mean, others_mean = sums[1] + outside_mean;
  const float others = sums[2] + reach.outside * (all.keys - reach.keys.size);
  ForEachVector(0, reach.keys.size, [=](auto at) JPRIM_BODY {
    const Vec slope = SoftmaxSlope(at.Load(shares), at.Load(slopes), mean, others_mean, others);
    at.Store(slopes, reach.Or(at, slope * scale, Vec{}));
  });
}

struct Gradients {
  // Those of the keys and values are [batch, keys, key_heads, parts, dim].
  float *query, *key, *value;
  int64_t parts;
  // Null unless it is wanted.
  float* logits;
  // A factor of all but the values' gradient.
  float scale;
};

ffi::Future AttendBack(ffi::ThreadPool& pool, const Attention& all, const float* doutput,
                       Normalizers<const float> known, Gradients d) {
  const int64_t stride = all.WeightStride(), dim = all.dim, value_dim = all.value_dim;
  const int64_t scratch = (3 * kQueryBlock + 1) * stride + std::max(all.keys, kQueryBlock) * dim;
  const int64_t blocks = CeilDiv(all.queries, kQueryBlock), group = all.heads / all.key_heads;
  const int64_t tasks_per_example = all.key_heads * d.parts;

  return RunWithScratch(
      pool, all.batch * tasks_per_example, all.Cost(), scratch, [=](int64_t task, float* space) {
        Arena arena{space};
        const auto weights = arena.Take(kQueryBlock, stride),
                   slopes = arena.Take(kQueryBlock, stride);
        const auto spare = arena.Take(1, stride), cap_slopes = arena.Take(kQueryBlock, stride);
        const auto copy = arena.Take(std::max(all.keys, kQueryBlock), dim);
        const int64_t own =
            task / tasks_per_example * all.keys * tasks_per_example + task % tasks_per_example;
        const RowsOf<float> dkeys{d.key + own * dim, tasks_per_example * dim};
        const RowsOf<float> dvalues{d.value + own * value_dim, tasks_per_example * value_dim};
        FillRows(dkeys, all.keys, dim);
        FillRows(dvalues, all.keys, value_dim);

        // The parts take turns, since later blocks of a causal head have more keys.
        for (int64_t turn = task % d.parts; turn < group * blocks; turn += d.parts) {
          Block block(all, task / d.parts * group + turn / blocks,
                      Piece(turn % blocks, kQueryBlock, all.queries));
          block.Reweigh(weights, known, cap_slopes);
          const auto [first, width] = block.Span();
          const int64_t count = block.Count();
          const Factor upstream{block.OfQueries(doutput, value_dim)};
          Multiply({count, width, value_dim, upstream,
                    Factor{block.OfKeys(all.value, value_dim).From(first, 0), true},
                    slopes.From(0, first)});
          for (int64_t i = 0; i < count; ++i) {
            BackThroughSoftmax(all, block, i, d.scale, weights[i], slopes[i], spare[0]);
            if (d.logits) {
              float* row = d.logits + (block.First() + i) * all.keys;
              std::fill_n(row, all.keys, 0);
              std::copy_n(slopes[i] + first, width, row + first);
            }
            if (all.options.soft_cap == 0) continue;
            const Reach reach = block.ReachOf(i);
            float *row = slopes[i] + reach.keys.begin, *factors = cap_slopes[i] + reach.keys.begin;
            ForEachVector(0, reach.keys.size, [=](auto at) JPRIM_BODY {
              at.Store(row, reach.Or(at, at.Load(row) * at.Load(factors), Vec{}));
            });
          }
          SumOverKeys(all, block, slopes, block.OfKeys(all.key, dim), dim, copy,
                      block.OfQueries(d.query, dim));
          auto queries = block.OfQueries(all.query, dim);
          if (all.IsMasked()) queries = Cleaned(queries, count, dim, copy);
          Multiply({width, dim, count, Factor{slopes.From(0, first), true}, Factor{queries},
                    dkeys.From(first, 0), true});
          Multiply({width, value_dim, count, Factor{weights.From(0, first), true}, upstream,
                    dvalues.From(first, 0), true});
        }
      });
}

// Checks the operands that both kernels take, and runs `body` on them. `numbers` holds the scale,
// and dropout's probability of keeping and its factor. Without dropout its key is empty.
template <typename Body>
ffi::Future WithAttention(Floats query, Floats key, Floats value, Floats bias, Predicates mask,
                          Integers bounds, Floats numbers, Keys dropout_key, Number shard,
                          AttentionOptions options, Body body) {
  const int64_t batch = OuterSize(query, 3), queries = AxisFromEnd(query, 2);
  const int64_t heads = AxisFromEnd(query, 1), dim = AxisFromEnd(query, 0);
  const int64_t keys = AxisFromEnd(key, 2), key_heads = AxisFromEnd(key, 1);
  const int64_t value_dim = AxisFromEnd(value, 0);
  JPRIM_REQUIRE(Size(query) > 0 && Size(key) > 0 && heads % key_heads == 0);
  JPRIM_REQUIRE(HaveSize(batch * keys * key_heads * dim, key));
  JPRIM_REQUIRE(HaveSize(batch * keys * key_heads * value_dim, value) && HaveSize(3, numbers));
  JPRIM_REQUIRE(Size(dropout_key) == 0 || Size(dropout_key) == 2);
  JPRIM_REQUIRE(options.uniform_bits == 23 || options.uniform_bits == 24);
  const PerQuery<float> biases(bias, {batch, heads, queries, keys});
  const PerQuery<uint8_t> masks(mask, {batch, heads, queries, keys});
  const PerQuery<int32_t> runs(bounds, {batch, heads, queries, 2});
  JPRIM_REQUIRE(biases.fits && masks.fits && runs.fits);

  const float* number = numbers.typed_data();
  const float scale = number[0], keep = number[1], factor = number[2];
  std::optional<Bernoulli> dropout;
  if (Size(dropout_key) > 0) dropout.emplace(dropout_key.typed_data(), keep, options.uniform_bits);
  return body(Attention{batch, queries, keys, heads, key_heads, dim, value_dim, query.typed_data(),
                        key.typed_data(), value.typed_data(), biases, masks, runs, scale, options,
                        dropout, factor, *shard.typed_data() * batch * heads});
}

// `Shared` are the parameters of WithAttention.
template <typename... Shared>
struct Handlers {
  static ffi::Future Forward(ffi::ThreadPool pool, Shared... shared, FloatsOut output,
                             FloatsOut peaks, FloatsOut log_totals) {
    return WithAttention(shared..., [&](const Attention& all) {
      const int64_t rows = all.batch * all.heads * all.queries;
      JPRIM_REQUIRE(HaveSize(rows * all.value_dim, *output) && HaveSize(rows, *peaks, *log_totals));
      return Attend(pool, all, output->typed_data(),
                    {peaks->typed_data(), log_totals->typed_data()});
    });
  }

  // The gradients of keys and values are still to be summed over their parts. That of the logits
  // may be empty. Unless it `scales`, those of queries and keys are still to be scaled.
  static ffi::Future Backward(ffi::ThreadPool pool, Shared... shared, Floats doutput, Floats peaks,
                              Floats log_totals, bool scales, FloatsOut dquery, FloatsOut dkey,
                              FloatsOut dvalue, FloatsOut dlogits) {
    return WithAttention(shared..., [&](const Attention& all) {
      const int64_t rows = all.batch * all.heads * all.queries, parts = AxisFromEnd(*dkey, 1);
      const int64_t key_rows = all.batch * all.keys * all.key_heads * parts;
      JPRIM_REQUIRE(HaveSize(rows * all.value_dim, doutput) && HaveSize(rows, peaks, log_totals));
      JPRIM_REQUIRE(HaveSize(rows * all.dim, *dquery) && parts > 0);
      JPRIM_REQUIRE(HaveSize(key_rows * all.dim, *dkey) &&
                    HaveSize(key_rows * all.value_dim, *dvalue));
      JPRIM_REQUIRE(Size(*dlogits) == 0 || HaveSize(rows * all.keys, *dlogits));
      return AttendBack(
          pool, all, doutput.typed_data(), {peaks.typed_data(), log_totals.typed_data()},
          {dquery->typed_data(), dkey->typed_data(), dvalue->typed_data(), parts,
           Size(*dlogits) > 0 ? dlogits->typed_data() : nullptr, scales ? all.scale : 1});
    });
  }
};

using AttentionHandlers = Handlers<Floats, Floats, Floats, Floats, Predicates, Integers, Floats,
                                   Keys, Number, AttentionOptions>;

auto WithAttentionOperands() {
  return WithPool()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Predicates>()
      .Arg<Integers>()
      .Arg<Floats>()
      .Arg<Keys>()
      .Arg<Number>()
      .Attr<AttentionOptions>("options");
}

JPRIM_KERNEL(dot_product_attention, AttentionHandlers::Forward,
             WithAttentionOperands().Ret<Floats>().Ret<Floats>().Ret<Floats>());
JPRIM_KERNEL(dot_product_attention_grad, AttentionHandlers::Backward,
             WithAttentionOperands()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<bool>("scales")
                 .Ret<Floats>()
                 .Ret<Floats>()
                 .Ret<Floats>()
                 .Ret<Floats>());

}  // namespace attention
}  // namespace jprim
