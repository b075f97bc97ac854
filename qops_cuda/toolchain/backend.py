"""The build back end: scikit-build-core's, which also asks for nvcc where the machine needs one."""

from __future__ import annotations

from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

from .request import compiler_requirements


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + compiler_requirements(config_settings or {})


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + compiler_requirements(
        config_settings or {}
    )
