"""The routes, in the dialects of OpenAI, Anthropic and llama.cpp, and those for operators."""
