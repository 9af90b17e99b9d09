"""A `vllm serve` line, or its YAML file, works with only the command's name changed."""

import logging
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from tokenyard.deploy.cli import app
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.flags.spellings import flag_names
from tokenyard.deploy.flags.vllm_flags import ROW_OF, ROWS
from tokenyard.protocol.errors import SetupError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

# The words after `vllm serve MODEL` in model cards and in vLLM's recipes; our options; the flags that are ignored.
CARDS = {
    "Qwen/Qwen3-8B": (
        """--rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
        --max-model-len 131072""",
        {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 131072},
        "",
    ),
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": (
        """--tokenizer_mode mistral --config_format mistral --load_format mistral --tool-call-parser mistral
        --enable-auto-tool-choice --limit_mm_per_prompt 'image=10' --tensor-parallel-size 2""",
        {"tool_parser": "mistral", "tensor_parallel": 2, "max_images": 10},
        "--tokenizer-mode --config-format --load-format --enable-auto-tool-choice",
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        """--served-model-name model --max-num-seqs 8 --tensor-parallel-size 1 --max-model-len 262144 --port 8000
        --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3""",
        {"served_model_name": "model", "max_num_seqs": 8, "max_model_len": 262144}
        | {"tool_parser": "qwen3_coder", "reasoning_parser": "nano_v3"},
        "--trust-remote-code --enable-auto-tool-choice --reasoning-parser-plugin",
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8": (
        """--trust-remote-code --async-scheduling --kv-cache-dtype fp8 --tensor-parallel-size 1
        --moe-backend flashinfer_cutlass""",
        {"kv_cache_dtype": "fp8"},
        "--trust-remote-code --async-scheduling --moe-backend",
    ),
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2": (
        "--trust-remote-code --max-num-seqs 64 --mamba_ssm_cache_dtype float32",
        {"max_num_seqs": 64},
        "--trust-remote-code --mamba-ssm-cache-dtype",
    ),
    "Qwen/Qwen3.5-397B-A17B-FP8": (
        """-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm
        --reasoning-parser qwen3 --enable-prefix-caching --default-chat-template-kwargs '{"enable_thinking": false}'""",
        {"workers": 8, "reasoning_parser": "qwen3", "default_chat_template_kwargs": {"enable_thinking": False}},
        "--enable-expert-parallel --mm-encoder-tp-mode --mm-processor-cache-type",
    ),
    "zai-org/GLM-4.7-FP8": (
        """--tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1
        --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice""",
        {"tensor_parallel": 4, "tool_parser": "glm47", "reasoning_parser": "glm45", "draft_ngrams": True},
        "--speculative-config --enable-auto-tool-choice",
    ),
    "zai-org/GLM-4.5-Air": (
        """--tensor-parallel-size 8 --gpu-memory-utilization 0.9 --disable-log-requests --no-enable-prefix-caching
        --trust-remote-code --no-enable-chunked-prefill""",
        {"tensor_parallel": 8, "gpu_memory_fraction": 0.9, "enable_prefix_caching": False},
        "--disable-log-requests --trust-remote-code --no-enable-chunked-prefill",
    ),
}


@pytest.fixture
def ignored(caplog):
    """The flags that the log has said are ignored."""
    caplog.set_level(logging.INFO, "tokenyard")
    return lambda: sorted(re.match(r"Ignoring vLLM's (\S+)\. ", line)[1] for line in caplog.messages)


