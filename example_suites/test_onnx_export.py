import pytest
import torch
from models import create_small_cnn


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "cnn.onnx"
    sizes = ({0: "batch", 2: "height", 3: "width"},)
    torch.onnx.export(create_small_cnn(), (torch.randn(2, 3, 64, 64),), path, dynamic_shapes=sizes, verbose=False)
    return path


@pytest.mark.benchmark_model(devices=["cpu", "cuda"], threads=1)
def test_export(model_bench, exported):
    result = model_bench(exported, dims={"height": 320, "width": 320})
    assert result.output[0].shape == (1, 10)
