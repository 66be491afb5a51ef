"""Operators that are lent from the test's own process, or by `opserve host`."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve import Host, op
from opserve_client import Client, ConflictError, NotFoundError, OpServeError, UnprocessableError
from support import LIBRARIES
from support.servers import eventually

X = np.array([[1, -2, 3]], "float32")


@op("x[..., k], w[units, k] -> y[..., units]")
def lent_dense(x, w, *, units: int):
    return x @ w.T


@lent_dense.backward
def _(dy, x, w):
    return dy @ w, dy.T @ x


@op("x[...] -> y[...]")
def lent_noise(ctx, x):
    ctx.saved.scale = ctx.rng.random(x.shape, x.dtype)
    return x * ctx.saved.scale


@lent_noise.backward
def _(ctx, dy):
    return dy * ctx.saved.scale


@op("x[...], seen[...] -> y[...]", mutates="seen")
def lent_tally(x, seen):
    seen += x
    return x


@op("x:csr -> y:csr")
def lent_sparse(x):
    return x


@op("x[...] -> y[...]")
def lent_fault(x, *, how: str):
    if how == "raise":
        raise ValueError("no prices today")
    return x[..., :1]


def counting(events):
    @op("x[...] -> y[...]", name="lent_sum")
    class Sum:
        def __init__(self):
            self.total = 0
            events.append("created")

        def forward(self, x):
            self.total = self.total + x
            return self.total

        def backward(self, dy):
            return dy * self.total

        def close(self):
            events.append("destroyed")

    return Sum


@pytest.fixture
def lending(client):
    with Host(client, lent_dense, lent_noise, lent_tally, lent_sparse, lent_fault):
        yield client


def test_it_is_listed_and_called_like_any_other(lending):
    dense, attrs, w = lending.op("lent_dense"), {"units": 2}, np.ones((2, 3), "float32")
    entry = dense.describe()
    assert (entry["library"], entry["stateful"]) == ("lent_dense", False)
    assert [port["name"] for port in entry["inputs"]] == ["x", "w"]
    assert dense.infer([(5, 3), None], attrs=attrs).inputs[1].shape == (2, 3)
    (y,) = dense.forward([X, w], attrs)
    assert y.tolist() == [[2, 2]]
    assert dense.backward([y], [X, w], attrs=attrs)[1].tolist() == [[2, -4, 6]] * 2
    with pytest.raises(UnprocessableError, match="w") as refusal:
        dense.forward([X, X], attrs)
    assert refusal.value.code == "mismatch"


def test_large_and_sparse_tensors_cross_whole(lending):
    x = np.random.default_rng(0).random((700, 300), "float32")
    assert_array_equal(
        lending.op("lent_dense").forward([x, np.eye(300, dtype="f")], {"units": 300})[0], x
    )
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.eye(3, dtype="f"))
    assert (lending.op("lent_sparse").forward([matrix])[0] != matrix).nnz == 0


def test_a_graph_has_the_gradients_of_the_built_in_operator(lending):
    sym, results = lending.sym, []
    x, w = sym.var("x"), sym.var("w")
    lending.load_library("chains.py")
    built_in = sym.FullyConnected(sym.tanh(x), w, num_hidden=2, no_bias=True)
    hosted = sym.exp(sym.tanh(sym.lent_dense(sym.tanh(x), w, units=2)))
    partitioner = next(each for each in lending.libraries() if each["name"] == "chains")
    fused = hosted.optimize_for(partitioner["partitioners"][0])
    assert "subgraphs" in fused.tojson()
    for graph in sym.exp(sym.tanh(built_in)), hosted, fused:
        with graph.simple_bind("cpu", x=X.shape) as executor:
            (y,) = executor.forward(is_train=True, x=X, w=np.arange(6.0).reshape(2, 3) / 9)
            results.append([y, *executor.backward(y, fetch=True).values()])
    for result in results[1:]:
        for found, expected in zip(result, results[0], strict=True):
            assert_allclose(found, expected, rtol=1e-5)


def test_saved_values_and_draws_belong_to_their_forward(lending):
    noise, ones = lending.op("lent_noise"), np.ones(50, "float32")
    instance = noise.create([(50,)])
    passes = [instance.forward([ones], is_train=True, record=True) for _ in range(2)]
    for outputs in passes:
        assert_array_equal(instance.backward([ones], record=outputs.record)[0], outputs[0])
    assert_array_equal(noise.backward([ones], [ones], seed=3), noise.forward([ones], seed=3))
    with pytest.raises(UnprocessableError, match="needs the seed"):
        noise.backward([ones], [ones])


def test_records_of_a_graph_stay_apart_when_each_forward_has_a_seed(lending):
    executor = lending.sym.lent_noise(lending.sym.var("x")).simple_bind("cpu", x=(50,))
    passes = [executor.forward(True, record=True, seed=n, x=np.ones(50)) for n in (1, 2)]
    for outputs in passes:
        grads = executor.backward(np.ones(50), record=outputs.record, fetch=True)
        assert_array_equal(grads["x"], outputs[0])


def test_auxiliary_states_are_written_back(lending):
    seen = lending.array(np.zeros_like(X))
    for _ in range(2):
        lending.op("lent_tally").forward([X, seen])
    assert_array_equal(seen.numpy(), 2 * X)


@pytest.mark.parametrize(("how", "text"), [("raise", "no prices today"), ("shape", "should be")])
def test_a_failure_reaches_the_caller(lending, how, text):
    with pytest.raises(UnprocessableError, match=text):
        lending.op("lent_fault").forward([X], {"how": how})


def test_each_instance_has_its_own_state_and_is_destroyed_once(client):
    events = []
    with Host(client, counting(events)):
        first, second, third = (client.op("lent_sum").create([X.shape]) for _ in range(3))
        record = first.forward([X], record=True).record
        assert_array_equal([first.forward([X])[0], second.forward([X])[0]], [2 * X, X])
        with pytest.raises(ConflictError, match="attribute 'total'"):
            first.backward([X], record=record)
        first.destroy()
        assert events == ["created"] * 3 + ["destroyed"]
    assert events == ["created"] * 3 + ["destroyed"] * 3
    with pytest.raises(OpServeError, match="its host has gone") as failure:
        second.forward([X])
    assert (failure.value.status, failure.value.code) == (502, "host_lost")
    third.destroy()
    with pytest.raises(NotFoundError):
        client.op("lent_sum").describe()
    assert len(events) == 6


def test_threads_run_graphs_at_once(server, lending):
    def run(scale):
        with Client(server.url) as client:
            graph = client.sym.lent_dense(client.sym.var("x"), client.sym.var("w"), units=1)
            executor = graph.simple_bind("cpu", x=X.shape)
            return [executor.forward(x=X * n, w=X * scale)[0].item() for n in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [[14 * n * s for n in range(10)] for s in range(4)]


def test_a_later_host_of_one_name_replaces_the_earlier(client):
    def constant(value):
        return op("x[] -> y[]", name="lent_constant")(lambda x: x * 0 + value)

    with Host(client, constant(1)) as earlier, Host(client, constant(2)):
        assert earlier.wait(60)
        assert client.op("lent_constant").forward([0])[0] == 2
        with pytest.raises(ConflictError, match="which library 'lent_constant' holds"):
            Host(client, constant(3), name="another")
        with pytest.raises(ConflictError, match="belongs to a file"):
            Host(client, lent_dense, name="fixtures")


def test_calling_back_gets_an_answer_or_an_error(server):
    with Client(server.url) as client:
        here = client.array(X)

        @op("x[...] -> y[...]")
        def lent_callback(x, *, to: str):
            if to == "free":
                here.free()
            return client.op("negative").forward([here if to == "array" else x])[0]

        with Host(client, lent_callback):
            for to in "anywhere", "array", "free":
                with client.op("lent_callback").create([X.shape], attrs={"to": to}) as instance:
                    if to == "anywhere":
                        assert_array_equal(instance.forward([X])[0], -X)
                        continue
                    with pytest.raises(UnprocessableError, match="is waiting for the host of"):
                        instance.forward([X])
        assert_array_equal(here.numpy(), X)


def test_other_calls_outlast_a_slow_host(server):
    started, release = threading.Event(), threading.Event()

    @op("x[...] -> y[...]")
    def lent_slow(x):
        started.set()
        release.wait(60)
        return x

    with Client(server.url) as client, Host(client, lent_slow), ThreadPoolExecutor() as pool:
        here = client.array(X)
        slow = pool.submit(client.op("lent_slow").forward, [here])
        started.wait(60)
        reading = pool.submit(here.numpy)
        eventually(lambda: "worker_waiting" in server.log.rpartition("lends")[2])
        release.set()
        assert_array_equal([slow.result()[0], reading.result()], [X, X])


CUSTOM = """
import mxnet as mx

class Twice(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * 2)

@mx.operator.register("lent_twice")
class TwiceProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=True)

    def create_operator(self, ctx, shapes, dtypes):
        return Twice()
"""


def test_the_command_lends_a_custom_op_file(server, tmp_path):
    (tmp_path / "twice.py").write_text(CUSTOM)
    command = [sys.executable, "-m", "opserve", "host", tmp_path / "twice.py", "--url", server.url]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        Client(server.url) as client,
    ):
        try:
            assert process.stderr.readline() == f"lending twice to {server.url}\n"
            graph = client.sym.Custom(client.sym.var("x"), op_type="lent_twice")
            executor = graph.simple_bind("cpu", x=X.shape)
            assert_array_equal(executor.forward(is_train=True, x=X)[0], 2 * X)
            assert_array_equal(executor.backward(X, fetch=True)["x"], 2 * X)
        finally:
            process.terminate()
        assert process.wait(60) == 0
        assert "twice" not in [library["name"] for library in client.libraries()]


def test_the_command_says_why_it_cannot_lend(server):
    command = [sys.executable, "-m", "opserve", "host", LIBRARIES / "fixtures.py"]
    result = subprocess.run([*command, "--url", server.url], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "Error: the name 'fixtures' belongs to a file; unload it first\n"
