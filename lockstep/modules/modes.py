"""Freezing parts of a model by their names, and the training mode in which those parts stay in evaluation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from lockstep.core.errors import UserError, nearest
from lockstep.core.torch_private import NormBase


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Stop the gradients of what the patterns match, and the running statistics of its layers. Dropout goes on."""
    start_training(model, frozen_modules(model))  # or a model that came in evaluation mode would lose its dropout
    candidates: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    with_statistics = {}
    for name, layer in model.named_modules():
        if list(layer.buffers(recurse=False)) and not list(layer.children()):
            # One without parameters, such as BatchNorm with affine=False, is known by its buffers.
            own = dict(layer.named_parameters(name)) or dict(layer.named_buffers(name))
            with_statistics[layer] = set(own.values())
            candidates.update(own)
    frozen = matching(candidates, patterns, "model.freeze")
    for tensor in frozen:
        tensor.requires_grad_(False)
    for layer, tensors in with_statistics.items():
        if tensors <= frozen:
            layer.eval()
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("model.freeze leaves nothing to train. Let its patterns spare the head.")


def frozen_modules(model: nn.Module, whole: bool = False) -> list[str]:
    """The submodules that the constructor, or `freeze`, has put in evaluation mode and left with nothing to train.

    `from_pretrained` leaves a model in evaluation mode although it is to train. Inside such a module only the frozen
    norms stay so, and the frozen parts have their dropout, unless they are wanted `whole`.
    """

    def below(module: nn.Module, path: str, came_in_eval: bool) -> Iterator[str]:
        for name, child in module.named_children():
            parameters = list(child.parameters())
            meant = bool(parameters) or module.training
            if child.training or not meant or any(parameter.requires_grad for parameter in parameters):
                yield from below(child, f"{path}{name}.", came_in_eval or not child.training)
            elif came_in_eval and not whole:
                yield from (at for at, layer in child.named_modules(prefix=path + name) if isinstance(layer, NormBase))
            else:
                yield path + name

    return list(below(model, "", not model.training))


def start_training(model: nn.Module, frozen: Iterable[str] = ()) -> None:
    """Enter training mode, except in the `frozen` modules."""
    model.train()
    for name in frozen:
        model.get_submodule(name).eval()


def in_mode(model: nn.Module, training: bool) -> nn.Module:
    """`model.train(training)`, whose override in a user's model may return nothing."""
    model.train(training)
    return model


def matching(named: Mapping[str, Tensor], patterns: Sequence[str], option: str) -> set[Tensor]:
    """The tensors that a pattern names, or that lie in a layer that it names. `option` is where the patterns stand."""
    matched: set[Tensor] = set()
    for pattern in patterns:
        found = [w for name, w in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            layers = {name.rsplit(".", cuts)[0] for name in named for cuts in range(name.count(".") + 1)}
            raise UserError(
                f"{option} has '{pattern}', which matches no layer or parameter. Nearest: {nearest(pattern, layers)}"
            )
        matched.update(found)
    return matched
