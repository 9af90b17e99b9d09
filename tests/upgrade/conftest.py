"""`make upgrade-check` runs the check_ files here. They need git's history, so `make test` and CI leave them out."""

import os
from pathlib import Path

import pytest

from tests.e2e.conftest import no_settings_of_the_users
from tests.upgrade.previous import Previous

__all__ = ["no_settings_of_the_users"]


@pytest.fixture(scope="session")
def previous(tmp_path_factory):
    """The previous release. PREVIOUS_RELEASE_DIR names a folder in which to keep it between runs."""
    return Previous(Path(os.environ.get("PREVIOUS_RELEASE_DIR") or tmp_path_factory.mktemp("previous")).resolve())
