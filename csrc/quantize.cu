// One variant of the row quantiser, for NVRTC.
#include "quantize.cuh"

static_assert(SHARED_BYTES == THREADS * QUANTIZE_SHARED_BYTES_A_THREAD, "the launcher sizes the scratch");

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const QuantizeArgs a) {
  quantize_row<ELEMENT, ACTIVATION_KIND, MODULATION_KIND, ROW_ROUNDS>(a);
}
