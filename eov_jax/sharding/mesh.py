"""The `(data, fsdp, tensor)` mesh."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from eov_jax.config import MeshConfig, ModelConfig, Precision
from eov_jax.errors import EovError

AXES = ("data", "fsdp", "tensor")
MeshShape = tuple[int, int, int]


def mesh_shape(wanted: MeshConfig, model: ModelConfig, devices: int, slices: int = 1) -> MeshShape:
    """Fills the unset axes: `fsdp` takes all of a slice that the weights divide by, and `data` the rest."""
    encoder, decoder = model.encoder, model.decoder
    widths = math.gcd(encoder.width, decoder.width)
    heads = [encoder.heads, decoder.kv_heads, *([model.acsa.heads] if model.acsa else [])]
    split = math.gcd(*heads, encoder.mlp_width, decoder.mlp_width, decoder.width)
    data, fsdp, tensor = wanted.data, wanted.fsdp, wanted.tensor
    if fsdp is None:
        fsdp = devices // (data * tensor) if data else math.gcd(devices // slices // tensor, widths)
    if data is None:
        data = devices // (fsdp * tensor)
    shape = f"mesh.data={data} x mesh.fsdp={fsdp} x mesh.tensor={tensor}"
    if data * fsdp * tensor != devices:
        given = ", ".join(f"mesh.{axis}={size}" for axis, size in wanted if size)
        raise EovError(
            f"the mesh ({given}) does not divide {devices} device(s): its axes must multiply to that"
        )
    for axis, size, whole in (("fsdp", fsdp, widths), ("tensor", tensor, split)):
        if whole % size:
            valid = [str(n) for n in range(1, devices + 1) if whole % n == 0 and devices % n == 0]
            raise EovError(f"{shape} does not divide this model: mesh.{axis} can be {', '.join(valid)}")
    if data % slices:
        raise EovError(
            f"{shape}: mesh.data must be a multiple of the {slices} slices, to span the slow network"
        )
    return data, fsdp, tensor


def make_mesh(wanted: MeshConfig, model: ModelConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    slices = (
        len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    )
    data, fsdp, tensor = mesh_shape(wanted, model, len(devices), slices)
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, fsdp, tensor), (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh((data, fsdp, tensor), devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * 3)


def single_device_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), AXES, axis_types=(AxisType.Auto,) * 3)


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def default_precision(platform: str) -> Precision:
    return "float32" if platform == "cpu" else "bfloat16"
