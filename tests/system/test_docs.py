"""Every Python block and `qops` command in the README and docs/ runs as it is written.

An example runs in a folder where each path and hub id that the docs use is a tiny model or an adapter, and is
given the names of `Given` that it leaves undefined. One that mentions CUDA needs a GPU.
"""

import functools
import json
import re
import shlex
from pathlib import Path
from string import Template

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import qops
from qops.bench import experts, llama, shapes, timing, workers
from qops.cli import main, options
from qops.compat import gptq_marlin, machete
from tests.lora.adapters import write
from tests.support import writer

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATHS = {
    "float": (SMOLLM, "openai-community/gpt2", "base", "llama"),
    "gptq": ("path/or/hub-id", "my-gptq-checkpoint"),
    "awq": ("my-awq-checkpoint",),
    "text": ("held-out.txt", "data/lee_background.cor", "argparse.py"),
    "prose": ("prose.txt",),
    "chats.jsonl": ("chats.jsonl",),
    "adapter": ("sql", "poetry", "legal", "sql-lora"),
}
TEXT = "Some words, and then some more. " * 140
ELSEWHERE = {
    "import diffusers": "tests/checkpoints/test_diffusers.py",
    "init_device_mesh": "tests/integrations/ranks.py",
}
NEEDS_GPU = re.compile(r"cuda|--backend (wgmma|mma|triton)|tinygemm|--peers marlin")


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "")
    lines = Template(lines).safe_substitute(dict(re.findall(r"^(\w+)=(\S+)$", lines, re.MULTILINE)))
    return re.findall(r"(?:^|&& )(?:\.venv/bin/)?qops (.*?) *(?:#.*|&&.*)?$", lines, re.MULTILINE)


def sessions(page):
    """A page's commands, which may build on each other: those that a CPU can run, and the rest."""
    on_gpu = list(filter(NEEDS_GPU.search, commands(page)))
    on_cpu = [command for command in commands(page) if command not in on_gpu]
    return ["\n".join(lines) for lines in (on_cpu, on_gpu) if lines]


def each(examples):
    return [
        pytest.param(text, id=f"{page}-{i + 1}", marks=[pytest.mark.gpu] * bool(NEEDS_GPU.search(text)))
        for page in PAGES
        for i, text in enumerate(examples(page))
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("files"), tokenizers.pre_tokenizers.ByteLevel
    for name in "text", "prose":
        (folder / name).write_text(TEXT)
    (folder / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": TEXT}]}))
    sizes = {"hidden": 64, "inner": 128, "num_hidden_layers": 2, "vocab_size": 256}
    model = writer.tiny(dtype=torch.float32, num_key_value_heads=4, **sizes)
    model.generation_config.eos_token_id = list(range(0, 256, 4))  # short answers
    model.save_pretrained(folder / "float")
    write(folder / "adapter", model, ["model.layers.0.self_attn.q_proj"])
    for name, layer in {"gptq": writer.gptq, "awq": writer.awq}.items():
        settings = {"quant_method": name, "bits": 4, "group_size": 64}
        writer.write(folder / name, model, settings, lambda _, n, k, layer=layer: layer(n, k))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(sorted(letters.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = letters(), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}"
    )
    for name in ("float", "gptq", "awq"):
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture
def workspace(files, tmp_path, monkeypatch):
    for source, names in PATHS.items():
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).symlink_to(files / source)
    monkeypatch.chdir(tmp_path)
    yield
    torch.compiler.reset()


class Given(dict):
    """An example's globals. Each method makes the value of that name, when the example first asks for it."""

    def __init__(self, code):
        self.code, self.device = code, "cuda" if NEEDS_GPU.search(code) else "cpu"
        self.update(torch=torch, qops=qops, transformers=transformers, name=SMOLLM, path=SMOLLM, text=TEXT)

    def __missing__(self, name):
        if name in vars(Given):
            self[name] = getattr(self, name)()
        elif name in ("q_proj", "k_proj", "v_proj"):
            self[name] = self.layer()
        elif "b_q_weight" in self.code and name in (arguments := self.marlin_arguments()):
            self.update(arguments)
        elif homes := [home for home in (qops, gptq_marlin, machete) if name in home.__all__]:
            self[name] = getattr(homes[0], name)
        elif name.startswith("Auto"):
            self[name] = getattr(transformers, name)
        else:
            raise KeyError(name)
        return self[name]

    def model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).to(self.device)
        if "quantize_(" not in self.code:
            qops.quantize_(model, qops.marlin_int4())
        if "pool." in self.code and "AdapterPool" not in self.code:
            self["pool"] = qops.lora.AdapterPool(model)
            for name in PATHS["adapter"]:
                self["pool"].load(name, name)
        return model

    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(SMOLLM)

    def texts(self):
        return [TEXT[:200], TEXT[:300]]

    def ids(self):
        return torch.randint(256, (3, 1), device=self.device)

    def prompt(self):
        return torch.randint(256, (1, 5), device=self.device)

    def batches(self):
        return list(torch.randint(256, (2, 1, 128)))

    def layer(self):
        qops.quantize_(layer := nn.Linear(256, 64, dtype=torch.bfloat16), qops.qqq_w4a8())
        return layer

    def w(self):
        return torch.randn(256, 128, dtype=torch.bfloat16)

    def x(self):
        return torch.randn(3, 256, dtype=torch.bfloat16)

    def values(self):
        return torch.randint(-127, 128, (3, 256), dtype=torch.int8)

    def scales(self):
        return torch.rand(3)

    def marlin_arguments(self):
        return dict.fromkeys(("c", "global_scale", "b_zeros", "g_idx", "perm", "workspace")) | {
            "a": self.x(),
            "b_q_weight": torch.randint(2**31, (16, 128), dtype=torch.int32),
            "b_scales": torch.rand(2, 64, dtype=torch.bfloat16),
            "b_q_type": gptq_marlin.scalar_types.uint4b8,
            **{"size_m": 3, "size_n": 64, "size_k": 256},
        }


