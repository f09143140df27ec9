// Softmax for FP8 P times FP8 V, summed inside Hopper's tensor cores.
//
// P = 2 ^ (logit - reference). The reference moves only when P would overflow, so most blocks need no
// shuffle and no rescaling. Eight more channels of ones in V make the product sum the rounded P too. The FP8
// accumulator keeps 14 bits, so after a window of blocks its sums join float32 totals in shared memory. The next window
// starts from a reference of its own, which also saves quiet keys from underflowing beside one that dominates.
#pragma once
#include "attention_softmax.cuh"

template <int OWNERS>
struct Fp8Softmax {
  static constexpr float FRESH_PEAK = 6.f, HIGHEST_PEAK = 8.8f;  // in base 2; FP8 ends at 448

  // The last entry holds the two rows' references and denominators.
  using Totals = float4[OUT_WORDS / 4 + 1][OWNERS];
  Totals& totals;
  float sums[OUT_WORDS + 4] = {}, denominators[2] = {}, references[2] = {NO_REFERENCE, NO_REFERENCE};

  DEVICE Fp8Softmax(Totals& totals) : totals(totals) {
    UNROLL for (int i = 0; i < OUT_WORDS / 4; ++i) totals[i][threadIdx.x] = {};
    totals[OUT_WORDS / 4][threadIdx.x] = {NO_REFERENCE, NO_REFERENCE, 0.f, 0.f};
  }

  // If `first` is set in a window's first block, the product must overwrite the sums; else they are cleared here.
  template <class Ready>
  DEVICE void probabilities(Scores scores, bool first, u32 (&p)[16], Ready ready) {
    const float peaks[2] = {scores.peak(0), scores.peak(1)};
    if (__any_sync(ALL_LANES, too_high(peaks[0], 0) || too_high(peaks[1], 1))) move_references(peaks, first);
    const float offsets[2] = {-references[0], -references[1]};
    scores.exponentiate(offsets, p, [](auto... x) { return pack_fp8(x...); }, ready);
  }

  // Comes after each block's product.
  DEVICE void count(float even) {
    UNROLL for (int r = 0; r < 2; ++r) {
      denominators[r] = fmaf(sums[OUT_WORDS + 2 * r], even, denominators[r]);
      sums[OUT_WORDS + 2 * r] *= 0.f;  // assigning a constant makes ptxas serialise the wgmmas
    }
  }

  // Afterwards the sums and the totals both hold everything so far. Returns their references and denominators.
  DEVICE float4 close_window() {
    float4& state = totals[OUT_WORDS / 4][threadIdx.x];
    const float4 held = state;
    const float2 top = {fmaxf(held.x, references[0]), fmaxf(held.y, references[1])};
    const float2 older = {fast_exp2(held.x - top.x), fast_exp2(held.y - top.y)};
    const float2 newer = {fast_exp2(references[0] - top.x), fast_exp2(references[1] - top.y)};
    const float2 all = {fmaf(held.z, older.x, denominators[0] * newer.x),
                        fmaf(held.w, older.y, denominators[1] * newer.y)};
    state = {top.x, top.y, all.x, all.y};
    UNROLL for (int i = 0; i < OUT_WORDS; i += 4) {
      float4& total = totals[i / 4][threadIdx.x];
      const float4 t = total;
      sums[i] = fmaf(t.x, older.x, sums[i] * newer.x), sums[i + 1] = fmaf(t.y, older.x, sums[i + 1] * newer.x);
      sums[i + 2] = fmaf(t.z, older.y, sums[i + 2] * newer.y), sums[i + 3] = fmaf(t.w, older.y, sums[i + 3] * newer.y);
      total = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    references[0] = references[1] = NO_REFERENCE;
    return {top.x, top.y, all.x, all.y};
  }

  DEVICE bool too_high(float peak, int r) const { return peak > references[r] + HIGHEST_PEAK; }

  // A row moves only for its own sake, so its result does not depend on which rows share its warp.
  DEVICE void move_references(const float (&peaks)[2], bool first) {
    float factors[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float peak = quad_max(peaks[r]), reference = too_high(peak, r) ? peak - FRESH_PEAK : references[r];
      factors[r] = fast_exp2(references[r] - reference);
      references[r] = reference, denominators[r] *= factors[r];
    }
    if (first) return;
    UNROLL for (int i = 0; i < OUT_WORDS; ++i) sums[i] *= factors[i / 2 % 2];
  }
};
