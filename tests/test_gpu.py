import jax
import pytest
from helpers import ALGORITHMS, read, train


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("backend", ["jax", "envpool"])
def test_trains_on_the_gpu(name, backend):
    if backend == "envpool":
        pytest.importorskip("envpool")
    flags = f"--env-id BipedalWalker-v3 --env-backend {backend} --device gpu --total-timesteps 640"
    folder = train(name, flags)
    assert read(folder / "config.json")["device"] == jax.devices("gpu")[0].device_kind
    assert read(folder / "result.json")["peak_device_bytes"] > 0
    assert -250 < read(folder / "result.json")["eval_return_mean"] < 50  # as an untrained walker
