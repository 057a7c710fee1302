import asyncio
import hashlib
import io
import json
import zipfile

import docx
import pytest
from kit.documents import obedient, pdf, use, xlsx
from kit.programs import KILLED
from kit.stores import set_object, traces
from PIL import Image

import perdure
from perdure import Attachment, InputError, NotFound
from perdure.components import SQL, Compaction, Delegate, Files, Suggestions
from perdure.documents import parsers
from perdure.testing import Call, ScriptedModel


@pytest.fixture
def model():
    return ScriptedModel(obedient)


@pytest.fixture
def agent(make, model):
    return make(model, components=[Files()])


def test_a_file_outlives_its_thread_and_every_version_stays(agent, db):
    assert "version 1 of files/a/b.md" in use(
        agent, "write_file", path="a\\b.md", text="one\ntwo\n"
    )
    assert "version 2" in use(agent, "edit_file", path="files/a/b.md", old="two", new="2")
    assert use(agent, "read_file", path="./a/b.md") == "[files/a/b.md: lines 1 to 2 of 2.]\none\n2"
    assert use(agent, "list_files") == "files/a/b.md (6 bytes)"
    assert use(agent, "search_files", text="ONE") == "files/a/b.md:1: one"
    assert db.read_bytes("a/b.md", version=1) == b"one\ntwo\n"
    assert [info.size for info in db.file_versions("a/b.md")] == [8, 6]
    with pytest.raises(NotFound, match="versions 1 to 2"):
        db.read_file("a/b.md", version=3)


def test_an_edit_needs_one_match_and_keeps_the_files_line_ends(agent, db):
    db.write_file("a.txt", b"\xef\xbb\xbfx\r\ny\r\nx\r\n")
    for old, count in (("x", 2), ("z", 0)):
        assert f"occurs {count} times" in use(agent, "edit_file", path="a.txt", old=old, new="")
    use(agent, "edit_file", path="a.txt", old="x\ny", new="p\nq")
    assert db.read_bytes("a.txt") == b"\xef\xbb\xbfp\r\nq\r\nx\r\n"


def test_a_long_file_is_read_in_pages_that_are_never_clipped(agent, db):
    lines = [f"line {n} " + "x" * 90 for n in range(200)]
    db.write_file("a.txt", "\n".join(lines))
    read = []
    while len(read) < 200:
        head, *page = use(agent, "read_file", path="a.txt", start=len(read) + 1).split("\n")
        assert "of 200." in head
        read += page
    assert read == lines
    assert use(agent, "read_file", path="a.txt", start=7, end=7).split("\n")[1:] == [lines[6]]
    assert "has 200 lines" in use(agent, "read_file", path="a.txt", start=201)


@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", "/etc/passwd", "C:\\x", "~/x", "a\nb", "context/x", ""]
)
def test_a_path_never_leaves_the_users_files(agent, db, path):
    for tool, rest in (("read_file", {}), ("write_file", {"text": "x"})):
        assert use(agent, tool, path=path, **rest).startswith("Error")
    with pytest.raises(InputError):
        db.write_file(path, "x")
    assert db.files() == []


def test_no_user_reaches_anothers_files(agent, db):
    db.write_file("secret.txt", "marigold", user="bob")
    seen = [
        use(agent, "list_files", user="ada"),
        use(agent, "read_file", user="ada", path="secret.txt"),
        use(agent, "search_files", user="ada", text="mari"),
    ]
    assert seen[0] == "There are no files there." and "marigold" not in "".join(seen)


async def test_uploads_never_overwrite_even_at_once(store, tmp_path):
    (tmp_path / "Report.csv").write_text("from disk")
    async with perdure.open(store) as db:
        await db.upload(tmp_path / "Report.csv")
        names = ("report.csv", "../../report.csv", "C:\\Users\\report.csv")
        await asyncio.gather(*(db.upload(name.encode(), name=name) for name in names))
        paths = [info.path for info in await db.files()]
        assert paths == ["files/Report.csv", *(f"files/report-{n}.csv" for n in (2, 3, 4))]
        assert await db.read_file("Report.csv") == "from disk"


