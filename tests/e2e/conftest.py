import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def no_settings_of_the_users():
    """A developer's own TOKENYARD_ variables must not configure the servers under test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TOKENYARD_")]:
            patch.delenv(name)
        yield
