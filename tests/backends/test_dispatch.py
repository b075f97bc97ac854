import warnings

import pytest
import torch

import qops
from qops.backends import cpu_kernel, cuda, dispatch
from qops.layout import pack
from qops.ops import linear
from tests.support.weights import assert_linear, random_plain

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
NO_LIBRARY = "the build failed"
CACHED = dispatch._module, dispatch._triton_failure, dispatch._triton_or_plain


class Library:
    """Stands in for a CUDA library that was built for these major versions."""

    def __init__(self, *majors):
        self.majors = majors

    def qops_loop_runs(self, loop, device):
        return torch.cuda.get_device_capability(device)[0] in self.majors

    def qops_force_loop(self, loop):
        pass


@pytest.fixture
def pretend(monkeypatch):
    """Pretends to have a GPU of some capability, and a library or the reason why there is none."""

    def set_up(capability, library, build_a_kernel=lambda device: None):
        monkeypatch.setattr("qops.backends.triton.build_a_kernel", build_a_kernel)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(cuda, "library", lambda: library)

    pytest.importorskip("triton")
    for cached in CACHED:
        cached.cache_clear()
    yield set_up
    for cached in CACHED:
        cached.cache_clear()


@pytest.mark.parametrize(
    ("capability", "library", "name", "reason"),
    [
        ((9, 0), Library(8, 9), "wgmma", ""),
        ((8, 6), Library(8, 9), "mma", "this is sm_86"),
        ((12, 0), Library(12), "mma", "this is sm_120"),
        ((15, 0), Library(8, 9), "triton", "no code that this driver can run on sm_150"),
        ((9, 0), NO_LIBRARY, "triton", NO_LIBRARY),
        ((7, 5), Library(8, 9), "reference", "sm_80 or later"),
    ],
)
def test_the_best_back_end_that_runs_is_chosen(pretend, capability, library, name, reason):
    pretend(capability, library)
    chosen, passed_over = dispatch.choose(GPU)
    assert chosen == name
    assert list(passed_over) == list(dispatch.BACKENDS[: dispatch.BACKENDS.index(name)])
    assert reason in "; ".join(passed_over.values())


def test_a_slower_back_end_warns_once_with_the_reason(pretend):
    pretend((9, 0), NO_LIBRARY)
    with pytest.warns(UserWarning, match=f"slower triton back end.*{NO_LIBRARY}") as caught:
        modules = {dispatch.python_backend(GPU).__name__ for _ in range(3)}
    assert (modules, len(caught)) == ({"qops.backends.triton"}, 1)


def test_experts_fall_back_with_the_same_warning(pretend):
    pretend((9, 0), NO_LIBRARY)
    with pytest.warns(UserWarning, match=f"slower triton back end.*{NO_LIBRARY}") as caught:
        modules = {dispatch.experts_backend(GPU).__name__ for _ in range(3)}
    assert (modules, len(caught)) == ({"qops.backends.triton.experts"}, 1)


def test_an_unknown_gpu_and_a_failed_build_still_give_the_right_answer(pretend, monkeypatch):
    """Elsewhere, an unknown GPU or a failed build stops everything.

    https://github.com/vllm-project/vllm/issues/38669
    """

    def fail(device):
        raise RuntimeError("no C compiler")

    pretend((15, 0), NO_LIBRARY, fail)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(UserWarning, match=f"slower reference.*{NO_LIBRARY}.*no C compiler") as caught:
        modules = [dispatch.python_backend(GPU) for _ in range(3)]
    plain, x = random_plain("int4_g128", 80, 304), torch.randn(5, 304).bfloat16()
    assert_linear(modules[-1].linear(x, pack(plain, x.dtype), None, None), x, plain)
    assert len(caught) == 1


@pytest.mark.gpu
def test_triton_builds_on_this_gpu():
    assert dispatch.obstacle("triton", GPU) is None


def test_the_cpu_and_a_forced_back_end_do_not_warn(pretend):
    pretend((9, 0), NO_LIBRARY)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="qops")
        assert dispatch.python_backend(CPU).__name__ == "qops.backends.cpu"
        with qops.backend("reference"):
            assert dispatch.python_backend(GPU).__name__ == "qops.backends.reference"


def test_the_cpu_without_its_library_warns_once_unless_forced(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "library", lambda: NO_LIBRARY)
    dispatch._warn_without_cpu_library.cache_clear()
    with warnings.catch_warnings(), qops.backend("cpu"):
        warnings.filterwarnings("error", message="qops")
        dispatch.python_backend(CPU)
    with pytest.warns(UserWarning, match=f"slower PyTorch path on the CPU.*{NO_LIBRARY}") as caught:
        modules = {dispatch.python_backend(CPU).__name__ for _ in range(3)}
    assert (modules, len(caught), cpu_kernel.chosen()) == ({"qops.backends.cpu"}, 1, "pytorch")


@pytest.mark.gpu
def test_the_fallback_gives_the_right_answer(pretend, monkeypatch):
    plain, x = (
        random_plain("int4_g128", 80, 304, device="cuda"),
        torch.randn(5, 304, device="cuda").bfloat16(),
    )
    cuda.force("triton")  # the library hands each call back, as it does on a GPU that it has no code for
    try:
        monkeypatch.setattr(cuda, "library", lambda: NO_LIBRARY)
        with pytest.warns(UserWarning, match=NO_LIBRARY):
            assert_linear(linear(x, pack(plain, x.dtype)), x, plain)
    finally:
        monkeypatch.undo()
        cuda.force(None)


def test_forcing_nests_and_is_undone_after_an_error():
    with qops.backend("reference"):
        with pytest.raises(KeyError), qops.backend("cpu"):
            assert dispatch.choose(CPU)[0] == "cpu"
            raise KeyError
        assert dispatch.choose(CPU)[0] == "reference"
    assert dispatch.choose(CPU)[0] == "cpu"


def test_cuda_means_the_better_loop_and_never_a_fallback(pretend):
    pretend((8, 0), Library(8))
    with qops.backend("cuda"):
        assert dispatch.choose(GPU)[0] == "mma"
        pretend((8, 0), NO_LIBRARY)
        with pytest.raises(RuntimeError, match=NO_LIBRARY):
            dispatch.choose(GPU)


@pytest.mark.parametrize("name", ["wgmma", "mma", "cuda"])
def test_a_forced_back_end_that_cannot_serve_a_call_raises(name):
    w = pack(random_plain("int4_g128", 64, 128), torch.bfloat16)
    with qops.backend(name), pytest.raises(RuntimeError, match=f"'{name}' cannot run on cpu"):
        linear(torch.zeros(1, 128).bfloat16(), w)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="unknown back end 'cublas'"), qops.backend("cublas"):
        pass
