from contextlib import suppress

import numpy as np
import pytest
from helpers import measure_model
from hypothesis import given
from hypothesis import strategies as st

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.inputs import specs
from pytest_nvbenjo.inputs.schema import parse_tensor, read_schema
from pytest_nvbenjo.options import Options

SCHEMA = """\
inputs:
  - input_name: pixels
    shape: ?x3x4xf32
    data:
      random:
        uniform: {min: 2, max: 3}
  - input_name: mask
    shape: 1x4xsi64
    data:
      constant: 0
  - input_name: table
    data:
      file:
        path: table.npy
"""


def generate_arrays(described, **options):
    options = Options(**options)
    return specs.generate_arrays(specs.resolve_dimensions(described, options), options.distribution, options.seed)


def test_the_three_forms_of_shape():
    assert [a.shape for a in generate_arrays(specs.parse_shape(("B", 3)), batch_size=4)] == [(4, 3)]
    assert [a.shape for a in generate_arrays(specs.parse_shape([("B", 3), (2,)]))] == [(1, 3), (2,)]
    named = [
        {"name": "ids", "shape": ("B", 50), "type": "long", "min_max": (5, 7)},
        {"name": "zero", "shape": (), "value": 0},
    ]
    ids, zero = generate_arrays(specs.parse_shape(named))
    assert (ids.dtype, set(ids.ravel()), zero.shape, zero) == (np.int64, {5, 6}, (), 0)


def test_inputs_are_seeded_and_follow_the_distribution():
    shape = specs.parse_shape((1000,))
    assert np.array_equal(*generate_arrays(shape), *generate_arrays(shape))
    assert not np.array_equal(*generate_arrays(shape), *generate_arrays(shape, seed=1))
    assert generate_arrays(shape)[0].min() < 0 <= generate_arrays(shape, distribution="uniform")[0].min()


def test_a_shape_beyond_memory_is_refused_before_it_is_allocated():
    with pytest.raises(BenchError, match=r"need .* TiB"):
        generate_arrays(specs.parse_shape((10**6, 10**6, 100)))


@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
)
def test_a_schema_as_editors_save_it(tmp_path, encode):
    np.save(tmp_path / "table.npy", np.arange(3))
    (tmp_path / "schema.yaml").write_bytes(encode(SCHEMA))
    pixels, mask, table = generate_arrays(read_schema(tmp_path / "schema.yaml"))
    assert (pixels.shape, pixels.dtype) == ((1, 3, 4), np.float32)
    assert 2 <= pixels.min() < pixels.max() <= 3
    assert (mask.dtype, mask.any(), table.tolist()) == (np.int64, False, [0, 1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inputs: 3", "a list"),
        ("inputs: [{input_name: a, shpe: 1xf32}]", "did you mean 'shape'"),
        ("inputs: [{input_name: a, shape: 1x3}]", "sizes and then a type"),
        ("[" * 5000, "schema.yaml"),
        ("#" * (2 << 20), "1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_schema_names_its_fault(tmp_path, text, message):
    (tmp_path / "schema.yaml").write_text(text)
    with pytest.raises(BenchError, match=message):
        read_schema(tmp_path / "schema.yaml")


@given(st.lists(st.integers(0, 10**6), max_size=6), st.sampled_from(["f32", "si64", "ui8", "bool", "complex<f32>"]))
def test_tensor_shapes_round_trip(sizes, dtype):
    assert parse_tensor("x".join([*map(str, sizes), dtype]), "a")[0] == tuple(sizes)


_KEYS = st.sampled_from(["name", "shape", "type", "min_max", "value", "x"])
_ANYTHING = st.recursive(
    st.integers(-2, 4) | st.text(max_size=3) | st.none() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner),
)


@given(st.lists(_ANYTHING, max_size=3) | st.dictionaries(_KEYS, _ANYTHING))
def test_any_shape_gives_arrays_or_an_error_of_ours(shape):
    with suppress(BenchError):
        assert all(isinstance(array, np.ndarray) for array in generate_arrays(specs.parse_shape(shape)))


def test_arrays_from_files(tmp_path):
    np.save(tmp_path / "one.npy", np.ones(3))
    np.savez(tmp_path / "two.npz", a=np.ones(3), b=np.arange(3))
    assert measure_model(np.sum, tmp_path / "one.npy").output == 3
    assert measure_model(lambda a, b: np.dot(a, b), tmp_path / "two.npz").output == 3


def test_batch_size_repeats_one_example_and_refuses_a_contradiction():
    assert measure_model(np.shape, np.ones((1, 3)), batch_size=4).output == (4, 3)
    with pytest.raises(BenchError, match="contradicts"):
        measure_model(np.shape, np.ones((2, 3)), batch_size=4)


def test_every_call_sees_the_original_input():
    seen, array, items = [], np.zeros(3), [1]

    def consume_inputs(values, listed):
        seen.append((values.sum(), len(listed)))
        values += 1
        listed.append(1)
        return values

    result = measure_model(consume_inputs, (array, items), measure_memory=True)
    assert set(seen) == {(0, 1)}
    assert (array.sum(), items, result.output.sum()) == (0, [1], 3)


def test_a_read_only_input_is_left_alone():
    array = np.ones(3)
    array.flags.writeable = False
    assert measure_model(np.sum, array).output == 3


def test_a_raw_input_has_no_batch_dimension():
    result = measure_model(np.mean, np.zeros((48, 64, 3), np.uint8))
    assert result.throughput == pytest.approx(1 / result.latency.median)


def test_a_key_that_stands_twice_is_refused(tmp_path):
    (tmp_path / "schema.yaml").write_text("inputs:\n  - input_name: x\n    shape: 1xf32\n    shape: 2xf32\n")
    with pytest.raises(BenchError, match="duplicate key 'shape' in the mapping at line 2"):
        measure_model(np.sum, input_schema=tmp_path / "schema.yaml")
