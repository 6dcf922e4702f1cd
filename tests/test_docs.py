"""The examples in the README, the docs and examples/ are run as they are printed."""

import json
import re
import runpy
import socket
import sys
import threading
import time
import tomllib
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from textwrap import dedent

import anyio
import httpx
import pytest

import seawall
from seawall.lab import Answer, Fail, Hang, Provider
from tests.cli.commands import finish, serving, start, write_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGES = [ROOT / "machines/seawall_machines", ROOT / "runtime/seawall"]
LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
EXAMPLES = {
    "durable_agent.py": "Refunding order 7.\nThe first worker has stopped.\nYour refund is .*\n",
    "label_csv.py": "007 for\n008 against\n009 for\n010 against\n4 of 4 answers came in batch.*\n",
    "rate_limit.py": "The urgent call overtook [1-9].*\n100 background calls were answered.*\n",
    "stream_fallback.py": "claude: The tide turns at six.\n",
    "threads.py": "north used 80 tokens.\nsouth used 40 tokens.\n",
}
FENCE = re.compile(r'^ *```(\w*)(?: title="(.+?)")?[^\n]*\n(.*?)^ *```$', re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block's language, title, text and first line."""
    text = page.read_text(encoding="utf-8")
    return [
        (found[1], found[2], dedent(found[3]), text.count("\n", 0, found.start()) + 1)
        for found in FENCE.finditer(text)
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_a_pages_programs_run_in_order(tmp_path, page):
    """A block with a title is saved under that name, and one titled "output" is compared.

    A block whose title begins with "test_" is run by pytest.
    """
    ran, out = 0, None
    with serving(Provider()) as [url]:
        write_config(tmp_path, {"smart": url, "local": url})
        variables = {"OPENAI_BASE_URL": url, "ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
        variables |= {"OPENAI_API_KEY": "sk-for-the-docs", "ANTHROPIC_API_KEY": "sk-for-the-docs"}
        for language, title, text, line in blocks(page):
            if language == "python":
                name = title or f"line_{line}.py"
                (tmp_path / name).write_text(text, encoding="utf-8")
                runner = ("-m", "pytest") if name.startswith("test_") else ()
                status, out, err = finish(tmp_path, sys.executable, *runner, name, **variables)
                assert status == 0, f"{page.name}, line {line}:\n{out}{err}"
                ran += 1
            elif title == "output":
                assert out == text, f"{page.name}, line {line}"
            elif title:
                (tmp_path / title).write_text(text, encoding="utf-8")
    assert ran == page.read_text(encoding="utf-8").count("```python")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_shows_what_it_says(tmp_path, path):
    status, out, err = finish(tmp_path, sys.executable, path)
    assert status == 0, err
    assert re.fullmatch(EXAMPLES[path.name], out)
    assert f"({path.name})" in (ROOT / "examples/README.md").read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    for page in {*PAGES, *ROOT.glob("*.md"), ROOT / "examples/README.md"}:
        for path, anchor in LINK.findall(prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_index_links_every_page():
    index = ROOT / "docs/index.md"
    linked = {index.parent / path for path, _ in LINK.findall(prose(index))}
    assert linked >= set(ROOT.glob("docs/**/*.md")) - {index}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.name}:{line}")
        for page in PAGES
        for language, _, text, line in blocks(page)
        if language == "toml"
    ],
)
def test_toml_parses_and_configs_load(text):
    if "endpoints" in (data := tomllib.loads(text)):  # a scenario's are under `config`
        assert seawall.load_config(data, need_keys=False).endpoints


@pytest.fixture(scope="module")
def reference():
    """The pages that the source gives now, by path."""
    return runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()


def test_every_public_name_has_a_docstring(reference):
    missing = re.findall(r"NO DOCSTRING: ([\w.]+)", "".join(reference.values()))
    assert not missing, f"write docstrings for {missing}, then run `python docs/generate.py`"


def test_the_reference_is_up_to_date(reference):
    written = {path: path.read_text(encoding="utf-8") for path in ROOT.glob("docs/reference/api/*")}
    assert written == reference, "run `python docs/generate.py`"


def test_the_contributors_map_matches_the_tree():
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    folders = {path.parent.name for each in PACKAGES for path in each.glob("*/__init__.py")}
    assert set(re.findall(r"^    (\w+)/ ", guide, re.MULTILINE)) == folders


def test_every_path_that_contributors_are_given_exists():
    bases = [ROOT, ROOT / "machines", ROOT / "runtime", *PACKAGES]
    for page in ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/internals/*.md"):
        for path in re.findall(r"`(\w+/[\w/.]*)`", page.read_text(encoding="utf-8")):
            assert any((base / path).exists() for base in bases), f"{page.name} names {path}"


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def app(request, tmp_path_factory):
    """A client of the manual's FastAPI app, and the provider behind the app."""
    folder, provider = tmp_path_factory.mktemp("app"), Provider()
    [source] = [text for _, title, text, _ in blocks(ROOT / "docs/guides/fastapi.md") if title]
    (folder / "app.py").write_text(source, encoding="utf-8")
    with serving(provider) as [url], socket.create_server(("127.0.0.1", 0)) as listener:
        write_config(folder, {"smart": url}, fallback={"num_retries": 0})
        options = ("--workers", "0", "--worker-class", request.param, "--bind", "fd://0")
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            start(
                folder, sys.executable, "-m", "hypercorn", "app:app", *options, stdin=listener
            ) as server,
            httpx.Client(base_url=base_url, trust_env=False, timeout=60) as client,
        ):
            yield client, provider
            server.terminate()
            assert b"Traceback" not in server.communicate()[1]


def ask(client, tenant="acme"):
    return client.stream("POST", "/ask", json={"prompt": "Hi"}, headers={"tenant": tenant})


def test_the_app_streams_and_counts_each_tenants_tokens(app):
    client, provider = app
    for tenant in "north", "south", "north":
        provider.script.append(Answer(["Yes", "."], usage=seawall.Usage(10, 2)))
        with ask(client, tenant) as response:
            assert "".join(json.loads(line)["text"] for line in response.iter_lines()) == "Yes."
    counts = [client.get("/usage", headers={"tenant": each}).json() for each in ("north", "south")]
    assert counts == [{"tokens": 24}, {"tokens": 12}]


@pytest.mark.parametrize(
    ("step", "status"),
    [(Fail(500, "private"), 503), (Fail(400, "private", "context_length_exceeded"), 400)],
)
def test_the_app_refuses_with_no_provider_text(app, step, status):
    client, provider = app
    provider.script.append(step)
    with ask(client) as response:
        assert response.status_code == status and b"private" not in response.read()


def test_the_app_reports_a_stream_that_breaks(app):
    client, provider = app
    provider.script.append(Answer(["Half"], then=Fail(500)))
    with ask(client) as response:
        assert [list(json.loads(line)) for line in response.iter_lines()] == [["text"], ["error"]]


@pytest.mark.parametrize("after_content", [True, False])
def test_a_client_that_leaves_the_app_ends_the_providers_request(app, after_content):
    async def on_cue(request):
        await anyio.to_thread.run_sync(cue.wait, abandon_on_cancel=True)
        return Answer(["Go"], then=Hang())

    (client, provider), cue = app, threading.Event()
    provider.script.append(on_cue)
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        headers = {"tenant": "acme", "content-type": "application/json"}
        connection.request("POST", "/ask", '{"prompt": "Hi"}', headers)
        while provider.script:
            time.sleep(0.01)
        if after_content:
            cue.set()
            assert json.loads(connection.getresponse().readline()) == {"text": "Go"}
        assert provider.in_flight == 1
    cue.set()
    while provider.in_flight:
        time.sleep(0.01)
    with ask(client) as response:
        assert b"Hello" in response.read()
