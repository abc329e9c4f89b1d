"""Routes the operators that a model dispatches through a function. All use of the dispatcher's internals is here."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from .recorder import is_plain, list_tensors

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], object]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PRESERVED_NAMES = (
    "linear",
    "scaled_dot_product_attention",
    *(f"{name}.input" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
)
"""Each platform decomposes these in its own way, so they are recorded as the model asked for them."""


def _call_composite_kernel(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def _should_decompose(operator: Any) -> bool:
    """Under `inference_mode` composite operators arrive whole. Decomposed, they match those under `no_grad`."""
    name = operator.name()
    if operator.namespace != "aten" or name.removeprefix("aten::") in _PRESERVED_NAMES:
        return False
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return torch._C._dispatch_has_kernel(name) and has_kernel(_COMPOSITE) and not any(map(has_kernel, ("CPU", "CUDA")))


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler, should_normalize: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._should_normalize = handler, should_normalize

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports torch._dynamo, which takes seconds. `force_eager` keeps it out instead.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return self._handler(func, args, kwargs) if self._should_normalize else func(*args, **kwargs)
        if func.namespace in ("profiler", "prim") or (self._should_normalize and func is torch.ops.aten.detach.default):
            return func(*args, **kwargs)
        if self._should_normalize and _should_decompose(func) and all(map(is_plain, list_tensors(args))):
            with self:
                return _call_composite_kernel(func, args, kwargs)
        return self._handler(func, args, kwargs)


def _bypass_autograd(operator: Any, *args: Any, **kwargs: Any) -> object:
    tensors = list_tensors([*args, *kwargs.values()])
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needs_gradient or not isinstance(_get_current_dispatch_mode(), _Mode) or not all(map(is_plain, tensors)):
        return _call_composite_kernel(operator, args, kwargs)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def pause_compiler() -> AbstractContextManager[object]:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def intercept_operators(handler: Handler, *, should_normalize: bool = False) -> Iterator[None]:
    """Compiled code runs eagerly meanwhile. Normalised, the operators depend on neither platform nor grad mode."""
    with ExitStack() as exit_stack:
        exit_stack.enter_context(pause_compiler())
        if should_normalize:
            library = torch.library.Library("aten", "IMPL")
            exit_stack.callback(library._destroy)
            for name in _PRESERVED_NAMES:
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                for key in ("AutogradCPU", "AutogradCUDA"):
                    library.impl(name, partial(_bypass_autograd, operator), key)
        exit_stack.enter_context(_Mode(handler, should_normalize))
        yield
