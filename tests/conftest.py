import os
from pathlib import Path

import pytest

# Set before JAX starts, so that sharding is tested on any machine.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")


@pytest.fixture(scope="session")
def sample_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("EOV_SAMPLE_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real imagery: set EOV_SAMPLE_DATA")
    return folder
