// Makes a ConvRot INT8 weight from one in FORMAT, which is one of GGUF's or F16:
//   w     = rotate(decode(data)) + base_codes * base_scales
//   codes = round(w / scale), with scale = headroom * max|w| / 127 for each row
// Only F16 has a base, which may be null, and a headroom above 1; kernels/requantize/reference.py says why.
//
// It goes over a row as quantize.cuh does, and stays in float32 until the one rounding.
#include "gguf.cuh"
#include "quantize.cuh"

static_assert(SHARED_BYTES == THREADS * QUANTIZE_SHARED_BYTES_A_THREAD, "the launcher sizes the scratch");

struct RequantizeArgs {
  const u8* data;  // contiguous, like all of these
  i8* codes;
  float* scales;
  i64 width;
  const i8* base_codes;
  const float* base_scales;
};

struct F16 {
  static constexpr int GROUP_BYTES = 512;
  uint4 halves[2];

  static DEVICE F16 run(const u8* group, int lane) { return {{load16(group + 32 * lane), load16(group + 32 * lane + 16)}}; }
  DEVICE void decode(float (&v)[16]) const { unpack8<Half>(halves[0], v), unpack8<Half>(halves[1], v + 8); }
};

extern "C" __global__ void __launch_bounds__(THREADS) requantize(const RequantizeArgs a) {
  extern __shared__ __align__(16) float all_scratch[];
  __shared__ float peaks[32];
  float* scratch = all_scratch + threadIdx.x / 16 * SCRATCH_FLOATS;
  const int lane = threadIdx.x % 16;
  const u8* row = a.data + blockIdx.x * (a.width / 256 * FORMAT::GROUP_BYTES);

  int columns[ROW_ROUNDS];
  float v[ROW_ROUNDS][16] = {};
  UNROLL for (int r = 0; r < ROW_ROUNDS; ++r) {
    const int column = (r * blockDim.x + threadIdx.x) * 16;
    columns[r] = column < int(a.width) ? column : -1;
    if (columns[r] >= 0) FORMAT::run(row + column / 256 * FORMAT::GROUP_BYTES, lane).decode(v[r]);
  }

  float peak = 0;
  UNROLL for (int r = 0; r < ROW_ROUNDS; ++r) {
    rotate_group(v[r], scratch, lane);
    if (MERGES && a.base_codes && columns[r] >= 0) {
      const i8* base = a.base_codes + blockIdx.x * a.width + columns[r] / 256 * 256 + lane;
      const float step = 16 * __ldg(a.base_scales + blockIdx.x);
      UNROLL for (int i = 0; i < 16; ++i) v[r][i] = fmaf(float(__ldg(base + 16 * i)), step, v[r][i]);
    }
    UNROLL for (int i = 0; i < 16; ++i) peak = max_or_nan(peak, fabsf(v[r][i]));
  }
  peak = block_peak(peak, peaks) * (1.f / 16);
  const float headroom = MERGES ? 1 + float(256 + blockIdx.x % 256) * (1.f / (256 * 48)) : 1.f;
  const float scale = max_or_nan(peak * (1.f / 127) * headroom, SMALLEST_SCALE);
  if (threadIdx.x == 0) a.scales[blockIdx.x] = scale;
  store_codes(a, columns, v, Divider<ELEMENT, false>(scale, peak), scratch, lane);
}
