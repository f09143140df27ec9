// INT8 attention for sm80 and later, on mma.sync: INT8 Q and K, and unsigned 8-bit P times INT8 V.
// That is the only 8-bit product that every RTX card runs at its full rate.
//
// A warp takes ROW_TILES tiles of 16 queries. One tile of K and one of V fit in shared memory beside Q, and each is
// fetched while the other is in use; that leaves room for two blocks on an RTX multiprocessor, whose matrix work and
// softmax overlap. Every sum starts at BIAS_BITS, which the instruction takes for free, so nothing is converted.
#include "attention_softmax.cuh"
#include "mma.cuh"

constexpr int WARP_ROWS = 16 * ROW_TILES, QUERIES = THREADS / 32 * WARP_ROWS;
static_assert(SHARED_BYTES == 2 * TILE_BYTES + QUERIES * (HEAD_DIM + sizeof(float)), "the launcher's figure");

DEVICE void fetch_tile(u32 to, const u8* from) {
  UNROLL for (int at = 0; at < TILE_BYTES; at += 16 * THREADS)
    if (at + 16 * THREADS <= TILE_BYTES || at + 16 * threadIdx.x < TILE_BYTES)
      copy16_async(to + 16 * threadIdx.x + at, from + 16 * threadIdx.x + at);
  copies_commit();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_mma(const AttentionArgs a) {
  extern __shared__ __align__(1024) u8 memory[];
  const u32 keys = shared_address(memory), values = keys + TILE_BYTES, queries = values + TILE_BYTES;
  const int warp_row = threadIdx.x / 32 * WARP_ROWS, first_query = blockIdx.x * QUERIES;
  i64 block = __shfl_sync(ALL_LANES, key_head(a) * u32(a.kv.capacity), 0);  // a shuffle's result goes to a uniform register

  UNROLL for (int pass = 0; pass < WARP_ROWS * HEAD_DIM / 512; ++pass) {
    const int at = 16 * (pass * THREADS + threadIdx.x), row = at / HEAD_DIM, byte = at % HEAD_DIM;
    copy16_async(queries + swizzled<HEAD_DIM>(row, byte), a.q + query_index(a, first_query + row) * HEAD_DIM + byte);
  }
  fetch_tile(keys, a.kv.keys + block * TILE_BYTES);
  float* q_scales = reinterpret_cast<float*>(memory + 2 * TILE_BYTES + QUERIES * HEAD_DIM);
  if (threadIdx.x < QUERIES) q_scales[threadIdx.x] = __ldg(a.q_scales + query_index(a, first_query + threadIdx.x));

  const u32 biases[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
  const u32 q_offset = warp_row * HEAD_DIM + a_fragment_offset<HEAD_DIM>();
  const u32 key_offset = b_fragment_offset<HEAD_DIM>(), value_offset = b_fragment_offset<BLOCK>();
  IntegerSoftmax softmax[ROW_TILES];
  int keys_left = a.kv.length;
  _Pragma("unroll 1") do {
    const float key_scale = __ldg(a.kv.scales[block].key + threadIdx.x % 4), value_scale = __ldg(&a.kv.scales[block].value);
    copies_wait<0>();
    fetch_tile(values, a.kv.values + block * TILE_BYTES);
    u32 p[ROW_TILES][16];
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      u32 scores[64];
      UNROLL for (int step = 0; step < HEAD_DIM / 32; ++step) {
        u32 q[4];
        load_fragments(q, queries + (q_offset ^ 32 * step) + tile * 16 * HEAD_DIM);
        UNROLL for (int pair = 0; pair < BLOCK / 16; ++pair) {
          u32 k[4];
          load_fragments(k, keys + (key_offset ^ 32 * step) + pair * 16 * HEAD_DIM);
          UNROLL for (int i = 0; i < 2; ++i) {
            u32* d = scores + 8 * pair + 4 * i;
            mma_s8(d, q, k + 2 * i, step ? d : biases);
          }
        }
      }
      const float* q_scale = q_scales + warp_row + 16 * tile + threadIdx.x % 32 / 4;
      softmax[tile].probabilities(Scores<true>(scores, {q_scale[0], q_scale[8]}, key_scale, keys_left), value_scale, p[tile]);
    }

    copies_wait<0>();
    if (keys_left > BLOCK) fetch_tile(keys, a.kv.keys + (block + 1) * TILE_BYTES);
    UNROLL for (int pair = 0; pair < HEAD_DIM / 16; ++pair) {
      u32 product[ROW_TILES][8];
      UNROLL for (int step = 0; step < BLOCK / 32; ++step) {
        u32 v[4];
        load_fragments(v, values + (value_offset ^ 32 * step) + pair * 16 * BLOCK);
        UNROLL for (int i = 0; i < 2 * ROW_TILES; ++i) {
          u32* d = product[i / 2] + i % 2 * 4;
          mma_u8_s8(d, p[i / 2] + 4 * step, v + i % 2 * 2, step ? d : biases);
        }
      }
      UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) softmax[tile].accumulate<true, 8>(product[tile], 8 * pair);
    }
    keys_left -= BLOCK, ++block;
  } while (keys_left > 0);
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) softmax[tile].store(a, first_query + warp_row + 16 * tile);
}