def test_an_attached_document_enters_by_its_path_and_an_image_inline(agent, model, db):
    Image.new("RGB", (40, 40)).save(image := io.BytesIO(), "PNG")
    files = [
        Attachment(pdf("Opening", "x " * 400 + "DEEP"), name="a.pdf"),
        Attachment(image.getvalue(), name="b.png"),
        Attachment(b"\0\1", name="c.bin"),
    ]
    agent.run_sync("see", attachments=files)
    body = json.dumps(model.requests[0].body)
    assert "[Uploaded] files/a.pdf" in body and "Opening" in body and "DEEP" not in body
    assert body.count("base64") == 1 and "c.bin (2 bytes) cannot be read as text" in body
    assert [info.path for info in db.files()] == ["files/a.pdf", "files/b.png", "files/c.bin"]
    use(agent, "read_file", path="b.png")
    assert "data:image/png" in json.dumps(model.requests[-1].body)
    with pytest.raises(InputError, match="scan"):
        agent.run_sync("see", attachments=[Attachment(pdf(""), name="scan.pdf")])


def word():
    document = docx.Document()
    document.add_paragraph("Before")
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "left", "right"
    document.add_paragraph("After")
    document.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.PDF", pdf("One", ""), "[Page 1]\nOne\n[Page 2 holds no text. It may be a scan.]"),
        ("a.docx", word(), "Before\nleft | right\nAfter"),
        (
            "a.xlsx",
            xlsx(S={"A1": "007", "B2": 3}, T={"A1": "a,b"}),
            '[Sheet S]\n007,\n,3\n[Sheet T]\n"a,b"',
        ),
        ("a.csv", "\ufeffé;1,5".encode(), "é;1,5"),
        ("a.json", b'{"a":[1.10]}', '{\n "a": [\n  1.10\n ]\n}'),
        ("a.csv", "name\nJosé Muñoz".encode("cp1252"), "[Read as cp1252]\nname\nJosé Muñoz"),
    ],
    ids=range(6),
)
def test_documents_are_read_as_text(name, data, text):
    assert parsers.to_text(name, data) == text


def test_a_docx_is_read_with_its_tracked_changes_controls_merged_cells_and_header():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    table = document.add_table(1, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text, table.cell(0, 2).text = "wide", "last"
    changed = (
        "<w:p><w:r><w:t>Pay</w:t><w:tab/></w:r><w:del><w:r><w:delText>10</w:delText></w:r></w:del>"
        "<w:ins><w:r><w:t>20</w:t></w:r></w:ins></w:p>"
    )
    xml = f"<w:sdt {docx.oxml.ns.nsdecls('w')}><w:sdtContent>{changed}</w:sdtContent></w:sdt>"
    document.element.body.insert(0, docx.oxml.parse_xml(xml))
    document.save(data := io.BytesIO())
    assert parsers.to_text("a.docx", data.getvalue()) == "Pay\t20\nwide |  | last\n[Header]\nDraft"


def test_errors_and_formulas_with_no_value_are_not_read_as_empty_cells():
    row = (
        '<row><c><f>1+1</f><v>2</v></c><c t="e"><f>1/0</f><v>#DIV/0!</v></c>'
        '<c t="str"><f>""</f><v/></c></row><row><c><f>A1*2</f><v></v></c></row>'
    )
    lines = parsers.to_text("a.xlsx", xlsx(S=row)).split("\n")
    assert lines[1].startswith("2,#DIV/0!") and "CALC" not in lines[1]
    assert lines[2].startswith('"#NOT CALCULATED')


def test_an_upload_that_its_own_turn_left_unsaved_is_saved_later_and_not_again_by_an_edit(make, db):
    async def talk():
        agent = make(ScriptedModel(obedient), components=[Files()], name="a")
        with monkey.context() as patch:
            patch.setattr(Files, "prepare", lambda *_: ())
            await agent.run("see", thread="t", message_id="m", attachments=[upload])
        await agent.run("and now", thread="t")
        assert [info.path for info in db.files()] == ["files/a.txt"]
        await agent.thread("t").edit("m", "look")

    monkey, upload = pytest.MonkeyPatch, Attachment(b"x", name="a.txt")
    asyncio.run(talk())
    assert [info.path for info in db.files()] == ["files/a.txt"]


def test_an_edit_does_not_copy_an_upload_that_got_a_number_has_changed_or_is_in_a_fork(agent, db):
    db.write_file("a.txt", "mine")
    agent.run_sync("see", thread="t", message_id="m", attachments=[Attachment(b"x", name="a.txt")])
    db.write_file("a-2.txt", "y")
    for thread in (agent.thread("t").fork_sync(), agent.thread("t")):
        thread.edit_sync("m", "look")
    assert sorted(info.path for info in db.files()) == ["files/a-2.txt", "files/a.txt"]


def test_a_file_that_the_store_has_lost_is_an_error_result(agent, db, store):
    db.write_file("a.txt", "gone")
    set_object(store, digest := hashlib.sha256(b"gone").hexdigest(), None)
    assert "has lost files/a.txt" in use(agent, "read_file", path="a.txt")
    set_object(store, digest, b"gone")


def bomb():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "x")
        archive.infolist()[0].file_size = 2**30
    return data.getvalue()


