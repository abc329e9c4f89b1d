import pytest
import torch
from models import Encoder


@pytest.mark.benchmark_model(devices=["cpu", "cuda"], threads=1)
def test_encoder(model_bench):
    result = model_bench(Encoder(), torch.randint(1000, (4, 128)), max_memory="200MiB")
    assert result.output.shape == (4, 256)
