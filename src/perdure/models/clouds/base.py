"""What the clouds share: credentials that load and refresh in a worker thread, and stay secret.

A credential library may repeat a secret in an error or a log record, so only the type of its error
is reported, and what it logs while it works for Perdure is dropped.
"""

import asyncio
import logging
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from perdure.core.request import Failure, Settings
from perdure.core.text import needs_extra
from perdure.errors import ConfigError
from perdure.models.failures import tls_failure
from perdure.models.providers import Provider, is_secure
from perdure.system.concurrency import in_thread

_REGION = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_CLOUDS_BY_SETTING = {
    "region": ("bedrock", "vertex"),
    "project": ("vertex",),
    "credentials": ("bedrock", "vertex", "azure"),
}
_LIBRARY_LOGGERS = ("botocore", "google.auth", "google.oauth2", "azure", "msal")
_handling_secrets = ContextVar("handling_secrets", default=False)


@dataclass(frozen=True)
class Account:
    """What a `Model` says of its cloud account. None leaves a value to the environment."""

    region: str | None = None
    project: str | None = None
    credentials: Any = field(default=None, repr=False)

    def check(self, label: str, cloud: str, *, has_key: bool) -> None:
        """Raise ConfigError if a setting does not suit the model, whose cloud may be empty."""
        for setting, clouds in _CLOUDS_BY_SETTING.items():
            if getattr(self, setting) is not None and cloud not in clouds:
                raise ConfigError(
                    f"{label} takes no {setting}, which is for {' or '.join(clouds)}. Leave it out."
                )
        if not (isinstance(self.region, str | None) and isinstance(self.project, str | None)):
            raise ConfigError(f"The region and project of {label} must be text.")
        if has_key and self.credentials is not None:
            raise ConfigError(f"{label} has both api_key and credentials. Leave one out.")


@dataclass(frozen=True, repr=False)
class Signature:
    """The headers that prove who sends a request, and the secrets that they were made from."""

    headers: Mapping[str, str]
    secrets: tuple[str, ...]


class Cloud(ABC):
    """One model's way into a cloud. Only `sign` and `secrets` may be called on an event loop."""

    extra: ClassVar[str]
    library: ClassVar[str]  # the module that the extra installs
    advice: ClassVar[str]  # how to sign in

    def __init__(self, label: str, account: Account) -> None:
        self.label = label
        self.account = account
        self._lock = threading.Lock()  # so that many requests cause one refresh
        self._latest: tuple[str, ...] = ()
        self._earlier: tuple[str, ...] = ()  # which a request under way may still carry

    def provider(self, row: Provider, name: str) -> Provider:
        """Return the provider's row, with the protocol and address of the model called `name`."""
        return row

    def url(self, base_url: str, settings: Settings, path: str) -> str:
        """Return where a request goes. `path` is the one that its protocol has elsewhere."""
        return base_url + path

    def key_headers(self, key: str) -> dict[str, str]:
        """Return the headers for a key that is used in place of the cloud's credentials."""
        return {"authorization": f"Bearer {key}"}

    def secrets(self) -> tuple[str, ...]:
        """Return the credentials that recent requests carried."""
        return self._latest + self._earlier

    async def sign(
        self, url: str, parts: Sequence[bytes], timeout_s: float, refused: Signature | None = None
    ) -> Signature | Failure:
        """Sign a request. After a signature that was `refused`, the credentials are read anew."""
        if not is_secure(url):
            detail = "would send the cloud's credentials unencrypted. Use https in base_url."
            return Failure("auth_failed", detail, "fall_back")
        try:
            async with asyncio.timeout(timeout_s):
                return await in_thread(partial(self._sign_locked, url, parts, timeout_s, refused))
        except TimeoutError:
            detail = f"got no credentials within {timeout_s:g} s. {self.advice}"
            return Failure("timeout", detail, "retry")
        except ImportError:
            detail = f"has no API key. {needs_extra('Signing in without one', self.extra)}"
            return Failure("missing_api_key", f"{detail} {self.advice}", "fall_back")
        except Exception as error:
            detail = f"could not get credentials ({type(error).__name__})."
            if failure := tls_failure(error, "its sign-in service"):
                return failure
            if self._may_pass(error):
                return Failure("unreachable", f"{detail} Check the network.", "retry")
            return Failure("missing_api_key", f"{detail} {self.advice}", "fall_back")

    def _sign_locked(
        self, url: str, parts: Sequence[bytes], timeout_s: float, refused: Signature | None
    ) -> Signature:
        if not self._lock.acquire(timeout=timeout_s):
            raise TimeoutError
        try:
            with self._quiet_library():
                if refused is not None and refused.secrets == self._latest:
                    self._forget()
                signature = self._sign(url, parts)
            if signature.secrets != self._latest:
                self._earlier, self._latest = self._latest, signature.secrets
            return signature
        finally:
            self._lock.release()

    @abstractmethod
    def _sign(self, url: str, parts: Sequence[bytes]) -> Signature:
        """Sign a request, after loading or refreshing the credentials if they need it."""

    @abstractmethod
    def _forget(self) -> None:
        """Drop what is cached of the credentials."""

    @abstractmethod
    def _may_pass(self, error: Exception) -> bool:
        """Return whether an error of the library is a passing one, such as a lost connection."""

    @contextmanager
    def _quiet_library(self) -> Iterator[None]:
        """Import the library, and drop the records that it logs in this thread for the block."""
        import_module(self.library)
        if not self._latest:
            for name in list(logging.root.manager.loggerDict):
                if name.startswith(_LIBRARY_LOGGERS):
                    logging.getLogger(name).addFilter(_is_safe_to_log)
        token = _handling_secrets.set(True)
        try:
            yield
        finally:
            _handling_secrets.reset(token)

    def _ask_library(self, ask: Callable[[], str | None], missing: str) -> str:
        """Return a setting that the library knows, or raise ConfigError that ends in `missing`."""
        reason = ""
        try:
            with self._quiet_library():
                if value := ask():
                    return value
        except ImportError:
            reason = f" {needs_extra('Reading it from your sign-in', self.extra)}"
        except Exception as error:
            reason = f" Your sign-in could not be read ({type(error).__name__}). {self.advice}"
        raise ConfigError(f"{self.label} {missing}{reason}")

    def _checked_region(self, region: str) -> str:
        """Return the region, which becomes part of a host's name, or raise ConfigError."""
        if not _REGION.fullmatch(region):
            raise ConfigError(
                f"The region of {self.label} may have only small letters, digits and hyphens."
            )
        return region

    def _check_credentials(self, method: str, wanted: str) -> None:
        given = self.account.credentials
        if given is not None and not callable(getattr(given, method, None)):
            raise ConfigError(f"The credentials of {self.label} must be {wanted}.")


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    return not _handling_secrets.get()


def from_environment(*variables: str) -> str:
    """Return the value of the first of `variables` that is set, or an empty string."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")
