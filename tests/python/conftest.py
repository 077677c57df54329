import gc

import pytest
import torch

import nmgen


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    torch.set_num_threads(1)  # The tensors are small, and other tests may run beside these.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    # A collection would go through the million objects of PyTorch and transformers, and some libraries ask for many.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _own_database(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NMGEN_DB", str(tmp_path_factory.mktemp("database") / "tuning.db"))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kinds(monkeypatch):
    """Those of the products that run, in order."""
    found = []
    linear = nmgen._linear.compute.linear

    def recorded(x, packed, bias, kind, x_scales=None):
        found.append(kind)
        return linear(x, packed, bias, kind, x_scales)

    monkeypatch.setattr(nmgen._linear.compute, "linear", recorded)
    torch.compiler.reset()
    return found
