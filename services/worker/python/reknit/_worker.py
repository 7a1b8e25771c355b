"""This process's one handle on its job: calls into the library, and the ways that it ends."""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import NoReturn, Protocol

from . import _native as native
from . import _process
from ._native import lib

# Python runs signal handlers only between calls.
_POLL_MS = 100
_EXIT_FAILED, _EXIT_TURNED_AWAY, _EXIT_INTERRUPTED = 1, 2, 130
_EXIT_RESTART_RANKS = 75
_exit_immediately = os._exit
_await = getattr(lib, "reknit_await")  # noqa: B009 (`await` is a keyword)


class Error(RuntimeError):
    """The script does something that reknit cannot make right."""


def say(message: str) -> None:
    print(f"reknit: {message}", file=sys.stderr)


# Says each message once.
warn = functools.cache(say)


class Keeper(Protocol):
    """Whatever holds the state that is not declared."""

    def save(self) -> None: ...
    def load(self) -> None: ...


@dataclass(frozen=True)
class Minutes:
    """What came of a meeting. All is empty if it was missed."""

    workers: list[int]
    data: list[bytearray]
    rank: int  # -1 if this worker was not there
    names: list[str]


def _check_no_other_launcher() -> None:
    """Each process that torchrun starts would run a job of its own, and train the whole model."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdecimal() and int(size) > 1:
        raise Error(
            f"this is one of {size} processes that torchrun or another launcher started "
            f"(WORLD_SIZE={size}). Start a reknit.Job script with: reknit run job.yaml "
            f"--set workers.count={size} -- python train.py"
        )


class Worker:
    def __init__(self, job_file: str | os.PathLike[str] | None, directory: str | None) -> None:
        self._origin = os.getcwd(), dict(os.environ)
        self._supervisor = None
        if not _process.is_supervised():
            _check_no_other_launcher()
            self._supervisor = _process.OwnSupervisor(job_file, directory)
            os.environ.update(self._supervisor.environment)
        self.name = os.environ["REKNIT_RUN_WORKER"]
        self.ordinal = int(os.environ["REKNIT_RUN_ORDINAL"])
        self.work = native.Work(what=native.WAIT)
        self.keeper: Keeper | None = None
        self.summary: dict[str, float] = {}
        self.stream: Callable[[], int | None] = lambda: None
        self.before_finish: Callable[[], None] = lambda: None
        self.after_share_restart: Callable[[], None] = lambda: None
        self.before_close: Callable[[], None] = lambda: None
        self.before_meeting: Callable[[str], None] = lambda _purpose: None
        self.loads = 0
        self.has_started = self._has_ended = self._has_failed = self._is_interrupted = False
        self.patience_seconds: float | None = None
        self._process = os.getpid()
        self._handlers: dict[signal.Signals, Callable[[int, FrameType | None], None]] = {}

        handle = ctypes.c_void_p()
        status = lib.reknit_open(ctypes.byref(handle))
        self.handle = handle.value
        if self._supervisor:
            # A program that this one starts is not its worker.
            del os.environ["REKNIT_RUN_CHANNEL"]
        self.check(status)
        self._watch_for_the_end()

    def check(self, status: int) -> None:
        if status == native.OK:
            return
        reason = lib.reknit_error(self.handle).decode(errors="replace")
        if status == native.INVALID:
            raise Error(reason)
        self._has_ended = True
        if not self._supervisor:  # which says it too
            say(reason)
        raise SystemExit(_EXIT_TURNED_AWAY if status == native.MISMATCH else _EXIT_FAILED)

    def setting(self, key: str) -> str | None:
        value: bytes | None = lib.reknit_setting(self.handle, key.encode())
        return None if value is None else value.decode()

    def propose(self, key: str, value: object) -> str:
        """Returns the value in effect. With None it proposes nothing."""
        if value is not None:
            self.check(lib.reknit_propose(self.handle, key.encode(), str(value).lower().encode()))
        return self.setting(key) or ""

    @property
    def has_fixed_ranks(self) -> bool:
        return bool(lib.reknit_has_fixed_ranks(self.handle))

    def start(self, features: int, dataset_size: int) -> None:
        self.check(lib.reknit_use(self.handle, features))
        self.check(lib.reknit_start(self.handle, dataset_size))
        self.has_started = True
        if self.has_fixed_ranks and not features & native.EXTRAS:
            return  # only the script can save its state
        self._catch(signal.SIGTERM, signal.SIG_DFL, self._on_terminate)
        if self._supervisor:
            self._catch(signal.SIGINT, signal.default_int_handler, self._on_interrupt)

    def next(self, timeout_seconds: float | None = None) -> native.Work:
        """The next share, update or end. Raises SystemExit if the job stops before its end."""
        work = self._next(timeout_seconds)
        if work.what == native.WAIT:
            raise Error(
                f"the other ranks have not reached step {work.step + 1} within the timeout of "
                f"init_process_group ({timeout_seconds:g} s)"
            )
        if work.what == native.DONE:
            self._release_signals()
            if not self._is_adjourned():
                self._leave()
        return work

    def _next(self, timeout_seconds: float | None = None) -> native.Work:
        work, stream = native.Work(), self.stream()
        poll_ms = 0 if timeout_seconds == 0 else _POLL_MS
        waited_ms = 0
        while True:
            self.check(lib.reknit_next(self.handle, stream, poll_ms, work))
            if work.what == native.SAVE and self.keeper:
                self.keeper.save()
            elif work.what == native.LOAD and self.keeper:
                self.keeper.load()
                self.loads += 1
            elif work.what == native.EVALUATE:
                self._summarize()
            elif work.what != native.WAIT:
                self.work = work
                return work
            else:
                waited_ms += poll_ms
                if timeout_seconds is not None and waited_ms >= timeout_seconds * 1000:
                    return work

    def _is_adjourned(self) -> bool:
        meeting = native.Meeting()
        _await(self.handle, 0, meeting)
        return bool(meeting.state != native.OVER)

    def meet(self, purpose: str, data: bytes | bytearray = b"", passing: bool = False) -> Minutes:
        if self._has_ended:
            raise Error(f"{purpose} comes after the job has ended")
        self.before_meeting(purpose)
        source = (ctypes.c_char * len(data)).from_buffer(data) if type(data) is bytearray else data
        self.check(lib.reknit_meet(self.handle, purpose.encode()[:256], source, len(data), passing))
        meeting = native.Meeting()
        has_share, was_interrupted = True, False
        while meeting.state in (native.PENDING, native.INTERRUPTED):
            self.check(_await(self.handle, _POLL_MS, meeting))
            if meeting.state == native.INTERRUPTED:
                has_share, was_interrupted = self._next(0).what != native.WAIT, True
        if meeting.state == native.OVER:
            self._next()
            self._leave()
        if was_interrupted:
            if not has_share:
                self.next()
            self.after_share_restart()
        voices = meeting.voices[: meeting.count]
        return Minutes(
            [voice.worker for voice in voices],
            [bytearray((ctypes.c_char * voice.bytes).from_address(voice.data)) for voice in voices],
            meeting.rank,
            [voice.name.decode(errors="replace") for voice in voices],
        )

    def allow(self, seconds: float | None) -> None:
        """How long the script may take from now on. None leaves it to membership.stall."""
        self.patience_seconds = seconds
        patience_ms = 0 if seconds is None else max(1, int(min(seconds, 1e12) * 1000))
        lib.reknit_allow(self.handle, patience_ms)

    @contextlib.contextmanager
    def allowing(self, seconds: float | None) -> Iterator[None]:
        before = self.patience_seconds
        self.allow(seconds)
        try:
            yield
        finally:
            self.allow(before)

    def _summarize(self) -> None:
        for name, value in self.summary.items():
            self.check(lib.reknit_summarize(self.handle, name.encode(), value))

    # ---- Signals

    def _catch(
        self,
        number: signal.Signals,
        default: object,
        handler: Callable[[int, FrameType | None], None],
    ) -> None:
        """A script's own handler stays."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(number) is default:
            signal.signal(number, handler)
            self._handlers[number] = handler

    def _release_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == handler:
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )

    def _on_terminate(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a child that it forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self._supervisor:
            self._supervisor.stop()
        elif self.handle:
            lib.reknit_leave(self.handle)

    def _on_interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self._is_interrupted or os.getpid() != self._process or not self._supervisor:
            raise KeyboardInterrupt
        self._is_interrupted = True
        self._supervisor.stop()

    # ---- The end

    def _leave(self) -> NoReturn:
        """The code after a training loop expects a trained model, so it must not run."""
        self._has_ended = True
        raise SystemExit(_EXIT_INTERRUPTED if self._is_interrupted else 0)

    def give_up(self, reason: str) -> NoReturn:
        """For a script that does not fit the job, so that starting it again would not help."""
        self._has_failed = True
        say(reason)
        raise SystemExit(_EXIT_TURNED_AWAY)

    def restart_all_ranks(self, reason: str) -> NoReturn:
        """For a fixed rank that cannot continue exactly. No handler of the script's may run."""
        say(reason)
        _process.flush_output()
        _exit_immediately(_EXIT_RESTART_RANKS)

    def wait_for_restart(self) -> NoReturn:
        """For a worker that has no rank until all ranks restart with a larger world size."""
        self.allow(float("inf"))
        while self._is_adjourned():
            time.sleep(_POLL_MS / 1000)
        self._next()
        self._leave()

    def finish_on_hard_exit(self) -> None:
        """To the job, a script that ends with os._exit(0) would otherwise have died."""

        def exit_after_finish(status: int) -> NoReturn:
            if not status and threading.current_thread() is threading.main_thread():
                self._at_exit()
            _exit_immediately(status)

        os._exit = exit_after_finish

    def start_over(self) -> NoReturn:
        """For a worker that the job has gone on without: a script can only join from its top."""
        if self.has_fixed_ranks:
            self.restart_all_ranks(f"{self.name} has missed steps")
        say(f"{self.name} has missed steps, and starts over to join")
        self._close()
        _process.start_over(*self._origin)

    def _close(self) -> None:
        self._has_ended = True
        self.before_close()
        lib.reknit_close(self.handle)
        self.handle = None

    def _watch_for_the_end(self) -> None:
        show_exception, exit_with = sys.excepthook, sys.exit

        def on_exception(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            show_exception(kind, error, trace)
            if not hasattr(sys, "ps1") and os.getpid() == self._process:
                self._has_failed = True
                cause = traceback.format_exception_only(kind, error)[0].splitlines()[0]
                say(f"{self.name} failed {self._whereabouts()}: {cause}")

        class Failure(SystemExit):
            """An exit handler cannot see the status, and the script may yet catch this."""

            def __del__(_failure) -> None:
                self._has_failed |= sys._getframe().f_back is None

        def on_exit_call(status: str | int | None = None, /) -> NoReturn:
            if status and threading.current_thread() is threading.main_thread():
                raise Failure(status)
            exit_with(status)

        sys.excepthook, sys.exit = on_exception, on_exit_call
        atexit.register(self._at_exit)

    def _whereabouts(self) -> str:
        return {
            native.COMPUTE: f"in share {self.work.share} of step {self.work.step}",
            native.UPDATE: f"in the update of step {self.work.step}",
            native.DONE: "after training",
        }.get(self.work.what, "before training")

    def _finish(self) -> None:
        self._release_signals()
        self.before_finish()
        lib.reknit_set_consistent(self.handle, True)
        if self.work.what != native.COMPUTE:
            self._summarize()
        self.check(lib.reknit_finish(self.handle))
        while self._next().what != native.DONE:
            continue

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        if self._has_failed and not self._has_ended:
            # The others need not wait for the interpreter to wind down.
            _process.flush_output()
            if self._supervisor:
                self._supervisor.kill()
            self._close()
            return
        status: object = 0
        try:
            if not self._has_ended:
                self._finish()
        except SystemExit as stop:
            status = stop.code
        except Exception:
            traceback.print_exc()
            status = _EXIT_FAILED
            if self._supervisor:
                self._supervisor.kill()
        _process.flush_output()
        if self._supervisor:
            status = self._supervisor.dismiss() or status
        if status:
            _exit_immediately(status if isinstance(status, int) and status > 0 else _EXIT_FAILED)


_worker: Worker | None = None


def worker(job_file: str | os.PathLike[str] | None = None, directory: str | None = None) -> Worker:
    """Opens it at the first call. The arguments are for a script that runs without `reknit run`."""
    global _worker
    if _worker is None:
        _worker = Worker(job_file, directory)
    return _worker
