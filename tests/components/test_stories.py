import asyncio
import json
from datetime import date

import pandas as pd
import pytest
from kit.documents import obedient, use
from kit.promises import events
from kit.stores import traces

import perdure
from perdure import Conflict, InputError, NotFound
from perdure.components import SQL, Context, Files, Skills, Stories
from perdure.core import events as ev
from perdure.testing import Call, ScriptedModel, replay_sync

CHART = '```chart\n{"result": "r1", "type": "bar", "x": "city", "y": "total"}\n```'
TABLE = '```table\n{"result": "r1", "rows": 1}\n```'
TOTALS = "SELECT city, sum(n) AS total FROM sales GROUP BY city ORDER BY city"


@pytest.fixture
def sales(tmp_path):
    (path := tmp_path / "sales.csv").write_text("city,n\nOslo,3\n<b>Rome</b>,4\n")
    return path


@pytest.fixture
def model():
    return ScriptedModel(obedient, context_window=8000)


@pytest.fixture
def agent(make, model, sales):
    return make(model, components=[SQL(sales), Stories()])


def shown(model):
    return json.dumps([request for request in model.requests if not request.purpose][-1].body)


def told(model, agent, *steps):
    """Run a turn of these steps, whose texts are in no message of the user's."""
    left = iter(steps)
    model._endpoint._main = lambda _: next(left, "ok")
    agent.run_sync("go on", thread="t")


def test_the_next_request_holds_the_users_edit_and_no_stale_copy(agent, model, db):
    write = Call("write_story", {"name": "Q3 sales", "text": "FIRST draft"})
    told(
        model,
        agent,
        write,
        Call("read_file", {"path": "stories/q3-sales"}),
        Call("search_files", {"text": "draft"}),
    )
    assert "FIRST" in shown(model)
    db.write_story("q3-sales", "SECOND draft", version=1)
    db.set_story_view("q3-sales", {"sort": "VIEW"})
    told(model, agent)
    assert shown(model).count("SECOND") == 1 and "version 2, by the user" in shown(model)
    assert "FIRST" not in shown(model) and "VIEW" not in shown(model)
    before = model.requests[-1].messages
    told(model, agent)
    assert model.requests[-1].messages[: len(before)] == before
    assert db.story("q3-sales").view == {"sort": "VIEW"}


async def test_an_edit_in_mid_turn_arrives_and_the_models_stale_edit_is_a_conflict(make, store):
    async def late(request):
        await opened.write_story("a", "USER text", version=1)
        return Call("edit_story", {"name": "a", "version": 1, "old": "text", "new": "lost"})

    model = ScriptedModel([Call("write_story", {"name": "a", "text": "MODEL text"}), late, "ok"])
    async with perdure.open(store) as opened:
        await make(model, components=[Stories()]).run("go")
        assert (await opened.story("a")).text == "USER text"
    assert "is at version 2, by the user" in shown(model) and "USER text" in shown(model)
    assert "MODEL" not in shown(model)


async def test_of_two_edits_of_one_version_one_is_a_conflict(store):
    async with perdure.open(store) as db:
        await db.write_story("a", "one")
        edits = (db.write_story("a", text, version=1) for text in ("two", "deux"))
        outcomes = await asyncio.gather(*edits, db.write_story("a", "anew"), return_exceptions=True)
        assert sum(isinstance(outcome, Conflict) for outcome in outcomes) == 2
        assert len(await db.story_versions("a")) == 2


def test_only_the_latest_story_outlives_compaction_whole(agent, model, db, store):
    long = "SECOND " * 2000
    db.write_story("a", "FIRST"), db.write_story("b", long)
    for name in "ab":
        agent.run_sync(f"See @stories/{name}", thread="t")
    while len(events(store, "t", ev.PrefixCut)) < 2:
        agent.run_sync("word " * 300, thread="t")
    assert long in shown(model) and "FIRST" not in shown(model)


