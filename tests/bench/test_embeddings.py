import pytest

from tokenyard.bench import embeddings
from tokenyard.protocol.errors import SetupError


def test_a_server_that_refuses_is_explained(serve):
    with pytest.raises(SetupError, match="HTTP 401: Invalid API key"):
        embeddings.main(f"{serve(api_key='key').url}/v1", "model")
