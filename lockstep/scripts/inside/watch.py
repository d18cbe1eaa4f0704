"""Finds a script's modules and optimizers as it uses them, without changing what `torch.compile` compiles.

A forward hook would be traced into the compiled graph. So `Module.__call__` is replaced, before Dynamo is imported and
takes note of it, by a function that Dynamo neither compiles nor traces through. A module that is called inside a
compiled graph is therefore not seen.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

if not hasattr(eval_frame, "_FrameExecStrategy"):
    raise SystemExit(f"Lockstep cannot watch a script under torch {torch.__version__}. Use torch 2.11 or later.")

Function = TypeVar("Function", bound=Callable[..., Any])
AfterCall = Callable[[Any], None]
BeforeCall = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], int], AfterCall | None]

# The attributes under which wrappers keep the model, by the wrapper's class.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}


def uncompiled(function: Function, callees: bool = True) -> Function:
    """Keep Dynamo from compiling a function that is called between its graphs, and by default all that this calls."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if callees else actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class _Depth(threading.local):
    calls = 0


def watch_calls(before: BeforeCall) -> None:
    """Call `before(module, args, kwargs, depth)` ahead of each module's call. What it returns gets the output.

    `depth` counts the calls that are under way, so it is 0 for a model that the script calls itself, which may be a
    wrapper: see `unwrapped`. Calls that only trace a model are left out.
    """
    call, depth = nn.Module.__call__, _Depth()

    @uncompiled
    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AfterCall | None:
        is_graph = "compile_subgraph_reason" in vars(unwrapped(module))  # which Dynamo has made of the script's code
        after = None if is_graph or _is_tracing() else before(module, args, kwargs, depth.calls)
        depth.calls += 1
        return after

    @uncompiled
    def leave(after: AfterCall, output: Any) -> None:
        after(output)

    def _wrapped_call_impl(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(self, *args, **kwargs)
        after = enter(self, args, kwargs)
        try:
            output = call(self, *args, **kwargs)
        finally:
            depth.calls -= 1
        if after is not None:
            leave(after, output)
        return output

    nn.Module.__call__ = nn.Module._wrapped_call_impl = uncompiled(_wrapped_call_impl, callees=False)  # type: ignore[method-assign, assignment]


def _is_tracing() -> bool:
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return faking or torch._C._is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None


def watch_steps(before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> None:
    """Call `before` when an optimizer is about to use its gradients, and `after` when it has stepped.

    A step that is given a closure, as Lightning's are, has its gradients once that has returned. The step of an
    optimizer that another one steps is not reported.
    """
    stepping: list[Optimizer] = []

    @_disable_dynamo
    def enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stepping.append(optimizer)
        if len(stepping) > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return before(optimizer)
        pending = [optimizer]

        def observed() -> Any:
            loss = closure()
            if pending:
                before(pending.pop())
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    @_disable_dynamo
    def leave(optimizer: Optimizer, *_: Any) -> None:
        stepping.pop()
        if not stepping:
            after(optimizer)

    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)


def watch_batches(fetched: Callable[[Any], None]) -> None:
    """Call `fetched` with each batch that a DataLoader gives."""
    fetch = _BaseDataLoaderIter.__next__

    @uncompiled
    def __next__(iterator: _BaseDataLoaderIter) -> Any:
        fetched(batch := fetch(iterator))
        return batch

    _BaseDataLoaderIter.__next__ = __next__  # type: ignore[method-assign, assignment]


def watch_clipping(clipped: Callable[[Tensor, float], None]) -> None:
    """Call `clipped(norm, max_norm)` when torch is about to clip gradients of that norm."""
    clip = nn.utils.clip_grad._clip_grads_with_norm_

    @uncompiled
    def note(norm: Tensor, max_norm: float) -> None:
        clipped(norm, max_norm)

    def clip_grads_with_norm_(parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None) -> None:
        if not torch.compiler.is_compiling():
            note(total_norm, max_norm)
        clip(parameters, max_norm, total_norm, foreach)

    nn.utils.clip_grad._clip_grads_with_norm_ = nn.utils.clip_grads_with_norm_ = clip_grads_with_norm_


def watch_seeding(seeded: Callable[[], None]) -> None:
    """Call `seeded` when the script seeds torch."""
    seed_torch = torch.manual_seed

    @functools.wraps(seed_torch)
    @uncompiled
    def manual_seed(seed: Any) -> torch.Generator:
        seeded()
        return seed_torch(seed)

    torch.manual_seed = torch.random.manual_seed = manual_seed


def wrapped_attribute(module: nn.Module) -> str | None:
    """The attribute that holds the model, if `module` only wraps one."""
    return next((_WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP, `torch.compile` and the like."""
    while attribute := wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def alive(kinds: type | tuple[type, ...]) -> list[Any]:
    """Look through all of Python's objects, which takes a fraction of a second."""
    gc.collect()  # or a model that the script has dropped would be found, on some ranks only
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those of the modules that are part of no other, unwrapped."""
    built = [module for module in modules if isinstance(vars(module).get("_modules"), dict)]
    children = {id(child) for module in built if not wrapped_attribute(module) for child in module._modules.values()}
    children |= {id(unwrapped(module)) for module in built if id(module) in children}
    return [module for module in built if id(module) not in children and not wrapped_attribute(module)]


def models_with(parameters: Iterable[Tensor], roots: Iterable[nn.Module] | None = None) -> list[nn.Module]:
    """The outermost modules that hold these parameters, unwrapped, whether or not the script ever calls them."""
    order: dict[int, int] = {}
    for parameter in parameters:
        order.setdefault(id(parameter), len(order))
    models = list(outermost(alive(nn.Module)) if roots is None else roots)
    held = [{order[id(p)] for p in model.parameters() if id(p) in order} for model in models]
    chosen: list[int] = []
    for index in sorted(range(len(models)), key=lambda index: -len(held[index])):
        if held[index].difference(*(held[other] for other in chosen)):  # and does not just share another's layers
            chosen.append(index)
    return [models[index] for index in sorted(chosen, key=lambda index: min(held[index]))]
