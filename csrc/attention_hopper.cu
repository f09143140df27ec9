// INT8 attention for Hopper. With FP8, P and V are FP8 (`fast`); without, P is unsigned 8-bit and V is INT8 (`accurate`).
//
// A warpgroup takes 64 queries. Step j multiplies block j - 1's P by its V and Q by block j's K, so a stage of the ring
// holds those two tiles. At this rate a block's exponentials take as long as its matrix work, so the warpgroups take turns
// at the tensor cores, and do their softmax during the others' turns. No warp is spent on loading: the first one
// refills the ring between its steps, which leaves 168 registers for each thread of three warpgroups.
#include "attention_softmax.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = THREADS / 128;
constexpr int ONES_BYTES = FP8 ? 8 * BLOCK : 0;

struct Stage {
  u8 keys[TILE_BYTES];
  u8 values[TILE_BYTES + ONES_BYTES];  // eight more channels of ones make the FP8 product sum P too
};

struct Shared {
  Stage stages[STAGES];
  u8 queries[GROUPS][64 * HEAD_DIM];
#if FP8
  float4 totals[OUT_WORDS / 4 + 1][THREADS];
#endif
  BlockScales scales[STAGES];
  Ring<STAGES, CLUSTER> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's figure");

struct Pipeline {
  Shared& shared;
  const AttentionArgs& a;
  const u32 warp, first_block;
  const int blocks;
  Cursor<STAGES> at, refill;

  DEVICE Pipeline(Shared& shared, const AttentionArgs& a)
      : shared(shared), a(a), warp(warp_index()), first_block(__shfl_sync(ALL_LANES, key_head(a) * u32(a.kv.capacity), 0)),
        blocks((int(a.kv.length) - 1) / BLOCK + 1) {
    if (threadIdx.x == 0) shared.ring.initialise(THREADS / 32);
    UNROLL for (int pass = 0; pass < HEAD_DIM / 32; ++pass) {
      const int offset = 16 * (pass * THREADS + threadIdx.x), row = offset / HEAD_DIM, byte = offset % HEAD_DIM;
      const i8* from = a.q + query_index(a, blockIdx.x * 64 * GROUPS + row) * HEAD_DIM + byte;
      *reinterpret_cast<uint4*>(shared.queries[0] + swizzled<HEAD_DIM>(row, byte)) = load16(from);
    }
    if (FP8 && threadIdx.x < ONES_BYTES / 4)
      for (Stage& stage : shared.stages) reinterpret_cast<u32*>(stage.values + TILE_BYTES)[threadIdx.x] = 0x38383838;
    publish_shared();
    cluster_sync<CLUSTER>();
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);
    if (TURNS && warp / 4 == GROUPS - 1) end_turn();
  }

  DEVICE int warp_row() const { return blockIdx.x * 64 * GROUPS + 16 * warp; }
  DEVICE float q_scale(int r) const { return __ldg(a.q_scales + query_index(a, warp_row() + threadIdx.x % 32 / 4 + 8 * r)); }
  DEVICE const BlockScales& scales() const { return shared.scales[at.stage]; }
  DEVICE u64 values() const { return tile_descriptor<BLOCK>(shared_address(shared.stages[at.stage].values)); }

  DEVICE void begin_step() { shared.ring.wait_full(at); }
  DEVICE void begin_turn() { if (TURNS) named_sync(1 + warp / 4, 256); }
  DEVICE void end_turn() { if (TURNS) named_arrive(warp / 4 == GROUPS - 1 ? 1 : 2 + warp / 4, 256); }

  DEVICE void start_scores(u32 (&scores)[64]) const {
    const u64 q = tile_descriptor<HEAD_DIM>(shared_address(shared.queries[warp / 4]));
    const u64 k = tile_descriptor<HEAD_DIM>(shared_address(shared.stages[at.stage].keys));
    UNROLL for (int i = 0; i < HEAD_DIM / 32; ++i) wgmma_s8<BLOCK>(scores, q + 2 * i, k + 2 * i, i > 0);
    wgmma_commit();
  }

