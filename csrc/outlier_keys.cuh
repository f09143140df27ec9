// A key far louder than its neighbours has logits in the hundreds, where 8-bit Q and K are wrong by whole units, and
// it would take all the range of the scale that it shares. So the attention kernels see only a stand-in: its codes at
// the neighbours' scale. Its own scale and eight more bits are kept aside, and afterwards each query's output is corrected:
// the stand-in's weight goes, and the key's true weight comes, from unquantised Q.
// Threads are laid out as in norm_rope.cuh.
#pragma once
#include "attention_layout.cuh"
#include "norm_rope.cuh"

// An ordinary group's peak is about 4 * sqrt(HEAD_DIM), as keys are near unit size before their rotation.
constexpr float OUTLIER_PEAK = HEAD_DIM == 128 ? 181.f : 128.f, OUTLIER_RATIO = 3.f, FINE_STEPS = 254.f;

DEVICE float code_at(uint2 codes, int e) { return i8((e < 4 ? codes.x : codes.y) >> e % 4 * 8); }

DEVICE uint2* key_codes(u8* tile, int key, int chunk) {
  return reinterpret_cast<uint2*>(tile + swizzled<HEAD_DIM>(key_row(key % BLOCK), first_channel(chunk)));
}

DEVICE uint2* fine_codes(OutlierKey& outlier, int chunk) { return reinterpret_cast<uint2*>(outlier.fine + first_channel(chunk)); }

DEVICE uint2 fine_codes_of(const float (&v)[8], float inverse) {
  const auto fine = [&](int e) { return (__fmul_rn(v[e], inverse) - rintf(v[e] * inverse)) * FINE_STEPS; };
  return {pack_s8(fine(0), fine(1), fine(2), fine(3)), pack_s8(fine(4), fine(5), fine(6), fine(7))};
}

// One query's output, and the sum of its weights, as shares of 2 ^ top.
struct Correction {
  const Blocks& kv;
  const i64 stored_head;
  const float log_total;
  const u16* biases;  // only with KEY_BIASES: this sequence's, float16
  float top = log_total, total = 1.f;
  Head sums;

  // `q` is balanced, rotated and scaled, so that its product with a key is a logit in base 2.
  DEVICE void take_outlier_keys(const Head& q, bool fp8_values) {
    const int groups = (int(kv.length) + BLOCK - 1) / BLOCK * 4;
    _Pragma("unroll 1") for (int first = 0; first < groups; first += 32) {
      const int group = first + threadIdx.x % 32;
      const int key = group < groups ? kv.notes[stored_head * kv.capacity + group / 4].outlier[group % 4].key : NO_KEY;
      for (u32 found = __ballot_sync(ALL_LANES, key != NO_KEY && key < int(kv.length)); found; found &= found - 1)
        take(q, __shfl_sync(ALL_LANES, key, __ffs(found) - 1), fp8_values);
    }
  }

  DEVICE void take(const Head& q, int key, bool fp8_values) {
    const i64 block = stored_head * kv.capacity + key / BLOCK;
    BlockNotes& notes = kv.notes[block];
    OutlierKey& outlier = notes.outlier[key / 4 % 4];
    float coarse = 0, fine = 0;
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const uint2 codes = *key_codes(kv.keys + block * TILE_BYTES, key, c), finer = *fine_codes(outlier, c);
      UNROLL for (int e = 0; e < 8; ++e)
        coarse = fmaf(q[c][e], code_at(codes, e), coarse), fine = fmaf(q[c][e], code_at(finer, e), fine);
    }
    coarse = quad_sum(coarse);
    const auto biased = [&](float logit) { return KEY_BIASES ? logit + Half::unpack(biases[key]).x : logit; };
    const float logit = biased(fmaf(quad_sum(fine), 1 / FINE_STEPS, coarse) * outlier.scale);
    const float stand_in = fminf(biased(coarse * notes.scales.key[key / 4 % 4]), log_total);
    const float new_top = fmaxf(top, logit), kept = fast_exp2(top - new_top);
    const float weight = fast_exp2(logit - new_top) - fast_exp2(stand_in - new_top);
    top = new_top, total = fmaf(total, kept, weight);

    const float* statistics = kv.statistics + stored_head * STATISTICS * HEAD_DIM;
    const float step = notes.scales.value_step(key % BLOCK), centred = notes.scales.even;
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      float means[8], gains[8];
      load8_floats(statistics + V_MEAN * HEAD_DIM + first_channel(c), means);
      load8_floats(statistics + V_GAIN * HEAD_DIM + first_channel(c), gains);
      UNROLL for (int e = 0; e < 8; ++e) {
        const u8 code = kv.values[block * TILE_BYTES + swizzled<BLOCK>(first_channel(c) + e, key % BLOCK)];
        const float value = fmaf(decoded(code, fp8_values) * step, fast_reciprocal(gains[e]), means[e] * centred);
        sums[c][e] = fmaf(sums[c][e], kept, weight * value);
      }
    }
  }
};

DEVICE void correct(const Blocks& kv, i64 stored_head, const Head& q, float log_total, const u16* biases,
                    bool fp8_values, u16* out, bool present) {
  Correction row = {kv, stored_head, log_total, biases};
  UNROLL for (int c = 0; c < CHUNKS; ++c)
    unpack8<ELEMENT>(*reinterpret_cast<const uint4*>(out + first_channel(c)), row.sums[c]);
  row.take_outlier_keys(q, fp8_values);
  // If stand-ins had nearly all the weight, what is left of the others' is mostly rounding.
  const float share = fast_reciprocal(max_or_nan(row.total, 1.f / 64));
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    UNROLL for (int e = 0; e < 8; ++e) row.sums[c][e] = saturated<ELEMENT>(row.sums[c][e] * share);
    if (present) *reinterpret_cast<uint4*>(out + first_channel(c)) = pack8<ELEMENT>(row.sums[c]);
  }
}
