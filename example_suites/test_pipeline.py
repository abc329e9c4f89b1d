import numpy as np
import pytest
from models import Classifier


@pytest.fixture
def photos():
    random = np.random.default_rng(0)
    return [random.integers(256, size=(height, 256, 3), dtype=np.uint8) for height in (192, 256, 320)]


def test_pipeline(model_bench, photos):
    result = model_bench(Classifier(), input_cycle=photos, threads=1)
    assert len(result.output) == 3
