// Types and warp-level pieces that every kernel shares. No system header is used, so NVRTC needs no toolkit.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float SMALLEST_SCALE = 1e-30f;

// A 32-bit word holds two elements, the first in its low half.
struct BFloat {
  static constexpr bool IS_HALF = false;
  static constexpr float LARGEST = 3.38953139e38f;
  static DEVICE float2 unpack(u32 word) { return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)}; }
  static DEVICE u32 pack(float first, float second) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
  }
};

struct Half {
  static constexpr bool IS_HALF = true;
  static constexpr float LARGEST = 65504.f;
  static DEVICE float2 unpack(u32 word) {
    float2 pair;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  }
  static DEVICE u32 pack(float first, float second) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
  }
};

template <class E>
DEVICE void unpack8(uint4 vector, float* values) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = E::unpack(words[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

template <class E>
DEVICE uint4 pack8(const float* v) {
  return {E::pack(v[0], v[1]), E::pack(v[2], v[3]), E::pack(v[4], v[5]), E::pack(v[6], v[7])};
}

template <class E>
DEVICE void round8(float* values) {
  unpack8<E>(pack8<E>(values), values);
}

DEVICE uint4 load16(const void* address) { return __ldg(static_cast<const uint4*>(address)); }

DEVICE void load8_floats(const float* address, float* values) {
  const float4 a = __ldg(reinterpret_cast<const float4*>(address)),
               b = __ldg(reinterpret_cast<const float4*>(address) + 1);
  values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
  values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// The compiler must have these values ready here, and may move no use of them before here.
template <int COUNT>
DEVICE void pin(u32 (&words)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

template <int COUNT>
DEVICE void pin(float (&words)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(words[i])::"memory");
}

// Unlike fmaxf and fminf, these keep a NaN, so that bad input shows in the output.
DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

template <class E>
DEVICE float saturated(float x) {
  return max_or_nan(min_or_nan(x, E::LARGEST), -E::LARGEST);
}

#define APPROXIMATE(name, instruction)                               \
  DEVICE float name(float x) {                                       \
    float result;                                                    \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                                   \
  }
APPROXIMATE(fast_exp2, "ex2")
APPROXIMATE(fast_log2, "lg2")
APPROXIMATE(fast_reciprocal, "rcp")
APPROXIMATE(fast_rsqrt, "rsqrt")

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-1.44269504f * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// Four floats to four bytes, rounded to nearest even and saturated. From sm86 up, each pair is one instruction.
#define PACK_BYTES(name, type)                                                                                  \
  DEVICE u32 name(float a, float b, float c, float d) {                                                         \
    u32 word;                                                                                                   \
    asm("{.reg .s32 a, b, c, d; .reg .b32 high;"                                                                \
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"           \
        "cvt.pack.sat." type ".s32.b32 high, d, c, 0; cvt.pack.sat." type ".s32.b32 %0, b, a, high;}"           \
        : "=r"(word)                                                                                            \
        : "f"(a), "f"(b), "f"(c), "f"(d));                                                                      \
    return word;                                                                                                \
  }
PACK_BYTES(pack_s8, "s8")
PACK_BYTES(pack_u8, "u8")

// sm89 and up.
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// The compiler keeps what derives from this in uniform registers.
DEVICE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// A quad is four neighbouring lanes; in a tensor-core fragment they share a row.
DEVICE float quad_max(float x) {
  x = max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Lane t's word i becomes lane i's word t: a fragment's scattered pairs become 16 contiguous bytes a lane.
DEVICE uint4 quad_transpose(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i | bit], bit);
      words[i] = upper ? received : words[i];
      words[i | bit] = upper ? words[i | bit] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// For magnitudes, whose bits order as they do, with NaN on top.
DEVICE float warp_peak(float x) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x))); }

// Each warp's value lands in one lane of every warp. `slots` must not be reused before another barrier.
DEVICE float across_warps(float x, float* slots) {
  const u32 lane = threadIdx.x % 32;
  if (lane == 0) slots[threadIdx.x / 32] = x;
  __syncthreads();
  return lane < blockDim.x / 32 ? slots[lane] : 0.f;
}

DEVICE float block_sum(float x, float* slots) { return warp_sum(across_warps(warp_sum(x), slots)); }
DEVICE float block_peak(float x, float* slots) { return warp_peak(across_warps(warp_peak(x), slots)); }

// Where a byte of a tile with ROW_BYTES a row is stored, so that eight rows of 16 bytes cover all banks.
// This is the pattern that wgmma and TMA call a 64- or 128-byte swizzle.
template <int ROW_BYTES>
DEVICE u32 swizzled(u32 row, u32 byte) {
  static_assert(ROW_BYTES == 64 || ROW_BYTES == 128, "no such swizzle");
  return row * ROW_BYTES + (byte ^ ((row * ROW_BYTES >> 3) & (ROW_BYTES - 16)));
}
