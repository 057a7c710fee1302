"""A real PostgreSQL server of the tests' own, on loopback.

A test module imports both fixtures, `cluster` and `postgres`, and asks for the second.
"""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psycopg
import pytest

USER, PASSWORD = "tester", "Zq7-kumquat"

_numbers = count()


class Database(NamedTuple):
    port: int
    name: str

    @property
    def url(self):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{self.name}"

    def execute(self, sql):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None


def _programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    if not found:
        pytest.fail("These tests need PostgreSQL's server: apt-get install postgresql")
    return Path(found).resolve().parent


@pytest.fixture(scope="session")
def cluster():
    """The server's first database."""
    programs = _programs()
    owner = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=owner, check=True)

        if owner:
            shutil.chown(folder, owner)
        Path(folder, "password").write_text(PASSWORD)
        login = ("-U", USER, "--pwfile=password", "--auth=scram-sha-256")
        run("initdb", *login, "--no-sync", "--encoding=UTF8", "--locale=C")
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log=log", "-o", options)
        try:
            yield Database(port, "postgres")
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture
def postgres(cluster):
    """An empty database."""
    cluster.execute(f"CREATE DATABASE {(name := f'test_{next(_numbers)}')}")
    return cluster._replace(name=name)