def test_versions_are_listed_compared_restored_and_published(db):
    db.write_story("a", "one\r\ntwo\r\n")
    with pytest.raises(NotFound, match="not been published"):
        db.story("a", published=True)
    db.publish_story("a"), db.write_story("stories/A.md", "one\n2\n", version=1)
    assert (
        db.diff_story("a").endswith(" one\n-two\n+2") and db.story("a", published=True).version == 1
    )
    assert db.restore_story("a", 1).text == "one\ntwo\n"
    assert [(s.version, s.published) for s in db.story_versions("a")] == [(1, 1), (2, 0), (3, 0)]
    db.publish_story("a")
    assert [s.version for s in db.story_versions("a") if s.published] == [3]
    assert db.stories(user="bob") == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("See [r9].", "no result 'r9'"),
        (CHART.replace("r1", "r2"), "no result 'r2'"),
        (CHART.replace("bar", "radar"), "chart at line 1 is not valid"),
        (CHART.replace('"city"', '"town"'), "no column 'town'. It has: city, total"),
        (CHART.replace('"total"', '"city"'), "must be a number"),
        (CHART.replace("{", '{"url": "x", '), "unknown field"),
        (" ", "Markdown text"),
    ],
)
def test_a_story_that_could_not_be_shown_is_refused(agent, db, text, problem):
    use(agent, "run_sql", sql=TOTALS), use(agent, "run_sql", user="bob", sql=TOTALS)
    assert problem in use(agent, "write_story", name="a", text=text)
    with pytest.raises(InputError):
        db.write_story("a", text)
    assert db.stories() == []


def test_the_page_stands_alone_and_text_in_it_stays_text(agent, db):
    use(agent, "run_sql", sql=TOTALS)
    hostile = "<script>x</script> ![i](http://127.0.0.1/i.png) [j](javascript:x) `[r7]`"
    db.write_story("a", f"# </title>T\n\nUp [r1]. {hostile}\n\n{CHART}\n\n{TABLE}")
    page = db.story_html("a")
    assert not any(part in page for part in ("<script", "<img", "<b>", 'href="javascript'))
    assert "<title>&lt;/title&gt;T</title>" in page and page.count("&lt;b&gt;Rome") >= 2
    assert "<svg" in page and "The first 1 of 2 rows" in page and 'href="#r1"' in page
    assert TOTALS in page


@pytest.mark.parametrize("kind", ["line", "area", "point"])
def test_a_chart_takes_dates_gaps_and_any_column_name(make, db, kind):
    frame = pd.DataFrame({"d": [date(2026, 1, 1), date(2026, 3, 1)], "n": [1.5, float("nan")]})
    agent = make(obedient, components=[SQL({"t": frame})])
    use(agent, "run_sql", sql="""SELECT d, n AS "a.b[0]", 'x' AS g FROM t""")
    spec = json.dumps({"result": "r1", "type": kind, "x": "d", "y": "a.b[0]", "color": "g"})
    db.write_story("a", f"```chart\n{spec}\n```")
    assert "a.b[0]: 1.5" in db.story_html("a")


def test_a_refresh_reruns_the_queries_behind_a_story_and_leaves_its_citations(agent, db, sales):
    use(agent, "run_sql", sql=TOTALS), use(agent, "run_sql", sql="SELECT sum(total) AS s FROM r1")
    db.write_story("a", "It was 7 [r2].\n\n" + TABLE.replace("r1", "r2"))
    sales.write_text("city,n\nOslo,3000\n")
    assert "version 2" in use(agent, "refresh_story", name="a", version=1)
    assert "[r2]" in db.story("a").text and ">3000<" in db.story_html("a")
    assert ">7<" in db.story_html("a", version=1)
    assert db.refresh_story("a", SQL(sales)).version == 3


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(R1.total) AS s FROM R1",
        "SELECT sum(total) AS R2 FROM \"r1\" WHERE 'r1' = 'r' || '1'",
        "SELECT sum(total) AS \"it's\" -- it's so\nFROM r1 WHERE city != 'x'",
        "SELECT sum(n) AS r1 FROM sales",
    ],
)
def test_a_refresh_follows_the_results_that_a_query_reads_and_no_look_alike(agent, db, sales, sql):
    use(agent, "run_sql", sql=TOTALS), use(agent, "run_sql", sql=sql)
    db.write_story("a", TABLE.replace("r1", "r2"))
    sales.write_text("city,n\nOslo,3000\n")
    new = db.result(json.loads(db.refresh_story("a", SQL(sales)).text.split("\n")[1])["result"])
    assert (new.columns, new.rows) == (db.result("r2").columns, [(3000,)])


