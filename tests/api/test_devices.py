"""GPU workers: against the CuPy double everywhere, and on a real GPU where there is one."""

import numpy as np
import pytest
from scipy import sparse

from opserve.core.devices import open_device
from opserve_client import Client, ConflictError, UnprocessableError
from support import DOUBLES, LIBRARIES

DOUBLE = {"PYTHONPATH": str(DOUBLES), "CUPY_DOUBLE_DEVICES": "2"}


@pytest.mark.parametrize("env", [DOUBLE, pytest.param({}, marks=pytest.mark.gpu)])
@pytest.mark.one_machine
def test_calls_arrays_and_instances_on_a_gpu(start_server, env):
    server = start_server("--library", LIBRARIES / "fixtures.py", env=env)
    x = np.linspace(-1, 1, 100_000, dtype="float32")
    with Client(server.url) as client:
        relu = client.op("relu")
        np.testing.assert_array_equal(relu.forward([x], device="gpu")[0], x.clip(0))
        np.testing.assert_array_equal(relu.backward([x], [x], device="gpu")[0], x.clip(0))
        on_gpu, on_cpu = client.array(x, "gpu:0"), client.array(x)
        (y,) = client.op("elemwise_add").forward([on_gpu, on_cpu], fetch=False)
        assert y.device == "gpu:0"
        client.op("bump").forward([x, y])
        np.testing.assert_array_equal(client.array(y, "cpu"), 2 * x + 1)
        y[:] = 3
        with client.op("running_sum").create([x.shape], init={"start": x}, device="gpu") as total:
            np.testing.assert_array_equal(total.forward([y])[0], x + 3)
        client.load_library("transpose.py")
        matrix = sparse.random(5, 4, 0.5, "csr", random_state=0)
        (flipped,) = client.op("py_transpose_csr").forward([matrix], device="gpu")
        np.testing.assert_array_equal(flipped.toarray(), matrix.toarray().T)
        with pytest.raises(UnprocessableError, match="runs on cpu, not on gpu:0"):
            client.op("host_only").forward([on_gpu])
        with pytest.raises(ConflictError, match="is on cpu"):
            relu.forward([x], device="gpu", out=[on_cpu])


@pytest.mark.parametrize(("count", "devices"), [("0", []), ("2", ["gpu:0", "gpu:1"])])
@pytest.mark.one_machine
def test_each_visible_gpu_gets_a_worker(start_server, count, devices):
    server = start_server(env=DOUBLE | {"CUPY_DOUBLE_DEVICES": count})
    assert [worker["device"] for worker in server.workers()] == ["cpu", *devices]
    with Client(server.url) as client, pytest.raises(UnprocessableError, match="no device gpu:2"):
        client.array([1], "gpu:2")


def test_a_gpu_that_is_alone_in_its_process_keeps_the_clusters_name(double_gpu):
    device = open_device("gpu:7", alone=True)
    assert (device.name, device.index) == ("gpu:7", 0)
