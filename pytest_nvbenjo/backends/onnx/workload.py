"""Builds the workload of an ONNX file, model or session."""

from functools import partial
from typing import Any

import onnx

from ...errors import BenchError
from ...inputs.examples import Example, infer_batch_size
from ...inputs.request import InputRequest
from ...options import Options, reject_option_group
from ..base import Workload
from ..sources import Source, SourceCache
from . import feeds, graph, running, sessions
from .runtime import OnnxRuntime


def load_workload(model: Any, request: InputRequest, options: Options, cache: SourceCache) -> Workload:
    reject_option_group(options, "torch", "this is an ONNX model, whose precision and compilation are fixed")
    if options.model_kwargs:
        raise BenchError("model_kwargs does not apply to an ONNX model")
    session = _get_session(model, options, cache)
    device = sessions.get_device(session)
    extra = dict(options.kwargs or {})
    make = None
    if request.examples is None and not extra:
        make = feeds.create_feed_factory(session, request, options)
        input_feeds = [make(options.seed)]
    else:
        requested = request.examples or [
            Example((), feeds.create_feed_factory(session, request, options)(options.seed))
        ]
        input_feeds = [
            feeds.build_feed(session, Example(e.args, {**e.kwargs, **extra}), request.from_loader) for e in requested
        ]
    examples = [Example((), feed) for feed in input_feeds]
    workload = Workload(
        examples=examples,
        steps=[running.create_unbound_step(session, feed) for feed in input_feeds],
        model=session,
        runtime=OnnxRuntime(),
        batch_size=options.batch_size or infer_batch_size(examples),
        output=running.to_arrays,
        expects=feeds.describe_inputs(session),
    )
    numeric = all(
        getattr(array, "dtype", None) is not None and array.dtype.kind not in "OUS"
        for f in input_feeds
        for array in f.values()
    )
    if device.startswith("cuda") and (numeric or options.timing_basis == "inference"):
        if options.cuda_graphs and len(input_feeds) > 1:
            raise BenchError(
                "cuda_graphs replays one set of addresses, so an ONNX model cannot have an input_cycle with it"
            )
        calls = [running.BoundCall(session, feed, device, fixed_outputs=options.cuda_graphs) for feed in input_feeds]
        workload.transfers = calls[0].get_transfers()
        workload.steps = [call.get_transfers().run_all for call in calls] if options.timing_basis == "total" else calls
    else:
        workload.unseen = make and (lambda seed: running.create_unbound_step(session, make(seed)))
        workload.bind_example = lambda each: running.create_unbound_step(
            session, feeds.build_feed(session, Example(each.args, each.kwargs | extra), False)
        )
    return workload


def _get_session(model: Any, options: Options, cache: SourceCache) -> Any:
    if not isinstance(model, Source | onnx.ModelProto):
        reject_option_group(options, "ONNX", "the session is built already; pass the model's path instead")
        threads = model.get_session_options().intra_op_num_threads
        if options.threads not in (None, threads):
            raise BenchError(
                f"threads={options.threads}, but the session was built with {threads or 'the default'}; pass the "
                "model's path instead"
            )
        return model
    if isinstance(model, onnx.ModelProto) and graph.count_weights(model)[0] >= 1 << 31:
        raise BenchError(
            "a ModelProto of 2 GiB or more loads only from a file: write it with "
            "onnx.save(model, path, save_as_external_data=True), and pass the path"
        )
    providers = sessions.choose_providers(options)
    level = sessions.LEVELS[options.graph_optimization_level or "all"]
    settings = options.threads, options.inter_op_threads, level, options.log_severity_level
    origin = model.location if isinstance(model, Source) else model.SerializeToString()
    create = partial(sessions.create_session, origin, sessions.create_session_options(*settings), providers)
    # A captured graph belongs to one cell's addresses.
    return (
        cache.get_or_load((model, repr(settings), repr(providers)), create)
        if isinstance(model, Source) and not options.cuda_graphs
        else create()
    )
