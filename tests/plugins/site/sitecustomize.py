"""Gives the engines hollow modules for the packages that they import as they start, and never call here."""

import importlib.machinery
import inspect
import sys
import types

HOLLOW = {
    "vllm": ("xgrammar", "llguidance", "mcp"),
    "sglang": ("xgrammar", "soundfile", "torchvision", "sgl_kernel"),
}


class Anything(type):
    """Each name is a class, since some stand in annotations or are inherited from. As an enum, it has any member."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name


class Hollow(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def make(*_, **__):
            assert not self.__name__.startswith("sgl_kernel"), f"SGLang called its kernel {name}"

        return Anything(
            name, (), {"__init__": make, "__get_pydantic_core_schema__": lambda *_: {"type": "any"}}
        )


class Importer:
    def find_spec(self, name, path=None, target=None):
        wanted = [engine for engine, packages in HOLLOW.items() if name.partition(".")[0] in packages]
        wanted += ["sglang"] * name.endswith(".exact_gpu_image_preprocess")
        if not wanted or name == "sgl_kernel.scalar_type":  # SGLang has its own stand-in for that
            return None
        frame = inspect.currentframe().f_back
        while frame.f_globals["__name__"].partition(".")[0] in ("importlib", "_frozen_importlib"):
            frame = frame.f_back
        # transformers must still find them missing.
        if frame.f_globals["__name__"].partition(".")[0] in wanted:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Hollow(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Importer())
