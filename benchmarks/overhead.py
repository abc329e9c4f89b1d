"""How far a tool's reported latency is from that of a bare loop, which takes turns with it in one process.

python -m benchmarks.overhead [pytest-nvbenjo | nvbenjo | onnx-perf-test]

Run a peer in an environment of its own, after the first run has written the ONNX files.
"""

import contextlib
import io
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

DIRECTORY = Path(__file__).parent.resolve() / "runs" / "overhead"
# Width, batch size, and calls in a turn.
SIZES = {"small": (128, 16, 400), "large": (1024, 400, 2)}
DEPTH = 4
SECONDS = 15


def time_bare_loop(call, calls):
    times = []
    for _ in range(calls + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def write_onnx_file(width, batch):
    if not (path := DIRECTORY / f"{width}.onnx").exists():
        import onnx

        layers = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(m{n})" for n in range(DEPTH))
        signature = f"(float[{batch}, {width}] x0) => (float[{batch}, {width}] x{DEPTH})"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> mlp {signature} {{ {layers} }}')
        weights = np.random.default_rng(0).standard_normal((DEPTH, width, width), dtype=np.float32) / width**0.5
        model.graph.initializer.extend(onnx.numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    return str(path)


def create_session(path, threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def measure_latency(model, inputs, calls):
    from pytest_nvbenjo import benchmark

    return benchmark(model, inputs, iterations=calls, warmup=1, measure_memory=False).latency.median


def create_torch_timers(tool, width, batch, calls):
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    width, batch = (width // 4, batch // 2) if width < 256 else (width, batch)  # Dispatch takes most of 50 µs.
    layers = [layer for _ in range(DEPTH) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model, inputs = torch.nn.Sequential(*layers).eval(), torch.randn(batch, width)

    def run_nvbenjo():
        from nvbenjo.torch_utils import measure_repeated_inference_timing as measure

        return measure(model, inputs, batch, torch.device("cpu"), num_runs=calls + 1).time_inference[1:].median()

    reported = run_nvbenjo if tool == "nvbenjo" else partial(measure_latency, model, inputs, calls)
    return reported, partial(time_bare_loop, partial(model, inputs), calls)


def create_onnx_timers(tool, width, batch, calls):
    path, feed = (
        write_onnx_file(width, batch),
        {"x0": np.random.default_rng(0).random((batch, width), dtype=np.float32)},
    )
    session = create_session(path, 1)

    def run_nvbenjo():
        import torch
        from nvbenjo.onnx_utils import measure_repeated_inference_timing as measure

        sample = {"x0": torch.from_numpy(feed["x0"])}
        return measure(session, sample, batch, torch.device("cpu"), num_runs=calls).time_inference.median()

    def run_onnx_perf_test():
        from onnx_perf_test.onnx_perf_test import run_test

        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                run_test(path, "CPU", calls)
            return statistics.median(map(float, re.findall(r"Run \d+: ([\d.]+) ms", printed.getvalue()))) / 1000

    if tool == "onnx-perf-test":  # It builds a session of its own each time, with all threads.
        return run_onnx_perf_test, lambda: time_bare_loop(partial(create_session(path, 0).run, None, feed), calls)
    reported = run_nvbenjo if tool == "nvbenjo" else partial(measure_latency, session, feed, calls)
    return reported, partial(time_bare_loop, partial(session.run, None, feed), calls)


def main(tool="pytest-nvbenjo"):
    runtimes = {"ONNX": create_onnx_timers} | ({} if tool == "onnx-perf-test" else {"torch": create_torch_timers})
    for runtime, sides in runtimes.items():
        for size in SIZES.values():
            reported, plain = sides(tool, *size)
            reported()
            end, times, ratios = time.monotonic() + SECONDS, [plain()], []
            while time.monotonic() < end:
                theirs = reported()
                times.append(plain())
                ratios.append(theirs / statistics.fmean(times[-2:]) - 1)
            medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
            low, high = np.percentile(medians, [2.5, 97.5])
            print(
                f"{tool}, {runtime}, {statistics.median(times) * 1e3:.3g} ms: {statistics.median(ratios):+.1%} "
                f"({low:+.1%} to {high:+.1%}, {len(ratios)} turns)",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
