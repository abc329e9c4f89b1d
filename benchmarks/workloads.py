"""The models that the gate is measured on, and the extra work that slows them.

The rule's constants are set on TUNING. Published figures come from HELD_OUT, which shares no model with it.
The Hugging Face models are downloaded; the others have random weights.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from . import edits

_CHUNK = 256
_WIDTH = 128


ADDED_OPERATORS = "add_operators"
"""The name of the edit that adds `amount` units of needless matrix products."""


@dataclass
class Forward:
    """A torch model's call, in parts that an edit can replace."""

    module: object
    input: object
    kwargs: dict = field(default_factory=dict)
    method: str = "__call__"
    preprocess: Callable = lambda value: value
    grad_mode: Callable | None = None

    def __call__(self):
        import torch

        with (self.grad_mode or torch.no_grad)():
            return getattr(self.module, self.method)(self.preprocess(self.input), **self.kwargs)


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    runtime: str
    build: Callable
    """Returns a callable; for ONNX a module and its input, or a model."""
    base_edit: str | None = None
    """An edit that the unchanged model already has, at an amount of 0."""

    def create_model(self, directory, edit=None, amount=0):
        """Return the model as model_bench gets it."""
        if edit == ADDED_OPERATORS or (edit is None and not self.base_edit):
            return self.create_unedited(directory, amount)
        if self.runtime == "onnx":
            if not (path := directory / f"{self.name}+{edit}-{amount}.onnx").exists():
                import onnx

                getattr(edits, edit)(model := onnx.load(self.create_unedited(directory)), amount)
                onnx.save(model, path)
            return path
        getattr(edits, edit or self.base_edit)(forward := self.create_unedited(directory), amount)
        return forward

    def create_unedited(self, directory, extra=0):
        """Return the model with `extra` units of work that it does not need."""
        if self.runtime == "onnx":
            return export_onnx_file(self, directory, extra)
        if self.runtime == "torch":
            import torch

            torch.manual_seed(0)
        return self.add_extra_work(self.build(), extra)

    def add_extra_work(self, call, extra):
        if not extra:
            return call
        work = (create_extra_matmul if self.runtime == "torch" else create_extra_python)(extra)

        def call_with_extra_work():
            work()
            return call()

        return call_with_extra_work

    def to_callable(self, model, threads=1, spin=True):
        """The same model for tools that take only a function."""
        if self.runtime == "onnx":
            import onnxruntime

            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = threads or 0
            if not spin:  # Two pools that take turns must not spin into each other's time.
                settings.add_session_config_entry("session.force_spinning_stop", "1")
            session = onnxruntime.InferenceSession(model, settings)
            random = np.random.default_rng(0)
            feed = {
                value.name: np.ones(value.shape, np.int64)
                if "int" in value.type
                else random.standard_normal(value.shape, dtype=np.float32)
                for value in session.get_inputs()
            }
            return partial(session.run, None, feed)
        return model


