"""However a save ends, the folder holds the old checkpoint or the new one, whole, and all of the user's files."""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import qops
from qops.checkpoints.staging import recover, staging
from qops.cli.folders import replacing
from tests.quantize.test_calibration import same_weights
from tests.support import writer

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
SAVES = [
    {"format": "gptq"},
    {"format": "gptq_v2", "max_shard_size": "60KB"},
    {"format": "compressed-tensors"},
    {"format": "compressed-tensors", "max_shard_size": "30KB"},
]
ENDINGS = ["full disk", "SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"]


@functools.cache
def model_for(save):
    torch.manual_seed(save)
    model = writer.tiny()
    qops.quantize_(model, qops.marlin_int4(64, search=False))
    return model


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


@functools.cache
def files_for(save):
    with tempfile.TemporaryDirectory() as folder:
        model_for(save).save_pretrained(folder, **SAVES[save])
        return files(Path(folder))


def put(content, folder):
    for name, data in content.items():
        (folder / name).write_bytes(data)


def cut_short(work, ending, step):
    """Ends `work` before its `step`th change to the disk. Returns whether it came that far."""
    steps = itertools.count()

    def counted(change):
        def call(*args, **kwargs):
            if next(steps) == step:
                if ending == "full disk":
                    raise OSError(errno.ENOSPC, "No space left on device")
                if ending == "SIGINT":
                    raise KeyboardInterrupt
                signal.raise_signal(getattr(signal, ending))
            return change(*args, **kwargs)

        return call

    def run():
        changes = {name: counted(getattr(Path, name)) for name in ("rename", "write_text", "write_bytes")}
        with (
            mock.patch.multiple(Path, **changes),
            mock.patch("shutil.rmtree", counted(shutil.rmtree) if ending != "full disk" else shutil.rmtree),
            contextlib.suppress(OSError, KeyboardInterrupt),
        ):
            work()

    if ending in ENDINGS[:2]:
        run()
        return next(steps) > step
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup too
            run()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -getattr(signal, ending))
    return code != 0


class Saves(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.out, self.source = self.root / "out", self.root / "source"
        self.source.mkdir()
        put(files_for(0), self.source)
        self.saved, self.mine = {}, {}

    def teardown(self):
        shutil.rmtree(self.root)

    def overwrite(self, save):
        with replacing(self.out, True, str(self.source), None) as folder:
            put(files_for(save), folder)

    def check(self, *allowed):
        assert files(self.out) in [content | self.mine for content in allowed]
        assert not list(self.root.rglob(".*"))
        self.saved = {name: data for name, data in files(self.out).items() if name not in self.mine}

    @rule(save=st.integers(0, 3))
    def save(self, save):
        model_for(save).save_pretrained(self.out, **SAVES[save])
        self.check(files_for(save))

    @rule(save=st.integers(0, 3), ending=st.sampled_from(ENDINGS[:2]), step=st.integers(0, 16))
    def interrupt_a_save(self, save, ending, step):
        after = files_for(save)
        cut = cut_short(lambda: model_for(save).save_pretrained(self.out, **SAVES[save]), ending, step)
        self.check(after, self.saved if cut else after)

    @rule(
        save=st.integers(0, 3),
        ending=st.sampled_from(ENDINGS),
        step=st.integers(0, 20),
        again=st.integers(0, 9),
    )
    def interrupt_an_overwrite(self, save, ending, step, again):
        after = files_for(save)
        cut = cut_short(lambda: self.overwrite(save), ending, step)
        if ending == "SIGKILL":
            for _ in range(2):
                now = files(self.out)
                assert "config.json" not in now or now in (self.saved | self.mine, after | self.mine)
                cut_short(lambda: recover(self.out), ending, again)
            recover(self.out)
        self.check(after, self.saved if cut else after)

    @precondition(lambda self: self.saved)
    @rule(name=st.sampled_from(["notes.txt", "optimizer.bin", "head.safetensors", "trainer_state.json"]))
    def keep_a_file_there(self, name):
        self.mine[name] = b"mine"
        put(self.mine, self.out)


TestSaves = Saves.TestCase
TestSaves.settings = settings(stateful_step_count=5)


def test_the_next_load_undoes_an_exchange_that_was_killed(tmp_path):
    put(files_for(0), tmp_path)
    content = files_for(1)

    def save():
        with staging(tmp_path, lambda _: files_for(0)) as folder:
            put(content, folder)

    assert cut_short(save, "SIGKILL", len(content) + len(files_for(0)) + 3)
    assert "config.json" not in files(tmp_path)
    assert same_weights(qops.from_pretrained(tmp_path), model_for(0))
    assert files(tmp_path) == files_for(0)


def test_a_living_writer_is_left_alone(tmp_path):
    with staging(tmp_path, lambda _: ()) as folder:
        put(files_for(0), folder)
        with pytest.raises(ValueError, match="another process"), replacing(tmp_path, True, "", None):
            pass
    assert files(tmp_path) == files_for(0)


def test_weights_under_other_names_go_too(tmp_path):
    old = dict(files_for(0))
    old["gptq_model-4bit-64g.safetensors"] = old.pop("model.safetensors")
    put(old, tmp_path)
    model_for(2).save_pretrained(tmp_path)
    assert files(tmp_path) == files_for(2)


def test_nothing_is_written_through_a_link_or_deleted_through_an_index(tmp_path):
    (blobs := tmp_path / "blobs").mkdir(), (out := tmp_path / "out").mkdir()
    put(files_for(0), blobs)
    for name in files_for(0):
        (out / name).symlink_to(blobs / name)
    index = {"weight_map": {"a": "../blobs/model.safetensors", "b": "notes.txt"}}
    put({"model.safetensors.index.json": json.dumps(index).encode(), "notes.txt": b"mine"}, out)
    model_for(2).save_pretrained(out)
    assert (files(blobs), files(out)) == (files_for(0), files_for(2) | {"notes.txt": b"mine"})


def test_what_a_loader_would_mix_with_the_new_files_is_refused(tmp_path):
    model_for(0).save_pretrained(tmp_path, format="gptq")
    model_for(1).save_pretrained(tmp_path, format="gptq", variant="b")
    before = files(tmp_path)
    assert before["model.safetensors"] == files_for(0)["model.safetensors"]
    with pytest.raises(ValueError, match=r"model\.safetensors needs the config\.json that is there"):
        model_for(1).save_pretrained(tmp_path, format="gptq_v2", variant="b")
    put(adapter := {"adapter_config.json": b"{}"}, tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        model_for(1).save_pretrained(tmp_path, format="gptq")
    with pytest.raises(ValueError, match="is a file, and a checkpoint is a folder"):
        model_for(1).save_pretrained(tmp_path / "config.json")
    assert files(tmp_path) == before | adapter
