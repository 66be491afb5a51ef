import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import UnprocessableError, load_params
from support.servers import eventually

torch = pytest.importorskip("torch")
Module = pytest.importorskip("opserve_client.torch").Module
F = torch.nn.functional
pytestmark = pytest.mark.torch


@pytest.fixture
def model(classifier):
    torch.manual_seed(0)
    return Module(*classifier, outputs="fc")


def local(model, x):
    """What `model` should compute, from PyTorch's own layers."""
    stats = model.norm_moving_mean.clone(), model.norm_moving_var.clone()
    hidden = F.linear(x, model.body_0_weight)
    hidden = F.batch_norm(hidden, *stats, model.norm_gamma, model.norm_beta, model.training)
    return F.linear(hidden.tanh(), model.fc_weight, model.fc_bias)


def assert_right(model, x):
    torch.testing.assert_close(model(x), local(model, x))


@pytest.mark.parametrize("training", [True, False])
def test_two_uses_give_the_gradients_of_pytorchs_own_layers(model, training):
    model.double().train(training)
    xs = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (5, 5, 7)]
    found, expected = (
        torch.autograd.grad(sum(f(x).square().sum() for x in xs), [*xs, *model.parameters()])
        for f in (model, lambda x: local(model, x))
    )
    torch.testing.assert_close(found, expected)


def test_buffers_move_only_in_training(model):
    x = torch.randn(6, 3)
    model.eval()(x)
    assert not model.norm_moving_mean.any()
    model.train()(x), model(x)
    torch.testing.assert_close(model.norm_moving_mean, 0.19 * (x @ model.body_0_weight.T).mean(0))
    assert_right(model.eval(), x)


def test_weights_are_sent_only_when_they_change_however_that_is(model, traffic):
    model.eval()
    saved = copy.deepcopy(model.state_dict())
    assert_right(model, torch.randn(2, 3))
    for change, names in [
        (lambda: None, []),
        (lambda: model.fc_bias.data.add_(1), ["fc_bias"]),
        (lambda: model.norm_moving_var.numpy().fill(2), ["norm_moving_var"]),
        (lambda: model.load_state_dict(saved), ["fc_bias", "norm_moving_var"]),
    ]:
        change()
        for rows, sent in (3, names), (2, []):
            assert_right(model, torch.randn(rows, 3))
            assert list(traffic("forward")[-1][0]["inputs"]) == ["data", *sent]


def test_frozen_parameters_get_no_gradient(model, traffic):
    model.requires_grad_(False).fc_weight.requires_grad_()
    model(torch.randn(4, 3)).sum().backward()
    assert [list(reply["grads"]) for _, reply in traffic("backward")] == [["fc_weight"]]


def test_executors_are_bounded_and_outlive_the_cache_for_their_records(model, client):
    x = torch.randn(2, 3)
    waiting = model.eval()(x)
    with torch.no_grad():
        for rows in range(1, 15):
            assert_right(model, torch.randn(rows, 3))
    found, expected = (
        torch.autograd.grad(y.sum(), model.fc_weight) for y in (waiting, local(model, x))
    )
    torch.testing.assert_close(found, expected)
    eventually(lambda: len(client.handles()) == 8)


def test_a_loss_head_needs_its_label(classifier):
    model, x, labels = Module(*classifier), torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    model(x, softmax_label=labels).sum().backward()
    loss = F.cross_entropy(local(model, x), labels, reduction="sum")
    torch.testing.assert_close(model.fc_weight.grad, *torch.autograd.grad(loss, model.fc_weight))
    chances = model(x)
    torch.testing.assert_close(chances, local(model, x).softmax(1))
    with pytest.raises(UnprocessableError, match="needs 'softmax_label'"):
        chances.sum().backward()


def test_a_checkpoint_round_trip(model, client, classifier, tmp_path):
    x = torch.randn(4, 3)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_checkpoint(tmp_path / "net", 3)
    args, aux = load_params(tmp_path / "net-0003.params")
    assert (args.keys(), aux.keys()) == (classifier[1].keys(), classifier[2].keys())
    again = Module.from_checkpoint(client, tmp_path / "net", 3, outputs=["features", "fc_output"])
    features, scores = again.eval()(x)
    assert features.shape == (4, 4) and scores.equal(model.eval()(x))


def test_names_that_pytorch_would_refuse(client):
    a, b, c, x = map(client.sym.var, ["a.b", "a_b", "training", "x/0"])
    params = {"a.b": [2], "a_b": [3], "training": [4], "x/0": [0]}
    model = Module(x * a + b * c, params, inputs="x/0")
    assert list(model.state_dict()) == ["a_b", "a_b_", "training_"]
    assert model(inputs={"x/0": torch.ones(1)}).item() == 14


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(model, clone):
    x = torch.randn(4, 3)
    assert_right(model.eval(), x)
    other = clone(model)
    other.fc_bias.data += 1
    assert_right(other, x)
    assert_right(model, x)
    assert not other(x).equal(model(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_weights_alone(model):
    def in_child(_):
        model.fc_bias.data += 1
        return model(x).detach()

    x = torch.randn(4, 3)
    before = model.eval()(x)
    options = {"num_workers": 1, "collate_fn": in_child, "multiprocessing_context": "fork"}
    (theirs,) = torch.utils.data.DataLoader([0], **options)
    torch.testing.assert_close(theirs, before + 1)
    assert model(x).equal(before)


def test_threads_may_share_a_module(model):
    def check(x):
        found, expected = (torch.autograd.grad(y.sum(), x) for y in (model(x), local(model, x)))
        torch.testing.assert_close(found, expected)

    model.eval()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [torch.randn(2 + n % 2, 3, requires_grad=True) for n in range(20)]))


def test_lost_executors_are_bound_again(model, client):
    assert_right(model.eval(), torch.randn(2, 3))
    client._session.request("DELETE", "/v1/handles")
    assert_right(model, torch.randn(2, 3))


def test_it_works_compiled_and_under_autocast(model):
    network, x = torch.nn.Sequential(torch.nn.Linear(3, 3), model.eval()), torch.randn(4, 3)
    with torch.autocast("cpu"):
        y, hidden = torch.compile(network, backend="aot_eager")(x), network[0](x)
    torch.testing.assert_close(y, local(model, hidden.float()))
    y.sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in network.parameters())


def test_it_never_runs_on_zeros(classifier):
    net, args, aux = classifier
    for name in "fc_bias", "norm_moving_var":
        partial = {key: value for key, value in (args | aux).items() if key != name}
        with pytest.raises(UnprocessableError, match=f"needs a value for '{name}'"):
            Module(net, partial)(torch.ones(2, 3))
    with pytest.raises(UnprocessableError, match="no parameter has a name"):
        Module(net, {"other": np.ones(2)})
    with pytest.raises(ValueError, match="did you mean 'features_output'"):
        Module(*classifier, outputs="feature_output")


def test_recomputing_a_graph_replays_its_draws(client):
    dropout, x = (
        Module(client.sym.Dropout(client.sym.var("x")), {}),
        torch.ones(64).requires_grad_(),
    )
    y = pytest.importorskip("torch.utils.checkpoint").checkpoint(dropout, x, use_reentrant=True)
    y.sum().backward()
    assert y.unique().tolist() == [0, 2]
    torch.testing.assert_close(x.grad, y)
