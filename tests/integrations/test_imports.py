import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from qops.integrations.imports import import_after


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "a_library.py").write_text("followers = []")
    (tmp_path / "a_follower.py").write_text("import a_library; a_library.followers.append(__name__)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield tmp_path
    for name in "a_library", "a_follower":
        sys.modules.pop(name, None)


def test_it_follows_a_library_that_is_there_already():
    library = importlib.import_module("a_library")
    import_after("a_library", "a_follower")
    assert library.followers == ["a_follower"]


def test_it_waits_for_the_import_and_leaves_no_trace():
    import_after("a_library", "a_follower")
    assert importlib.util.find_spec("a_library").loader.get_filename().endswith("a_library.py")
    assert not {"a_library", "a_follower"} & set(sys.modules)
    library = importlib.import_module("a_library")
    assert library.followers == ["a_follower"]
    assert type(library.__loader__) is type(library.__spec__.loader) is SourceFileLoader


def test_a_library_that_is_absent_or_broken_fails_as_it_would_have(folder):
    (folder / "a_library.py").write_text("raise OSError('broken')")
    for name, error in ("no_such_library", ModuleNotFoundError), ("a_library", OSError):
        import_after(name, "a_follower")
        with pytest.raises(error):
            importlib.import_module(name)
    assert "a_follower" not in sys.modules
