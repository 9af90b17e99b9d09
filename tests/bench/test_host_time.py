import re

import pytest
import typer

from tokenyard.bench.host_time.__main__ import main


@pytest.mark.slow
def test_the_benchmark_times_steps_of_the_real_engine(capsys):
    pytest.importorskip("triton")
    main(rows=3, steps=20, rounds=1)
    assert float(re.fullmatch(r"this source: (\S+) ms for a step of 3 rows .*\n", capsys.readouterr().out)[1]) > 0


def test_a_folder_that_is_not_the_release_is_refused(tmp_path):
    with pytest.raises(typer.BadParameter, match="is not a checkout of f403d06"):
        main(beside=tmp_path)
