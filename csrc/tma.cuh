// Hopper's copy engine, and the barriers that pace a ring of shared-memory stages across a cluster of blocks.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE bool one_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Makes ordinary stores to shared memory visible to wgmma and the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A place in a ring, and the parity of its lap.
template <int STAGE_COUNT>
struct Cursor {
  u32 stage = 0, lap = 0;
  DEVICE void advance() {
    if (++stage == STAGE_COUNT) stage = 0, lap ^= 1;
  }
};

// A stage is full when its bytes have landed, and empty when every reading warp of the cluster has released it.
template <int STAGE_COUNT, int BLOCKS>
struct Ring {
  using Place = Cursor<STAGE_COUNT>;
  // For each reading warp of a block. A lone block's lanes also read a stage with plain loads, so each signs off.
  static constexpr int ARRIVALS = BLOCKS == 1 ? 32 : BLOCKS;
  u64 full[STAGE_COUNT], empty[STAGE_COUNT];

  // For one thread, before a barrier.
  DEVICE void initialise(u32 reading_warps) {
    for (int i = 0; i < STAGE_COUNT; ++i) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(full + i)));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(empty + i)),
                   "r"(reading_warps * ARRIVALS));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  DEVICE void wait_full(Place at) { wait(full + at.stage, at.lap); }
  DEVICE void wait_empty(Place at) { wait(empty + at.stage, at.lap ^ 1); }

  // Returns the barrier that the copies must report to.
  DEVICE u32 expect(Place at, u32 bytes) {
    const u32 barrier = shared_address(full + at.stage);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    return barrier;
  }

  // For a whole warp.
  DEVICE void release(Place at) {
    const u32 barrier = shared_address(empty + at.stage), lane = threadIdx.x % 32;
    if constexpr (BLOCKS == 1) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    } else if (lane < BLOCKS) {
      asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                   "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(lane) : "memory");
    }
  }

  static DEVICE void wait(u64* barrier, u32 parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(shared_address(barrier)), "r"(parity) : "memory");
  }
};

DEVICE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The box lands at the same address, and reports to the same barrier, in all BLOCKS blocks of the cluster; with
// BLOCKS = 1, in this block alone.
template <int BLOCKS>
DEVICE void copy_box(u32 to, const TensorMap& map, int row, int byte, u32 barrier) {
  if constexpr (BLOCKS == 1)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        :
        : "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier)
        : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"(u16((1 << BLOCKS) - 1)) : "memory");
}
