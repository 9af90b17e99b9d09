import pytest

from tokenyard.protocol.secret import use_secret


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_secret_afterwards():
    yield
    use_secret(None)
