"""Usage: as-printed|chat. Runs a loop of tool calls with openai-agents, streamed, and prints its answer."""

import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from tokenyard_model import client, model


@function_tool
def tide(port: str) -> str:
    return f"High water at {port}"


async def run(model):
    result = Runner.run_streamed(Agent("pilot", model=model, tools=[tide]), "Look up the tides.")
    async for _ in result.stream_events():
        pass
    print(result.final_output)


# Over chat completions it sends `reasoning_content` back only to DeepSeek's models, unless it is told to.
chat = OpenAIChatCompletionsModel(model.model, client, should_replay_reasoning_content=lambda _: True)
asyncio.run(run({"as-printed": model, "chat": chat}[sys.argv[1]]))