  // The stage that is refilled is the previous step's, which the other warpgroups have left by now.
  DEVICE void end_step(int step) {
    __syncwarp();
    shared.ring.release(at);
    at.advance();
    fetch(step + STAGES - 1);
  }

  DEVICE void finish() {
    if (TURNS && warp / 4 == 0) begin_turn();
    if constexpr (CLUSTER > 1) cluster_sync<CLUSTER>();  // the other block may still be releasing our stages
  }

  // The blocks of a cluster each fetch a share of the tiles for all.
  DEVICE void fetch(int step) {
    if (warp == 0 && step <= blocks) {
      shared.ring.wait_empty(refill);
      if (one_lane()) {
        constexpr int SHARE = TILE_BYTES / CLUSTER;
        const u32 offset = blockIdx.x % CLUSTER * SHARE;
        const i64 block = first_block + step;
        const bool has_keys = step < blocks, has_values = step > 0;
        const Stage& stage = shared.stages[refill.stage];
        const u32 barrier = shared.ring.expect(refill, has_keys * (TILE_BYTES + sizeof(BlockScales)) + has_values * TILE_BYTES);
        if (has_keys) {
          copy_bytes<CLUSTER>(shared_address(stage.keys + offset), a.kv.keys + block * TILE_BYTES + offset, SHARE, barrier);
          copy_bytes<1>(shared_address(shared.scales + refill.stage), a.kv.scales + block, sizeof(BlockScales), barrier);
        }
        if (has_values)
          copy_bytes<CLUSTER>(shared_address(stage.values + offset), a.kv.values + (block - 1) * TILE_BYTES + offset, SHARE, barrier);
      }
      __syncwarp();
    }
    refill.advance();
  }
};

#if FP8

// P = 2 ^ (logit - reference) * V's scale. The reference moves only when P would overflow, so most blocks skip the
// rescaling and the shuffles. Hopper's FP8 accumulator keeps 14 bits, so every WINDOW blocks its sums join float32
// totals in shared memory; the next window starts from a reference of its own, which also saves quiet keys from underflow.
struct Fp8Softmax {
  static constexpr float FRESH_PEAK = 6.f, HIGHEST_PEAK = 8.8f;  // in base 2; FP8 ends at 448
  float4 (&totals)[OUT_WORDS / 4 + 1][THREADS];
  float sums[OUT_WORDS + 4] = {};
  float denominators[2] = {}, references[2] = {NO_REFERENCE, NO_REFERENCE};

  DEVICE Fp8Softmax(Shared& shared) : totals(shared.totals) {
    UNROLL for (int i = 0; i < OUT_WORDS / 4; ++i) totals[i][threadIdx.x] = {};
    totals[OUT_WORDS / 4][threadIdx.x] = {NO_REFERENCE, NO_REFERENCE, 0.f, 0.f};
  }

  DEVICE void start_product(const u32 (&p)[16], u64 values) {
    UNROLL for (int i = 0; i < BLOCK / 32; ++i) wgmma_fp8<HEAD_DIM + 8>(sums, p + 4 * i, values + 2 * i, true);
    wgmma_commit();
  }

  DEVICE void count_block(float inverse_value_scale) {
    UNROLL for (int r = 0; r < 2; ++r) {
      denominators[r] = fmaf(sums[OUT_WORDS + 2 * r], inverse_value_scale, denominators[r]);
      sums[OUT_WORDS + 2 * r] *= 0.f;  // assigning a constant makes ptxas serialise the wgmmas
    }
  }

