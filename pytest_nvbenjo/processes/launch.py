"""Runs a case where its options ask for: here, under LoadGen in a child, or in several children at once."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, structs

from ..analysis.evidence import Assessment
from ..backends.sources import SourceCache
from ..baselines.entry import Baseline
from ..errors import BenchError, ChildError, ChildTimeout, require_modules
from ..runner.case import Case, Outcome, RunConfig
from ..runner.load_model import load_model, warm_up_model
from ..runner.run_case import run_case
from ..system import cores
from ..terminal import escape_lines
from . import instances, remote
from .channel import Channel, Child, to_child_error
from .cold_start import record_cold_start, run_cold_start

Spawn = Callable[[Case, bool], AbstractContextManager[Child]]
"""Yields a child that calls `serve_request` for the case. If the flag is true, a cached child may be reused."""

_HEARTBEAT_SECONDS = 0.5


def build_request(case: Case, job: str, **details: Any) -> dict[str, Any]:
    return {"id": case.id, "test": case.test, "file": case.file, "job": job, **details}


def launch_case(case: Case, stored: Sequence[Baseline], config: RunConfig, spawn: Spawn) -> Outcome:
    options = case.options
    if options.min_speedup is not None:
        raise BenchError(f"min_speedup={options.min_speedup:g} needs several models: call compare_models")
    if case.is_cold_start:
        return run_cold_start(case, stored, config)
    if config.once or not (options.scenario or options.instances):
        return run_case(
            case,
            stored,
            replace(
                config,
                repeat=partial(_repeat_in_child, case, spawn),
                measure_retained=partial(_request_retained, case, spawn),
            ),
        )
    config = replace(config, find_revision=None)
    if options.instances:
        return _run_instances(case, stored, config, spawn)
    require_modules("mlperf_loadgen")
    with spawn(case, False) as child:
        outcome = _run_scenario(case, stored, config, child, str(child.directory.path))
    # An output cannot be serialized, and the model has now shown that it does not hang.
    output = run_case(case, [], replace(config, once=True)).result.output
    return structs.replace(outcome, result=structs.replace(outcome.result, output=output))


def receive_reply(child: Child) -> dict[str, Any]:
    reply: dict[str, Any] = child.receive()
    if "absent" in reply:
        raise ChildError("a child process does not collect the test, or the test does not reach this call there")
    return reply


def _repeat_in_child(case: Case, spawn: Spawn, baseline: Baseline, should_reuse: bool) -> Assessment | str:
    try:
        # A child that stayed would keep its share of a GPU's memory from later tests.
        with spawn(case, should_reuse and baseline.entry.hardware.device == "cpu") as child:
            child.send(build_request(case, "repeat", baseline=msgspec.to_builtins(baseline)))
            assessment: Assessment | None = msgspec.convert(receive_reply(child)["assessment"], Assessment | None)
            child.receive()  # The test's teardown is over.
    except ChildError as error:
        print(escape_lines(str(error)))  # Reports get the summary alone: the detail may hold secrets.
        return error.summary
    return assessment or "the test declares other inputs or options in the child process"


def _request_retained(case: Case, spawn: Spawn) -> int | str | None:
    try:
        with spawn(case, False) as child:
            child.send(build_request(case, "retained"))
            size: int | None = receive_reply(child)["size"]
            child.receive()  # The test's teardown is over.
    except ChildError as error:
        return error.summary
    return size


def _serve_retained(case: Case, channel: Channel, request: dict[str, Any]) -> None:
    with load_model(replace(case, options=replace(case.options, warmup=0)), SourceCache()) as model:
        retention = warm_up_model(model).retention
    channel.send({"size": retention and retention.byte_counts.total()})


def _serve_repeat(case: Case, channel: Channel, request: dict[str, Any]) -> None:
    baseline = msgspec.convert(request["baseline"], Baseline)
    # Only the ratios are needed.
    brief = replace(case.options, measure_memory=False, iterations=1, max_p99=None)
    assessment = run_case(replace(case, options=brief), [baseline], RunConfig()).assessment
    channel.send({"assessment": msgspec.to_builtins(assessment)})


def _to_instance_case(case: Case) -> Case:
    threads = case.options.threads or case.options.cores_per_instance or 1
    return replace(case, options=replace(case.options, threads=threads))


def _run_instances(case: Case, stored: Sequence[Baseline], config: RunConfig, spawn: Spawn) -> Outcome:
    options = case.options
    each = options.cores_per_instance or options.threads or 1
    placement = cores.divide_cores(cores.list_physical_cores(), options.instances or 1, each)
    config.progress("starting instances")
    with ExitStack() as stack:
        children = [stack.enter_context(spawn(case, False)) for _ in placement]
        for child, placed in zip(
            children, placement, strict=True
        ):  # A test's fixtures may not support concurrent runs.
            child.send(build_request(case, "instance", cores=placed))
            receive_reply(child)
        driver = partial(instances.InstancesDriver, children=children, placement=placement)
        outcome = run_case(_to_instance_case(case), stored, config, driver)
        for child in children:  # Each tears its test down.
            child.send(None)
            child.receive()
    return outcome


def _run_scenario(case: Case, stored: Sequence[Baseline], config: RunConfig, child: Child, logs: str) -> Outcome:
    shared = {name: getattr(config, name) for name in ("save", "should_rewrite", "should_export_baseline", "machine")}
    profile = config.profile and str(config.profile.absolute())
    child.send(
        build_request(case, "scenario", stored=msgspec.to_builtins(stored), config=shared, profile=profile, logs=logs)
    )
    reply = receive_reply(child)
    child.timeout += _HEARTBEAT_SECONDS
    while "progress" in reply:
        config.progress(reply["progress"])
        try:
            reply = receive_reply(child)
        except ChildTimeout:
            raise ChildTimeout(
                f"the model hangs: it was stopped after {case.options.hang_timeout:g} s without finishing a step "
                f"({reply['progress']}). If it is only slow, raise hang_timeout"
            ) from None
    child.receive()  # The test's teardown is over.
    return msgspec.convert(reply["outcome"], Outcome)


def _serve_scenario(case: Case, channel: Channel, request: dict[str, Any]) -> None:
    from .loadgen import ScenarioDriver

    last_sent = -math.inf

    def send_progress(text: str, min_interval: float = 0) -> None:
        nonlocal last_sent
        if time.monotonic() - last_sent >= min_interval:
            last_sent = time.monotonic()
            channel.send({"progress": text})

    send_progress("loading")
    config = RunConfig(
        **request["config"], profile=request["profile"] and Path(request["profile"]), progress=send_progress
    )
    driver = partial(
        ScenarioDriver,
        directory=Path(request["logs"]),
        send_heartbeat=partial(send_progress, "under load", _HEARTBEAT_SECONDS),
    )
    outcome = run_case(case, msgspec.convert(request["stored"], list[Baseline]), config, driver)
    outcome = structs.replace(outcome, result=structs.replace(outcome.result, output=UNSET))
    channel.send({"outcome": msgspec.to_builtins(outcome)})


_JOBS: dict[str, Callable[[Case, Channel, dict[str, Any]], None]] = {
    "repeat": _serve_repeat,
    "retained": _serve_retained,
    "scenario": _serve_scenario,
    "instance": lambda case, channel, request: instances.serve_instance(
        _to_instance_case(case), channel, request["cores"]
    ),
}


def serve_request(
    case: Case, channel: Channel, request: dict[str, Any], check_isolation: Callable[..., list[str]] = lambda *_: []
) -> None:
    """Do a child's part, once it has reached the case. `check_isolation` returns the models that both sides share."""
    if case.is_cold_start:
        entry, files = record_cold_start(case)
        channel.send({"baseline": msgspec.to_builtins(Baseline(entry)), "shared_models": check_isolation(files)})
        channel.receive()
        return
    if request["job"] == "side":  # The test's own failure reaches the parent, and the child stays usable.
        remote.serve_blocks(case, channel, request, check_isolation)
        return
    try:
        _JOBS[request["job"]](case, channel, request)
    except Exception as error:
        channel.send_error(to_child_error(error, "the model failed"))