LOCK = "/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{0}>/U<{0}>>>/ID[<00><00>]".format("ab" * 32)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", pdf("x", trailer=LOCK), "encrypted"),
        ("a.pdf", pdf("", ""), "scan"),
        ("a.pdf", b"%PDF-1.4 torn", "damaged"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(99), "encrypted"),
        ("a.docx", word()[:500], "damaged"),
        ("a.docx", bomb(), "unpacks to over 500 MB"),
        ("a.xlsx", xlsx(S={"A1": 1, "XFD1048576": 2}), "spans over"),
        ("a.xlsx", xlsx(S="<row r='999999'><c r='ZZ999999'><v>1</v></c></row>"), "spans over"),
        ("a.key", b"PK\x03\x04" + bytes(60), r"is a \.key \(application/zip\) file"),
    ],
    ids=range(9),
)
def test_a_document_that_cannot_be_read_is_refused_with_the_cause(name, data, cause):
    with pytest.raises(InputError, match=cause):
        parsers.to_text(name, data)


def test_a_crash_after_a_write_does_not_write_again(folder, db):
    folder.write("""
        from perdure.components import files
        async def write(*args, plain=files.write, **options):
            version = await plain(*args, **options)
            return die() if trace(version.path) == 1 else version
        files.write = write
        script = lambda r: "".join(results(r)) or Call("write_file", {"path": "a", "text": "x"})
        agent = Agent(ScriptedModel(script), components=[Files()])
        print(agent.run_sync("go", thread="t", message_id="m", attachments=[b"up"]).output)
    """)
    assert [folder.run("app.py").returncode for _ in range(3)] == [KILLED, KILLED, 0]
    assert [(info.path, info.version) for info in db.files()] == [
        ("files/a", 1),
        ("files/attachment", 1),
    ]


@pytest.mark.parametrize("scope", ["user", "thread", "path"])
def test_forgetting_reaches_files_and_what_was_read_from_them(make, agent, db, store, scope):
    if scope == "path":
        db.upload(b"zqplum", name="zqname.txt"), db.write_file("zqname.txt", "zqpear")
    else:
        agent.run_sync("see", thread="t", attachments=[Attachment(b"zqplum", name="zqname.txt")])
        use(agent, "write_file", "t", path="zqname.txt", text="zqpear")
    db.write_file("kept.txt", "kept")
    reader = ScriptedModel([[Call("search_files", {"text": "pear"}), Call("list_files")], "ok"])
    make(reader, components=[Files()]).run_sync("look", thread="u")
    assert "zqpear" in reader.requests[-1].text
    named = {"thread": {"thread": "t"}, "path": {"path": "zqname.txt"}}.get(scope, {})
    assert db.forget(user="local", **named).files == 1 + (scope == "user")
    assert traces(store, "zqplum", "zqpear", "zqname") == []
    assert [info.path for info in db.files()] == ["files/kept.txt"] * (scope != "user")