@pytest.mark.parametrize("model", CARDS)
def test_a_model_cards_line_works_and_each_ignored_flag_gets_one_line(parse, ignored, model):
    line, options, notices = CARDS[model]
    assert parse(model, *shlex.split(line)) == ServeOptions(model=model, **options)
    assert ignored() == sorted(notices.split())


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-tp 2 --model m -dp=3 --api-server-count 4", {"tensor_parallel": 2, "workers": 3, "frontends": 4}),
        ("--model=m --max_model_len=8K --download_dir a_b.c", {"max_model_len": 8192, "download_dir": "a_b.c"}),
        ("m --device-memory-utilization 0.5 --ignore-patterns a b --spec-tokens 2", {"gpu_memory_fraction": 0.5}),
        ("m --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching False --trust-remote-code true", {"enable_prefix_caching": False}),
        ("m --no-enable_prefix_caching --enable-prefix-caching", {}),
        ("m --no-enable-sleep-mode -pp 1 -O3 -cc.mode=3 -q None --cuda-graph-sizes 1 2 4 --seed -1", {}),
        ("m -q fp8", {"quantize": "fp8"}),
        ("m --quantization awq_marlin", {}),
        ("m --served-model-name a b '*' --port 1", {"served_model_name": "a", "model_alias": ["b", "*"], "port": 1}),
        ("m --nnodes 1 --node-rank 0 --master-addr 127.0.0.1 -pcp 1 --cpu-offload-gb 0.0 --tokenizer None", {}),
        ("m --structured-outputs-config.backend xgrammar --root-path ''", {}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --served-model-name a b --served-model-name c", {"served_model_name": "c"}),
        (
            "m --served-model-name a b --model-alias e --served-model-name c d",
            {"served_model_name": "c", "model_alias": ["e", "d"]},
        ),
        ("--served-model-name a b --model m", {"served_model_name": "a", "model_alias": ["b"]}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'""", {"speculate": 4}),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": "4"}'""", {"speculate": 4}),
        ("m --speculative-config.method=ngram --speculative_config.num_speculative_tokens 2", {"speculate": 2}),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d x.y --hf-overrides.e+ 1,z --hf-overrides.e+=2.5
            --hf-overrides.f False --rope-theta 1e6""",
            {"hf_overrides": {"a": {"b": 1, "c_d": "x.y"}, "e": [1, "z", 2.5], "f": False, "rope_theta": 1e6}},
        ),
        ("m --chat-template '--{{ a_b }}=http://x'", {"chat_template": "--{{ a_b }}=http://x"}),
    ],
)
def test_vllms_spellings_mean_what_they_do_there(parse, line, options):
    assert parse(*shlex.split(line)) == ServeOptions(model="m", **options)


