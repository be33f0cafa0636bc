import pytest

from tests.agent.recorder import recording


@pytest.fixture
def recorder():
    with recording() as recorder:
        yield recorder
