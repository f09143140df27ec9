// INT8 attention for Hopper. With FP8, P and V are FP8 (`fast`); without, they are 8-bit integers (`accurate`).
//
// Three warpgroups take 64 queries each, and one warp feeds them blocks of K and V through a ring. At this rate a
// block's exponentials take as long as its matrix work, and the three drift apart, so that one's softmax runs during
// the others' products. Each 32 keys' P is multiplied by V while the next is worked out. Starting the next block's
// scores early too needs registers that only two warpgroups would have, and two are slower.
// A launch that cannot fill the card uses fewer warpgroups a block, and so more multiprocessors.
#include "attention_fp8.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = 3, WORKERS = 128 * GROUPS, ONES_BYTES = FP8 ? 8 * BLOCK : 0;

struct Stage {
  u8 keys[TILE_BYTES], values[TILE_BYTES + ONES_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  u32 bias_root[32];
  UnevenWeights uneven;
  alignas(1024) u8 queries[64 * GROUPS * HEAD_DIM];
#if FP8
  Fp8Softmax<WORKERS>::Totals totals;
#else
  float2 q_scales[WORKERS];  // the main loop has no registers for them
#endif
  BlockScales scales[STAGES];
  Ring<STAGES, 1> ring;
};
static_assert(THREADS == WORKERS + 128 && sizeof(Shared) <= SHARED_BYTES, "the launcher's figures");

DEVICE void set_up(Shared& shared, const AttentionArgs& a) {
  if (threadIdx.x == 0) shared.ring.initialise(a.block_queries / 16);
  for (int at = 16 * threadIdx.x; at < sizeof(shared.queries); at += 16 * THREADS) {
    const int row = at / HEAD_DIM, byte = at % HEAD_DIM;
    const i8* from = a.q + query_index(a, first_query(a) + row) * HEAD_DIM + byte;
    *reinterpret_cast<uint4*>(shared.queries + swizzled<HEAD_DIM>(row, byte)) = load16(from);
  }
  shared.uneven.clear();
  // In E5M2, 1024, 512, 512 and 0: eight times the sum of their squares is BIAS.
  if (threadIdx.x < 32) shared.bias_root[threadIdx.x] = 0x00606064;
  constexpr u32 FOUR_FP8_ONES = 0x38383838;
  if (int(threadIdx.x) < ONES_BYTES / 4)
    for (Stage& stage : shared.stages) reinterpret_cast<u32*>(stage.values + TILE_BYTES)[threadIdx.x] = FOUR_FP8_ONES;
  publish_shared();
  __syncthreads();
}

DEVICE void feed(Shared& shared, const AttentionArgs& a) {
  const Route route = {a};
  const int stops = route.summary_blocks() + blocks_of(route.keys());
  Cursor<STAGES> at;
  _Pragma("unroll 1") for (int stop = 0; stop < stops; ++stop, at.advance()) {
    const i64 block = key_head(a) * a.kv.capacity + route.block(stop);
    const Stage& stage = shared.stages[at.stage];
    shared.ring.wait_empty(at);
    const u32 barrier = shared.ring.expect(at, 2 * TILE_BYTES + sizeof(BlockScales));
    copy_bytes(shared_address(stage.keys), a.kv.keys + block * TILE_BYTES, TILE_BYTES, barrier);
    copy_bytes(shared_address(stage.values), a.kv.values + block * TILE_BYTES, TILE_BYTES, barrier);
    copy_bytes(shared_address(shared.scales + at.stage), &a.kv.notes[block].scales, sizeof(BlockScales), barrier);
  }
}

// The compiler keeps what derives from this in uniform registers.
DEVICE int warp_keys(const Route& route) { return SPARSE ? __shfl_sync(ALL_LANES, route.keys(), 0) : route.keys(); }

// A warpgroup's way through the ring. Bookkeeping is done while a product runs, since a warp is idle then anyway.
struct Walk {
  Shared& shared;
  const u32 queries, first_keys;
  u32 keys;
  float q_scales[2];
  bool uneven, next_uneven;  // runs of even blocks get a loop of their own, which never branches after the scores
  Cursor<STAGES> at;

  DEVICE Walk(Shared& shared, const AttentionArgs& a, u32 warp)
      : shared(shared),
        queries(tile_address(shared.queries + warp / 4 * 64 * HEAD_DIM)),
        first_keys(tile_address(shared.stages)),
        keys(first_keys) {
    UNROLL for (int r = 0; r < 2; ++r)
      q_scales[r] = __ldg(a.q_scales + query_index(a, first_query(a) + 16 * warp + threadIdx.x % 32 / 4 + 8 * r));
#if !FP8
    shared.q_scales[threadIdx.x] = {q_scales[0], q_scales[1]};
#endif
    shared.ring.wait_full(at);
    next_uneven = scales().uneven();
  }

  DEVICE const BlockScales& scales() const { return shared.scales[at.stage]; }
  DEVICE u64 values(int step) const { return tile_descriptor<BLOCK>(keys + TILE_BYTES / 16, step); }

