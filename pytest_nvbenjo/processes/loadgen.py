"""MLPerf's scenarios, run by LoadGen. It can abort or hang its process, so this only ever runs in a child."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen

from ..analysis.budgets import MIN_P99_CALL_COUNT, Speed
from ..measure import isolation
from ..measure.loop import choose_block_size
from ..measure.targets import Block, LocalTarget, TimingTarget
from ..results import Scenario
from ..runner.driver import Driver, ReportedTimes
from ..runner.record_trace import TracedModel
from ..runner.run_trial import Timer

_LOG_PREFIX = ":::MLLOG "
_MIN_BLOCK_SIZE = 10
_DEFAULT_LATENCY_BOUND = 3600.0


@dataclass(frozen=True)
class _ScenarioKind:
    scenario: Any
    valid_queries: int
    """The minimum that LoadGen's early-stopping rule accepts."""
    calls_per_query: int
    figure: str
    headline: Callable[[Scenario], float]


_KINDS = {
    "single_stream": _ScenarioKind(
        loadgen.TestScenario.SingleStream, 64, 1, "p90 latency", lambda scenario: scenario.p90
    ),
    "multi_stream": _ScenarioKind(
        loadgen.TestScenario.MultiStream, 662, 8, "p99 latency", lambda scenario: scenario.p99
    ),
    # Its throughput is the rate of arrivals until the model is overloaded, so only its latency can show a change.
    "server": _ScenarioKind(loadgen.TestScenario.Server, 459, 1, "p99 latency", lambda scenario: scenario.p99),
    "offline": _ScenarioKind(loadgen.TestScenario.Offline, 1, 1, "time per sample", lambda scenario: 1 / scenario.qps),
}


