import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Tests run on the CPU unless a platform is named: `JAX_PLATFORMS=cuda,cpu pytest -m gpu` runs those for a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference packages beside the checkout."""
    if not SHARED.is_dir():
        if os.environ.get("ACCEL_REQUIRE_SHARED"):
            pytest.fail(f"{SHARED} is missing")
        pytest.skip("the reference packages (../shared) are not beside this checkout")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps converted packages and compiled programs out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
