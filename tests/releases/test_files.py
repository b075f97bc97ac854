"""What each release saved still opens, as the same weights."""

import json
from pathlib import Path

import pytest
import torch

import qops
from tests.releases import record

RELEASES = Path(__file__).parent.glob("*/expected.json")
SAVED = sorted(path for expected in RELEASES for path in expected.parent.iterdir() if path != expected)


def test_every_kind_of_file_is_kept():
    assert {path.name for path in SAVED} == {"state_dict.pt", *record.CHECKPOINTS}


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_as_the_same_weights(path):
    tensors = (
        qops.from_pretrained(path).state_dict() if path.is_dir() else torch.load(path, weights_only=True)
    )
    found = {f"{path.name}/{key}": facts for key, facts in record.describe(tensors).items()}
    everything = json.loads(path.with_name("expected.json").read_text())
    assert found == {
        key: facts | {"sums": pytest.approx(facts["sums"], rel=0, abs=1e-11)}
        for key, facts in everything.items()
        if key.startswith(f"{path.name}/")
    }
