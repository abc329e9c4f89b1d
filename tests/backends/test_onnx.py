import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import build_twin, check_model, create_onnx_mlp, measure_model, parse_onnx_model, save_baseline

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.backends.onnx import sessions, twin
from pytest_nvbenjo.backends.onnx.running import BoundCall
from pytest_nvbenjo.errors import DeviceUnavailable, TwinUnavailable
from pytest_nvbenjo.options import Options
from pytest_nvbenjo.system import gpu

SEQUENCES = (
    "g (float[batch, sequence, 8] a, float[batch, sequence, 8] b) => (float[batch, sequence, 8] y) { y = Add(a, b) }"
)


def test_named_dimensions():
    assert measure_model(parse_onnx_model(SEQUENCES), dims={"sequence": 5}).output[0].shape == (1, 5, 8)
    assert measure_model(parse_onnx_model(SEQUENCES), dims={"sequence": 5}, batch_size=3).output[0].shape == (3, 5, 8)
    with pytest.raises(BenchError, match=r'write dims=\{"sequence": 128\}'):
        measure_model(parse_onnx_model(SEQUENCES))
    with pytest.raises(BenchError, match="did you mean 'sequence'"):
        measure_model(parse_onnx_model(SEQUENCES), dims={"sequense": 5})


def test_ids_are_in_range_and_masks_are_ones():
    source = """g (int64[1, 900] ids, int64[1, 900] kinds, int64[1, 900] mask)
        => (float[1, 900] a, float[1, 900] b, int64[1, 900] c)
        { a = Gather(words, ids) b = Gather(types, kinds) c = Identity(mask) }"""
    a, b, c = measure_model(
        parse_onnx_model(source, words=np.arange(100, dtype="f"), types=np.arange(2, dtype="f"))
    ).output
    assert (a.max(), set(b.ravel()), set(c.ravel())) == (99, {0, 1}, {1})


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("bool", bool), ("float16", np.float16), ("double", np.float64), ("uint8", np.uint8), ("string", object)],
)
def test_inputs_are_fed_as_their_type(kind, dtype):
    model = parse_onnx_model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}")
    assert check_model(save_baseline(model), model, latency_tolerance="1000%").output[0].dtype == dtype


def test_bfloat16_sequences_scalars_and_weights_among_the_inputs():
    cast = parse_onnx_model("g (bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }")
    assert measure_model(cast).output[0].shape == (2,)
    assert measure_model(cast, np.array([1.5, 2], ml_dtypes.bfloat16)).output[0].tolist() == [1.5, 2]
    assert measure_model(parse_onnx_model("g (seq(float[3]) x) => (int64 y) { y = SequenceLength(x) }")).output[0] == 2
    listed = parse_onnx_model("g (float x, float w) => (float y) { y = Add(x, w) }", w=np.float32(7))
    assert measure_model(listed, shape={"name": "x", "shape": (), "value": 0}).output[0] == 7


@pytest.mark.parametrize(
    "inputs", [np.ones((1, 64)), np.ones((1, 63), "f"), {"z": np.ones((1, 64), "f")}], ids=["type", "shape", "name"]
)
def test_a_wrong_input_shows_what_the_model_expects(inputs):
    with pytest.raises(BenchError, match=r"the model takes x: float32\[batch, 64\]"):
        measure_model(create_onnx_mlp(), inputs)


