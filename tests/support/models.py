"""Small checkpoints, archives and photos."""

import io
import json
import tarfile
import zipfile

import numpy as np

from opserve_client import save_params

CLASSES = ["n01 red", "n02 green", "n03 blue"]
SIGNATURE = {"inputs": [{"data_name": "data", "data_shape": [0, 3, 8, 8]}]}


def symbol_json(*nodes, heads=(-1,)):
    """Each node is a variable's name, or an operator, a name, inputs' names and attributes."""
    nodes = [("null", node, [], {}) if isinstance(node, str) else node for node in nodes]
    names = [name for _, name, _, _ in nodes]
    entries = [
        {
            "op": op,
            "name": name,
            "inputs": [[names.index(source), 0, 0] for source in inputs],
            "attrs": {key: str(value) for key, value in attrs.items()},
        }
        for op, name, inputs, attrs in nodes
    ]
    heads = [[head % len(nodes), 0, 0] for head in heads]
    return json.dumps(
        {"nodes": entries, "heads": heads, "attrs": {"mxnet_version": ["int", 10900]}}
    )


def write_colours(folder, prefix="model", epoch=0):
    """A classifier of any size of image, whose scores are the means of red, green and blue."""
    folder.mkdir(parents=True, exist_ok=True)
    convolution = {"kernel": (1, 1), "num_filter": 3}
    symbol = symbol_json(
        *("data", "conv_weight", "conv_bias", "softmax_label"),
        ("Convolution", "conv", ["data", "conv_weight", "conv_bias"], convolution),
        ("Activation", "relu", ["conv"], {"act_type": "relu"}),
        ("Pooling", "pool", ["relu"], {"global_pool": True, "pool_type": "avg", "kernel": (1, 1)}),
        ("Flatten", "flat", ["pool"], {}),
        ("SoftmaxOutput", "softmax", ["flat", "softmax_label"], {}),
    )
    (folder / f"{prefix}-symbol.json").write_text(symbol)
    weights = {"conv_weight": np.eye(3).reshape(3, 3, 1, 1) / 100, "conv_bias": np.zeros(3)}
    save_params(
        folder / f"{prefix}-{epoch:04}.params", {n: w.astype("f") for n, w in weights.items()}
    )
    (folder / "signature.json").write_text(json.dumps(SIGNATURE))
    (folder / "synset.txt").write_text("\n".join(CLASSES) + "\n")
    return folder


def colour_scores(batch):
    scores = np.exp(np.maximum(batch, 0).mean(axis=(2, 3)) / 100)
    return scores / scores.sum(axis=1, keepdims=True)


def write_linear(folder):
    """As SageMaker saves one: y = x0 + 2 x1 + 3."""
    folder.mkdir(parents=True, exist_ok=True)
    symbol = symbol_json(
        *("data", "fc_weight", "fc_bias", "label"),
        ("FullyConnected", "fc", ["data", "fc_weight", "fc_bias"], {"num_hidden": 1}),
        ("LinearRegressionOutput", "lro", ["fc", "label"], {}),
    )
    (folder / "model-symbol.json").write_text(symbol)
    save_params(folder / "model-0000.params", {"fc_weight": [[1, 2]], "fc_bias": [3]})
    (folder / "model-shapes.json").write_text('[{"name": "data", "shape": [100, 2]}]')
    return folder


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_archive(path, files):
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    return path


def photo(colour, mode="RGB", size=(40, 30), kind="JPEG", **options):
    from PIL import Image

    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, kind, **options)
    return file.getvalue()
