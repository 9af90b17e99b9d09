"""Images through `tokenyard serve`: the real SmolVLM against transformers, and a small one through failures."""

import os
import shutil
import signal
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tests.conftest import SMOLVLM
from tests.e2e.fleet import serving
from tests.frontend.images.pictures import anthropic_part, chat_part, saved
from tests.waiting import wait_until
from tests.worker.checkpoints import edit_config, reference_model
from tests.worker.images import make_vision_checkpoint

pytestmark = pytest.mark.slow

QUESTION = "What is the word in this image, and what colour is it?"


def banner():
    """So narrow an image has one row of tiles."""
    image = Image.new("RGB", (400, 96), "white")
    ImageDraw.Draw(image).text((40, 8), "STOP", "red", font_size=72)
    return image


def greedy_text(folder, run_tokens, max_tokens):
    """transformers' answer to the question about the banner, and the length of its prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    template = transformers.Idefics3Processor.get_processor_dict(folder)[0]["chat_template"]
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, run_tokens, template)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[banner()], return_tensors="pt")
    with torch.inference_mode():
        [tokens] = reference_model(folder).generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    length = inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[length:], skip_special_tokens=True), length


def asking(part):
    return [{"role": "user", "content": [part(saved(banner())), {"type": "text", "text": QUESTION}]}]


def test_smolvlm_gives_transformers_text_through_both_sdks():
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    expected, prompt_tokens = greedy_text(folder, 64, 24)
    assert "stop" in expected.lower()
    with serving(folder) as server:
        fields = {"model": server.model, "max_tokens": 24}
        first = server.client.chat.completions.create(**fields, messages=asking(chat_part), temperature=0)
        assert (first.choices[0].message.content, first.usage.prompt_tokens) == (expected, prompt_tokens)
        client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        second = client.messages.create(**fields, messages=asking(anthropic_part), extra_body={"temperature": 0})
        assert second.content[0].text == expected
        assert second.usage.cache_read_input_tokens == (prompt_tokens - 1) // 16 * 16


class Stream:
    """A long greedy answer about the banner, which finds nothing cached. It is read on a thread."""

    def __init__(self, server):
        self.tokens = []
        chunks = server.client.chat.completions.create(
            model=server.model,
            messages=asking(chat_part),
            max_tokens=2000,
            temperature=0,
            logprobs=True,
            stream=True,
            extra_body={"ignore_eos": True, "cache_salt": uuid.uuid4().hex},
        )
        self.result = ThreadPoolExecutor(1).submit(self._read, chunks).result

    def _read(self, chunks):
        for choice in (choice for chunk in chunks for choice in chunk.choices if choice.logprobs):
            self.tokens += [(each.token, each.logprob) for each in choice.logprobs.content]
        return self.tokens


def test_a_stream_with_an_image_survives_a_handover_a_drain_and_a_kill(tmp_path, smolvlm_texts):
    text = {"model_type": "llama", "vocab_size": 49280, "hidden_size": 64, "intermediate_size": 96}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 4096}
    folder = make_vision_checkpoint(tmp_path, "idefics3", text_config=text, image_token_id=49190)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(smolvlm_texts / name, folder / name)
    edit_config(folder, "processor_config.json", image_seq_len=4)

    with serving(folder, "--workers", 2, "--prefill-workers", 1, "--disaggregate", "always") as server:
        handed_over = Stream(server).result()
        assert any(worker["blocks_fetched"] for worker in server.workers())
        assert "".join(token for token, _ in handed_over[:12]) == greedy_text(folder, 4, 12)[0]

        def drain(worker):
            urllib.request.urlopen(f"{server.url}/fleet/{worker['id']}/drain", data=b"", timeout=60).close()

        for cause, end in ("drain", drain), ("crash", lambda worker: os.kill(worker["pid"], signal.SIGKILL)):
            server.wait_until_idle()
            stream = Stream(server)
            wait_until(lambda stream=stream: len(stream.tokens) > 10)
            [worker] = wait_until(lambda: [w for w in server.workers() if w["running"] and w["role"] == "decode"])
            end(worker)
            assert stream.result() == handed_over and server.resumptions(cause) == 1
