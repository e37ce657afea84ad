// The weights of a block of queries: their products with the keys that they reach, and the softmax.

#include <cmath>

#include "activation.h"
#include "attention.h"

namespace jprim {
namespace {

float ExpOfNegativeNumber(float x) { return ExpOfNegative(Splat(x))[0]; }

// Takes a few rows at a time through each of the `passes`. On a short row a pass would mostly wait
// for the one before, whereas the processor can overlap those of different rows.
template <typename... Passes>
JPRIM_INLINE void InPasses(int64_t rows, int64_t keys, Passes... passes) {
  constexpr int64_t kCachedFloats = 2048;
  const int64_t step = CeilDiv(kCachedFloats, std::max<int64_t>(keys, 1));
  for (int64_t first = 0; first < rows; first += step) {
    const auto run = [&](auto pass) JPRIM_BODY {
      for (int64_t i = first; i < std::min(first + step, rows); ++i) pass(i);
    };
    (run(passes), ...);
  }
}

}  // namespace

Reach Block::FindReach(int64_t query) const {
  const Reach whole{
      {}, all_.bias.Row(example_, head_, query), all_.mask.Row(example_, head_, query), 0, 0};
  int64_t begin = 0, end = all_.keys;
  if (const int32_t* bounds = all_.bounds.Row(example_, head_, query)) {
    end = std::clamp<int64_t>(bounds[1], 0, all_.keys);
    begin = std::clamp<int64_t>(bounds[0], 0, end);
  }
  // A key outside the run gets the fill, so a bias of -inf ends it only where the two are alike.
  Reach trimming = whole;
  const float mask_value = all_.options.mask_value;
  if (std::isfinite(mask_value)) trimming.bias = nullptr;
  // A cache is mostly empty.
  while (whole.mask && end - begin >= kLanes &&
         !Any(IsNonzero(Full{end - kLanes}.Load(whole.mask))))
    end -= kLanes;
  while (begin < end && !trimming.Allows(end - 1)) --end;
  while (begin < end && !trimming.Allows(begin)) ++begin;
  // By default a query with every key masked averages all the values.
  const float fill = !std::isnan(mask_value) ? mask_value : begin < end ? -kInfinity : 0;
  return {{begin, end - begin},
          whole.bias ? whole.bias + begin : nullptr,
          whole.mask ? whole.mask + begin : nullptr,
          fill,
          0};
}

void Block::MultiplyQueriesAndKeys(RowsOf<float> products) {
  int64_t begin = all_.keys, end = 0;
  const bool are_alike = all_.bias.IsShared() && all_.mask.IsShared() && all_.bounds.IsShared();
  if (are_alike) std::fill_n(reaches_, Count(), FindReach(0));
  for (int64_t i = 0; i < Count(); ++i) {
    if (!are_alike) reaches_[i] = FindReach(queries_.begin + i);
    const Range keys = reaches_[i].keys;
    if (keys.size == 0) continue;
    begin = std::min(begin, keys.begin);
    end = std::max(end, keys.begin + keys.size);
  }
  span_ = begin < end ? Range{begin, end - begin} : Range{0, 0};
  // A few queries would wait for each key and value in turn, since those lie far apart.
  constexpr int64_t kMostPrefetched = 512;
  for (const auto& [array, dim] :
       {std::pair(all_.key, all_.dim), std::pair(all_.value, all_.value_dim)}) {
    const auto rows = OfKeys(array, dim).From(span_.begin, 0);
    for (int64_t i = 0; all_.queries <= kFewRows && i < std::min(span_.size, kMostPrefetched);
         ++i) {
      for (int64_t j = 0; j < dim; j += 16) __builtin_prefetch(rows[i] + j, 0, 2);
    }
  }
  all_.MultiplyByKeys({Count(), span_.size, all_.dim, Factor{OfQueries(all_.query, all_.dim)},
                       Factor{OfKeys(all_.key, all_.dim).From(span_.begin, 0), true},
                       products.From(0, span_.begin)});
}

// Turns the products of a run into logits, and returns the largest. It is not inlined, so that both
// kernels round alike.
__attribute__((noinline)) float Block::ToLogits(const Reach& given, float* row,
                                                float* cap_slopes) const {
  const Reach reach = given;
  const float cap = all_.options.soft_cap;
  const int32_t rounding = all_.options.rounding;
  if (cap > 0) {
    ForEachVector(0, reach.keys.size, [=, factor = all_.scale / cap](auto at) JPRIM_BODY {
      const Vec share = Tanh(at.Load(row) * factor);
      at.Store(row, share);
      if (cap_slopes) at.Store(cap_slopes, 1 - share * share);
    });
  }
  return Maximum(reach.keys.size, [=, scale = cap > 0 ? cap : all_.scale](auto at) JPRIM_BODY {
    Vec logit = at.Load(row) * scale;
    if (reach.bias) {
      const Vec bias = at.Load(reach.bias);
      logit = bias == -kInfinity ? bias : logit + bias;
    }
    if (rounding == kToBFloat16) logit = Widen<BFloat16>(Narrow<BFloat16>(logit));
    if (rounding == kToFloat16) logit = Widen<Float16>(Narrow<Float16>(logit));
    if (reach.mask) logit = IsNonzero(at.Load(reach.mask)) ? logit : Splat(reach.fill);
    at.Store(row, logit);
    return logit;
  });
}

// A fill that is not far below the peak gives every key a weight.
void Block::FillOutside(RowsOf<float> weights) {
  for (int64_t i = 0; i < Count(); ++i) {
    if (reaches_[i].outside != 0) span_ = {0, all_.keys};
  }
  const int64_t end = span_.begin + span_.size;
  for (int64_t i = 0; i < Count(); ++i) {
    if (reaches_[i].keys.size == span_.size) continue;
    const Range keys = reaches_[i].keys.size > 0 ? reaches_[i].keys : Range{end, 0};
    std::fill(weights[i] + span_.begin, weights[i] + keys.begin, reaches_[i].outside);
    std::fill(weights[i] + keys.begin + keys.size, weights[i] + end, reaches_[i].outside);
  }
}

void Block::Weigh(RowsOf<float> weights, Normalizers<float> found) {
  MultiplyQueriesAndKeys(weights);
  float *const peaks = found.peaks + First(), totals[kQueryBlock];
  const auto run_of = [&](int64_t i) JPRIM_BODY { return weights[i] + reaches_[i].keys.begin; };
  const auto find_peak = [&](int64_t i) JPRIM_BODY {
    const Reach& reach = reaches_[i];
    peaks[i] = std::max(ToLogits(reach, run_of(i), nullptr),
                        reach.keys.size < all_.keys ? reach.fill : -kInfinity);
  };
  const auto exponentiate = [&](int64_t i) JPRIM_BODY {
    Reach& reach = reaches_[i];
    const int64_t others = all_.keys - reach.keys.size;
    reach.outside = others > 0 ? ExpOfNegativeNumber(reach.fill - peaks[i]) : 0;
    totals[i] = others * reach.outside +
                Sum(reach.keys.size, [row = run_of(i), peak = peaks[i]](auto at) JPRIM_BODY {
                  const Vec weight = ExpOfNegative(at.Load(row) - peak);
                  at.Store(row, weight);
                  return weight;
                });
  };
  const auto normalize = [&](int64_t i) JPRIM_BODY {
    Reach& reach = reaches_[i];
    ForEachVector(0, reach.keys.size, [row = run_of(i), share = 1 / totals[i]](auto at) JPRIM_BODY {
      at.Store(row, at.Load(row) * share);
    });
    if (reach.outside != 0) reach.outside /= totals[i];
    found.log_totals[First() + i] = std::log(totals[i]);
  };
  InPasses(Count(), span_.size, find_peak, exponentiate, normalize);
  FillOutside(weights);
}

void Block::Reweigh(RowsOf<float> weights, Normalizers<const float> known,
                    RowsOf<float> cap_slopes) {
  MultiplyQueriesAndKeys(weights);
  float shares[kQueryBlock];
  const auto to_logits = [&](int64_t i) JPRIM_BODY {
    const Reach& reach = reaches_[i];
    ToLogits(reach, weights[i] + reach.keys.begin, cap_slopes[i] + reach.keys.begin);
    shares[i] = std::exp(-known.log_totals[First() + i]);
  };
  const auto exponentiate = [&](int64_t i) JPRIM_BODY {
    const Reach reach = reaches_[i];
    float* row = weights[i] + reach.keys.begin;
    const float peak = known.peaks[First() + i], share = shares[i];
    ForEachVector(0, reach.keys.size, [=](auto at) JPRIM_BODY {
      at.Store(row, ExpOfNegative(AtMost(at.Load(row) - peak, Vec{})) * share);
    });
    // A query's NaN spreads over its whole softmax, but must not reach a key masked from it.
    if (std::isnan(share)) {
      ForEachVector(0, reach.keys.size,
                    [=](auto at) JPRIM_BODY { at.Store(row, reach.Or(at, at.Load(row), Vec{})); });
    } else if (reach.keys.size < all_.keys) {
      reaches_[i].outside = ExpOfNegativeNumber(std::min(reach.fill - peak, 0.0f)) * share;
    }
  };
  InPasses(Count(), span_.size, to_logits, exponentiate);
  FillOutside(weights);
}

}  // namespace jprim
