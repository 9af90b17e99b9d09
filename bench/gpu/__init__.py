"""The speeds that `make gpu-check` measures, each beside its bar and beside vLLM's."""
