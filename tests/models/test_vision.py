import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve.models.definition import ImageSettings
from opserve.models.vision import to_batch, top_classes
from support.models import photo

Image = pytest.importorskip("PIL.Image")


def png(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def test_the_defaults_are_multi_model_server_s():
    """The expected values are those of MXNet 1.9.1's `imdecode` and `imresize(interp=2)`."""
    pixels = (np.arange(7 * 9 * 3).reshape(7, 9, 3) ** 2 % 251).astype("uint8")
    batch = to_batch(png(pixels), (None, 3, 2, 3), ImageSettings())
    assert batch.dtype == np.float32
    expected = [
        [
            [[189, 17, 42], [185, 24, 215]],
            [[201, 121, 99], [252, 78, 41]],
            [[68, 152, 249], [70, 100, 115]],
        ]
    ]
    assert_allclose(batch, expected, atol=1)  # OpenCV itself rounds differently with SIMD


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (photo(90, "L"), [90] * 3),
        (photo((90, 0), "LA", kind="PNG"), [90] * 3),
        (photo((10, 20, 30, 0), "RGBA", kind="PNG"), [10, 20, 30]),
        (photo((10, 20, 30), "P", kind="PNG", transparency=0), [10, 20, 30]),
        (photo(90 << 8, "I;16", kind="PNG"), [90] * 3),
        (photo(1, "1", kind="PNG"), [255] * 3),
        (photo((255, 0, 55, 0), "CMYK"), [0, 255, 200]),
    ],
    ids=["grey", "grey and alpha", "alpha", "palette", "16 bits", "1 bit", "CMYK"],
)
def test_every_kind_of_photo_becomes_rgb(content, colour):
    assert_allclose(to_batch(content, (1, 3, 1, 1), ImageSettings()).ravel(), colour, atol=1)


def test_a_rotated_photo_is_turned_upright():
    pixels, exif = np.arange(6, dtype="uint8").reshape(2, 3), Image.Exif()
    exif[0x0112] = 6
    batch = to_batch(png(pixels, exif=exif), (None, 1, None, None), ImageSettings())
    assert_array_equal(batch[0, 0], np.rot90(pixels, -1))


def test_cropping_and_normalising():
    pixels = np.zeros((4, 12, 3), "uint8")
    pixels[1:3, 5:7] = 255, 51, 0
    settings = ImageSettings((2, 2), 4, scale=1 / 255, mean=(0.5, 0.2, 0), std=0.5)
    assert_allclose(
        to_batch(png(pixels), None, settings)[0].reshape(3, 4).T, [[1, 0, 0]] * 4, atol=1e-6
    )


def test_scores_can_become_probabilities():
    best = top_classes(np.log([1, 3, 4]) + 1000, "abc", ImageSettings(top=2, softmax=True))
    assert best == [
        {"probability": pytest.approx(0.5), "class": "c"},
        {"probability": pytest.approx(0.375), "class": "b"},
    ]
