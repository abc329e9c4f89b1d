from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nvbenjo import BenchError, units
from pytest_nvbenjo.matrix import expand_matrix
from pytest_nvbenjo.options import OPTIONS, parse_options, resolve_options


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_latency", "20ms", 0.02),
        ("max_latency", " 50 µs ", 50e-6),
        ("max_memory", "1.5 GiB", 1.5 * 2**30),
        ("max_memory", "200mb", 200e6),
        ("latency_tolerance", "5 %", 0.05),
        ("max_time", 2, 2.0),
        ("min_throughput", "60/min", 1.0),
    ],
)
def test_quantities(name, text, value):
    assert parse_options({name: text})[name] == pytest.approx(value)


@pytest.mark.parametrize("value", [{"max_latency": 20}, {"max_memory": "200"}, {"latency_tolerance": 0.05}])
def test_a_bare_number_whose_unit_is_in_doubt_is_refused(value):
    with pytest.raises(BenchError, match="needs a unit"):
        parse_options(value)


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(BenchError, match="did you mean 'max_latency'"):
        parse_options({"max_latancy": "1ms"})


@given(st.floats(1e-6, 1e4))
def test_seconds_survive_formatting(seconds):
    assert units.parse_latency(units.format_seconds(seconds)) == pytest.approx(seconds, rel=0.01)


@given(st.integers(1, 2**42))
def test_bytes_survive_formatting(count):
    assert units.parse_bytes(units.format_bytes(count)) == pytest.approx(count, rel=0.051)


@given(
    st.sampled_from(list(OPTIONS)),
    st.text() | st.integers() | st.floats() | st.lists(st.integers()) | st.dictionaries(st.text(), st.text()),
)
def test_any_value_parses_or_gets_an_error_of_ours(name, value):
    with suppress(BenchError):
        assert name in parse_options({name: value})


def test_the_strongest_layer_wins():
    options = resolve_options({"threads": 1}, {"threads": 2, "seed": 3})
    assert (options.threads, options.seed) == (1, 3)


def test_matrix_labels():
    cells = expand_matrix(
        {"batch_sizes": [1, 8], "devices": "CPU", "precisions": ["FP32"], "runtime_options": {"one": {"threads": 1}}}
    )
    assert [cell.label for cell in cells] == ["cpu-fp32-b1-one", "cpu-fp32-b8-one"]
    assert cells[1].axis_options == {"device": "cpu", "precision": "fp32", "batch_size": 8, "threads": 1}


def test_a_nearer_single_value_beats_a_matrix():
    (cell,) = expand_matrix({"device": "cpu"}, {"devices": ["cpu", "cuda"]})
    assert (cell.label, cell.shared_options) == ("", {"device": "cpu"})


@pytest.mark.parametrize(
    "layer",
    [
        {"devices": []},
        {"device": "cpu", "devices": ["cpu"]},
        {"runtime_options": ["a"]},
        {"batch_sizes": [1], "runtime_options": {"a": {"batch_size": 2}}},
    ],
)
def test_an_ambiguous_matrix_is_refused(layer):
    with pytest.raises(BenchError):
        expand_matrix(layer)
