"""The frontend's count of an image's tokens is that of transformers' processor."""

import json
import random

import pytest
import transformers
from PIL import Image

from tests.frontend.families import TEMPLATES
from tests.frontend.images.pictures import saved
from tokenyard.frontend.images import loading
from tokenyard.frontend.inputs.chat_prompt import chat_prompt
from tokenyard.frontend.inputs.conversation import Conversation
from tokenyard.frontend.inputs.model import load_model
from tokenyard.frontend.text.chat_template import ChatMessage
from tokenyard.frontend.text.image_marks import image_mark, join_parts
from tokenyard.protocol.image_layouts import LAYOUTS, read_layout

PADS = {layout.pad for layout in LAYOUTS.values()}
_draw = random.Random(0)
SIZES = [(1, 1), (64, 64), (65, 64), (16, 48), (48, 80), (190, 1), (2, 300), (640, 480), (1001, 500)]
SIZES += [(_draw.randint(4, 700), _draw.randint(4, 700)) for _ in range(40)]


def layout_of(folder, model_type, image_processor, **processor):
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return read_layout(folder, model_type, PADS)


@pytest.mark.parametrize("splits", [True, False])
@pytest.mark.parametrize(("side", "tile"), [(128, 32), (100, 36), (30, 32)])
def test_smolvlms_tiles_are_the_processors(tmp_path, side, tile, splits):
    sizes = {"size": {"longest_edge": side}, "max_image_size": {"longest_edge": tile}}
    processor = transformers.Idefics3ImageProcessorPil(**sizes, do_image_splitting=splits)
    layout = layout_of(tmp_path, "idefics3", processor, image_seq_len=4)
    for size in SIZES:
        made = processor(Image.new("RGB", size), return_row_col_info=True)
        (rows,), (columns,), (text, run_tokens, _) = made["rows"][0], made["cols"][0], layout.text(*size)
        assert (text.count("<image>"), run_tokens) == (len(made["pixel_values"][0]), 4), size
        assert (f"<row_{rows}_col_{columns}>" in text) == bool(rows), size


@pytest.mark.parametrize(
    "bounds", [{"size": {"shortest_edge": 4096, "longest_edge": 65536}}, {"min_pixels": 1024, "max_pixels": 5000}]
)
def test_qwens_count_is_the_processors(tmp_path, bounds):
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=16, **bounds)
    layout = layout_of(tmp_path, "qwen3_vl", processor)
    for size in SIZES:
        [(_, rows, columns)] = processor(Image.new("RGB", size))["image_grid_thw"] // 2
        assert layout.text(*size)[1:] == (rows * columns, columns), size
    with pytest.raises(ValueError, match="200 times"):
        layout.text(201, 1)


def test_a_setting_that_is_not_implemented_turns_images_off_by_name(tmp_path, caplog):
    assert layout_of(tmp_path, "gemma3", transformers.Gemma3ImageProcessorPil(do_pan_and_scan=True)) is None
    assert "`do_pan_and_scan`" in caplog.text


def tokens_for(model, parts):
    """The prompt for a user's message of texts and images."""
    images = [part for part in parts if not isinstance(part, str)]
    text = join_parts(part if isinstance(part, str) else image_mark(images.index(part)) for part in parts)
    loaded = [loading.Image(saved(image), b"", image.size, "image") for image in images]
    urls = [loading.ImageUrl("", "image")] * len(images)
    chat = Conversation([ChatMessage("user", text)], {"add_generation_prompt": True}, image_urls=urls, images=loaded)
    return chat_prompt(chat, model, "messages").tokens()


def reference_tokens(processor, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return list(processor(text=text, images=[images], add_special_tokens=False)["input_ids"][0])


WIDE, TALL = Image.new("RGB", (300, 40)), Image.new("RGB", (30, 90))
MESSAGES = [[WIDE, "What is this?"], ["Compare ", WIDE, TALL, " with\n", Image.new("RGB", (70, 10)), " please "]]


@pytest.mark.parametrize("parts", MESSAGES)
def test_smolvlms_prompt_is_the_processors(vision_model, smolvlm_texts, parts):
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(smolvlm_texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm_texts)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, 64, vision_model.chat_template.source)
    assert tokens_for(vision_model, parts) == reference_tokens(processor, parts)


@pytest.mark.parametrize("parts", MESSAGES)
def test_gemmas_prompt_is_the_processors(smollm2, tmp_path, parts):
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, extra_special_tokens=roles, bos_token="<s>")
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer, TEMPLATES["gemma3"], 9)
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"}))
    assert tokens_for(load_model("gemma", tmp_path), parts) == reference_tokens(processor, parts)


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen3_5_think"])
def test_qwens_prompt_is_its_templates_with_each_pad_repeated(smollm2, tmp_path, template):
    markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, extra_special_tokens=markers)
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(tmp_path)
    transformers.Qwen2VLImageProcessorPil().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
    content = [{"type": "text", "text": "See"}, {"type": "image"}, {"type": "text", "text": "this"}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    expected = tokenizer.encode(text.replace(markers[1], markers[1] * 11))  # 300 by 40 is 11 squares of 28 by 1
    assert tokens_for(load_model("qwen", tmp_path), ["See", WIDE, "this"]) == expected
