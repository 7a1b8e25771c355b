import pytest

from scripted import SWAPS, Scripts


@pytest.fixture(params=SWAPS)
def scripts(lab, request):
    return Scripts(lab, request.param)


@pytest.fixture
def calm(lab):
    return Scripts(lab)
