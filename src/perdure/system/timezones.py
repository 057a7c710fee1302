"""Time zones by name, and the days that they give. An empty name is the machine's own zone."""

import difflib
from datetime import date, datetime, time, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from perdure.errors import ConfigError
from perdure.system.clock import as_ms


@cache
def _zones() -> dict[str, str]:
    """Return the zones by lower-case name, without "localtime", which differs between machines."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def zone_named(name: str) -> ZoneInfo:
    """Return the time zone `name`, in any letter case, or raise ConfigError with a suggestion."""
    known = {"utc": name} if name == "UTC" else _zones()
    if (wanted := name.strip().lower().replace(" ", "_")) in known:
        return ZoneInfo(known[wanted])
    # Etc/GMT+2 is two hours behind, so it is no answer to "GMT+2".
    places = sorted(one for one in known if "/" in one and not one.startswith("etc/"))
    near = [one for one in places if one.endswith(f"/{wanted}")]
    near = near or difflib.get_close_matches(wanted, places, 1)
    example = known[near[0]] if near else "Europe/Berlin"
    raise ConfigError(f"There is no time zone {name[:100]!r}. Give a name such as {example!r}.")


def machine_zone_name() -> str:
    """Return the name of this machine's time zone, or "UTC" if it has none."""
    import tzlocal

    try:
        return tzlocal.get_localzone_name() or "UTC"
    except (LookupError, ValueError):  # the machine's settings conflict, or name no zone
        return "UTC"


def local_day(at_ms: int, zone: str) -> date:
    """Return the day that it was in `zone` at the time `at_ms`."""
    return datetime.fromtimestamp(at_ms / 1000, ZoneInfo(zone) if zone else None).date()


def span_ms(first: date, last: date, zone: str) -> range:
    """Return the times from the start of the day `first` to the end of the day `last` in `zone`."""
    days = (max(first, date(1971, 1, 1)), min(max(last, date(1971, 1, 1)), date(9998, 1, 1)))
    start, stop = (
        datetime.combine(day, time(), ZoneInfo(zone) if zone else None)
        for day in (min(days), days[1] + timedelta(1))
    )
    return range(as_ms(start), as_ms(stop))
