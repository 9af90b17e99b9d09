"""Usage: as-printed|responses|messages. Runs a loop of tool calls with pydantic-ai, streamed, and prints its answer."""

import sys

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from tokenyard_model import key, model, provider


def tide(port: str) -> str:
    return f"High water at {port}"


async def read_events(_, events):
    async for _ in events:
        pass


anthropic = AnthropicProvider(base_url=provider.base_url.removesuffix("v1/"), api_key=key)
models = {
    "as-printed": model,
    "responses": OpenAIResponsesModel(model.model_name, provider=provider),
    "messages": AnthropicModel(model.model_name, provider=anthropic),
}
print(Agent(models[sys.argv[1]], tools=[tide]).run_sync("Look up the tides.", event_stream_handler=read_events).output)
