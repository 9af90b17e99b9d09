"""The flags of `vllm serve` that are not Tokenyard's own, and what becomes of each.

A flag is translated if one of ours does the same, ignored with a notice if it cannot change an answer, and otherwise
refused. `make docs` lists them in docs/vllm.md. To implement a flag, add it to options.py and remove it here.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ...protocol.errors import SetupError
from . import speculative_config
from .values import Value, json_object

Translate = Callable[[Any], dict[str, Value]]

_UNSET = ("", "None")  # with either value, vLLM takes an optional flag as not given
_SEVERAL_MACHINES = "For several machines, run `tokenyard node` on each, and serve with --ray-address."


class Row(NamedTuple):
    """Some flags that are treated alike."""

    usage: str  # the flags, with commas between, each followed by the kind of its value if it takes one
    text: str  # how things are here, and what to do instead
    accepted: tuple[str, ...] | None = None  # any other value is refused; None accepts all
    translate: Translate | None = None  # gives our own flags for a value, or none if that value is ignored
    notices: Callable[[Any], list[str]] | None = None  # gives a line for each part of a value that is ignored

    @property
    def metavars(self) -> dict[str, str]:
        """The kind of each flag's value, by the flag's name. That of a switch is empty."""
        return {name: metavar for name, _, metavar in (each.partition(" ") for each in self.usage.split(", "))}

    def read(self, flag: str, value: Value, notices: list[str]) -> dict[str, Value]:
        """Our own flags for one of this row's. If there are none, adds a notice. Raises `SetupError` to refuse it."""
        switched_off = value == "false" and not self.metavars[flag]
        if self.accepted is not None and value not in (*self.accepted, *_UNSET) and not switched_off:
            shown = f" {value}" if self.accepted else ""  # the value of any other flag may be a secret
            raise SetupError(f"vLLM's {flag}{shown} is not supported. {self.text}")
        if not (own := self.translate(value) if self.translate else {}):
            notices.append(f"Ignoring vLLM's {flag.replace('--', '--no-', 1) if switched_off else flag}. {self.text}")
        notices += self.notices(value) if self.notices else []
        return own


def _translated(usage: str, text: str, translate: Translate) -> Row:
    return Row(usage, text, translate=translate)


def _renamed(usage: str, own: str) -> Row:
    return _translated(usage, f"The same as {own}.", lambda value: {own: value})


def _ignored(usage: str, text: str) -> Row:
    return Row(usage, text)


def _refused(usage: str, text: str, unless: str = "") -> Row:
    return Row(usage, text, accepted=tuple(unless.split()))


def _names(value: str | list[str]) -> dict[str, Value]:
    name, *aliases = [value] if isinstance(value, str) else value
    return {"--served-model-name": name, "--model-alias": aliases} if aliases else {"--served-model-name": name}


def _rope_scaling(value: Value) -> dict[str, Value]:
    return {"--hf-overrides": {"rope_scaling": json_object("--rope-scaling", value)}}


def _rope_theta(value: str) -> dict[str, Value]:
    try:
        return {"--hf-overrides": {"rope_theta": float(value)}}
    except ValueError as error:
        raise SetupError(f"--rope-theta is {value!r}. Give a number, such as 1000000.") from error


def _structured_outputs(value: Value) -> dict[str, Value]:
    config = json_object("--structured-outputs-config", value)
    if others := [key for key in config if config[key] and key not in ("backend", "reasoning_parser")]:
        raise SetupError(f"vLLM's --structured-outputs-config.{others[0]} is not supported. Leave it out.")
    return {"--reasoning-parser": str(parser)} if (parser := config.get("reasoning_parser")) else {}


def _media_limits(value: Value) -> dict[str, Value]:
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", value):  # as older model cards write it
        value = dict(pair.split("=") for pair in value.split(","))
    images = json_object("--limit-mm-per-prompt", value).get("image")
    count = images.get("count") if isinstance(images, dict) else images
    return {} if count is None else {"--max-images": str(count)}


