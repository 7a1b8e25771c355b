"""Every generator of random numbers that the job seeds."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# Odd, and far from any small number.
_APART = 0xD1B54A32D192ED03
_adopted: list[Any] = []


def get_generator_types() -> tuple[type, ...]:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    return kinds


def is_generator(value: object) -> bool:
    kind = type(value)  # isinstance would wake lazy proxies
    return issubclass(kind, get_generator_types()) and not issubclass(kind, random.SystemRandom)


def adopt(values: Iterable[object]) -> None:
    """The generators among these are seeded with the global ones from now on."""
    for generator in filter(is_generator, values):
        if not is_seeded(generator):
            _adopted.append(generator)


def _global_ones() -> list[Any]:
    generators: list[Any] = [torch.default_generator, random]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators += torch.cuda.default_generators
    if numpy := sys.modules.get("numpy"):
        generators.append(numpy.random)
    return generators


def get_global_generators(device: torch.device) -> dict[str, Any]:
    """By a name that is the same in every process."""
    generators: dict[str, Any] = {"torch": torch.default_generator, "random": random}
    if device.type == "cuda":
        generators["torch.cuda"] = torch.cuda.default_generators[device.index]
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = numpy.random
    return generators


def is_seeded(generator: object) -> bool:
    return any(generator is other for other in _global_ones() + _adopted)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        # A forked loader must not touch CUDA.
        if generator.device.type == "cpu" or torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            generator.manual_seed(seed)
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed & 0xFFFFFFFF)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def seed_all(seed: int) -> None:
    """Generator by generator, since torch.manual_seed takes ten times as long."""
    for generator in _global_ones():
        _seed(generator, seed)
    for number, generator in enumerate(_adopted, 1):
        _seed(generator, (seed + number * _APART) % 2**64)


def state_of(generator: Any) -> Any:
    get = getattr(generator, "get_state", None) or getattr(generator, "getstate", None)
    return get() if get else generator.bit_generator.state


def restore_state(generator: Any, state: Any) -> None:
    if put := getattr(generator, "set_state", None) or getattr(generator, "setstate", None):
        put(state)
    else:
        generator.bit_generator.state = state


@contextlib.contextmanager
def kept(guests: Iterable[object]) -> Iterator[None]:
    """Around what only some workers do. The generators among `guests` are adopted meanwhile."""
    count = len(_adopted)
    adopt(guests)
    states = [(generator, state_of(generator)) for generator in _global_ones() + _adopted]
    try:
        yield
    finally:
        del _adopted[count:]
        for generator, state in states:
            restore_state(generator, state)
