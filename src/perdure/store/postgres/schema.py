"""Defines the PostgreSQL format and its migrations. Any number of nodes may start at once."""

import secrets
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import NamedTuple

from perdure.errors import ConfigError, NotFound, StoreError
from perdure.store.postgres.address import Address
from perdure.store.postgres.bucket import Bucket
from perdure.store.postgres.connections import PostgresConnection


class StoreConfig(NamedTuple):
    """The settings that are recorded in a store, so that all of its nodes agree on them."""

    format: int
    objects: str
    channel: str  # a secret, since any role in the database may listen on any channel


def _first() -> str:
    """Return format 1.

    It includes Procrastinate 3.10's tables, so upgrading that needs a migration.
    """
    scripts = (files("procrastinate") / "sql/schema.sql", files(__package__) / "format-1.sql")
    return "\n".join(script.read_text(encoding="utf-8") for script in scripts)


def _later(number: int) -> str:
    return (files(__package__) / f"format-{number}.sql").read_text(encoding="utf-8")


# Migration n takes a store from format n - 1 to format n.
MIGRATIONS: Sequence[Callable[[], str]] = (_first, *(partial(_later, n) for n in (2, 3, 4, 5)))


def prepare(db: PostgresConnection, address: Address, *, create: bool) -> StoreConfig:
    """Bring the store at `address` to the current format, and return its settings.

    An empty schema becomes a store only with `create`. Any other schema is refused unchanged.
    """
    config = _read_config(db, address)
    if not (config.format or create):
        raise NotFound(f"There is no store at {address.shown} yet. Run an agent, or check --store.")
    if config.objects and not config.format:
        Bucket(config.objects).try_out()  # before the store is tied to it for good
    if config.format < len(MIGRATIONS):
        lock = 0x50524456 << 32 | zlib.crc32(address.schema.encode())
        with db.transaction(f"BEGIN; SELECT pg_advisory_xact_lock({lock})"):
            config = _migrate(
                db, address, _read_config(db, address)
            )  # another node may have come first
    if address.objects not in ("", config.objects):
        raise ConfigError(
            f"The store {address.shown} keeps its objects in {config.objects or 'the database'}. "
            "Leave objects= out of its URL, or `perdure copy` it to a new store."
        )
    return config


def _read_config(db: PostgresConnection, address: Address) -> StoreConfig:
    query = "SELECT relname::text FROM pg_class JOIN pg_namespace AS n ON n.oid = relnamespace"
    tables = [name for (name,) in db.execute(f"{query} WHERE nspname = ?", (address.schema,))]
    if not tables:
        return StoreConfig(0, address.objects, f"perdure_{secrets.token_hex(16)}")
    if "perdure_store" not in tables:
        raise StoreError(
            f"The schema {address.schema} of {address.shown} is not a Perdure store, and was left "
            "unchanged. Name another, by adding ?schema=NAME to the URL."
        )
    table = f'"{address.schema}".perdure_store'  # so that a missing privilege is named as one
    (row,) = db.execute(f"SELECT format, objects, channel FROM {table}").fetchall()
    config = StoreConfig(*row)
    if config.format > len(MIGRATIONS):
        raise StoreError(
            f"The store {address.shown} has format {config.format}, and this Perdure reads up to "
            f"format {len(MIGRATIONS)}. Upgrade Perdure. The store was left unchanged."
        )
    return config


def _migrate(db: PostgresConnection, address: Address, config: StoreConfig) -> StoreConfig:
    if not config.format:
        if (encoding := db.raw.info.parameter_status("server_encoding")) != "UTF8":
            raise StoreError(f"{address.shown} is encoded as {encoding}. Use a UTF8 database.")
        # A role may own its schema, and have no right to make one.
        if not db.execute("SELECT FROM pg_namespace WHERE nspname = ?", (address.schema,)).rowcount:
            db.execute(f'CREATE SCHEMA "{address.schema}"')
        db.execute("CREATE TABLE perdure_store (format integer, objects text, channel text)")
        db.execute("INSERT INTO perdure_store VALUES (?, ?, ?)", config)
    for script in MIGRATIONS[config.format :]:
        db.raw.execute(script().encode(), prepare=False)
    db.execute("UPDATE perdure_store SET format = ?", (len(MIGRATIONS),))
    return config._replace(format=len(MIGRATIONS))
