"""What equal bits ask of PyTorch itself: its threads, its algorithms and its random numbers."""

import os

import torch

from . import _random
from ._native import lib
from ._torch_internals import get_dynamo_config
from ._worker import Error, Worker, worker

_COMPILED_SHAPES = 64
is_initialised = False


def init(
    seed: int | None = None,
    *,
    job_file: str | os.PathLike[str] | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> None:
    """Sets the threads and the seed. Call it before the model is built.

    A `seed` in the job file wins. `job_file` and `directory` are for a script that runs without
    `reknit run`, and stand for that command's JOB.yaml and --dir.
    """
    global is_initialised
    me = worker(job_file, os.fspath(directory) if directory else None)
    torch.set_num_threads(int(me.setting("workers.threads") or 1))
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # It costs a pass over every new tensor, and only helps code that reads what it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device().type == "cuda":
        torch.cuda.set_device(device())
    job_seed = int(me.propose("seed", seed))
    torch.manual_seed(job_seed)
    _random.seed_all(job_seed)
    is_initialised = True


def device() -> torch.device:
    """Where this worker keeps its model: its own GPU, if PyTorch sees any."""
    count = torch.cuda.device_count()
    return torch.device("cuda", worker().ordinal % count) if count else torch.device("cpu")


def setting(key: str) -> str | None:
    """The value in effect, as text, or None for an unknown key."""
    return worker().setting(key)


def settle_device(me: Worker, model_device: torch.device) -> None:
    """Has the library follow the model, and tells it what else decides the bits."""
    if model_device.type not in ("cpu", "cuda"):
        raise Error(f"the model is on {model_device}, and reknit trains on cpu and cuda")
    me.propose("device", model_device.type)
    index = lib.reknit_device(me.handle)
    ours = torch.device("cuda", index) if index >= 0 else torch.device("cpu")
    if ours != model_device:
        raise Error(
            f"the model is on {model_device}, and this worker's device is {ours}: "
            "use model.to(reknit.device()), and leave `device` out of the job file"
        )
    hardware = torch.backends.cpu.get_cpu_capability()
    if index >= 0:
        hardware = torch.cuda.get_device_name(index)
        me.stream = lambda: torch.cuda.current_stream(index).cuda_stream
    compute = f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {hardware}"
    me.check(lib.reknit_describe(me.handle, compute.encode()))


def pin_kernels() -> None:
    """Undoes whatever chooses a kernel by what this process has seen or timed before."""
    torch.backends.cudnn.benchmark = False
    if config := get_dynamo_config():
        # A second shape would turn a graph dynamic on one worker, and leave it static on another.
        config.automatic_dynamic_shapes = False
        config.recompile_limit = max(config.recompile_limit, _COMPILED_SHAPES)
        # Past the limit it would run uncompiled.
        config.fail_on_recompile_limit_hit = not config.suppress_errors
