"""Exports a story as one self-contained HTML file, which runs no script and fetches nothing."""

from html import escape

from perdure.components.contract import Logs
from perdure.components.contract.toolkit import counted, day
from perdure.components.stories.blocks import load_results, markdown_parser
from perdure.components.stories.render import to_html
from perdure.components.stories.story_index import SavedVersion

_PAGE = """\
<!doctype html>
<html lang="en">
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
:root { color-scheme: light dark; --rule: #8884; --faint: light-dark(#656a66, #a0a6a1) }
body { background: light-dark(#fff, #1b1c1b) }
main { font: 17px/1.6 system-ui, sans-serif; max-width: 46rem; margin: 3rem auto; padding: 0 1rem }
h1, h2, h3 { line-height: 1.2 }
figure { margin: 2rem 0 }
.scrolls { overflow-x: auto }
figure svg { max-width: 100%; height: auto; border-radius: 6px }
@media (width < 36rem) { svg.wide { display: none } }
@media (width >= 36rem) { svg.narrow { display: none } }
mark.unsupported { background: none; text-decoration: underline wavy }
mark.unsupported { color: light-dark(#b3372b, #f2958a) }
.tiles { display: flex; flex-wrap: wrap; gap: .75rem; margin: 0 }
.tiles > div { flex: 1 1 auto; min-width: 0; padding: .8rem 1rem; border: 1px solid var(--rule) }
.tiles dt { color: var(--faint); font-size: 14px }
.tiles dd { margin: 0; font-size: 1.7rem; font-weight: 600; white-space: nowrap; overflow-x: auto }
figcaption, footer { color: var(--faint); font-size: 14px }
figcaption { margin-top: .5rem }
table { border-collapse: collapse; font-size: 15px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--rule); text-align: left }
.number, .right { text-align: right }
.center { text-align: center }
a.cite { font-size: 75%; vertical-align: super; text-decoration: none }
pre { white-space: pre-wrap; background: #8881; padding: .6rem; border-radius: 6px }
footer { margin-top: 3rem; border-top: 1px solid var(--rule) }
:target { outline: 2px solid var(--rule) }
"""


async def render_page(logs: Logs, owner: str, version: SavedVersion) -> str:
    """Return the page for a `version` of `owner`'s story, with its results' queries at the foot."""
    results = await load_results(logs, owner, version.text)
    queries = (
        f'<div id="{id}"><p>[{id}] {counted(result.row_count, "row")}, of {day(result.at_ms)}</p>'
        f"<pre>{escape(result.sql)}</pre></div>"
        for id, result in results.items()
    )
    return _PAGE.format(
        title=escape(first_heading(version.text) or version.name),
        style=_STYLE,
        body=await to_html(logs, owner, version.text, "#"),
        queries="".join(queries),
        number=version.number,
        day=day(version.at_ms),
    )


def first_heading(text: str) -> str:
    """Return the first heading in the Markdown `text`, or "" if there is none."""
    tokens = markdown_parser().parse(text)
    return next(
        (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"), ""
    )
