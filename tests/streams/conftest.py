import inspect

import pytest

import placewise


@pytest.fixture
def simulation():
    with placewise.simulate(gpus=2) as running:
        yield running


@pytest.fixture
def line(request):
    """Gives `file:number` of the test's line that ends in `# <mark>`."""
    source, first = inspect.getsourcelines(request.function)

    def find(mark):
        [number] = (n for n, text in enumerate(source, first) if text.endswith(f"# {mark}\n"))
        return f"{request.path.name}:{number}"

    return find
