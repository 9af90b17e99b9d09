import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def no_settings_of_the_users():
    """A developer's own TOKENYARD_ variables must not configure the servers under test, and nor must a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TOKENYARD_")]:
            patch.delenv(name)
        patch.setenv("TOKENYARD_DEVICE", "cpu")
        yield