@pytest.mark.parametrize("code", each(functools.partial(blocks, language="python")))
def test_python(code, workspace, undo_enable):
    if where := next((file for mark, file in ELSEWHERE.items() if mark in code), None):
        pytest.skip(f"{where} runs it")
    if "import peft" in code:
        pytest.importorskip("peft")
    exec(compile(code, "<example>", "exec"), Given(code))


@pytest.mark.parametrize("session", each(sessions))
def test_commands(session, workspace, monkeypatch, capsys):
    """Benchmarks run on small shapes and in one process, and on the CPU if they can."""
    if not NEEDS_GPU.search(session):
        monkeypatch.setattr(options, "devices", lambda: [torch.device("cpu")])
    for name in shapes.MODELS:
        monkeypatch.setitem(shapes.MODELS, name, shapes.Architecture(128, 128, 2, 1, 64, 1, 128))
    for name, least in {"_REST_SECONDS": 0, "_BURST_US": 0, "_GRAPH_US": 1, "_MAX_COPIES": 2}.items():
        monkeypatch.setattr(timing, name, least)  # or a sweep takes many minutes
    monkeypatch.setattr(llama, "PROMPT", 8)
    monkeypatch.setattr(llama, "ANSWER", 3)
    shape, side = shapes.Shape, 256 if NEEDS_GPU.search(session) else 128
    monkeypatch.setattr(shapes, "Shape", lambda k, n: shape(side, side))
    monkeypatch.setattr(experts, "shape_named", lambda _: experts.Shape(4, 2, 64, 32))
    monkeypatch.setattr(workers, "run", lambda jobs, _, run=workers.run: run(jobs, 1))
    for command in session.splitlines():
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(command))
        out, err = capsys.readouterr()
        assert exit.value.code == 0 and out, f"qops {command}: {err}"


@pytest.mark.parametrize("page", PAGES)
def test_no_example_is_passed_over(page):
    assert text_of(page).count("```py") == len(blocks(page, "python"))
    fenced = "".join(text_of(page).split("```")[1::2])
    assert len(re.findall(r"(^[ $]*|/bin/|&& |-m |=\S+ )qops ", fenced, re.MULTILINE)) == len(commands(page))


@pytest.mark.hub
def test_the_readme_example_with_the_real_model(capsys):
    """Elsewhere, one install is not enough: https://github.com/intel/torch-xpu-ops/issues/3124"""
    exec(blocks("README.md", "python")[0], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_links_and_the_files_and_tests_that_a_page_names_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for file, test in re.findall(r"`((?:tests|qops|qops_cuda)/[\w/.]*)(?:::(\w+))?`", text_of(page)):
        assert (ROOT / file).exists(), file
        assert not test or f"\ndef {test}(" in (ROOT / file).read_text(encoding="utf-8"), test
