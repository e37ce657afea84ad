// Attention. The backward kernel computes the weights, and dropout's mask, again.

#include "attention.h"

namespace jprim {

RowsOf<const float> Head::Cleaned(RowsOf<const float> rows, int64_t count, int64_t dim, float* copy,
                                  float* flaws) const {
  const bool cleans = all_.IsMasked();
  for (int64_t i = 0; i < count; ++i) {
    Vec flaw{};
    ForEachVector(0, dim, [&, row = rows[i]](auto at) JPRIM_BODY {
      const Vec x = at.Load(row);
      if (cleans) flaw += x * 0;
      at.Store(copy + i * dim, cleans ? (Abs(x) < kInfinity ? x : Vec{}) : x);
    });
    if (flaws) flaws[i] = Across(flaw, [](auto a, auto b) JPRIM_BODY { return a + b; });
  }
  return {copy, dim};
}

int64_t Head::Weigh(Range queries, const float* flaws, RowsOf<float> weights,
                    Reach* reaches) const {
  int64_t width = 0;
  for (int64_t i = 0; i < queries.size; ++i) {
    const int64_t query = queries.begin + i;
    Reach reach{all_.bias.Row(example_, head_, query), all_.mask.Row(example_, head_, query),
                all_.is_causal ? std::min(query + 1, all_.keys) : all_.keys};
    while (reach.end > 0 && !reach.Allows(reach.end - 1)) --reach.end;
    reaches[i] = reach;
    // A query with every key masked averages all the values.
    width = std::max(width, reach.end > 0 ? reach.end : all_.keys);
  }
  Multiply({queries.size, width, all_.dim,
            Factor{OfQueries(all_.query, all_.dim).From(queries.begin, 0)},
            Factor{OfKeys(all_.key, all_.dim), true}, weights});

  const float scale = all_.scale;
  for (int64_t i = 0; i < queries.size; ++i) {
    const Reach reach = reaches[i];
    float* row = weights[i];
    const float peak = Maximum(reach.end, [=](auto at) JPRIM_BODY {
      Vec logit = at.Load(row) * scale + at.Load(flaws);
      if (reach.bias) logit += at.Load(reach.bias);
      logit = reach.Or(at, logit, -kInfinity);
      at.Store(row, logit);
      return logit;
    });
    const float total = Sum(reach.end, [=](auto at) JPRIM_BODY {
      const Vec weight = ExpOfNegative(at.Load(row) - peak);
      at.Store(row, weight);
      return weight;
    });
    ForEachVector(0, reach.end, [=, share = 1 / total](auto at) JPRIM_BODY {
      at.Store(row, at.Load(row) * share);
    });
    std::fill(row + reach.end, row + width, reach.end > 0 ? 0 : 1.0f / all_.keys);
  }
  return width;
}

namespace {

using Predicates = ffi::Buffer<ffi::PRED>;
using Keys = ffi::Buffer<ffi::U32>;
using Number = ffi::BufferR0<ffi::S32>;

// Hands out consecutive pieces of a thread's scratch.
struct Arena {
  float* next;
  float* Take(int64_t size) { return std::exchange(next, next + size); }
};

ffi::Future Attend(ffi::ThreadPool& pool, const Attention& all, float* output) {
  // Enough queries to repay a task's copy of the values.
  constexpr int64_t kQueriesPerTask = 4 * kQueryBlock;
  const int64_t pieces = CeilDiv(all.queries, kQueriesPerTask), stride = all.WeightStride();
  const int64_t scratch = kQueryBlock * stride + all.keys * (all.value_dim + 1);

  return RunWithScratch(
      pool, all.batch * all.heads * pieces, all.Cost(), scratch, [=](int64_t task, float* space) {
        const Head head(all, task / pieces);
        Arena arena{space};
        const RowsOf<float> weights{arena.Take(kQueryBlock * stride), stride};
        float* flaws = arena.Take(all.keys);
        const auto values =
            head.Cleaned(head.OfKeys(all.value, all.value_dim), all.keys, all.value_dim,
                         arena.Take(all.keys * all.value_dim), flaws);
        const Range piece = Piece(task % pieces, kQueriesPerTask, all.queries);
        for (int64_t done = 0; done < piece.size; done += kQueryBlock) {
          const Range block{piece.begin + done, std::min(kQueryBlock, piece.size - done)};
          Reach reaches[kQueryBlock];
          const int64_t width = head.Weigh(block, flaws, weights, reaches);
          for (int64_t i = 0; all.dropout && i < block.size; ++i) {
            head.Drop(block.begin + i, width,
                      [row = weights[i], factor = all.dropout_factor](auto at, Ints kept)
                          JPRIM_BODY { at.Store(row, (kept ? at.Load(row) : Vec{}) * factor); });
          }
          Multiply({block.size, all.value_dim, width, Factor{weights}, Factor{values},
                    head.OfQueries(output, all.value_dim).From(block.begin, 0)});
        }
      });
}

// Turns one query's `slopes` from the gradient of its weights after dropout into that of its
// logits, and applies dropout to its weights.
void BackThroughSoftmax(const Attention& all, const Head& head, int64_t query, Reach reach,
                        int64_t width, float* weights, float* slopes, float* spare) {
  const float* shares = weights;
  if (all.dropout) {
    head.Drop(query, width, [=, factor = all.dropout_factor](auto at, Ints kept) JPRIM_BODY {
      const Vec share = at.Load(weights);
      at.Store(spare, share);
      at.Store(weights, (kept ? share : Vec{}) * factor);
      at.Store(slopes, (kept ? at.Load(slopes) : Vec{}) * factor);
    });
    shares = spare;
  }
  const float mean = Sum(reach.end, [=](auto at) JPRIM_BODY {
    return at.Load(shares) * reach.Or(at, at.Load(slopes), 0);
  });
  ForEachVector(0, reach.end, [=](auto at) JPRIM_BODY {
    at.Store(slopes, reach.Or(at, at.Load(shares) * (at.Load(slopes) - mean), 0));
  });
  std::fill(slopes + reach.end, slopes + width, 0);
}

struct Gradients {
  float *query, *key, *value;
  // Null unless it is wanted.
  float* logits;
};

ffi::Future AttendBack(ffi::ThreadPool& pool, const Attention& all, const float* doutput,
                       Gradients d) {
  const int64_t stride = all.WeightStride(), dim = all.dim, value_dim = all.value_dim;
  const int64_t scratch =
      (2 * kQueryBlock + 2) * stride + all.keys * (dim + value_dim) + kQueryBlock * dim;

  return RunWithScratch(
      pool, all.batch * all.heads, all.Cost(), scratch, [=](int64_t index, float* space) {
        const Head head(all, index);
        Arena arena{space};
        const RowsOf<float> weights{arena.Take(kQueryBlock * stride), stride};
        const RowsOf<float> slopes{arena.Take(kQueryBlock * stride), stride};
        float *flaws = arena.Take(stride), *spare = arena.Take(stride);
        float* query_copy = arena.Take(kQueryBlock * dim);
        const auto keys =
            head.Cleaned(head.OfKeys(all.key, dim), all.keys, dim, arena.Take(all.keys * dim));
        const auto values = head.Cleaned(head.OfKeys(all.value, value_dim), all.keys, value_dim,
                                         arena.Take(all.keys * value_dim), flaws);
        const auto dkeys = head.OfOwnKeys(d.key, dim), dvalues = head.OfOwnKeys(d.value, value_dim);
        FillRows(dkeys, all.keys, dim);
        FillRows(dvalues, all.keys, value_dim);

        for (int64_t first = 0; first < all.queries; first += kQueryBlock) {
          const int64_t count = std::min(kQueryBlock, all.queries - first);
          Reach reaches[kQueryBlock];
          const int64_t width = head.Weigh({first, count}, flaws, weights, reaches);
          const Factor upstream{head.OfQueries(doutput, value_dim).From(first, 0)};
          Multiply({count, width, value_dim, upstream, Factor{values, true}, slopes});
          for (int64_t i = 0; i < count; ++i) {
            BackThroughSoftmax(all, head, first + i, reaches[i], width, weights[i], slopes[i],
                               spare);
            if (!d.logits) continue;
            float* row = d.logits + (index * all.queries + first + i) * all.keys;
            std::fill(std::copy_n(slopes[i], width, row), row + all.keys, 0);
          }
          const auto queries =
              head.Cleaned(head.OfQueries(all.query, dim).From(first, 0), count, dim, query_copy);
          Multiply({count, dim, width, Factor{slopes}, Factor{keys},
                    head.OfQueries(d.query, dim).From(first, 0)});
          Multiply({width, dim, count, Factor{slopes, true}, Factor{queries}, dkeys, true});
          Multiply({width, value_dim, count, Factor{weights, true}, upstream, dvalues, true});
        }
      });
}

// Checks the operands that both kernels take, and runs `body` on them. `numbers` holds the scale,
// and dropout's probability of keeping and its factor. Without dropout its key is empty.
template <typename Body>
ffi::Future WithAttention(Floats query, Floats key, Floats value, Floats bias, Predicates mask,
                          Floats numbers, Keys dropout_key, Number shard, bool is_causal,
                          bool shares_dropout, int32_t uniform_bits, Body body) {
  const int64_t batch = OuterSize(query, 3), queries = AxisFromEnd(query, 2);
  const int64_t heads = AxisFromEnd(query, 1), dim = AxisFromEnd(query, 0);
  const int64_t keys = AxisFromEnd(key, 2), key_heads = AxisFromEnd(key, 1);
  const int64_t value_dim = AxisFromEnd(value, 0);
  JPRIM_REQUIRE(Size(query) > 0 && Size(key) > 0 && heads % key_heads == 0);
  JPRIM_REQUIRE(HaveSize(batch * keys * key_heads * dim, key));
  JPRIM_REQUIRE(HaveSize(batch * keys * key_heads * value_dim, value) && HaveSize(3, numbers));
  JPRIM_REQUIRE(Size(dropout_key) == 0 || Size(dropout_key) == 2);
  JPRIM_REQUIRE(uniform_bits == 23 || uniform_bits == 24);
  const PerLogit<float> biases(bias, {batch, heads, queries, keys});
  const PerLogit<uint8_t> masks(mask, {batch, heads, queries, keys});
  JPRIM_REQUIRE(biases.fits && masks.fits);

  const float* number = numbers.typed_data();
  const float scale = number[0], keep = number[1], factor = number[2];
  std::optional<Bernoulli> dropout;
  if (Size(dropout_key) > 0) dropout.emplace(dropout_key.typed_data(), keep, uniform_bits);
  return body(Attention{batch, queries, keys, heads, key_heads, dim, value_dim, query.typed_data(),
                        key.typed_data(), value.typed_data(), biases, masks, scale, is_causal,
                        dropout, factor, shares_dropout ? 0 : queries * keys,
                        *shard.typed_data() * batch * heads});
}

// `Shared` are the parameters of WithAttention.
template <typename... Shared>
struct Handlers {
  static ffi::Future Forward(ffi::ThreadPool pool, Shared... shared, FloatsOut output) {
    return WithAttention(shared..., [&](const Attention& all) {
      JPRIM_REQUIRE(HaveSize(all.batch * all.queries * all.heads * all.value_dim, *output));
      return Attend(pool, all, output->typed_data());
    });
  }

