"""vLLM's engine as a `Run`, from the settings that Tokenyard's is given."""

import importlib
import os
import time

from ...protocol.generation import Generate
from ...worker.settings import EngineSettings
from ..engine_timing import Run, check_outputs

VLLM_VARIABLES = {
    # By default it reports usage, and looks for its outward address. Its torch store binds every interface regardless.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
}


def start_vllm(settings: EngineSettings) -> Run:
    """Starts vLLM in this process, with its graphs and compilation on, and with random weights of its own."""
    os.environ.update(VLLM_VARIABLES)
    vllm = importlib.import_module("vllm")
    llm = vllm.LLM(
        settings.folder,
        quantization=None if settings.quantize == "none" else settings.quantize,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        max_model_len=settings.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        gpu_memory_utilization=settings.gpu_memory_fraction,
    )

    def run(requests: list[Generate]) -> float:
        prompts = [{"prompt_token_ids": each.prompt.tokens} for each in requests]
        samplings = [  # with no seed, which would put vLLM on a slower sampler
            vllm.SamplingParams(
                temperature=each.sampling.temperature,
                max_tokens=each.stopping.max_tokens,
                ignore_eos=True,
                detokenize=False,
            )
            for each in requests
        ]
        started_s = time.perf_counter()
        results = llm.generate(prompts, samplings, use_tqdm=False)
        duration_s = time.perf_counter() - started_s
        check_outputs(requests, sum(len(result.outputs[0].token_ids) for result in results))
        return duration_s

    return run
