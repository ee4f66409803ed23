import pytest

import placewise


@pytest.fixture
def simulation():
    with placewise.simulate(gpus=2) as running:
        yield running
