// GGUF's block formats. In each, a group of 256 channels is contiguous, and any 16 in a row share a scale and an offset.
// `run` reads those of one lane: channels 16 * lane to 16 * lane + 15 of the group.
#pragma once
#include "common.cuh"

// value = scale * code - offset, with an unsigned code in each byte.
struct Run {
  u32 codes[4];
  float scale, offset;

  DEVICE void decode(float (&v)[16]) const {
    UNROLL for (int i = 0; i < 16; ++i) v[i] = fmaf(scale, float(codes[i / 4] >> i % 4 * 8 & 0xff), -offset);
  }

  // Takes BITS bits, from `shift` up, out of each of 16 bytes, as the codes' bits from `place` up.
  template <int BITS, int ALIGNMENT>
  DEVICE void take(const u8* bytes, int shift, int place = 0) {
    u32 words[4];
    if constexpr (ALIGNMENT == 16) {
      const uint4 vector = load16(bytes);
      words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    } else {
      const u16* pairs = reinterpret_cast<const u16*>(bytes);
      UNROLL for (int i = 0; i < 4; ++i) words[i] = __ldg(pairs + 2 * i) | u32(__ldg(pairs + 2 * i + 1)) << 16;
    }
    UNROLL for (int i = 0; i < 4; ++i) codes[i] |= (words[i] >> shift & ((1u << BITS) - 1) * 0x01010101u) << place;
  }
};

DEVICE float half_at(const u8* address) { return Half::unpack(__ldg(reinterpret_cast<const u16*>(address))).x; }

// Blocks of 32: a scale, and 16 bytes whose low nibbles come first.
struct Q4_0 {
  static constexpr int GROUP_BYTES = 8 * 18;
  static DEVICE Run run(const u8* group, int lane) {
    const u8* block = group + lane / 2 * 18;
    const float scale = half_at(block);
    Run run = {{}, scale, 8 * scale};
    run.take<4, 2>(block + 2, lane % 2 * 4);
    return run;
  }
};

// Blocks of 32: a scale, and signed bytes.
struct Q8_0 {
  static constexpr int GROUP_BYTES = 8 * 34;
  static DEVICE Run run(const u8* group, int lane) {
    const u8* block = group + lane / 2 * 34;
    const float scale = half_at(block);
    Run run = {{}, scale, 128 * scale};
    run.take<8, 2>(block + 2 + lane % 2 * 16, 0);
    UNROLL for (int i = 0; i < 4; ++i) run.codes[i] ^= 0x80808080u;
    return run;
  }
};

// Two factors; 12 bytes with a 6-bit scale and offset for each 32 channels; any fifth bits; and the nibbles.
template <bool FIFTH_BIT>
struct ScalesAndOffsets {
  static constexpr int NIBBLES = FIFTH_BIT ? 48 : 16, GROUP_BYTES = NIBBLES + 128;
  static DEVICE Run run(const u8* group, int lane) {
    const int block = lane / 2, within = lane % 2 * 16;
    const uint4 header = load16(group);
    const float2 factors = Half::unpack(header.x);
    const u32 scales = header.y >> block % 4 * 8, offsets = header.z >> block % 4 * 8, both = header.w >> block % 4 * 8;
    const u32 scale = block < 4 ? scales & 63 : (both & 15) | (scales >> 2 & 48);
    const u32 offset = block < 4 ? offsets & 63 : (both >> 4 & 15) | (offsets >> 2 & 48);
    Run run = {{}, factors.x * float(scale), factors.y * float(offset)};
    run.take<4, 16>(group + NIBBLES + block / 2 * 32 + within, block % 2 * 4);
    if constexpr (FIFTH_BIT) run.take<1, 16>(group + 16 + within, block, 4);
    return run;
  }
};
using Q4_K = ScalesAndOffsets<false>;
using Q5_K = ScalesAndOffsets<true>;

// Nibbles and then pairs of high bits, both by halves of the group; a signed scale for each 16 channels; a factor.
struct Q6_K {
  static constexpr int GROUP_BYTES = 128 + 64 + 16 + 2;
  static DEVICE Run run(const u8* group, int lane) {
    const int half = lane / 8, within = lane % 8;
    const float scale = half_at(group + 208) * float(i8(__ldg(group + 192 + lane)));
    Run run = {{}, scale, 32 * scale};
    run.take<4, 2>(group + half * 64 + within % 4 * 16, within / 4 * 4);
    run.take<2, 2>(group + 128 + half * 32 + within % 2 * 16, within / 2 * 2, 4);
    return run;
  }
};
