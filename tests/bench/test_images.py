from tests.worker.images import make_vision_checkpoint
from tokenyard.bench.images import main


def test_it_times_text_an_image_and_a_second_question(tmp_path, capsys):
    main(make_vision_checkpoint(tmp_path, "qwen3_vl"), 64, 48)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and all(": 69 tokens, first token" in line for line in lines)
