// The input of a VAE's convolution, in one kernel: x += bias + residual, in place, and then
//   out = SiLU(x / |x| * gain), over each pixel's channels,
// in 16 bits or, given a step, rotated in groups of 32 channels and as int8. Frames are channels-last.
// A few quads take a pixel. They read the sum again from the cache, so any number of channels needs no registers.
#include "activated.cuh"

constexpr u32 SIGNS = 0x9e3779b9u;  // SiLU's outputs have a mean, which the rotation would gather in one channel

struct ActivateArgs {
  u16* x;
  i64 frame_stride;
  const u16* residual;
  i64 residual_frame_stride;
  const u16* bias;
  const float* gain;
  const float* step;
  u8* out;
  i64 pixels, channels;  // of a frame
  i64 lanes;  // of a pixel: 4, 8 or 16
};

DEVICE void add8(float* v, const u16* from) {
  float terms[8];
  unpack8<ELEMENT>(load16(from), terms);
  UNROLL for (int e = 0; e < 8; ++e) v[e] += terms[e];
}

// Sylvester's Hadamard matrix over a quad's 32 channels, not normalised.
DEVICE void rotate(float* v) {
  UNROLL for (int e = 0; e < 8; ++e) v[e] = SIGNS >> (threadIdx.x % 4 * 8 + e) & 1 ? -v[e] : v[e];
  UNROLL for (int bit = 1; bit < 8; bit *= 2) {
    UNROLL for (int e = 0; e < 8; ++e) {
      if (e & bit) continue;
      const float a = v[e], b = v[e | bit];
      v[e] = a + b, v[e | bit] = a - b;
    }
  }
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.f : 1.f;
    UNROLL for (int e = 0; e < 8; ++e) v[e] = fmaf(sign, v[e], __shfl_xor_sync(ALL_LANES, v[e], bit));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) activate(const ActivateArgs a) {
  const int lanes = a.lanes;
  const i64 pixel = (i64(blockIdx.x) * THREADS + threadIdx.x) >> __popc(lanes - 1), place = pixel * a.channels;
  // A lane with no pixel reads and writes nothing, but takes part in the shuffles.
  const bool present = pixel < a.pixels;
  const int first = (threadIdx.x & lanes - 1) * 8, channels = a.channels;
  u16* x = a.x + blockIdx.y * a.frame_stride + place;
  const auto load = [&](int channel, float* v) {
    unpack8<ELEMENT>(present ? *reinterpret_cast<const uint4*>(x + channel) : uint4{}, v);
  };

  float squares = 0;
  _Pragma("unroll 3") for (int channel = first; channel < channels; channel += 8 * lanes) {
    float v[8];
    load(channel, v);
    if (present && (a.bias || a.residual)) {
      if (a.bias) add8(v, a.bias + channel);
      if (a.residual) add8(v, a.residual + blockIdx.y * a.residual_frame_stride + place + channel);
      round8<ELEMENT>(v);
      *reinterpret_cast<uint4*>(x + channel) = pack8<ELEMENT>(v);
    }
    UNROLL for (int e = 0; e < 8; ++e) squares = fmaf(v[e], v[e], squares);
  }
  for (int distance = 1; distance < lanes; distance *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
  const float inverse_norm = fast_rsqrt(max_or_nan(squares, 1e-24f));
  const float inverse_step = a.step ? fast_reciprocal(*a.step * 5.65685425f) : 0.f;  // and the root of 32

  _Pragma("unroll 3") for (int channel = first; channel < channels; channel += 8 * lanes) {
    float v[8], gains[8];
    load(channel, v);
    load8_floats(a.gain + channel, gains);
    UNROLL for (int e = 0; e < 8; ++e) v[e] = silu(v[e] * inverse_norm * gains[e]);
    if (a.step) {
      rotate(v);
      UNROLL for (int e = 0; e < 8; ++e) v[e] *= inverse_step;
      const uint2 codes = {pack_s8(v[0], v[1], v[2], v[3]), pack_s8(v[4], v[5], v[6], v[7])};
      if (present) *reinterpret_cast<uint2*>(activated_at(a.out, a.pixels, channels, pixel, channel)) = codes;
    } else if (present) {
      store_activated(a.out, a.pixels, channels, pixel, channel, v);
    }
  }
}
