import os
from pathlib import Path

import pytest

# Set before JAX starts, so that sharding is tested on any machine.
# Minute models run in no time, so LLVM need not optimise them.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
)
# Tests and the processes that they start share what they compile, and leave the user's own cache alone.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


@pytest.fixture(scope="session")
def sample_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("EOV_SAMPLE_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real imagery: set EOV_SAMPLE_DATA")
    return folder
