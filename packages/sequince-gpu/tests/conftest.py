import emulated_device
import pytest


@pytest.fixture
def cupy():
    with emulated_device.installed() as stand_in:
        yield stand_in
