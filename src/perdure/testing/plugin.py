"""Fixtures for pytest, which loads this wherever Perdure is installed. It has no hooks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from perdure import testing


@pytest.fixture
def perdure_store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The path of a scratch store, which is also the default of agents built during the test."""
    path = tmp_path / ".perdure" / "perdure.db"
    monkeypatch.setenv("PERDURE_STORE", str(path))
    return path


@pytest.fixture
def perdure_replay(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`replay_sync`, with a relative path taken from the test file's folder."""

    def replay(agent: Any, source: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        beside = request.path.parent / source if isinstance(source, str | Path) else source
        try:
            return testing.replay_sync(agent, beside, **options)
        except testing.ReplayDiffers as error:
            raise error.with_traceback(None) from error.__cause__

    return replay


@pytest.fixture
def perdure_crash_everywhere() -> Callable[..., Any]:
    """`crash_everywhere_sync`, whose failure is shown without Perdure's own frames."""

    def crash_everywhere(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            return testing.crash_everywhere_sync(*arguments, **options)
        except testing.CrashUnsafe as error:
            raise error.with_traceback(None) from None

    return crash_everywhere
