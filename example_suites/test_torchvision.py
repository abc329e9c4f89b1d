import pytest


@pytest.mark.benchmark_model(
    "torchvision:resnet18", shape=("B", 3, 224, 224), batch_sizes=[1, 2], devices=["cpu", "cuda"], threads=1
)
def test_resnet(model_bench):
    result = model_bench()
    assert result.output.shape == (model_bench.batch_size, 1000)
