import pytest
from search_service import create_service

QUERIES = ["How do I reset my password?", "Which plans include support at the weekend, and what do they cost?"]


@pytest.fixture(scope="session")
def service():
    return create_service()


def test_query(model_bench, service):
    result = model_bench(service, input_cycle=QUERIES, threads=1, max_total_memory="64MiB")
    assert len(result.output) == 5


def test_index(model_bench, service):
    model_bench(service.search_index, service.vectors[0].copy(), threads=1)


def test_start(model_bench):
    model_bench.measure_cold_start("search_service:create_service", QUERIES[0])
