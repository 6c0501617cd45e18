"""Accelerators, and the topologies that they are rented in."""

import os
import re
from importlib.util import find_spec
from typing import NamedTuple

import jax

from eov_jax.errors import EovError


class Chip(NamedTuple):
    platform: str
    kinds: tuple[str, ...]  # as JAX names the device
    flops: float  # the maker's peak for dense bfloat16 products
    memory: int  # bytes


GIB = 2**30
CHIPS = {
    "v4": Chip("tpu", ("TPU v4",), 275e12, 32 * GIB),
    "v5e": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 16 * GIB),
    "v5p": Chip("tpu", ("TPU v5", "TPU v5p"), 459e12, 95 * GIB),
    "v6e": Chip("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 32 * GIB),
    "a100-40gb": Chip("gpu", ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), 312e12, 40 * GIB),
    "a100": Chip("gpu", ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 312e12, 80 * GIB),
    "h100": Chip("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 79 * GIB),
    "h200": Chip("gpu", ("NVIDIA H200",), 989e12, 140 * GIB),
}
_USABLE = 0.9  # of a chip's memory; its runtime needs the rest
# These are rented by the core, two to a chip, and are wired in three dimensions. Values are libtpu's names.
_TWO_CORES = {"v4": "v4", "v5p": "v5"}


class Topology(NamedTuple):
    name: str
    platform: str
    devices: int  # of all slices
    slices: int
    memory: int  # usable bytes of one device
    flops: float | None  # of one device
    chip: str | None = None  # None for this machine's own devices


def peak_flops(device_kind: str) -> float | None:
    """Of one device; None for a CPU or a chip that is not listed."""
    return next((chip.flops for chip in CHIPS.values() if device_kind in chip.kinds), None)


def named_topology(name: str, slices: int = 1) -> Topology:
    """`v5e-256` or `h100-8`; a bare `h100` is one chip."""
    match = re.fullmatch(r"(.+?)(?:-([1-9]\d{0,5}))?", name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise EovError(f"unknown topology {name!r}: give CHIP-COUNT, with a chip among {', '.join(CHIPS)}")
    chip, cores = CHIPS[match[1]], 2 if match[1] in _TWO_CORES else 1
    chips, odd = divmod(int(match[2] or cores), cores)
    if odd:
        raise EovError(f"{name}: a {match[1]} slice is named by its cores, two to a chip")
    if slices > 1 and chip.platform != "tpu":
        raise EovError(
            f"--slices is for TPUs; give the number of all GPUs, as in {match[1]}-{chips * slices}"
        )
    memory = int(_USABLE * chip.memory)
    return Topology(name, chip.platform, chips * slices, slices, memory, chip.flops, match[1])


def local_topology() -> Topology:
    device, count = jax.local_devices()[0], jax.device_count()
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = (device.memory_stats() or {}).get("bytes_limit", int(_USABLE * host_memory) // count)
    return Topology("this machine", device.platform, count, 1, memory, peak_flops(device.device_kind))


def chip_grid(chip: str, count: int) -> tuple[int, ...]:
    """The usual wiring of a slice of a power of two of chips: as near to a square or a cube as can be."""
    sides = [1] * (3 if chip in _TWO_CORES else 2)
    for _ in range(count.bit_length() - 1):
        sides = sorted([2 * sides[0], *sides[1:]])
    return (2, 2, 1) if sides == [1, 2, 2] else tuple(sides)


def compiler_devices(topology: Topology) -> list[jax.Device] | None:
    """Devices that a step can be compiled for: this machine's, or a slice that libtpu describes."""
    if topology.chip is None:
        return jax.devices()
    chips = topology.devices // topology.slices
    if topology.platform != "tpu" or chips < 4 or chips.bit_count() > 1 or not find_spec("libtpu"):
        return None
    from jax.experimental import topologies

    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # or libtpu asks the cloud's metadata server
    grid, has_two_cores = chip_grid(topology.chip, chips), topology.chip in _TWO_CORES
    return topologies.get_topology_desc(
        f"{_TWO_CORES.get(topology.chip, topology.chip)}:{'x'.join(map(str, grid))}",
        "tpu",
        chip_config_name="megacore" if has_two_cores else "default",
        chips_per_host_bounds=(2, 2, 1),
        num_slices=topology.slices,
        wrap=(has_two_cores and chips >= 64,) * 3,
    ).devices
