"""The package finds the programs and the library of the build that it is imported from."""

from reknit import _paths

from harness import BUILD, REKNIT


def test_the_package_finds_this_build():
    assert _paths.COMMAND.samefile(REKNIT)
    assert _paths.LIBRARY.samefile(BUILD / "lib" / "libreknit.so")
    assert _paths.load_library().reknit_open