def test_a_query_that_fails_is_marked_and_the_rest_is_refreshed(agent, db, sales):
    use(agent, "run_sql", sql="SELECT sum(n) AS s FROM sales")
    use(agent, "run_sql", sql="SELECT city, 44 AS k FROM sales")
    good, bad = (f'```table\n{{"result": "{id}"}}\n```\n' for id in ("r1", "r2"))
    db.write_story("a", f"It is 44 [r2].\n\n{bad}\n{good}")
    sales.write_text("town,n\nOslo,3000\n")
    for _ in range(2):
        text = db.refresh_story("a", SQL(sales)).text
        assert text.startswith("It is 44 (not refreshed: its query failed) [r2].\n\n*Not refreshed")
        assert text.count("*Not refreshed") == 1 and bad in text and ">3000<" in db.story_html("a")
    sales.write_text("town,m\nOslo,3000\n")
    with pytest.raises(InputError, match="city"):  # nothing can be refreshed
        db.refresh_story("a", SQL(sales))
    sales.write_text("city,n\nOslo,3000\n")
    assert "refreshed" not in db.refresh_story("a", SQL(sales)).text


def test_a_thread_starts_from_a_story_and_follows_its_edits(agent, model, db):
    db.write_story("a", "FIRST")
    thread = db.thread_from_story("a")
    db.write_story("a", "SECOND", version=1)
    agent.run_sync("hi", thread=thread)
    assert "SECOND" in shown(model) and "FIRST" not in shown(model)
    with pytest.raises(InputError, match="already"):
        db.thread_from_story("a", thread=thread)


@pytest.mark.parametrize("scope", [{}, {"thread": "made"}, {"path": "stories/zqname"}])
def test_forgetting_reaches_stories_results_and_their_copies(agent, model, db, store, scope):
    if "path" in scope:
        db.write_story("zqname", "zqtext")
    else:
        use(agent, "run_sql", "made", sql="SELECT 'zqcell' AS zqcolumn")
        use(agent, "write_story", "made", name="zqname", text=f"zqtext\n\n{TABLE}")
    if "thread" not in scope:  # a thread's erasure spares what the user has typed since
        db.write_story("zqname", "zqedit", version=1)
    db.publish_story("zqname"), db.set_story_view("zqname", "zqview")
    agent.run_sync("hi", thread=db.thread_from_story("zqname", thread="t"))
    db.forget(user="local", **scope)
    words = ("zqname", "zqtext", "zqcell", "zqcolumn", "zqedit", "zqview")
    assert traces(store, *words) == [] and db.stories() == []
    assert agent.run_sync("hi", thread="t").output == "ok" and "zq" not in shown(model)


def test_the_commands_edit_compare_and_export(folder):
    assert folder.perdure("stories", "write", "a", "-", input="# One\n").returncode == 0
    stale = folder.perdure("stories", "write", "a", "-", input="# Two\n")
    assert stale.returncode and "at version 1" in stale.stderr
    folder.perdure("stories", "write", "a", "-", "--version", 1, input="# Two\n")
    assert "+# Two" in folder.command("stories", "diff", "a").stdout
    assert "<h1>Two</h1>" in folder.command("stories", "export", "a").stdout


def test_a_thread_of_the_workspace_replays_unchanged(make, db, store, sales, tmp_path):
    (skill := tmp_path / "skills" / "a").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: A.\n---\nBODY")
    parts = [SQL(sales), Stories(), Files(), Skills(skill.parent), Context(skill)]
    agent = make(obedient, components=parts)
    db.write_story("a", "FIRST")
    db.thread_from_story("a", thread="t")
    agent.run_sync("/a of @sales", thread="t", attachments=[b"upload"])
    use(agent, "run_sql", "t", sql=TOTALS)
    use(agent, "run_sql", "t", sql=TOTALS, revises="r1")
    use(agent, "write_story", "t", name="a", text=TABLE, version=1)
    db.write_story("a", "THIRD", version=2)
    agent.run_sync("@attachment", thread="t")
    assert replay_sync(agent, store, thread="t").requests == 8
