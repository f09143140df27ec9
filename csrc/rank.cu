// For each tile of queries and block of keys, an estimate of the error that the block's summary would cause: the root
// of the summed squares of 64 queries' weights on it, times its spread.
// A warp takes a tile, and reads the summaries straight from the cache: once for softmax's
// denominators, and once for the weights. A product may take its depth in any order, so a lane loads whole runs.
#include "mma.cuh"
#include "sparse_layout.cuh"

constexpr int FRAGMENTS = 4, ROWS = 2 * FRAGMENTS, RUNS = HEAD_DIM / 64;
constexpr float TINY = 1e-15f;

struct RankArgs {
  Blocks kv;
  const i8* q;            // [queries, heads, HEAD_DIM]
  const float* q_scales;  // [queries, heads]
  const int* order;
  const SummaryTerms* terms;
  float* ranks;  // [heads, tiles, blocks]
  i64 queries, heads, tile, tiles;
};

struct Ranker {
  const RankArgs& a;
  const int blocks = blocks_of(a.kv.length), key_head = blockIdx.y / (u32(a.heads) / u32(a.kv.heads));
  const int group = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  uint4 q[ROWS][RUNS];
  float q_scales[ROWS];

  DEVICE void load_queries(int tile) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const int place = min(tile * int(a.tile) + (8 * r + group) * int(a.tile) / (8 * ROWS), int(a.queries) - 1);
      const i64 index = __ldg(a.order + blockIdx.y * a.queries + place) * a.heads + blockIdx.y;
      q_scales[r] = __ldg(a.q_scales + index);
      UNROLL for (int run = 0; run < RUNS; ++run) q[r][run] = load16(a.q + index * HEAD_DIM + 64 * run + 16 * lane);
    }
  }

  DEVICE const SummaryTerms& terms(int summary) const { return a.terms[key_head * blocks + min(summary, blocks - 1)]; }

  // Of the eight summaries from `first`, a lane gets 2 * lane and the next, with their biases and headroom.
  DEVICE void logits(int first, float (&out)[ROWS][2]) const {
    const i64 block = key_head * a.kv.capacity + blocks + first / BLOCK;
    const u8* tile = a.kv.keys + block * TILE_BYTES;
    const int own = first + 2 * lane;
    const float key_scale = __ldg(a.kv.notes[block].scales.key + own / 4 % 4);
    u32 sums[FRAGMENTS][4] = {};
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const uint4 k = load16(tile + swizzled<HEAD_DIM>(key_row((first + group) % BLOCK), 64 * run + 16 * lane));
      UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        const uint4 &upper = q[2 * f][run], &lower = q[2 * f + 1][run];
        const u32 rows[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
        const u32 columns[2][2] = {{k.x, k.y}, {k.z, k.w}};
        UNROLL for (int i = 0; i < 2; ++i) mma_s8(sums[f], rows[i], columns[i], sums[f]);
      }
    }
    UNROLL for (int e = 0; e < 2; ++e) {
      const float2 both = __ldg(reinterpret_cast<const float2*>(&terms(own + e)));
      const float bias = own + e < blocks ? both.x + both.y : -3e38f;
      UNROLL for (int r = 0; r < ROWS; ++r)
        out[r][e] = fmaf(float(int(sums[r / 2][r % 2 * 2 + e])), q_scales[r] * key_scale, bias);
    }
  }

  DEVICE void log_totals(float (&out)[ROWS]) const {
    float tops[ROWS], sums[ROWS] = {};
    UNROLL for (float& top : tops) top = -1e38f;
    _Pragma("unroll 1") for (int first = 0; first < blocks; first += 16) {
      float x[2][ROWS][2];
      logits(first, x[0]), logits(first + 8, x[1]);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const float top = fmaxf(fmaxf(tops[r], fmaxf(x[0][r][0], x[0][r][1])), fmaxf(x[1][r][0], x[1][r][1]));
        sums[r] *= fast_exp2(tops[r] - top), tops[r] = top;
        UNROLL for (int i = 0; i < 4; ++i) sums[r] += fast_exp2(x[i / 2][r][i % 2] - top);
      }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const float top = quad_max(tops[r]);
      out[r] = top + fast_log2(quad_sum(sums[r] * fast_exp2(tops[r] - top)));
    }
  }
};

// Equal ranks would all be kept, or none.
DEVICE float jitter(u32 index) { return 1 + (index * 2654435761u >> 16) * 0x1p-22f; }

extern "C" __global__ void __launch_bounds__(THREADS, 384 / THREADS) rank(const RankArgs a) {
  const int tile = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (tile >= a.tiles) return;
  Ranker ranker = {a};
  const i64 row = (blockIdx.y * a.tiles + tile) * ranker.blocks;
  float log_totals[ROWS];
  ranker.load_queries(tile);
  ranker.log_totals(log_totals);
  _Pragma("unroll 2") for (int first = 0; first < ranker.blocks; first += 8) {
    float x[ROWS][2], squares[2] = {};
    ranker.logits(first, x);
    UNROLL for (int i = 0; i < 2 * ROWS; ++i) {
      const float weight = fast_exp2(x[i / 2][i % 2] - log_totals[i / 2]);
      squares[i % 2] = fmaf(weight, weight, squares[i % 2]);
    }
    const int odd = ranker.group % 2, block = first + 2 * ranker.lane + odd;
    float sum = (odd ? squares[1] : squares[0]) + __shfl_xor_sync(ALL_LANES, odd ? squares[0] : squares[1], 4);
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 16);
    const float weight = sum * fast_rsqrt(sum + TINY * TINY) + TINY, spread = __ldg(&ranker.terms(block).spread) + TINY;
    if (ranker.group < 2 && block < ranker.blocks) a.ranks[row + block] = weight * spread * jitter(row + block);
  }
}
