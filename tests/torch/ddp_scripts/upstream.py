"""PyTorch's own cases, as they ship, under `reknit launch` with the option `backend`.

Their gates on the backend's name and on eight ranks are passed over. Their gates on GPUs hold.
Given no `cases`, it runs all that wrap no model, and reports the others for a job each.
"""

import contextlib
import inspect
import os
import re
import sys
import unittest
import warnings
from datetime import timedelta

import reknit
import torch
import torch.distributed as dist
from reknit._group import group
from steering import FOLDER, OPTIONS, note

os.environ.update(BACKEND=OPTIONS["backend"], TEMP_DIR=str(FOLDER), CUDA_VISIBLE_DEVICES="")
from torch.testing._internal.common_distributed import TEST_SKIPS
from torch.testing._internal.distributed import distributed_test as upstream

os.environ["BACKEND"] = "mpi"  # for which the cases of groups do not ask for eight ranks
DISTRIBUTED_PACKAGE = os.path.dirname(dist.__file__)
BACKEND = OPTIONS["backend"]
TIMEOUT = timedelta(seconds=30)
LACKING = "(?i)only nccl (?!&)|nccl.* only|torchvision"


class NeedsAJobError(BaseException):
    """Only a job's first models use its fast steps."""


class Case(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    has_exercised = False

    def _barrier(self, *_args, **_kwargs):
        """Theirs polls files, and would wait out its timeout for a rank that has failed."""
        watcher = sys.getprofile()
        sys.setprofile(None)
        group().meet("the barrier of the case")
        sys.setprofile(watcher)

    def watch(self, frame, _event, _argument):
        code = frame.f_code
        # Backend.__new__ only parses a name.
        if code.co_filename.startswith(DISTRIBUTED_PACKAGE) and code.co_name != "__new__":
            self.has_exercised = True
            sys.setprofile(None)


def need_a_job(*_args, **_kwargs):
    raise NeedsAJobError


def outcome_of(case, method):
    if re.search(LACKING, reason := getattr(method, "__unittest_skip_why__", "")):
        return "skipped", reason
    sys.setprofile(case.watch)
    try:
        method()
    except SystemExit as stop:
        return "skipped", next(s.message for s in TEST_SKIPS.values() if s.exit_code == stop.code)
    except unittest.SkipTest as skip:
        return "skipped", str(skip)
    except NeedsAJobError:
        return "needs a job", ""
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    finally:
        sys.setprofile(None)
    return ("passed", "") if case.has_exercised else ("idle", "no call to torch.distributed")


def fall_in():
    """A rank that has failed early may be some calls behind."""
    while True:
        with contextlib.suppress(reknit.Error):
            group().meet("the end of the case")
            break
    # A timeout leaves Gloo's connections unusable.
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(BACKEND, timeout=TIMEOUT)


(FOLDER / "test_dir").mkdir(exist_ok=True)
warnings.simplefilter("ignore")
dist.init_process_group(BACKEND, timeout=TIMEOUT)
assert upstream.DistributedDataParallel is reknit.DistributedDataParallel
if "cases" not in OPTIONS:
    torch.nn.parallel.DistributedDataParallel = upstream.DistributedDataParallel = need_a_job
names = [name for name, _ in inspect.getmembers(upstream.DistributedTest._DistTestBase)]
for name in OPTIONS.get("cases") or filter(lambda name: name.startswith("test_"), names):
    case = Case(name)
    case.rank, case.file_name = dist.get_rank(), str(FOLDER / "store")
    torch.manual_seed(0)
    # These build a model only for the backends that they know.
    upstream.BACKEND = "gloo" if "accumulate_gradients" in name else BACKEND
    note("outcome", name, *outcome_of(case, getattr(case, name)))
    fall_in()
