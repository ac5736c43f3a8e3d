"""Temporary changes to one module instance, and the lock that serializes them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

from torch import nn

# A layer and the callable that replaces its `forward`
type ForwardPatch = tuple[nn.Module, Callable[..., object]]

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def get_lock(module: nn.Module) -> threading.RLock:
    """Return the lock that guards patches of `module`.

    It is stored outside the module, so the module stays picklable and two models that share it share the lock.
    """
    return _locks.setdefault(module, threading.RLock())


def get_versions(module: nn.Module) -> list[tuple[int, int]]:
    """Return a key that changes when a parameter is replaced, or is written to other than through `.data`."""
    return [(id(parameter), parameter._version) for parameter in module.parameters()]


def is_patched(layer: nn.Module) -> bool:
    return "forward" in vars(layer)


@contextmanager
def patch_attribute(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute for the duration of the block. The class and other instances are unaffected."""
    attributes = vars(module)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(original)


@contextmanager
def patch_forwards(patches: Iterable[ForwardPatch]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, forward in patches:
            stack.enter_context(patch_attribute(layer, "forward", forward))
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout, then restore each submodule's own mode."""
    training_modules = [module for module in model.modules() if module.training]
    if training_modules:
        model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def substitute_parameters(model: nn.Module, substitutes: Mapping[nn.Parameter, nn.Parameter]) -> Iterator[None]:
    """Replace every occurrence of each key of `substitutes`, so tied parameters stay tied."""
    with ExitStack() as stack:
        for module in model.modules() if substitutes else ():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter in substitutes:
                    stack.callback(setattr, module, name, parameter)
                    setattr(module, name, substitutes[parameter])
        yield
