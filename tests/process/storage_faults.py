"""Controls tests/support/storage_faults.c, which blocks or fails a job's file operations."""

import contextlib
import os

from harness import BUILD, wait_until


class StorageFaults:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self.environment = {
            "LD_PRELOAD": str(BUILD / "tests" / "storage-faults.so"),
            "STORAGE_FAULTS": str(directory),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    @contextlib.contextmanager
    def inject(self, action, operation, path_substring):
        """`action` is "block" or "fail"."""
        control_file = self.directory / f"{action}-{operation}"
        (self.directory / f"blocked-{operation}").unlink(missing_ok=True)
        control_file.write_text(str(path_substring))
        try:
            yield
        finally:
            control_file.unlink()

    def wait_until_blocked(self, operation):
        wait_until((self.directory / f"blocked-{operation}").exists, f"a blocked {operation}")
