// From a tile's ranks to its route and its summaries' biases. A warp takes a tile.
// A block is visited unless its rank is under the head's threshold and under the tile's best; so a NaN is visited.
#include "sparse_layout.cuh"

struct RouteArgs {
  const float* ranks;       // [heads, tiles, blocks]
  const float* thresholds;  // [heads]
  const SummaryTerms* terms;
  int* routes;
  u16* biases;
  i64 keys, tiles, group;  // query heads for each key head
};

extern "C" __global__ void __launch_bounds__(THREADS) route(const RouteArgs a) {
  const int lane = threadIdx.x % 32, keys = a.keys, blocks = blocks_of(keys), summary_blocks = summary_blocks_of(keys);
  const int own = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (own >= a.tiles) return;
  const i64 tile = blockIdx.y * a.tiles + own;
  const float* ranks = a.ranks + tile * blocks;
  const SummaryTerms* terms = a.terms + blockIdx.y / u32(a.group) * blocks;
  int* route = a.routes + tile * route_size(keys);

  float best = 0;
  for (int block = lane; block < blocks; block += 32) best = fmaxf(best, ranks[block]);
  const float threshold = min_or_nan(__ldg(a.thresholds + blockIdx.y), warp_peak(best));
  for (int at = lane; at < summary_blocks; at += 32) route[1 + at] = blocks + at;
  int visited = 0, exact_keys = 0;
  for (int block = lane; block < summary_blocks * BLOCK; block += 32) {
    const bool visits = block < blocks && !(ranks[block] < threshold);
    const u32 visiting = __ballot_sync(ALL_LANES, visits);
    if (visits) route[1 + summary_blocks + visited + __popc(visiting & (1u << lane) - 1)] = block;
    visited += __popc(visiting), exact_keys += visits ? min(BLOCK, keys - block * BLOCK) : 0;
    a.biases[tile * summary_blocks * BLOCK + block] = Half::pack(visits || block >= blocks ? MASKED : terms[block].bias, 0.f);
  }
  exact_keys = __reduce_add_sync(ALL_LANES, exact_keys);
  if (lane == 0) route[0] = exact_keys;
}
