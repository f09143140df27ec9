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
GENERATIONS = (86, 90, 120)  # Ampere, Hopper and Blackwell
BUILDS = [(variant, arch) for arch in GENERATIONS for variant in catalog.variants(arch)]


def require_within_limits(variant, arch):
    cubin = jit.build(variant, arch)
    assert cubin.spill_bytes == 0, (arch, variant)
    assert 0 < cubin.registers * variant.threads <= REGISTERS_A_MULTIPROCESSOR, (arch, variant)
    assert cubin.shared_bytes <= shared_limit(arch), (arch, variant)
    # ptxas says "Performance Loss" when it serialises wgmma or ignores setmaxnreg.
    assert "warning" not in cubin.log, cubin.log
    assert "Performance Loss" not in cubin.log, cubin.log


def covering(builds):
    """A few of one kernel's builds, among which are every arch and every value of every macro."""
    traits = {(variant, arch): {arch, *variant.defines} for variant, arch in reversed(builds)}
    missing = set().union(*traits.values())
    while missing:
        best = max(traits, key=lambda build: len(traits[build] & missing))
        missing -= traits[best]
        yield best


@pytest.mark.parametrize("name", dict.fromkeys(variant.name for variant, _ in BUILDS))
def test_a_kernel_compiles_within_the_limits_for_each_generation_and_each_value_of_its_macros(name):
    for variant, arch in covering([build for build in BUILDS if build[0].name == name]):
        require_within_limits(variant, arch)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", catalog.ARCHS)
def test_every_variant_compiles_within_the_archs_limits(arch):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(require_within_limits, arch=arch), catalog.variants(arch)))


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
