"""reknit.h, for ctypes."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from ._paths import load_library

OK, INVALID, MISMATCH, FAILED = range(4)
PARAM, BUFFER, STATE = range(3)
COMPUTE, UPDATE, EVALUATE, WAIT, DONE, SAVE, LOAD = range(7)
PENDING, HELD, MISSED, OVER, INTERRUPTED = range(5)
NO_STATE_TASK, AUDIT_STATE, CHECKPOINT_STATE = range(3)
EXTRAS, NAMED_METRICS, EPILOGUE = 1, 2, 4
MAX_DIMENSIONS = 8


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("ndim", c_int),
        ("shape", c_int64 * MAX_DIMENSIONS),
        ("strides", c_int64 * MAX_DIMENSIONS),
    )


class Work(Structure):
    _fields_ = (
        ("what", c_int),
        ("step", c_uint64),
        ("steps", c_uint64),
        ("epoch", c_uint64),
        ("seed", c_uint64),
        ("share", c_uint32),
        ("shares", c_uint32),
        ("samples", POINTER(c_uint64)),
        ("sample_count", c_size_t),
        ("generation", c_uint64),
        ("rank", c_uint32),
        ("workers", c_uint32),
    )


class Voice(Structure):
    _fields_ = (("worker", c_uint64), ("name", c_char_p), ("data", c_void_p), ("bytes", c_size_t))


class Meeting(Structure):
    _fields_ = (("state", c_int), ("count", c_uint32), ("rank", c_int), ("voices", POINTER(Voice)))


# What each returns, and what it takes after the job.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "setting": (c_char_p, c_char_p),
    "device": (c_int,),
    "propose": (c_int, c_char_p, c_char_p),
    "use": (c_int, c_uint),
    "declare": (c_int, c_char_p, c_int, POINTER(Tensor), POINTER(c_int)),
    "ignore": (c_int, c_int),
    "describe": (c_int, c_char_p),
    "describe_data": (c_int, c_char_p, c_size_t),
    "start": (c_int, c_uint64),
    "ignored": (c_bool, c_int),
    "next": (c_int, c_void_p, c_int, POINTER(Work)),
    "peek": (c_bool, c_uint64, c_uint32, POINTER(Work)),
    "members": (POINTER(c_uint64),),
    "allow": (None, c_uint64),
    "defer_joiners": (None, c_bool),
    "bucket": (c_int, c_int),
    "weigh": (c_int, c_double),
    "slot": (c_void_p, c_int),
    "gradient": (c_int, c_int, c_void_p),
    "gradients": (c_int, c_size_t, POINTER(c_int), POINTER(Tensor)),
    "log_named": (c_int, c_char_p, c_double),
    "abandon": (c_int,),
    "unfreeze": (c_int, c_size_t, POINTER(c_int)),
    "view": (Tensor, c_int, c_void_p),
    "results": (None, c_size_t, POINTER(c_int), POINTER(c_void_p)),
    "named_metric": (c_char_p, c_size_t, POINTER(c_double)),
    "put_extra": (c_int, c_char_p, POINTER(Tensor)),
    "get_extra": (c_char_p, c_size_t, POINTER(Tensor)),
    "get_resumed_step": (c_uint64,),
    "meet": (c_int, c_char_p, c_void_p, c_size_t, c_bool),
    "await": (c_int, c_int, POINTER(Meeting)),
    "finish": (c_int,),
    "has_fixed_ranks": (c_bool,),
    "get_fixed_rank": (c_int,),
    "set_consistent": (None, c_bool),
    "request_checkpoint": (None,),
    "get_state_task": (c_int,),
    "summarize": (c_int, c_char_p, c_double),
    "leave": (None,),
    "error": (c_char_p,),
    "close": (None,),
}

lib = load_library()
# The binding installs its own SIGTERM handler, in the modes that need one.
lib.reknit_disable_sigterm_handler()
lib.reknit_version.restype = c_char_p
lib.reknit_open.argtypes = [POINTER(c_void_p)]
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _function = getattr(lib, f"reknit_{_name}")
    _function.restype, _function.argtypes = _result, [c_void_p, *_arguments]
