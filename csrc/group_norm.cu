// The input of a VAE's convolution after a group norm of each frame, in two launches. Frames are channels-last.
//   first:  x += bias + residual, in place, and each thread's sums of x and of its square
//   APPLY:  out = SiLU((x - mean) / deviation * gain + shift), with a reflected border of one pixel
// A thread keeps to eight channels, so their sums, or their scales, stay in its registers for all of its pixels.
#include "activated.cuh"

struct GroupNormArgs {
  u16* x;
  i64 frame_stride;
  const u16* residual;
  i64 residual_frame_stride;
  const u16* bias;
  float* sums;  // first: [frames, blocks, lanes, 2, channels]. APPLY: their totals, [frames, 2, groups]
  const float *gain, *shift;
  u8* out;
  i64 height, width, channels, groups;
  double eps;
};

DEVICE void measure(const GroupNormArgs& a, int channel, int first, int step) {
  float sums[8] = {}, squares[8] = {}, bias[8] = {};
  if (a.bias) unpack8<ELEMENT>(load16(a.bias + channel), bias);
  _Pragma("unroll 4") for (int pixel = first; pixel < int(a.height * a.width); pixel += step) {
    const i64 place = pixel * a.channels + channel;
    uint4* x = reinterpret_cast<uint4*>(a.x + blockIdx.y * a.frame_stride + place);
    float v[8], residual[8] = {};
    unpack8<ELEMENT>(*x, v);
    if (a.residual) unpack8<ELEMENT>(load16(a.residual + blockIdx.y * a.residual_frame_stride + place), residual);
    UNROLL for (int e = 0; e < 8; ++e) v[e] += bias[e] + residual[e];
    round8<ELEMENT>(v);
    if (a.bias || a.residual) *x = pack8<ELEMENT>(v);
    UNROLL for (int e = 0; e < 8; ++e) sums[e] += v[e], squares[e] = fmaf(v[e], v[e], squares[e]);
  }
  float* own = a.sums + (i64(blockIdx.y) * step + first) * 2 * a.channels + channel;
  UNROLL for (int e = 0; e < 8; ++e) own[e] = sums[e], own[a.channels + e] = squares[e];
}

DEVICE int reflected(int place, int size) { return place < 0 ? 1 : place == size ? size - 2 : place; }

DEVICE void apply(const GroupNormArgs& a, int channel, int first, int step) {
  const int height = a.height, width = a.width, members = int(a.channels) / int(a.groups);
  const int pixels = (height + 2) * (width + 2);
  const float share = 1.f / (float(height * width) * members);
  float scales[8], shifts[8];
  UNROLL for (int e = 0; e < 8; ++e) {
    const float* sums = a.sums + blockIdx.y * 2 * a.groups + (channel + e) / members;
    const float mean = sums[0] * share, variance = max_or_nan(sums[a.groups] * share - mean * mean, 0.f);
    scales[e] = fast_rsqrt(variance + float(a.eps)) * a.gain[channel + e];
    shifts[e] = a.shift[channel + e] - mean * scales[e];
  }
  _Pragma("unroll 4") for (int pixel = first; pixel < pixels; pixel += step) {
    const int row = reflected(pixel / (width + 2) - 1, height), column = reflected(pixel % (width + 2) - 1, width);
    float v[8];
    unpack8<ELEMENT>(load16(a.x + blockIdx.y * a.frame_stride + (row * width + column) * a.channels + channel), v);
    UNROLL for (int e = 0; e < 8; ++e) v[e] = silu(fmaf(v[e], scales[e], shifts[e]));
    store_activated(a.out, pixels, a.channels, pixel, channel, v);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) group_norm(const GroupNormArgs a) {
  const int threads_a_pixel = int(a.channels) / 8, lanes = THREADS / threads_a_pixel;
  const int lane = threadIdx.x / threads_a_pixel, channel = threadIdx.x % threads_a_pixel * 8;
  if (lane >= lanes) return;
  if constexpr (APPLY) apply(a, channel, blockIdx.x * lanes + lane, gridDim.x * lanes);
  else measure(a, channel, blockIdx.x * lanes + lane, gridDim.x * lanes);
}