ROWS = [
    _renamed("-tp N", "--tensor-parallel"),
    _renamed("--device-memory-utilization SHARE", "--gpu-memory-utilization"),
    _renamed("--data-parallel-size N, -dp N", "--workers"),
    _renamed("--api-server-count N, -asc N", "--frontends"),
    _translated("--served-model-name NAME...", "Each name after the first is a --model-alias.", _names),
    _translated("--rope-scaling JSON", "Goes into --hf-overrides.", _rope_scaling),
    _translated("--rope-theta N", "Goes into --hf-overrides.", _rope_theta),
    _translated("--limit-mm-per-prompt JSON", "Its image is --max-images. No other media is taken.", _media_limits),
    Row(
        "--speculative-config JSON, -sc JSON",
        "Its model, revision, quantization and num_speculative_tokens are --draft-model, --draft-revision, "
        "--draft-quantize and --speculate. A method other than draft_model and ngram gets a notice and --draft-ngrams.",
        translate=speculative_config.own_flags,
        notices=speculative_config.notices,
    ),
    _translated(
        "--structured-outputs-config JSON",
        "Its reasoning_parser is --reasoning-parser, and llguidance stands in for any backend. Other keys must be off.",
        _structured_outputs,
    ),
    Row(
        "--quantization NAME, -q NAME",
        "fp8 is --quantize fp8. The other names change nothing, since a checkpoint's format is read from its config.",
        accepted=("fp8", *speculative_config.STORED_FORMATS),
        translate=lambda name: {"--quantize": name} if name == "fp8" else {},
    ),
    _ignored(
        "--enable-auto-tool-choice, --enable-reasoning",
        "Tool calls and reasoning are parsed whenever the model has a parser for them.",
    ),
    _ignored(
        "--trust-remote-code, --code-revision REV, --tool-parser-plugin FILE, --reasoning-parser-plugin FILE",
        "No code from a model or a plugin is run, so the architecture and the parsers must be built in.",
    ),
    _ignored(
        "--enable-chunked-prefill, --async-scheduling, --num-scheduler-steps N, --max-num-partial-prefills N, "
        "--long-prefill-token-threshold N, --scheduling-policy NAME, --stream-interval N, --enable-dbo",
        "There is one scheduler. It prefills in chunks, within --max-num-batched-tokens.",
    ),
    _ignored(
        "--enforce-eager, --compilation-config JSON, -cc JSON, --optimization-level N, -O N, "
        "--cuda-graph-sizes N..., --cudagraph-capture-sizes N..., --max-cudagraph-capture-size N, "
        "--max-seq-len-to-capture N, --performance-mode NAME",
        "A worker chooses its own CUDA graphs, and does not use torch.compile.",
    ),
    _ignored(
        "--attention-backend NAME, --attention-config JSON, --moe-backend NAME, --all2all-backend NAME, "
        "--disable-cascade-attn, --disable-custom-all-reduce, --enable-flashinfer-autotune, --model-impl NAME, "
        "-ac JSON, --kernel-config JSON, --linear-backend NAME, --mamba-backend NAME, --gdn-prefill-backend NAME",
        "A worker chooses its own kernels. --kernels torch takes the plain ones.",
    ),
    _ignored(
        "--block-size N, --swap-space GIB, --prefix-caching-hash-algo NAME, --disable-hybrid-kv-cache-manager, "
        "--mamba-cache-mode NAME, --mamba-block-size N, --kv-offloading-backend NAME",
        "The KV cache has one layout. To keep its blocks in host memory, use --kv-offloading-size.",
    ),
    _ignored(
        "--mamba-cache-dtype TYPE, --mamba-ssm-cache-dtype TYPE",
        "A recurrent state has the type that the model's architecture gives it.",
    ),
    _ignored(
        "--spec-method NAME, --spec-model NAME, --spec-tokens N, --speculative-model NAME, --num-speculative-tokens N",
        "Give the method, the model and the count in --speculative-config.",
    ),
    _ignored(
        "--safetensors-load-strategy NAME, --model-loader-extra-config JSON, --max-parallel-loading-workers N, "
        "--ignore-patterns GLOB...",
        "Only the files that the model needs are downloaded, and there is one way to read them.",
    ),
    _ignored(
        "--distributed-executor-backend NAME, --data-parallel-backend NAME, --master-addr ADDRESS, --master-port N, "
        "--data-parallel-address ADDRESS, --data-parallel-rpc-port N",
        "Ray places the workers. For several machines, see --ray-address.",
    ),
    _ignored(
        "--enable-expert-parallel, -ep, --enable-eplb, --eplb-config JSON",
        "--tensor-parallel alone says how a model is divided, experts included.",
    ),
    _ignored("--seed N", "A request's own seed fixes its samples. One with none gets a random seed."),
    _ignored(
        "--tokenizer-mode NAME, --config-format NAME, --chat-template-content-format NAME",
        "The tokenizer, the config and the chat template are read from transformers' files.",
    ),
    _ignored("--runner NAME, --task NAME", "A model's files say whether it generates, embeds or reranks."),
    _ignored("--guided-decoding-backend NAME", "llguidance enforces every grammar."),
    _ignored("--max-logprobs N", "The limit on logprobs is fixed."),
    _ignored("--exclude-tools-when-tool-choice-none", "A tool_choice of none always leaves the tools out."),
    _ignored("--disable-fastapi-docs, --enable-offline-docs", "/docs is always served, and needs no other site."),
    _ignored("--sse-keep-alive-interval SECONDS", "A silent stream always gets heartbeats."),
    _ignored("--enable-prompt-tokens-details", "Usage always has the cached tokens."),
    _ignored("--enable-request-id-headers", "Replies always have X-Request-Id."),
    _ignored(
        "--enable-log-requests, --disable-log-requests, --enable-log-outputs, --disable-log-stats, --max-log-len N, "
        "--disable-uvicorn-access-log, --disable-access-log-for-endpoints PATHS, --uvicorn-log-level LEVEL, "
        "--use-tqdm-on-load",
        "--log-level says what is logged. No level logs prompts.",
    ),
    _ignored(
        "--mm-encoder-tp-mode NAME, --mm-processor-cache-gb GIB, --mm-processor-cache-type NAME, --skip-mm-profiling, "
        "--mm-encoder-attn-backend NAME, --disable-mm-preprocessor-cache",
        "A worker runs its vision tower in one way, and the KV cache spares it the images that it has seen.",
    ),
    _ignored("--media-io-kwargs JSON, --video-pruning-rate SHARE", "A request with video or audio is refused."),
    _ignored("--allowed-local-media-path FOLDER", "No request can name a local file. Send it as a data URL."),
    _refused("--mm-processor-kwargs JSON", "Set them in preprocessor_config.json, in a copy of the model's folder."),
    _ignored(
        "--lora-dtype TYPE, --fully-sharded-loras, --lora-extra-vocab-size N, --specialize-active-lora",
        "A worker holds and divides its adapters in one way. None can add tokens to the vocabulary.",
    ),
    _refused("--default-mm-loras JSON", "Have each request name its adapter as its model."),
    _refused("--enable-tower-connector-lora", "Only the language model can be adapted."),
    _refused(
        "--load-format NAME",
        "Weights are read from transformers' safetensors files. --engine simulated needs none.",
        unless="auto hf safetensors mistral fastsafetensors runai_streamer",
    ),
    _refused(
        "--pipeline-parallel-size N, -pp N, --decode-context-parallel-size N, -dcp N, "
        "--prefill-context-parallel-size N, -pcp N",
        "To split a model among GPUs, use --tensor-parallel.",
        unless="1",
    ),
    _refused(
        "--cpu-offload-gb GIB",
        "Weights stay on the device. To make them fit, use --tensor-parallel or --quantize int8.",
        unless="0 0.0",
    ),
    _refused("--nnodes N", _SEVERAL_MACHINES, unless="1"),
    _refused("--node-rank N, --data-parallel-start-rank N", _SEVERAL_MACHINES, unless="0"),
    _refused(
        "--headless, --data-parallel-size-local N, --data-parallel-rank N, --data-parallel-hybrid-lb, "
        "--data-parallel-external-lb",
        _SEVERAL_MACHINES,
    ),
    _refused("--kv-transfer-config JSON", "To disaggregate, use --prefill-workers. It needs no connector."),
    _refused("--kv-events-config JSON", "The router already sends a request to the worker that has its prefix."),
    _refused("--device-ids IDS", "Choose the GPUs with CUDA_VISIBLE_DEVICES."),
    _refused("--max-num-queued-reqs N, --max-num-queued-tokens N", "Limit each worker's queue with --max-waiting."),
    _refused("--num-gpu-blocks-override N", "Size the KV cache with --kv-cache-memory-bytes."),
    _refused(
        "--tokenizer NAME, --tokenizer-revision REV, --hf-config-path FOLDER, --skip-tokenizer-init",
        "Put the tokenizer and the config in one folder with the weights, and serve that.",
    ),
    _refused("--disable-sliding-window", "Set --max-model-len to the size of the window."),
    _refused(
        "--convert NAME",
        "Save the model with sentence-transformers, whose files say how it pools.",
        unless="auto none",
    ),
    _refused(
        "--pooler-config JSON, --override-pooler-config JSON",
        "Set the pooling in the model's sentence-transformers files.",
    ),
    _refused(
        "--logprobs-mode NAME",
        "Logprobs are the model's own, from before temperature and penalties.",
        unless="raw_logprobs",
    ),
    _refused("--reasoning-config JSON", "Give a parser with --reasoning-parser."),
    _refused("--logits-processors NAME...", "No plugin is run. Use a request's logit_bias, or a grammar."),
    _refused("--trust-request-chat-template", "A request cannot bring a template. Give one with --chat-template."),
    _refused("--response-role NAME", "Have the client rename the role.", unless="assistant"),
    _refused("--return-tokens-as-token-ids", "Set return_tokens_as_token_ids in each request."),
    _refused("--enable-force-include-usage", "Set stream_options.include_usage in each request."),
    _refused("--enable-sleep-mode", "There is no /sleep. To free the GPUs, stop the server."),
    _refused(
        "--weight-transfer-config JSON, --worker-extension-cls NAME",
        "A worker's weights never change. Save the new ones, and run `tokenyard reload`.",
    ),
    _refused(
        "--ssl-ca-certs FILE, --root-path PATH, --uds FILE, --middleware NAME, --allow-credentials, "
        "--allowed-methods JSON, --allowed-headers JSON",
        "Put a reverse proxy in front of the server, and have it do this.",
    ),
    _refused("--ssl-cert-reqs N", "Clients show keys. To check their certificates, use a reverse proxy.", unless="0"),
    _refused("--enable-ssl-refresh", "No file is watched. SIGHUP and `tokenyard reload` reread the certificate."),
    _refused("--hf-token TOKEN", "Set HF_TOKEN, or run `hf auth login`."),
]

ROW_OF = {flag: row for row in ROWS for flag in row.metavars}