def test_external_data_loads_by_path_from_another_directory(tmp_path):
    onnx.save(create_onnx_mlp(256), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    result = check_model(save_baseline(path, batch_size=64), path, batch_size=64, latency_tolerance="1000%")
    assert (result.memory.weights, result.parameters, result.comparison.method) == (
        2 * 256 * 256 * 4,
        2 * 256 * 256,
        "twin",
    )


def test_a_schema_feeds_the_graph(tmp_path):
    (tmp_path / "schema.yaml").write_text("inputs:\n- {input_name: x, shape: 3x64xf32, data: {constant: 0}}\n")
    output = measure_model(create_onnx_mlp(), input_schema=tmp_path / "schema.yaml").output[0]
    assert (output.shape, output.any()) == ((3, 64), False)


def test_a_session_and_a_callable_around_one_get_a_twin():
    session = onnxruntime.InferenceSession(create_onnx_mlp(256, rows=256).SerializeToString())
    data = np.ones((256, 256), "f")
    for model in (session, lambda x: session.run(None, {"x": x})):
        baseline = save_baseline(model, data)
        result = check_model(baseline, model, data, latency_tolerance="1000%")
        assert (list(baseline.recipe.twins), result.comparison.method, result.memory.weights) == (
            ["onnx"],
            "twin",
            2 * 256 * 256 * 4,
        )
        assert "rawData" not in repr(baseline)


def test_session_options_are_applied_and_recorded():
    options = {
        "threads": 1,
        "inter_op_threads": 2,
        "graph_optimization_level": "ORT_ENABLE_BASIC",
        "providers": ["cpu"],
        "log_severity_level": 3,
    }
    assert save_baseline(create_onnx_mlp(), **options).entry.settings == {
        "onnx threads": "1",
        "onnx execution mode": "ORT_PARALLEL",
        "onnx optimisation level": "ORT_ENABLE_BASIC",
        "onnx nodes per provider": "CPU 3",
    }


def test_providers_by_any_name_and_by_device():
    choose = sessions.choose_providers
    assert choose(Options(device="cuda:1")) == [(sessions.CUDA, {"device_id": "1"})]
    assert choose(Options(providers="tensorrt,CUDAExecutionProvider", provider_options={"cuda": {"use_tf32": 0}})) == [
        ("TensorrtExecutionProvider", {}),
        (sessions.CUDA, {"use_tf32": "0"}),
    ]
    for options, message in [
        (Options(providers="cudda"), "did you mean 'cuda'"),
        (Options(providers="cpu", device="cuda"), "contradicts"),
    ]:
        with pytest.raises(BenchError, match=message):
            choose(options)


@pytest.mark.skipif(bool(gpu.get_gpus()), reason="needs a machine without a GPU")
def test_without_a_gpu_cuda_is_never_faked(monkeypatch):
    """`tox -e onnx-gpu` runs this with onnxruntime-gpu, which lists CUDA all the same."""
    assert measure_model(create_onnx_mlp()).device == "cpu"
    with pytest.raises(DeviceUnavailable):
        measure_model(create_onnx_mlp(), providers=["cuda", "cpu"])
    monkeypatch.setattr(gpu, "get_visible_gpus", lambda: [None])
    with pytest.raises(BenchError, match="CUDA"):
        measure_model(create_onnx_mlp(), providers=["cuda", "cpu"])


@pytest.mark.skipif(bool(gpu.get_gpus()), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_fell_back_inside_a_callable_is_an_error():
    session = onnxruntime.InferenceSession(
        create_onnx_mlp().SerializeToString(), providers=[sessions.CUDA, sessions.CPU]
    )
    with pytest.raises(BenchError, match=r"cuda"):
        measure_model(lambda: session.run(None, {"x": np.ones((1, 64), "f")}), device="cuda")


def test_io_binding_gives_the_plain_result():
    session, feed = onnxruntime.InferenceSession(create_onnx_mlp().SerializeToString()), {"x": np.ones((2, 64), "f")}
    np.testing.assert_array_equal(BoundCall(session, feed, "cpu").get_transfers().run_all(), session.run(None, feed))


def test_a_recipe_cannot_read_files():
    recipe = save_baseline(create_onnx_mlp(256, rows=256)).recipe.twins["onnx"]
    recipe["sessions"][0]["model"]["graph"]["initializer"][0] |= {
        "dataLocation": "EXTERNAL",
        "externalData": [{"key": "location", "value": "a"}],
    }
    with pytest.raises(TwinUnavailable, match="outside itself"):
        build_twin("onnx", recipe)


def test_an_onnx_run_never_imports_torch(tmp_path):
    onnx.save(create_onnx_mlp(), tmp_path / "model.onnx")
    script = (
        "import sys; from pytest_nvbenjo.cli.main import main; sys.exit(main(['run', 'model.onnx', '--save', "
        "'--max-time=0.2']) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_a_twin_too_large_for_one_message_has_its_weights_in_a_file(monkeypatch):
    weights = {f"w{number}": np.full((512, 512), 0.01, np.float32) for number in range(8)}
    body = " ".join(f"x{number + 1} = MatMul(x{number}, w{number})" for number in range(8))
    model = parse_onnx_model(f"deep (float[64, 512] x0) => (float[64, 512] x8) {{ {body} }}", **weights)
    recipe, files, create = save_baseline(model, threads=1).recipe.twins["onnx"], [], sessions.create_session

    def record_load(path, *rest):
        files.append(Path(path).with_name("weights"))
        assert files[0].stat().st_size == 3 << 20
        return create(path, *rest)

    monkeypatch.setitem(twin.MAX_INLINE_BYTES, 2, 1 << 20)
    monkeypatch.setattr("pytest_nvbenjo.backends.twins.WEIGHTS_CAP", 2 << 20)
    monkeypatch.setattr(sessions, "create_session", record_load)
    ((output,),) = build_twin("onnx", recipe).steps[0]()
    assert np.isfinite(output).all() and output.any()
    assert not files[0].exists()


def test_a_model_in_memory_above_2_gib_is_told_to_use_a_file():
    model = create_onnx_mlp()
    model.graph.initializer[0].dims[0] = 1 << 24
    with pytest.raises(BenchError, match="save_as_external_data"):
        measure_model(model)


@pytest.mark.parametrize("bind_input", ["bind_cpu_input", "bind_ortvalue_input"])
def test_a_bound_run_is_traced_measured_and_replayed(bind_input):
    session, array = onnxruntime.InferenceSession(create_onnx_mlp(256).SerializeToString()), np.ones((512, 256), "f")
    binding = session.io_binding()
    value = array if bind_input == "bind_cpu_input" else onnxruntime.OrtValue.ortvalue_from_numpy(array)
    getattr(binding, bind_input)("x", value)
    binding.bind_output("y")
    for model in (lambda: session.run_with_iobinding(binding), BoundCall(session, {"x": array}, "cpu")):
        baseline = save_baseline(model)
        assert list(baseline.recipe.twins) == ["onnx"]
        assert baseline.entry.memory.peak >= array.nbytes
        assert check_model(baseline, model, latency_tolerance="1000%").comparison.method == "twin"
