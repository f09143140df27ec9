import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import catalog, jit
from comfy_thyme.kernels.attention import tiles
from comfy_thyme.kernels.cards import shared_limit

REGISTERS_A_MULTIPROCESSOR = 65536


@pytest.mark.parametrize("arch", catalog.ARCHS)
def test_every_kernel_compiles_within_the_archs_limits(arch):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = list(pool.map(partial(jit.build, arch=arch), catalog.variants(arch)))
    assert [str(cubin.variant) for cubin in cubins if cubin.spill_bytes] == []
    for cubin in cubins:
        assert 0 < cubin.registers * cubin.variant.threads <= REGISTERS_A_MULTIPROCESSOR, cubin.variant
        assert cubin.shared_bytes <= shared_limit(arch), cubin.variant
        # ptxas says "Performance Loss" when it serialises wgmma or ignores setmaxnreg.
        assert "warning" not in cubin.log, cubin.log
        assert "Performance Loss" not in cubin.log, cubin.log


def test_the_catalog_names_every_kernel_source():
    kernels = {path.stem for path in jit.SOURCE_DIR.glob("*.cu")} - {"quantize_library"}
    assert {variant.name for variant in catalog.variants(90)} == kernels


@given(
    tile=st.sampled_from(list(tiles.TILES)),
    queries=st.integers(1, 100_000),
    heads=st.integers(1, 112),
    cores=st.integers(1, 170),
)
def test_launches_cover_each_query_once(tile, queries, heads, cores):
    covered = 0
    for start, each, count in tiles.launches(tile, queries, heads, cores):
        assert start == covered
        assert start + each * (count - 1) < queries
        covered = min(queries, start + each * count)
    assert covered == queries
