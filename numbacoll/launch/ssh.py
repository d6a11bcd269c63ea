"""`Login` is one host's ssh, with the agent that it has started there."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence

from numbacoll_tracker import protocol
from numbacoll_tracker.protocol import Message, ProtocolError, plain

from . import agent
from .group import describe_exit

_SSH_FAILED = 255
_TAIL_BYTES = 1000


def _command(ssh: Sequence[str], host: str, silence: float) -> list[str]:
    """Give the command for a host. The remote shell sees only the interpreter's paths, quoted."""
    remote = [sys.executable, "-P", "-m", agent.__name__]
    if host in ("localhost", socket.gethostname()):
        return remote
    if folders := os.environ.get("PYTHONPATH"):  # numbacoll itself may be there
        remote[:0] = "env", f"PYTHONPATH={os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))}"
    options = ["BatchMode=yes", f"ConnectTimeout={silence:.0f}", f"ServerAliveInterval={silence / 2:.0f}"]
    own = ["-T", *(f"-o{option}" for option in options)] * (os.path.basename(ssh[0]) == "ssh")
    return [*ssh, *own, host, f"exec {shlex.join(remote)}"]


class Login:
    def __init__(self, ssh: Sequence[str], host: str, silence: float) -> None:
        """Log in. With no terminal, ssh cannot ask for a password, and Ctrl-C does not reach it."""
        self.host, self.has_agent = host, False
        self._reader, self._ahead, self._tail = protocol.FrameReader(protocol.MAX_FRAME), b"", b""
        env = {name: value for name, value in os.environ.items() if not name.startswith("SSH_CLIENT")}
        try:
            self.process = subprocess.Popen(
                _command(ssh, host, silence),
                env=env | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise ValueError(f"cannot run {ssh[0]!r} for host {host}: {error.strerror}; see --ssh") from error

    def send(self, order: Message) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError, ValueError):  # its end tells of that
            self.process.stdin.write(protocol.encode(order))
            self.process.stdin.flush()

    def hang_up(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def hear(self, data: bytes) -> Iterator[Message]:
        """Take some of its standard output, and yield the agent's news."""
        if not self.has_agent:
            before, mark, data = (self._ahead + data).partition(agent.MARK)
            self._ahead, self.has_agent = before[-len(agent.MARK) :], bool(mark)
        self._reader.feed(data)
        try:
            yield from iter(self._reader.next, None)
        except ProtocolError as error:
            yield {"problem": str(error)}

    def note_errors(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]

    def why_it_ended(self) -> str:
        """Explain an end of which the agent has said nothing."""
        status, lines = self.process.wait(), self._tail.decode(errors="replace").strip().splitlines()
        said = plain(lines[-1]) if lines else f"it {describe_exit(status)}"
        if self.has_agent:
            return f"lost host {self.host}: {said}"
        if status == _SSH_FAILED:
            return (
                f"cannot log in to host {self.host}: {said}; `ssh {self.host} true` must work with no "
                "question, so add a key with ssh-copy-id or ssh-add, and accept the host's own"
            )
        return (
            f"host {self.host} cannot start numbacoll: {said}; "
            f"install the same release there, for a Python at {plain(sys.executable)}"
        )

    def close(self) -> None:
        self.hang_up()
        with self.process:
            self.process.kill()
