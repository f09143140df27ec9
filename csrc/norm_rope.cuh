// RMS norm and RoPE of one token's head, spread over a quad: lane t holds channels 32 * c + 8 * t + e as v[c][e].
// That spread, the order of the sums and the roundings are those of comfy-kitchen's kernel, so the bits are too.
#pragma once
#include "common.cuh"

enum HeadNorm { NO_HEAD_NORM, EACH_HEAD, ALL_HEADS };

constexpr int CHUNKS = HEAD_DIM / 32;
using Head = float[CHUNKS][8];

DEVICE int first_channel(int chunk) { return 32 * chunk + threadIdx.x % 4 * 8; }

DEVICE float head_mean_square(const Head& v) {
  float sums[8] = {};
  UNROLL for (int e = 0; e < 8; ++e) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) sums[e] = fmaf(v[c][e], v[c][e], sums[e]);
    sums[e] += __shfl_xor_sync(ALL_LANES, sums[e], 2);
    sums[e] += __shfl_xor_sync(ALL_LANES, sums[e], 1);
  }
  return (((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))) * (1.f / HEAD_DIM);
}

DEVICE void normalise(Head& v, float mean_square, float eps, const u16* weight) {
  const float gain = fast_rsqrt(mean_square + eps);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    float weights[8];
    unpack8<ELEMENT>(load16(weight + first_channel(c)), weights);
    UNROLL for (int e = 0; e < 8; ++e) v[c][e] = v[c][e] * gain * weights[e];
    round8<ELEMENT>(v[c]);
  }
}

// A token's rotation, held in registers for all of its heads: the table is up to four times the size of one head.
// The first 2 * PAIRS channels turn. A pair is (2i, 2i + 1), or with SPLIT_HALF (i, i + PAIRS).
struct Rope {
  static_assert(PAIRS % 16 == 0 && 2 * PAIRS <= HEAD_DIM, "whole chunks turn");
  static constexpr int TURNING = PAIRS / 16;
  float own[TURNING + !TURNING][8], other[TURNING + !TURNING][8];

  // `table` is this token's [PAIRS, 2, 2].
  DEVICE Rope(const u8* table) {
    UNROLL for (int c = 0; c < TURNING; ++c) {
      UNROLL for (int e = 0; e < 8; ++e) {
        const int channel = first_channel(c) + e;
        const bool second = SPLIT_HALF ? channel >= PAIRS : e % 2;
        const int row = SPLIT_HALF ? (second ? 2 * (channel - PAIRS) + 1 : 2 * channel) : channel;
        const float2 entries = FLOAT_TABLE ? __ldg(reinterpret_cast<const float2*>(table) + row)
                                           : ELEMENT::unpack(__ldg(reinterpret_cast<const u32*>(table) + row));
        own[c][e] = second ? entries.y : entries.x, other[c][e] = second ? entries.x : entries.y;
      }
    }
  }

  DEVICE void turn(Head& v) const {
    Head partners;
    UNROLL for (int c = 0; c < TURNING; ++c) {
      if constexpr (SPLIT_HALF) fetch_partners(v, c, partners[c]);
      else UNROLL for (int e = 0; e < 8; ++e) partners[c][e] = v[c][e ^ 1];
    }
    UNROLL for (int c = 0; c < TURNING; ++c) {
      UNROLL for (int e = 0; e < 8; ++e) v[c][e] = fmaf(own[c][e], v[c][e], other[c][e] * partners[c][e]);
      round8<ELEMENT>(v[c]);
    }
  }

  // The chunk that holds the partners of `lane`'s chunk c. They are in that lane or two lanes away.
  static constexpr int partner_chunk(int c, int lane) {
    return (32 * c + 8 * lane + PAIRS) % (2 * PAIRS + !PAIRS) / 32;
  }

  static DEVICE void fetch_partners(const Head& v, int c, float* partners) {
    constexpr int DISTANCE = PAIRS / 8 % 4;
    if constexpr (DISTANCE == 0) {
      UNROLL for (int e = 0; e < 8; ++e) partners[e] = v[partner_chunk(c, 0)][e];
      return;
    }
    const uint4 for_low = pack8<ELEMENT>(v[partner_chunk(c, 0)]), for_high = pack8<ELEMENT>(v[partner_chunk(c, 2)]);
    const bool sends_to_high = (threadIdx.x ^ DISTANCE) & 2;
    const auto exchange = [&](u32 low, u32 high) {
      return __shfl_xor_sync(ALL_LANES, sends_to_high ? high : low, DISTANCE);
    };
    unpack8<ELEMENT>({exchange(for_low.x, for_high.x), exchange(for_low.y, for_high.y), exchange(for_low.z, for_high.z),
                      exchange(for_low.w, for_high.w)}, partners);
  }
};
