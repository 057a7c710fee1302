"""A story as one HTML file that needs nothing else. It runs no script and fetches nothing."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from html import escape
from typing import Any

from perdure.components.results import Result, result_rows
from perdure.components.stories.blocks import (
    CITATION,
    MAX_CHART_ROWS,
    Chart,
    Table,
    block_of,
    bound_results,
    is_numeric,
    markdown,
)
from perdure.components.stories.library import Version
from perdure.core.log import Logs
from perdure.errors import ConfigError
from perdure.runtime.workers import in_thread

Rows = Sequence[Sequence[Any]]

_PAGE = """\
<!doctype html>
<html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<main>
{body}
<footer>{queries}<p>Version {number}, {day}</p></footer>
</main>
</html>
"""
_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #888 }
main { font: 17px/1.6 system-ui, sans-serif; max-width: 46rem; margin: 3rem auto; padding: 0 1rem }
h1, h2, h3 { line-height: 1.2 }
figure { margin: 2rem 0; overflow-x: auto }
figure svg { max-width: 100%; height: auto; border-radius: 6px }
figcaption, footer { color: var(--faint); font-size: 14px }
figcaption { margin-top: .5rem }
table { border-collapse: collapse; font-size: 15px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--rule); text-align: left }
.number { text-align: right }
a.cite { font-size: 75%; vertical-align: super; text-decoration: none }
pre { white-space: pre-wrap; background: #8881; padding: .6rem; border-radius: 6px }
footer { margin-top: 3rem; border-top: 1px solid var(--rule) }
:target { outline: 2px solid var(--rule) }
"""


async def render(logs: Logs, owner: str, version: Version) -> str:
    results = await bound_results(logs, owner, version.text)
    rows = {id: await result_rows(logs, result, MAX_CHART_ROWS) for id, result in results.items()}
    return await in_thread(lambda: _page(version, results, rows))


def _page(version: Version, results: Mapping[str, Result], rows: Mapping[str, Rows]) -> str:
    def fence(renderer: Any, tokens: Any, index: int, *rest: Any) -> str:
        if (block := block_of(tokens[index])) is None:
            return str(renderer.fence(tokens, index, *rest))
        spec, result = block.spec, results[block.spec.result]
        shown = (
            _table(spec, result, rows[result.id])
            if isinstance(spec, Table)
            else _chart(spec, result, rows[result.id])
        )
        most = spec.rows if isinstance(spec, Table) else result.row_count
        count = f" The first {most:,} of {result.row_count:,} rows." * (result.row_count > most)
        caption = f"{escape(spec.title)}{count} {_cite(result.id)}"
        return f"<figure>{shown}<figcaption>{caption}</figcaption></figure>\n"

    def text(renderer: Any, tokens: Any, index: int, *rest: Any) -> str:
        return CITATION.sub(lambda id: _cite(id[1]), escape(tokens[index].content))

    parser = markdown()
    parser.add_render_rule("fence", fence)
    parser.add_render_rule("text", text)
    tokens = parser.parse(version.text)
    heading = next(
        (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"), ""
    )
    queries = (
        f'<div id="{id}"><p>[{id}] {result.row_count:,} rows, of {_day(result.at_ms)}</p>'
        f"<pre>{escape(result.sql)}</pre></div>"
        for id, result in results.items()
    )
    return _PAGE.format(
        title=escape(heading or version.name),
        style=_STYLE,
        body=parser.render(version.text),
        queries="".join(queries),
        number=version.number,
        day=_day(version.at_ms),
    )


def _cite(id: str) -> str:
    return f'<a class="cite" href="#{id}">[{id}]</a>'


def _day(at_ms: int) -> date:
    return datetime.fromtimestamp(at_ms / 1000, UTC).date()


def _table(spec: Table, result: Result, rows: Rows) -> str:
    names = [name for name, _ in result.columns]
    shown = [names.index(name) for name in spec.columns or names]

    def line(tag: str, cells: Sequence[Any]) -> str:
        kinds = ((' class="number"' * is_numeric(result.columns[i][1]), cells[i]) for i in shown)
        return (
            "<tr>"
            + "".join(f"<{tag}{kind}>{escape(_shown(cell))}</{tag}>" for kind, cell in kinds)
            + "</tr>"
        )

    return (
        f"<table>{line('th', names)}{''.join(line('td', row) for row in rows[: spec.rows])}</table>"
    )


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _chart(spec: Chart, result: Result, rows: Rows) -> str:
    try:
        import vl_convert
    except ImportError:
        raise ConfigError("Charts need an extra: pip install 'perdure[stories]'") from None
    names, kinds = [name for name, _ in result.columns], dict(result.columns)
    # The fields get names of ours, since Vega-Lite reads dots and brackets in one as a path.
    channels = {
        key: name for key, name in (("x", spec.x), ("y", spec.y), ("color", spec.color)) if name
    }
    encoding: dict[str, dict[str, Any]] = {}
    for key, name in channels.items():
        discrete = key == "color" or (key == "x" and spec.type == "bar")
        encoding[key] = {"field": key, "title": name} | _scale(kinds[name], discrete)
    encoding["y"]["scale"] = {"zero": spec.type in ("bar", "area")}
    if encoding["x"]["type"] == "nominal" and len({row[names.index(spec.x)] for row in rows}) <= 8:
        encoding["x"]["axis"] = {"labelAngle": 0}
    values = [
        {key: _plain(row[names.index(name)]) for key, name in channels.items()} for row in rows
    ]
    chart = {"data": {"values": values}, "mark": spec.type, "encoding": encoding}
    size = {"width": 600, "height": 300, "padding": 12}
    return str(vl_convert.vegalite_to_svg(chart | size, allowed_base_urls=[]))


def _scale(kind: str, discrete: bool) -> dict[str, Any]:
    if is_numeric(kind) and not discrete:
        return {"type": "quantitative", "scale": {"zero": False}}
    if kind.upper().startswith(("DATE", "TIMESTAMP")) and not discrete:
        return {"type": "temporal", "scale": {"type": "utc"}}
    return {"type": "nominal", "sort": None}  # in the query's order


def _plain(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).isoformat()
    return value if isinstance(value, int | None) else str(value)