  // The references that a block with these peaks needs. A row moves only for its own sake, so its result does not
  // depend on which rows share its warp. Returns whether any moved.
  DEVICE bool choose(const float (&peaks)[2], bool new_window, float (&chosen)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) chosen[r] = references[r];
    const bool too_high = peaks[0] > chosen[0] + HIGHEST_PEAK || peaks[1] > chosen[1] + HIGHEST_PEAK;
    if (!new_window && !__any_sync(ALL_LANES, too_high)) return false;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float peak = quad_max(peaks[r]);
      if (new_window || peak > chosen[r] + HIGHEST_PEAK) chosen[r] = peak - FRESH_PEAK;
    }
    return true;
  }

  DEVICE void move_to(const float (&chosen)[2], bool new_window) {
    if (new_window) merge();
    UNROLL for (int r = 0; r < 2; ++r) {
      const float factor = new_window ? 0.f : fast_exp2(references[r] - chosen[r]);
      references[r] = chosen[r], denominators[r] *= factor;
      UNROLL for (int i = 2 * r; i < OUT_WORDS; i += 4)
        sums[i] *= factor, sums[i + 1] *= factor;
    }
  }

  // Afterwards the sums and the totals both hold everything so far.
  DEVICE void merge() {
    const float4 held = totals[OUT_WORDS / 4][threadIdx.x];
    const float2 top = {fmaxf(held.x, references[0]), fmaxf(held.y, references[1])};
    const float2 older = {fast_exp2(held.x - top.x), fast_exp2(held.y - top.y)};
    const float2 newer = {fast_exp2(references[0] - top.x), fast_exp2(references[1] - top.y)};
    denominators[0] = fmaf(held.z, older.x, denominators[0] * newer.x);
    denominators[1] = fmaf(held.w, older.y, denominators[1] * newer.y);
    totals[OUT_WORDS / 4][threadIdx.x] = {top.x, top.y, denominators[0], denominators[1]};
    UNROLL for (int i = 0; i < OUT_WORDS; i += 4) {
      float4 t = totals[i / 4][threadIdx.x];
      t = {fmaf(t.x, older.x, sums[i] * newer.x), fmaf(t.y, older.x, sums[i + 1] * newer.x),
           fmaf(t.z, older.y, sums[i + 2] * newer.y), fmaf(t.w, older.y, sums[i + 3] * newer.y)};
      totals[i / 4][threadIdx.x] = t;
      sums[i] = t.x, sums[i + 1] = t.y, sums[i + 2] = t.z, sums[i + 3] = t.w;
    }
  }
};

