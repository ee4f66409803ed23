import pytest

import placewise


@pytest.fixture
def sizing():
    with placewise.simulate(gpus=2, values=False) as simulation:
        yield simulation
