"""llama.cpp's native API."""