#if OVERLAP
DEVICE void attend(Pipeline& pipeline) {
  const float q_scales[2] = {pipeline.q_scale(0), pipeline.q_scale(1)};
  Fp8Softmax softmax(pipeline.shared);
  u32 p[16] = {};
  float inverse_value_scale = 0;
  const auto run_step = [&](int step, bool first) {
    u32 words[64];
    pipeline.begin_step();
    pipeline.begin_turn();
    pin(softmax.sums), pin(p);
    wgmma_begin();
    pipeline.start_scores(words);
    if (OVERLAP > 0 && !first) softmax.start_product(p, pipeline.values());
    pipeline.end_turn();
    if (OVERLAP > 0 && !first) wgmma_wait<1>(); else wgmma_wait<0>();
    pin(words);
    const float key_scale = pipeline.scales().key[threadIdx.x % 4], log2_value_scale = pipeline.scales().log2_value;

    Scores<false> scores(words, q_scales, key_scale, int(pipeline.a.kv.length) - step * BLOCK);
    const bool new_window = !first && step % WINDOW == 0;
    float chosen[2];
    const bool moved = softmax.choose({scores.peak(0) + log2_value_scale, scores.peak(1) + log2_value_scale}, new_window, chosen);
    if (OVERLAP == 2) { scores.exponentiate({log2_value_scale - chosen[0], log2_value_scale - chosen[1]}); pin(words); }
    if (OVERLAP > 0) wgmma_wait<0>();
    pin(softmax.sums);
    softmax.count_block(inverse_value_scale);
    inverse_value_scale = pipeline.scales().inverse_value;
    pipeline.end_step(step);
    if (moved) softmax.move_to(chosen, new_window);
    if (OVERLAP < 2) scores.exponentiate({log2_value_scale - chosen[0], log2_value_scale - chosen[1]});
    scores.pack(p, [](float a, float b, float c, float d) { return pack_fp8(a, b, c, d); });
  };
  run_step(0, true);
  _Pragma("unroll 1") for (int step = 1; step < pipeline.blocks; ++step) run_step(step, false);

  pipeline.begin_step();
  pin(softmax.sums), pin(p);
  wgmma_begin();
  softmax.start_product(p, pipeline.values());
  wgmma_wait<0>();
  pin(softmax.sums);
  softmax.count_block(inverse_value_scale);
  softmax.merge();
  store_output(pipeline.a, pipeline.warp_row(), softmax.sums, softmax.denominators);
}
#else
DEVICE void attend(Pipeline& pipeline) {
  const float q_scales[2] = {pipeline.q_scale(0), pipeline.q_scale(1)};
  Fp8Softmax softmax(pipeline.shared);
  pipeline.begin_step();
  _Pragma("unroll 1") for (int step = 0; step < pipeline.blocks;) {
    const int stop = min(step + WINDOW, pipeline.blocks);
    _Pragma("unroll 1") for (; step < stop; ++step) {
      u32 words[64], p[16];
      if (TURNS != 3) pipeline.begin_turn();
      wgmma_begin();
      pipeline.start_scores(words);
      if (TURNS == 1 || TURNS == 4) pipeline.end_turn();
      const float key_scale = pipeline.scales().key[threadIdx.x % 4], log2_value_scale = pipeline.scales().log2_value;
      const float inverse_value_scale = pipeline.scales().inverse_value;
      wgmma_wait<0>();
      pin(words);
      if (TURNS == 2) pipeline.end_turn();
      pipeline.end_step(step);
      Scores<false> scores(words, q_scales, key_scale, int(pipeline.a.kv.length) - step * BLOCK);
      float chosen[2];
      if (softmax.choose({scores.peak(0) + log2_value_scale, scores.peak(1) + log2_value_scale}, false, chosen)) softmax.move_to(chosen, false);
      if (TURNS == 3) pipeline.begin_turn();
      scores.exponentiate({log2_value_scale - softmax.references[0], log2_value_scale - softmax.references[1]});
      scores.pack(p, [](float a, float b, float c, float d) { return pack_fp8(a, b, c, d); });
      pin(softmax.sums), pin(p);
      if (TURNS == 3) pipeline.end_turn();
      pipeline.begin_step();
      if (TURNS == 4) pipeline.begin_turn();
      wgmma_begin();
      softmax.start_product(p, pipeline.values());
      if (TURNS == 4) pipeline.end_turn();
      wgmma_wait<0>();
      pin(softmax.sums);
      softmax.count_block(inverse_value_scale);
    }
    softmax.merge();
    if (step < pipeline.blocks) softmax.references[0] = softmax.references[1] = NO_REFERENCE;
  }
  store_output(pipeline.a, pipeline.warp_row(), softmax.sums, softmax.denominators);
}
#endif

#else

// The scores and the int32 product take turns in the same registers.
DEVICE void attend(Pipeline& pipeline) {
  const float q_scales[2] = {pipeline.q_scale(0), pipeline.q_scale(1)};
  IntegerSoftmax softmax;
  u32 words[64], p[16];
  pipeline.begin_step();
  _Pragma("unroll 1") for (int step = 0; step < pipeline.blocks; ++step) {
    const float key_scale = pipeline.scales().key[threadIdx.x % 4], value_scale = pipeline.scales().value;
    pipeline.begin_turn();
    wgmma_begin();
    pipeline.start_scores(words);
    if (TURNS != 2) pipeline.end_turn();
    wgmma_wait<0>();
    pin(words);
    if (TURNS == 2) pipeline.end_turn();
    pipeline.end_step(step);
    softmax.probabilities(Scores<false>(words, q_scales, key_scale, int(pipeline.a.kv.length) - step * BLOCK), value_scale, p);

    pipeline.begin_step();
    pin(p);
    wgmma_begin();
    UNROLL for (int i = 0; i < BLOCK / 32; ++i) wgmma_u8_s8<HEAD_DIM>(words, p + 4 * i, pipeline.values() + 2 * i, i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(words);
    softmax.accumulate<false, OUT_WORDS>(words, 0);
  }
  softmax.store(pipeline.a, pipeline.warp_row());
}

#endif

extern "C" __global__ void
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
__launch_bounds__(THREADS, 1) attention_hopper(const __grid_constant__ AttentionArgs a) {
  extern __shared__ __align__(1024) u8 memory[];
  Pipeline pipeline(*reinterpret_cast<Shared*>(memory), a);
  attend(pipeline);
  pipeline.finish();
}