def create_extra_matmul(rows):
    import torch

    left, right, out = torch.rand(_CHUNK, _WIDTH), torch.rand(_WIDTH, _WIDTH), torch.empty(_CHUNK, _WIDTH)
    parts = [(left[:size], out[:size]) for size in [_CHUNK] * (rows // _CHUNK) + [rows % _CHUNK] if size]

    def run_extra_work():
        for part, result in parts:
            torch.mm(part, right, out=result)

    return run_extra_work


def create_extra_python(count):
    def run_extra_work():
        return {f"key{number % 64}": number for number in range(count)}

    return run_extra_work


def export_onnx_file(workload, directory, rows):
    plain = directory / f"{workload.name}.onnx"
    if not plain.exists():
        import onnx
        import torch

        torch.manual_seed(0)
        directory.mkdir(parents=True, exist_ok=True)
        if isinstance(built := workload.build(), onnx.ModelProto):
            onnx.save(built, plain)
        else:
            torch.onnx.export(built[0].eval(), (built[1],), plain, external_data=False, verbose=False)
    path = directory / f"{workload.name}+{rows}.onnx" if rows else plain
    if not path.exists():
        import onnx
        from onnx import helper, numpy_helper

        # A chain of products that hangs on the first output, so that the optimiser can neither fold nor drop it.
        model, links = onnx.load(plain), -(-rows // _CHUNK)
        graph = model.graph
        weight = np.random.default_rng(0).random((_WIDTH, _WIDTH), dtype=np.float32) * 2 / _WIDTH
        shape = np.array([round(rows / links), _WIDTH])
        graph.initializer.extend(
            [numpy_helper.from_array(weight, "extra_weight"), numpy_helper.from_array(shape, "extra_shape")]
        )
        graph.node.append(helper.make_node("ReduceMax", [graph.output[0].name], ["extra_seed"], keepdims=0))
        graph.node.append(helper.make_node("Expand", ["extra_seed", "extra_shape"], ["extra_0"]))
        for link in range(links):
            graph.node.append(
                helper.make_node(
                    "MatMul", [f"extra_{link}", "extra_weight"], [f"extra_{link + 1}"], f"extra_work_{link}"
                )
            )
        graph.output.append(helper.make_tensor_value_info(f"extra_{links}", onnx.TensorProto.FLOAT, shape.tolist()))
        onnx.save(model, path)
    return path


def _load_encoder(name, token_count):
    import torch
    import transformers

    return Forward(transformers.AutoModel.from_pretrained(name).eval(), torch.randint(1000, 8000, (1, token_count)))


def _load_generator(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    keywords = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    return Forward(model, torch.randint(1000, 8000, (1, 8)), keywords, "generate")


def _load_onnx_encoder(name, token_count):
    import onnx
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download(name, "onnx/model.onnx"))
    for value in model.graph.input:
        for dimension, size in zip(value.type.tensor_type.shape.dim, (1, token_count), strict=True):
            dimension.dim_value = size
    return model


def _create_mlp(width, depth, batch):
    import torch

    layers = [layer for _ in range(depth) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers).eval(), torch.randn(batch, width)


def _create_vision_model(name, batch=1, size=224, **keywords):
    import torch
    import torchvision

    module, images = torchvision.models.get_model(name, **keywords), torch.rand(batch, 3, size, size)
    # Fresh batch norms let activations fade to denormals, as no trained model's do.
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        getattr(module, "backbone", module).train()(torch.rand(2, 3, size, size))
    return module.eval(), images


def _wrap_eager(build, *args, **keywords):
    return lambda: Forward(*build(*args, **keywords))


def _create_compiled_model(width, depth, batch):
    import torch

    blocks = [(torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.LayerNorm(width)) for _ in range(depth)]
    return Forward(torch.compile(torch.nn.Sequential(*sum(blocks, ())).eval()), torch.randn(batch, width))


def _create_training_step(optimiser, width, depth, batch):
    import torch

    module, data = _create_mlp(width, depth, batch)
    optimiser = getattr(torch.optim, optimiser)(module.parameters(), lr=1e-6)

    def run_step():
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(module(data), data).backward()
        optimiser.step()

    return run_step


def _create_bert():
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=8000, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    return Forward(transformers.BertModel(config).eval(), torch.randint(8000, (1, 128)))


def _create_beam_search():
    frames = np.random.default_rng(0).normal(size=(40, 29))

    def call_model():
        beams = {"": 0.0}
        for frame in frames:
            scores = frame - np.log(np.exp(frame).sum())
            extended = {}
            for text, score in beams.items():
                for letter, gain in zip(" abcdefghijklmnopqrstuvwxyz'_", scores.tolist(), strict=True):
                    longer = text if letter == "_" or text.endswith(letter) else text + letter
                    extended[longer] = max(extended.get(longer, -math.inf), score + gain)
            beams = dict(heapq.nlargest(8, extended.items(), key=lambda beam: beam[1]))
        return max(beams, key=beams.get)

    return call_model


TUNING = [
    Workload("mlp-narrow", "small", "torch", _wrap_eager(_create_mlp, 64, 6, 8)),
    Workload("train-sgd", "small", "torch", partial(_create_training_step, "SGD", 256, 4, 64)),
    Workload("resnet18", "vision", "torch", _wrap_eager(_create_vision_model, "resnet18")),
    Workload(
        "resnet18-channels-last",
        "vision",
        "torch",
        _wrap_eager(_create_vision_model, "resnet18"),
        base_edit="use_channels_last",
    ),
    Workload("mobilenet-v3", "vision", "torch", _wrap_eager(_create_vision_model, "mobilenet_v3_small")),
    Workload(
        "mobilenet-v3-fused",
        "vision",
        "torch",
        _wrap_eager(_create_vision_model, "mobilenet_v3_small"),
        base_edit="fuse_batch_norms",
    ),
    Workload("small-bert", "language", "torch", _create_bert),
    Workload("onnx-mlp-narrow", "onnx", "onnx", partial(_create_mlp, 128, 4, 16)),
    Workload("onnx-mobilenet-v2", "onnx", "onnx", partial(_create_vision_model, "mobilenet_v2")),
]
HELD_OUT = [
    Workload("mlp", "small", "torch", _wrap_eager(_create_mlp, 160, 5, 4)),
    Workload("train-adam", "small", "torch", partial(_create_training_step, "Adam", 384, 3, 128)),
    Workload("shufflenet", "vision", "torch", _wrap_eager(_create_vision_model, "shufflenet_v2_x1_0")),
    Workload("regnet", "vision", "torch", _wrap_eager(_create_vision_model, "regnet_x_800mf")),
    Workload(
        "regnet-channels-last",
        "vision",
        "torch",
        _wrap_eager(_create_vision_model, "regnet_x_800mf"),
        base_edit="use_channels_last",
    ),
    Workload(
        "mnasnet-fused",
        "vision",
        "torch",
        _wrap_eager(_create_vision_model, "mnasnet1_0"),
        base_edit="fuse_batch_norms",
    ),
    Workload(
        "ssdlite-detector",
        "vision",
        "torch",
        _wrap_eager(
            _create_vision_model, "ssdlite320_mobilenet_v3_large", size=320, weights_backbone=None, num_classes=6
        ),
    ),
    Workload("minilm", "language", "torch", partial(_load_encoder, "sentence-transformers/all-MiniLM-L6-v2", 96)),
    Workload("distilbert", "language", "torch", partial(_load_encoder, "distilbert/distilbert-base-uncased", 24)),
    Workload("distilgpt2-generate", "language", "torch", partial(_load_generator, "distilbert/distilgpt2")),
    Workload("compiled", "compiled", "torch", partial(_create_compiled_model, 512, 3, 64)),
    Workload("onnx-mlp", "onnx", "onnx", partial(_create_mlp, 256, 4, 8)),
    Workload("onnx-mnasnet", "onnx", "onnx", partial(_create_vision_model, "mnasnet1_0")),
    Workload("onnx-minilm", "onnx", "onnx", partial(_load_onnx_encoder, "Xenova/all-MiniLM-L6-v2", 96)),
    Workload("python-beam-search", "onnx", "python", _create_beam_search),
]
BY_NAME = {workload.name: workload for workload in (*TUNING, *HELD_OUT)}