def test_a_thread_can_go_and_leave_its_files(agent, db):
    use(agent, "write_file", "t", path="a.txt", text="kept")
    db.forget(user="local", thread="t", keep_files=True)
    assert db.read_file("a.txt") == "kept"


def test_a_mention_and_a_quotation_are_expanded_once(make, db):
    db.write_file("notes/plan.md", "Launch in May.")
    answer = "Intro.\n\nSales **rose** 12% in May, by the ledger.\n\nOutro."
    model = ScriptedModel([answer, "ok", "ok"])
    agent = make(model, components=[Files()])
    agent.run_sync("Is @plan.md right? Ask ada@plan.md or @nobody.", thread="t")
    agent.run_sync("> sales rose 12%\n> in May\nWhy?", thread="t")
    agent.run_sync("thanks", thread="t")
    notes = [m["content"] for m in model.requests[-1].messages if m["content"].startswith("[")]
    assert len(notes) == 2 and "files/notes/plan.md" in notes[0] and "Launch in May." in notes[0]
    assert notes[1].endswith("]\nSales **rose** 12% in May, by the ledger.")


def test_a_child_that_explores_shares_the_files_and_cannot_write_them(make, db):
    db.write_file("a.txt", "shared", user="ada")
    model = ScriptedModel(obedient)
    agent = make(model, components=[Files(), Delegate.explore()])
    assert use(agent, "explore", user="ada", task='call read_file {"path": "a.txt"}').endswith(
        "shared"
    )
    assert model.requests[1].tools == ["list_files", "read_file", "search_files"]


def test_suggestions_come_with_the_reply_and_do_not_stay_in_view(make):
    offer = Call("suggest_follow_ups", {"questions": ["Why?", " Why? ", "", "How?", "Who?"]})
    model = ScriptedModel([offer, "done", "ok"])
    agent = make(model, components=[Suggestions(count=2), Compaction(prune_every_turn=True)])
    assert agent.run_sync("go", thread="t").suggestions == ("Why?", "How?")
    assert agent.run_sync("more", thread="t").suggestions == ()
    assert len(model.requests[-1].messages) == 3


def test_the_commands_add_list_and_print_files(folder):
    (folder.path / "a.pdf").write_bytes(pdf("Hello"))
    assert folder.command("files", "add", "a.pdf", "a.pdf").stdout == "files/a.pdf\nfiles/a-2.pdf\n"
    assert "files/a-2.pdf" in folder.command("files", "list").stdout
    assert folder.command("files", "get", "a.pdf", "--text").stdout == "[Page 1]\nHello\n"


def test_an_edit_saves_another_encoding_as_utf8_that_excel_recognises(agent, db):
    db.write_file("a.csv", "name\nÅse".encode("utf-16"))
    use(agent, "edit_file", path="a.csv", old="name", new="who")
    assert db.read_bytes("a.csv") == "who\nÅse".encode("utf-8-sig")


def test_newer_data_under_the_same_name_is_offered_as_a_version_that_queries_read(make, model, db):
    def stock():
        return use(agent, "run_sql", sql="SELECT sum(n) FROM stock")

    agent = make(model, components=[Files(), SQL()])
    db.upload(b"n\n111\n", name="Stock.csv")
    agent.run_sync("newer", attachments=[Attachment(b"n\n222\n", name="stock.csv")])
    assert "files/Stock.csv exists already" in model.requests[-1].text and "111" in stock()
    assert "version 2" in use(agent, "write_file", path="Stock.csv", copy_of="files/stock-2.csv")
    assert "222" in stock()
    assert db.upload(b"n\n333\n", name="stock.csv", new_version=True).version == 3
    assert "333" in stock()
