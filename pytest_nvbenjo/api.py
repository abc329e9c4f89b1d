"""Benchmarks outside pytest, through the same options and runner as the fixture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from .baselines.store import Store
from .errors import BenchError
from .matrix import build_matrix
from .options import parse_options, resolve_options
from .processes.launch import launch_case
from .processes.pickled import Children
from .results import Result, combine_findings
from .runner.case import Case, Outcome, RunConfig

if TYPE_CHECKING:
    import pandas


def iter_cases(name: str, layers: Sequence[Mapping[str, Any]], directories: Sequence[Path]) -> Iterator[Case]:
    model, inputs, cells = build_matrix(layers)
    for cell in cells:
        id = f"{name}[{cell.label}]" if cell.label else name
        yield Case(
            id,
            name if model is None else model,
            inputs,
            resolve_options(cell.axis_options, cell.shared_options),
            directories,
        )


def measure_case(case: Case, config: RunConfig, children: Children, store: Store | None = None) -> Outcome:
    """Without a store nothing is `new`, and only a budget gives a verdict."""
    outcome = launch_case(case, store.find_baselines(case.id) if store else [], config, children.spawn_child)
    if store:
        return outcome
    findings = tuple(finding for finding in outcome.result.findings if finding.verdict != "new")
    result = structs.replace(
        outcome.result, findings=findings, verdict=combine_findings(findings) if findings else None
    )
    return structs.replace(outcome, result=result)


def benchmark(model: object, inputs: object = None, **options: Any) -> Result:
    """Measures one model, as `model_bench` does. A missed budget shows in the result's `verdict` and `findings`."""
    resolved = resolve_options(parse_options(options), {"baseline": False})
    id = resolved.name or (
        str(model) if isinstance(model, str | Path) else getattr(model, "__name__", type(model).__name__)
    )
    with closing(Children()) as children:
        return measure_case(Case(id, model, inputs, resolved, [Path.cwd()]), RunConfig(), children).result


def benchmark_models(
    models: Mapping[str, Mapping[str, Any]], progress: Callable[[int, int, Result], object] | None = None
) -> "pandas.DataFrame":
    """Measures each model's matrix, into one row per timed call.

    A name is the model's source, unless its options hold a `model`. `progress(done, total, result)` follows each case.
    """
    import pandas

    cases = [
        (name, case)
        for name, options in models.items()
        for case in iter_cases(name, [options, {"baseline": False}], [Path.cwd()])
    ]
    if not cases:
        raise BenchError(
            'benchmark_models needs at least one model, such as {"torchvision:resnet18": {"batch_sizes": [1, 8]}}'
        )
    frames, config = [], RunConfig()
    for done, (name, case) in enumerate(cases, 1):
        with closing(Children()) as children:
            result = measure_case(case, config, children).result
        frames.append(result.to_dataframe().assign(model=name))
        if progress:
            progress(done, len(cases), result)
    return pandas.concat(frames, ignore_index=True)
