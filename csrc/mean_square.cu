// Each token's mean square over all of its heads, for a norm that spans them. A block takes a token.
#include "common.cuh"

struct MeanSquareArgs {
  const u16* x;
  i64 batch_stride, token_stride, head_stride, heads;
  float* out;  // [batch, tokens]
};

extern "C" __global__ void __launch_bounds__(THREADS) mean_square(const MeanSquareArgs a) {
  __shared__ float slots[32];
  const u16* x = a.x + blockIdx.y * a.batch_stride + blockIdx.x * a.token_stride + threadIdx.x * 8 % HEAD_DIM;
  float sum = 0;
  _Pragma("unroll 5") for (int head = threadIdx.x * 8 / HEAD_DIM; head < int(a.heads); head += THREADS * 8 / HEAD_DIM) {
    float v[8];
    unpack8<ELEMENT>(load16(x + head * a.head_stride), v);
    UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(v[i], v[i], sum);
  }
  sum = block_sum(sum, slots);
  if (threadIdx.x == 0) a.out[blockIdx.y * i64(gridDim.x) + blockIdx.x] = sum / (int(a.heads) * HEAD_DIM);
}
