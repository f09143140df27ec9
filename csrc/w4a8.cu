// Widens ComfyUI's W4A8 to the INT8 codes that it stands for, which are rotated already:
//   codes = clamp(round(levels[nibble] * group_scale), -127, 127)
// A thread takes 16 channels, which share a scale: 8 bytes in, the even channels in their low nibbles, and 16 out.
#include "common.cuh"

struct W4A8Args {
  const uint2* nibbles;
  const void* group_scales;
  i64 scale_bytes;  // 1 for FP8 E4M3, or 4 for float32
  i64 runs_a_group;
  const float* levels;  // null for -8 to 7
  uint4* codes;
  i64 runs;  // of 16 channels, in the whole weight
};

// Its bits, moved into place, are those of an FP16 that is 256 times smaller. This needs no FP8 instruction.
DEVICE float from_e4m3(u32 byte) { return 256 * Half::unpack((byte & 0x80) << 8 | (byte & 0x7f) << 7).x; }

extern "C" __global__ void __launch_bounds__(THREADS) w4a8(const W4A8Args a) {
  __shared__ float levels[16];
  if (threadIdx.x < 16) levels[threadIdx.x] = a.levels ? __ldg(a.levels + threadIdx.x) : float(int(threadIdx.x) - 8);
  __syncthreads();
  const u32 run = blockIdx.x * THREADS + threadIdx.x, group = run / u32(a.runs_a_group);
  if (run >= a.runs) return;
  const uint2 nibbles = __ldg(a.nibbles + run);
  const float scale = a.scale_bytes == 1 ? from_e4m3(__ldg(static_cast<const u8*>(a.group_scales) + group))
                                         : __ldg(static_cast<const float*>(a.group_scales) + group);
  float v[16];
  UNROLL for (int i = 0; i < 16; ++i)
    v[i] = fmaxf(levels[(i < 8 ? nibbles.x : nibbles.y) >> i % 8 * 4 & 15] * scale, -127.f);
  a.codes[run] = {pack_s8(v[0], v[1], v[2], v[3]), pack_s8(v[4], v[5], v[6], v[7]), pack_s8(v[8], v[9], v[10], v[11]),
                  pack_s8(v[12], v[13], v[14], v[15])};
}
