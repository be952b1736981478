"""The survey of architectures, on one family of each library."""

import json

from support import module, output_of

from torch_singa_benchmarks import survey


def test_the_survey_checks_and_trains_each_family(tmp_path):
    names = ["timm/ghostnet", "torchvision/squeezenet", "transformers/fnet"]
    text = output_of(
        module("torch_singa_benchmarks.survey", *names, "--check", "--json", str(tmp_path / "survey.json"))
    )
    outcomes = json.loads((tmp_path / "survey.json").read_text())
    assert [list(outcomes[name]["fallbacks"]) for name in names] == [[], [], ["aten::_fft_c2c"]]
    assert "| `aten::_fft_c2c` | 1 | 4 |" in text
    assert "2 of 3 families (66.7%) train with no fallback" in text


def test_a_family_that_fails_counts_against_the_share_and_one_left_out_does_not():
    outcomes = {"a": {"fallbacks": {}}, "b": {"error": "it crashed"}, "c": {"left_out": "no such model"}}
    assert "1 of 2 families (50.0%) train with no fallback, and 1 fail. 1 more are left out." in survey.summary(
        outcomes
    )
