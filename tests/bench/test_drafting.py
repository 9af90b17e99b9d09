import re

from transformers import PreTrainedTokenizerFast

from tests.worker.checkpoints import SPECIAL, ascii_tokenizer, make_checkpoint
from tests.worker.runner.modelled_time import modelled_time
from tokenyard.bench import drafting


def test_both_engines_answer_alike_and_only_one_drafts(tmp_path, capsys, monkeypatch):
    folder = make_checkpoint(tmp_path, max_position_embeddings=2048)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=ascii_tokenizer(), eos_token=SPECIAL[2])
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    runs, run_stats = [], drafting.RunStats
    monkeypatch.setattr(drafting, "RunStats", lambda: runs.append(run_stats()) or runs[-1])
    with modelled_time():
        drafting.main(str(folder), str(folder), questions=2, later_questions=0, max_tokens=20)
    plain, fast = runs[-2:]
    assert (plain.steps, plain.drafts) == (plain.tokens, 0) and fast.steps < fast.tokens / 2
    assert re.match(rf"Chat, {plain.tokens} tokens: .* of {fast.drafts} drafts were accepted", capsys.readouterr().out)