  // A product of floats starts the sums at BIAS, for less than the 64 additions that a lane would need afterwards.
  template <class AddBiases>
  DEVICE Scores score(u32 (&words)[64], int keys_left, AddBiases add_biases, bool known_even) {
    wgmma_begin();
    wgmma_square(words, shared.bias_root);
    UNROLL for (int i = 0; i < HEAD_DIM / 32; ++i)
      wgmma_s8<BLOCK>(words, tile_descriptor<HEAD_DIM>(queries, i), tile_descriptor<HEAD_DIM>(keys, i), true);
    wgmma_commit();
    const float key_scale = scales().key[thread_afresh() % 4];
    uneven = !known_even && scales().uneven();
#if !FP8
    const float2 own = shared.q_scales[thread_afresh()];
    q_scales[0] = own.x, q_scales[1] = own.y;
#endif
    wgmma_wait<0>();
    pin(words);
    Scores scores(words, q_scales, key_scale, keys_left);
    add_biases(scores);
    if (uneven) scores.add_weights_to(shared.uneven), scores.add_biases(scales().biases);
    return scores;
  }

  // Waits for the product with V, and moves on.
  DEVICE void finish_block(bool last) {
    const Cursor<STAGES> done = at;
    at.advance();
    keys = at.stage ? keys + sizeof(Stage) / 16 : first_keys;
    if (!last) shared.ring.wait_full(at), next_uneven = scales().uneven();
    wgmma_wait<0>();
    shared.ring.release(done);
  }
};

#if FP8

constexpr int WINDOW = 8;  // blocks; at 16, the accumulator's truncation can shrink a result by 2.5%

// Summaries and the last block have code of their own, so the others never ask for biases, or whether keys are missing.
DEVICE void attend(Shared& shared, const AttentionArgs& a, u32 warp) {
  Fp8Softmax<WORKERS> softmax(shared.totals);
  Walk walk(shared, a, warp);
  const auto take_block = [&](int keys_left, bool first, bool last, auto add_biases, bool known_even = false) {
    u32 words[64], p[16];
    const Scores scores = walk.score(words, keys_left, add_biases, known_even);
    softmax.probabilities(scores, first, p, [&](int step, u32 (&some)[4]) {
      if (step == 0) pin(softmax.sums);
      pin(some), wgmma_begin();
      wgmma_fp8<HEAD_DIM + 8>(softmax.sums, some, walk.values(step), step || !first);
    });
    wgmma_commit();
    walk.finish_block(last);
    pin(softmax.sums);
    softmax.count(!walk.uneven);
  };
  const Route route = {a};
  _Pragma("unroll 1") for (int stop = 0; stop < route.summary_blocks(); ++stop)
    take_block(BLOCK, true, false, [&](Scores& scores) { scores.add_biases(route.biases(stop)); }),
        softmax.close_window();
  const int whole_blocks = (warp_keys(route) - 1) / BLOCK;
  _Pragma("unroll 1") for (int block = 0; block < whole_blocks;) {
    _Pragma("unroll 1") while (block < whole_blocks && !walk.next_uneven) {
      take_block(BLOCK, block % WINDOW == 0, false, [](Scores&) {}, true);
      if (++block % WINDOW == 0) softmax.close_window();
    }
    // An uneven block's large V can raise the reference so far that later keys' weights would underflow.
    if (block < whole_blocks) take_block(BLOCK, block++ % WINDOW == 0, false, [](Scores&) {}), softmax.close_window();
  }
  take_block(route.keys() - whole_blocks * BLOCK, whole_blocks % WINDOW == 0, true, [](Scores&) {});
  const float4 all = softmax.close_window();
  store_output(a, first_query(a) + 16 * warp, softmax.sums, {all.z, all.w}, {all.x, all.y}, shared.uneven);
}

#else

DEVICE void attend(Shared& shared, const AttentionArgs& a, u32 warp) {
  IntegerSoftmax<false> softmax;
  Walk walk(shared, a, warp);
  const Route route = {a};
  const int keys = warp_keys(route);
  int stop = -route.summary_blocks();  // summaries have the stops below zero
  const auto take_block = [&](int keys_left, bool last, bool known_even) {
    u32 words[64], p[16], product[OUT_WORDS];
    const auto add_biases = [&](Scores& scores) {
      if (SPARSE && stop < 0) scores.add_biases(route.biases(stop + route.summary_blocks()));
      add_key_biases(scores, a, stop);
    };
    softmax.probabilities(walk.score(words, keys_left, add_biases, known_even), p, [&](int step, u32 (&some)[4]) {
      pin(some), wgmma_begin();
      wgmma_u8_s8<HEAD_DIM>(product, some, walk.values(step), step > 0);
    });
    wgmma_commit();
    softmax.weigh(p, walk.scales().value, !walk.uneven);
    walk.finish_block(last);
    pin(product);
    softmax.accumulate(product);
  };
  _Pragma("unroll 1") for (; stop * BLOCK < keys; ++stop) {
    if constexpr (!SPARSE && !KEY_BIASES)  // those have no registers for a second loop
      _Pragma("unroll 1") for (; keys - stop * BLOCK > BLOCK && !walk.next_uneven; ++stop)
        take_block(BLOCK, false, true);
    const int keys_left = keys - stop * BLOCK;
    take_block(keys_left, keys_left <= BLOCK, false);
  }
  softmax.store(a, first_query(a) + 16 * warp, shared.uneven);
}

#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_hopper(const __grid_constant__ AttentionArgs a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  set_up(shared, a);
  const u32 warp = warp_index();
  if (warp >= WORKERS / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == WORKERS / 32 && one_lane()) feed(shared, a);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    if (16 * warp < u32(a.block_queries)) attend(shared, a, warp);
  }
}