  // The gradients of queries and keys are still to be scaled, and those of keys and values to be
  // summed over the query heads that share them. That of the logits may be empty.
  static ffi::Future Backward(ffi::ThreadPool pool, Shared... shared, Floats doutput,
                              FloatsOut dquery, FloatsOut dkey, FloatsOut dvalue,
                              FloatsOut dlogits) {
    return WithAttention(shared..., [&](const Attention& all) {
      const int64_t heads = all.batch * all.heads;
      JPRIM_REQUIRE(HaveSize(heads * all.queries * all.value_dim, doutput));
      JPRIM_REQUIRE(HaveSize(heads * all.queries * all.dim, *dquery));
      JPRIM_REQUIRE(HaveSize(heads * all.keys * all.dim, *dkey));
      JPRIM_REQUIRE(HaveSize(heads * all.keys * all.value_dim, *dvalue));
      JPRIM_REQUIRE(Size(*dlogits) == 0 || HaveSize(heads * all.queries * all.keys, *dlogits));
      return AttendBack(pool, all, doutput.typed_data(),
                        {dquery->typed_data(), dkey->typed_data(), dvalue->typed_data(),
                         Size(*dlogits) > 0 ? dlogits->typed_data() : nullptr});
    });
  }
};

using AttentionHandlers =
    Handlers<Floats, Floats, Floats, Floats, Predicates, Floats, Keys, Number, bool, bool, int32_t>;

auto WithAttentionOperands() {
  return WithPool()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Predicates>()
      .Arg<Floats>()
      .Arg<Keys>()
      .Arg<Number>()
      .Attr<bool>("is_causal")
      .Attr<bool>("shares_dropout")
      .Attr<int32_t>("uniform_bits");
}

JPRIM_KERNEL(dot_product_attention, AttentionHandlers::Forward,
             WithAttentionOperands().Ret<Floats>());
JPRIM_KERNEL(
    dot_product_attention_grad, AttentionHandlers::Backward,
    WithAttentionOperands().Arg<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());

}  // namespace
}  // namespace jprim