class ScenarioDriver(Driver):
    """One long test is reported. For the verdict, the model and its twin alternate in short ones."""

    def __init__(self, traced: TracedModel, directory: Path, send_heartbeat: Callable[[], None]) -> None:
        super().__init__(traced)
        self._name, self._log_directory, self._send_heartbeat = str(self.options.scenario), directory, send_heartbeat
        self._kind, call = _KINDS[self._name], traced.warm_up.call_seconds
        self._period_seconds = max(call, 1 / self.options.target_qps) if self.options.target_qps else call
        self.block_size = max(_MIN_BLOCK_SIZE, 3 * self._kind.calls_per_query, math.ceil(0.03 / self._period_seconds))
        self.model.notes.append(f"changes and verdicts are those of {self._name}'s {self._kind.figure}")

    def wrap_target(self, target: LocalTarget) -> TimingTarget:
        return _ScenarioTarget(self, target, target.run_block(0, choose_block_size(self.traced.warm_up.call_seconds)))

    def report_times(self, timer: Timer, seconds: float) -> ReportedTimes:
        single, kind, options = super().report_times(timer, seconds), self._kind, self.options
        valid = kind.valid_queries * kind.calls_per_query
        expected_count = max(
            valid,
            (options.min_time or seconds) / self._period_seconds,
            MIN_P99_CALL_COUNT * (options.max_p99 is not None),
        )
        calls = options.iterations or math.ceil(
            min(expected_count, max(self.block_size, timer.timeout / 2 / self._period_seconds))
        )
        with isolation.pause_tracers():
            scenario, waited, busy_seconds = self.run_test(self.model.target, 0, calls)
        throughput = scenario.qps * (self.model.workload.batch_size or 1)
        # LoadGen's p99 of a few queries is their maximum, which one disturbance sets.
        known = scenario.calls >= MIN_P99_CALL_COUNT or scenario.p90 > (options.max_p99 or math.inf)
        measured = Speed(scenario.median, scenario.p99 if known else None, throughput)
        without_cpu_wait = Speed(
            measured.median,
            measured.p99 and max(scenario.p90, measured.p99 - waited),
            throughput * (1 + waited / busy_seconds),
        )
        return replace(
            single,
            speed=measured,
            speed_without_cpu_wait=without_cpu_wait if waited < 0.05 * busy_seconds else None,
            headline_seconds=kind.headline(scenario),
            scenario=scenario,
        )

    def get_headline(self, scenario: Scenario) -> float:
        return self._kind.headline(scenario)

    def run_test(self, target: LocalTarget, first: int, calls: int) -> tuple[Scenario, float, float]:
        """Return LoadGen's figures, the seconds that threads waited for a core, and those spent in the model."""
        errors: list[BaseException] = []
        call_count, busy_seconds, steps = 0, 0.0, target.steps

        def issue_queries(samples: list[Any]) -> None:
            nonlocal call_count, busy_seconds
            for sample in samples:
                start, index = time.perf_counter(), (first + call_count) % len(steps)
                try:
                    if not errors:
                        target.call(index)
                except BaseException as error:  # LoadGen waits for ever for a sample that gets no answer.
                    errors.append(error)
                loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(sample.id, 0, 0)])
                call_count, busy_seconds = call_count + 1, busy_seconds + time.perf_counter() - start
                self._send_heartbeat()

        def start_test() -> None:
            loadgen.StartTestWithLogSettings(
                system, library, self._create_settings(calls), logs, str(self._log_directory / "none")
            )

        logs = loadgen.LogSettings()
        logs.log_output.outdir, logs.enable_trace = str(self._log_directory), False
        logs.log_mode = loadgen.LoggingMode.EndOfTestOnly
        system = loadgen.ConstructSUT(issue_queries, lambda: None)
        library = loadgen.ConstructQSL(len(steps), len(steps), lambda indices: None, lambda indices: None)
        try:
            block = replace(target, steps=[start_test], restore=None).run_block(0, 1)
        finally:
            loadgen.DestroyQSL(library)
            loadgen.DestroySUT(system)
        if errors:
            raise errors[0]
        return self._read_log(call_count), block.waited, busy_seconds

    def _create_settings(self, calls: int) -> Any:
        settings, kind, call = loadgen.TestSettings(), self._kind, self.traced.warm_up.call_seconds
        settings.scenario, settings.mode = kind.scenario, loadgen.TestMode.PerformanceOnly
        settings.min_duration_ms = 0
        settings.min_query_count = settings.max_query_count = math.ceil(calls / kind.calls_per_query)
        settings.multi_stream_samples_per_query = kind.calls_per_query
        settings.single_stream_expected_latency_ns = settings.multi_stream_expected_latency_ns = call * 1e9
        settings.server_target_qps = self.options.target_qps or 1
        settings.server_target_latency_ns = round((self.options.max_p99 or _DEFAULT_LATENCY_BOUND) * 1e9)
        return settings

    def _read_log(self, calls: int) -> Scenario:
        lines = (self._log_directory / "mlperf_log_detail.txt").read_text().splitlines()
        records = (json.loads(line.removeprefix(_LOG_PREFIX)) for line in lines if '"key": "result_' in line)
        log = {record["key"].removeprefix("result_"): record["value"] for record in records}

        def get_seconds(name: str) -> float:
            per_query = self._name == "multi_stream"
            key = f"{name}_per_query_latency_ns" if per_query else f"{name}_latency_ns"
            return float(log.get(key) or log[f"{name}_query_latency_ns"] if per_query else log[key]) * 1e-9

        rates = {"server": "completed_samples_per_sec", "offline": "samples_per_second"}
        return Scenario(
            name=self._name,
            qps=float(log[rates[self._name]])
            if self._name in rates
            else self._kind.calls_per_query / get_seconds("mean"),
            min=get_seconds("min"),
            mean=get_seconds("mean"),
            median=get_seconds("50.00_percentile"),
            p90=get_seconds("90.00_percentile"),
            p99=get_seconds("99.00_percentile"),
            max=get_seconds("max"),
            calls=calls,
            valid=log["validity"] == "VALID",
            invalid_reason=" ".join(log.get("invalid_reason", "").split()) or None,
        )


@dataclass(frozen=True)
class _ScenarioTarget:
    """A block is a LoadGen test, and each call in it counts as the test's headline figure."""

    driver: ScenarioDriver
    target: LocalTarget
    plain: Block
    """A block without LoadGen, which shows how the target's time divides among its threads."""

    def run_block(self, first: int, calls: int) -> Block:
        scenario, waited, busy_seconds = self.driver.run_test(self.target, first, calls)
        times = [self.driver.get_headline(scenario)] * calls
        total, scale = sum(times), sum(times) / self.plain.total_without_cpu_wait
        return Block(
            times,
            times,
            total,
            self.plain.caller_cpu * scale,
            self.plain.helper_cpu * scale,
            total * waited / busy_seconds,
        )
