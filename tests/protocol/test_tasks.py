import pytest

from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.tasks import read_task


@pytest.mark.parametrize(("name", "expected_error"), [("adapter_config.json", "an adapter"), ("model.gguf", "GGUF")])
def test_a_folder_that_is_not_a_whole_model_is_refused_by_name(tmp_path, name, expected_error):
    (tmp_path / name).touch()
    with pytest.raises(SetupError, match=expected_error):
        read_task(tmp_path)
