import pytest

from tokenyard.protocol.secret import use_secret


@pytest.fixture(autouse=True)
def no_secret_afterwards():
    yield
    use_secret(None)
