// INT8 attention for sm80 and later, on mma.sync: INT8 Q and K, and unsigned 8-bit P times INT8 V.
// That is the only 8-bit product that every RTX card runs at its full rate.
//
// A warp keeps 16 queries in registers, and blocks of K and V pass through a ring of three stages, with one barrier a
// block. Half of the warps meet that barrier after a block, and half in the middle of it, so one half's softmax runs
// during the other's products. Every sum starts at BIAS_BITS, which mma takes for free, so nothing is ever converted.
#include "attention_softmax.cuh"
#include "mma.cuh"

constexpr int STAGE_BYTES = 2 * TILE_BYTES;
static_assert(STAGES == 3 && SHARED_BYTES == STAGES * STAGE_BYTES, "the launcher's figures");
static_assert(TILE_BYTES % (16 * THREADS) == 0, "the threads copy a tile in whole passes");

// sums = biases + a * tile, over all COLUMNS of the tile's rows.
template <int DEPTH, int COLUMNS, class Mma>
DEVICE void multiply(u32 (&sums)[COLUMNS / 2], const u32* a, u32 tile, const u32* biases, Mma mma) {
  UNROLL for (int step = 0; step < DEPTH / 32; ++step) {
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
      u32 b[4];
      load_fragments(b, tile + (b_fragment_offset<DEPTH>() ^ 32 * step) + column * DEPTH);
      UNROLL for (int i = 0; i < 2; ++i) {
        u32* d = sums + column / 2 + 4 * i;
        mma(d, a + 4 * step, b + 2 * i, step ? d : biases);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_mma(const AttentionArgs a) {
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ UnevenWeights uneven;
  uneven.clear();
  const u32 ring = shared_address(memory), warp = warp_index();
  const int warp_row = first_query(a) + 16 * warp;
  const Route route = {a};
  const i64 first_block = key_head(a) * a.kv.capacity;

  const auto fetch = [&](u32 stage, int block, bool wanted) {
    const i64 offset = (first_block + block) * TILE_BYTES + 16 * threadIdx.x;
    const u32 to = ring + stage + 16 * threadIdx.x;
    if (wanted) {
      UNROLL for (int at = 0; at < TILE_BYTES; at += 16 * THREADS) {
        copy16_async(to + at, a.kv.keys + offset + at);
        copy16_async(to + TILE_BYTES + at, a.kv.values + offset + at);
      }
    }
    copies_commit();
  };
  // A route with summaries has at least two stops.
  int keys_left = route.summary_blocks() * BLOCK + route.keys(), stop = 0, block = route.block(0);
  fetch(0, block, true);
  fetch(STAGE_BYTES, route.block(1), keys_left > BLOCK);

  u32 q[HEAD_DIM / 8];
  float q_scales[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    const i64 index = query_index(a, warp_row + threadIdx.x % 32 / 4 + 8 * r);
    q_scales[r] = __ldg(a.q_scales + index);
    UNROLL for (int i = 0; i < HEAD_DIM / 16; ++i)
      q[2 * i + r] = __ldg(reinterpret_cast<const u32*>(a.q + index * HEAD_DIM) + 4 * i + threadIdx.x % 4);
  }

  // If it could tell that these are equal, the compiler would set them afresh for most products.
  u32 biases[4];
  UNROLL for (int i = 0; i < 4; ++i) biases[i] = __shfl_sync(ALL_LANES, BIAS_BITS + threadIdx.x % 32 - i, i);
  IntegerSoftmax<true> softmax;
  const bool lags = warp >= THREADS / 64;
  u32 reading = 0, previous = 2 * STAGE_BYTES;
  copies_wait<1>();
  _Pragma("unroll 1") do {
    const BlockScales& scales = a.kv.notes[first_block + block].scales;
    const int ahead = route.block(!SPARSE || keys_left > 2 * BLOCK ? stop + 2 : stop);
    // Past this barrier the next block has landed, and no warp still reads the previous one.
    const auto meet = [&] { copies_wait<0>(), fetch(previous, ahead, keys_left > 2 * BLOCK); };
    const float key_scale = __ldg(scales.key + threadIdx.x % 4), value_scale = __ldg(&scales.value),
                even = __ldg(&scales.even);
    u32 words[64], p[16], product[OUT_WORDS];
    multiply<HEAD_DIM, BLOCK>(words, q, ring + reading, biases, [](auto... operands) { mma_s8(operands...); });
    if (lags) meet();
    Scores scores(words, q_scales, key_scale, keys_left);
    if (stop < route.summary_blocks()) scores.add_biases(route.biases(stop));
    add_key_biases(scores, a, stop);
    if (even == 0) scores.add_weights_to(uneven), scores.add_biases(scales.biases);
    softmax.probabilities(scores, p, [](auto&&...) {});
    multiply<BLOCK, HEAD_DIM>(product, p, ring + reading + TILE_BYTES, biases,
                              [](auto... operands) { mma_u8_s8(operands...); });
    block = route.block(!SPARSE || keys_left > BLOCK ? stop + 1 : stop);
    softmax.weigh(p, value_scale, even);
    softmax.accumulate(product);
    if (!lags) meet();
    previous = reading;
    reading = reading == 2 * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    ++stop, keys_left -= BLOCK;
  } while (keys_left > 0);
  softmax.store(a, warp_row, uneven);
}
