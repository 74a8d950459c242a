"""Where notices go: a service that Apprise knows, a plain webhook, or a command.

Any part of a URL may be a secret, even its host. So no error quotes a URL, or a library's words about one.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shlex
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from passport.alerts.programs import why_unrunnable
from passport.alerts.wording import Notice, message_of
from passport.model.errors import PassportError, UsageError

_LONGEST_VARIABLE = 4000  # the system refuses to start a program with a huge environment
_QUOTED = re.compile(r"\\.|'[^']*'|\"(?:\\.|[^\"\\])*\"", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>`$]")
_SECOND_URL = re.compile(r"[,;]\w+://")
_CAUSES = re.compile(r"error=\d{3}|connection (?:error|refused)|timed out|authentication", re.IGNORECASE)


class DeliveryError(PassportError):
    """A destination did not take a notice."""


class Destination(ABC):
    most_at_once = 100_000
    patience_s = 60.0

    def __init__(self, label: str, identity: str) -> None:
        self.label = label
        # Names its record in the store. The hash is slow, so that a reader cannot guess passwords from it.
        self.key = hashlib.scrypt(os.fsencode(identity), salt=b"passport", n=2**14, r=8, p=1, dklen=8).hex()

    @abstractmethod
    def deliver(self, notices: Sequence[Notice]) -> None:
        """Send the notices. Raises DeliveryError unless they arrived."""

    def abandon(self) -> None:  # noqa: B027
        """End what a delivery under way would leave running."""


class Service(Destination):
    def __init__(self, label: str, url: str, service: Any) -> None:
        super().__init__(f"{label} ({service.service_name})", url)
        self._service = service
        if "rto=" not in url:  # after Apprise's 4 s, a slow server would get each message again and again
            service.socket_read_timeout = self.patience_s / 2

    def deliver(self, notices: Sequence[Notice]) -> None:
        from apprise import Apprise

        title, body = message_of(notices)
        level = "warning" if any(n["alarm"] and n["event"] == "began" for n in notices) else "info"
        # A service may refuse a long message, and would do so at every retry.
        room = max(self._service.body_maxlen - len(title) - 8, 1)
        with Apprise(self._service).notify(
            body[:room], title, level, body_format="text", timeout=self.patience_s
        ) as result:
            if not result:
                causes = {cause.lower() for entry in result.logs() for cause in _CAUSES.findall(str(entry))}
                raise DeliveryError(", ".join(sorted(causes)) or result.status.name.lower())


class Webhook(Destination):
    most_at_once = 100

    def __init__(self, label: str, url: str) -> None:
        import requests

        try:
            requests.Request("POST", url).prepare()
        except ValueError:
            raise UsageError(f"{label} has no valid host or port") from None
        super().__init__(f"{label} (webhook)", url)
        self._url = url

    def deliver(self, notices: Sequence[Notice]) -> None:
        import requests

        body: dict[str, Any] = {"text": "\n".join(message_of(notices)), "events": notices}
        try:
            # A redirect would turn the POST into a GET, whose success means nothing.
            with requests.post(
                self._url, json=body, timeout=self.patience_s, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except Exception as error:
            raise DeliveryError(type(error).__name__) from None
        if not 200 <= status < 300:
            raise DeliveryError(f"HTTP status {status}")


class Command(Destination):
    most_at_once = 1

    def __init__(self, line: str) -> None:
        try:
            self._words = shlex.split(line)
        except ValueError as error:
            raise UsageError(f"--exec: {str(error).lower()}") from None
        if not self._words:
            raise UsageError("--exec needs a command")
        if found := _SHELL_SYNTAX.search(_QUOTED.sub("", line)):
            raise UsageError(f"--exec runs no shell, so {found[0]} has no meaning: put it in a script")
        if re.match(r"\w+(=|://)", self._words[0]):  # either may hold a secret
            raise UsageError(
                "--exec must begin with a program: use `env` for variables, and --notify for URLs"
            )
        self._words[0] = program = os.path.expanduser(self._words[0])
        if problem := why_unrunnable(program):
            raise UsageError(f"--exec: the program {program!r} {problem}")
        super().__init__(f"command {os.path.basename(program)}", shlex.join(self._words))
        self._process: subprocess.Popen[bytes] | None = None

    def deliver(self, notices: Sequence[Notice]) -> None:
        (notice,) = notices
        variables = {f"PASSPORT_{name.upper()}": _variable(value) for name, value in notice.items()}
        try:
            process = subprocess.Popen(
                self._words, stdin=subprocess.PIPE, env=os.environ | variables, start_new_session=True
            )
        except OSError as error:
            raise DeliveryError(f"it did not start: {error.strerror}") from None
        with process:
            self._process = process
            try:
                process.communicate(json.dumps(notice).encode() + b"\n", self.patience_s)
            except subprocess.TimeoutExpired:
                self.abandon()
                raise DeliveryError(f"it did not end within {self.patience_s:g} s") from None
        if process.returncode:
            raise DeliveryError(f"it exited with {process.returncode}")

    def abandon(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _variable(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(value)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text.replace("\0", " ")[:_LONGEST_VARIABLE]


def _from_url(label: str, url: str) -> Destination:
    from apprise import Apprise, AppriseAsset

    if _SECOND_URL.search(url):  # the first server would get it, with its secrets
        raise UsageError(f"{label} holds a second URL: repeat --notify for each")
    logging.getLogger("apprise").propagate = False  # it logs parts of URLs
    # First, since it also knows the https:// URLs that Slack, Discord and others hand out.
    if (service := Apprise.instantiate(url, AppriseAsset(http_redirects=False))) is not None:
        return Service(label, url, service)
    if url.lower().startswith(("http://", "https://")):
        return Webhook(label, url)
    raise UsageError(
        f"{label} is neither an http(s):// webhook nor a complete Apprise URL, such as "
        "slack://A/B/C or mailtos://USER:PASSWORD@HOST?to=ADDRESS. It is not shown, as it may hold a secret"
    )


def destinations(urls: Iterable[str], commands: Iterable[str]) -> list[Destination]:
    """A destination that is named twice counts once."""
    found = [_from_url(f"notify URL {number}", url.strip()) for number, url in enumerate(urls, 1)]
    return list({each.key: each for each in (*found, *map(Command, commands))}.values())
