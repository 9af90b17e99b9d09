from tokenyard.bench.placement import main


def test_the_placement_benchmark_measures_each_kind_of_prompt(capsys):
    main(workers=20, blocks=2000, prompt_tokens=640, placements=30)
    assert capsys.readouterr().out.count("Placing a prompt") == 4