@pytest.mark.parametrize("command", ["frontend", "supervisor"])
def test_components_can_be_given_the_same_names(parse, command):
    assert parse("m", "--served-model-name", "a", "b", command=command).name == "a"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-q bitsandbytes", "-q bitsandbytes is not supported.*--quantize fp8"),
        ("--pipeline_parallel_size=2", "--pipeline-parallel-size 2 is not supported.*--tensor-parallel"),
        ("--nnodes 2 --node-rank 0", "--nnodes 2 is not supported.*tokenyard node"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
        ("--load-format dummy", "--load-format dummy is not supported.*--engine simulated"),
        ("--enable-lora --enable-tower-connector-lora", "--enable-tower-connector-lora is not supported"),
        ("--ssl-ca-certs ca.pem", "--ssl-ca-certs is not supported.*reverse proxy"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs 2 is not supported.*reverse proxy"),
        ("--enable-ssl-refresh", "--enable-ssl-refresh is not supported.*tokenyard reload"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config is not supported.*--prefill-workers"),
        ("--device-ids 0,1", "--device-ids is not supported.*CUDA_VISIBLE_DEVICES"),
        ("--hf-token hush", "--hf-token is not supported. Set HF_TOKEN"),
        ("--api-key hush --numa-bind", "not a flag that `serve` knows.*leave out a flag that is unknown"),
        ("--seed --enforce-eager", "--seed has no value"),
        ("--port.a 1", "--port takes no JSON object"),
        ("--enforce-eager=maybe", "--enforce-eager is a switch"),
        ("--rope-scaling {rope_type:yarn}", "--rope-scaling has a bad value.*not a JSON object"),
        ("--speculative-config.method ngram", "needs a whole number as its num_speculative_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_what_to_do(parse, line, message):
    with pytest.raises(SetupError, match=message) as refusal:
        parse("m", *line.split())
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--hf-overrides", "[1]", "not a JSON object"),
        ("--allowed-origins", "[*]", "not a JSON list"),
        ("--kv-cache-dtype", "fp8_e5m2", "not one of auto, fp8, fp8_e4m3"),
        ("--max-modle-len", "1", "No such option.*--max-model-len"),
        ("--numa-bind-nodes", "0", "No such option: --numa-bind-nodes.* leave it out. docs/vllm.md"),
    ],
)
def test_a_bad_value_or_an_unknown_flag_is_a_usage_error(flag, value, message):
    result = CliRunner().invoke(app, ["serve", flag, value])
    assert result.exit_code == 2 and re.search(message, result.output)


YAML = """\
# As in vLLM's recipes
model: a/b
served_model_name: [1.10, other]
api-key:
  - 0123
  - no
kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"enable_noop":true}}'
async-scheduling: true
no-enable-prefix-caching: true
quantization: null
tensor-parallel-size: 2
max-num-batched-tokens: 8192
speculative-config:
  method: ngram
  num_speculative_tokens: 3
override-generation-config.top_k: 5
rope-scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
"""


@pytest.mark.parametrize("text", [YAML, "\ufeff---\r\n" + YAML.replace("\n", "\r\n\r\n")], ids=["clean", "windows"])
def test_a_yaml_file_is_read_as_vllm_reads_it_and_the_command_line_wins(parse, ignored, text):
    assert parse("-tp", "4", config=text, file="serve.yaml") == ServeOptions(
        model="a/b",
        served_model_name="1.10",
        model_alias=["other"],
        api_key=["0123", "no"],
        kv_cache_dtype="fp8",
        enable_prefix_caching=False,
        tensor_parallel=4,
        max_num_batched_tokens=8192,
        speculate=3,
        override_generation_config={"top_k": 5},
        hf_overrides={"rope_scaling": YARN},
    )
    assert ignored() == ["--async-scheduling", "--compilation-config"]


def test_a_name_on_the_command_line_replaces_all_of_the_files(parse):
    options = parse("m", "--served-model-name", "c", config="served_model_name: [a, b]", file="serve.yaml")
    assert options == ServeOptions(model="m", served_model_name="c")


def test_a_nested_yaml_date_is_text(parse):
    options = parse(config="model: m\nhf-overrides: {2025-01-01: 2025-13-45}", file="serve.yaml")
    assert options == parse("m", "--hf-overrides", '{"2025-01-01": "2025-13-45"}')


def test_a_nested_yaml_number_needs_no_point_and_a_quoted_one_stays_text(parse):
    text = "served-model-name: 1e6\nhf-overrides: {a: 1e6, b: [1E-5, -2.5e3], c: '1e6', d: 1e6x}"
    options = parse(config=text, file="serve.yaml")
    assert options.hf_overrides == {"a": 1_000_000, "b": [0.00001, -2500], "c": "1e6", "d": "1e6x"}
    assert options.name == "1e6"


def test_a_models_table_takes_vllms_keys_in_either_format(parse):
    toml = "[[models]]\nmodel = 'm'\nname = ['a', '*']\ndata-parallel-size = 2\nhf-overrides = {rope_theta = 5}"
    yaml = "models:\n- model: m\n  name: [a, '*']\n  data-parallel-size: 2\n  hf-overrides: {rope_theta: 5}"
    options = {"served_model_name": "a", "model_alias": ["*"], "workers": 2, "hf_overrides": {"rope_theta": 5}}
    assert parse(config=toml) == parse(config=yaml, file="serve.yml") == ServeOptions(model="m", **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\napi-key: *hush", "not valid YAML at line 2"),
        ("hf-overrides: &loop {a: *loop}", "not valid YAML at line 1"),
        ("api-key: &hush [*hush]", "not valid YAML"),
        ("api-key: !hush x", "not valid YAML at line 1"),
        ("api-key: [hush\nport: 1", "not valid YAML at line 2"),
        ("api-key:", "gives api-key nothing"),
        ("api-key: hush\napi-key: hush2", "sets api-key twice.*line 2"),
        ("api-key: {hush: 1}", "something other than a string"),
        ("api-key = 'hush'", "needs keys with values at line 1"),
        ("served-model-name: []", "something other than a string"),
        ("host: {a: 1}", "one string or number"),
        ("workers: true", "gives workers the value 'true'"),
        ("quantization: gguf", "--quantization gguf is not supported"),
        ("models: [{model: m, max-inflight: 2}]", "max-inflight, which is for all the models"),
        ("trust-remote: true", "Did you mean 'trust-remote-code'"),
    ],
)
def test_a_bad_yaml_file_is_refused_and_no_key_is_quoted(parse, text, message):
    with pytest.raises(SetupError, match=f"serve.yaml .*{message}") as refusal:
        parse(config=text, file="serve.yaml")
    assert "hush" not in str(refusal.value)


def test_the_table_hides_none_of_our_flags_and_lists_none_twice():
    own = {name for each in typer.main.get_command(app).commands["serve"].params for name in flag_names(each)}
    assert own & ROW_OF.keys() == {"--served-model-name"}
    assert sum(len(row.metavars) for row in ROWS) == len(ROW_OF)
