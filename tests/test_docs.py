"""The manual's links lead somewhere, the source files that it names exist, and its commands parse."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from tokenyard.deploy.cli import app
from tokenyard.protocol.errors import SetupError

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
TOKENYARD = typer.main.get_command(app)
MARKDOWN = MarkdownIt().enable("table")

SOURCE_PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|bench|deploy|docs|examples|frontend|protocol|router|tests|worker)/[\w./-]*"
)
WRITTEN_BY_THE_USER = {"deploy/.env", "deploy/config/fleet.toml"}
# `tokenyard` at the start of a shell command, after any variables, or run in a container by `docker compose exec`.
COMMAND = re.compile(r"(?:^\$?|[|;&(]|\bexec \w+) *(?:\w+=\S+ +)*tokenyard +(?=(.*))", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens_of(page):
    """The page's tokens, each followed by those inside it."""
    return [each for token in MARKDOWN.parse(page.read_text("utf-8")) for each in (token, *(token.children or ()))]


def anchors_of(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    tokens, anchors = tokens_of(page), set()
    for heading in (tokens[place + 1] for place, token in enumerate(tokens) if token.type == "heading_open"):
        name = re.sub(r"[^\w -]", "", "".join(each.content for each in heading.children)).lower().replace(" ", "-")
        anchor, repeats = name, 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{name}-{repeats}"
        anchors.add(anchor)
    return anchors


def links_of(page):
    """The file and the anchor of each relative link and image."""
    for token in tokens_of(page):
        url = urlsplit(token.attrGet("href") or token.attrGet("src") or "")
        if not url.scheme and (url.path or url.fragment):
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def broken_links(page):
    return [
        f"{path}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in anchors_of(path))
    ]


def missing_paths(page):
    code = [token.content for token in tokens_of(page) if token.type in ("code_inline", "fence")]
    paths = {path.rstrip(".") for text in code for path in SOURCE_PATH.findall(text)}
    return sorted(path for path in paths - WRITTEN_BY_THE_USER if not (ROOT / path).exists())


def commands_of(page):
    """The arguments of each `tokenyard` command in a shell block, up to a comment, a pipe or a redirection."""
    for block in tokens_of(page):
        if block.type != "fence" or block.info not in ("sh", "console"):
            continue
        for match in COMMAND.finditer(block.content.replace("\\\n", " ")):
            lexer, words = shlex.shlex(match[1], posix=True, punctuation_chars=True), []
            lexer.whitespace_split = True
            while (word := lexer.get_token()) is not None and word[:1] not in tuple(lexer.punctuation_chars):
                words.append(word)
            yield words


def refused_commands(page):
    """Parses each command without running it. The files that examples name do not exist, so they are made empty."""
    refusals = []
    for words in commands_of(page):
        for name in filter(re.compile(r"\w[\w-]*\.(jsonl|toml|pem|png|txt)").fullmatch, words):
            Path(name).touch()
        try:
            with mock.patch.dict(os.environ, clear=True):
                context = typer.Context(TOKENYARD)
                name, command, arguments = TOKENYARD.resolve_command(context, words)
                command.make_context(name, arguments, parent=context)
        except (typer.TyperException, SetupError) as error:
            refusals.append(f"tokenyard {shlex.join(words)}: {error}")
    return refusals


@pytest.fixture(autouse=True)
def in_a_folder_with_only_the_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@each_page
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_source_path_exists(page):
    assert missing_paths(page) == []


@each_page
def test_every_command_parses(page):
    assert refused_commands(page) == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} - {path for path, _ in links_of(readme)} == set()


def test_a_page_with_each_kind_of_mistake_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n\n[good](#a-title), [bad](#other), ![bad](gone.png), `router/policy.py` and `router/gone.py`\n\n"
        "```sh\n"
        "tokenyard serve --workers 2  # --not-a-flag\n"
        "A=1 tokenyard serve \\\n  --workers two\n"
        "key=$(tokenyard secrets) && echo hello | tokenyard chat --loud > answer.txt\n"
        "```\n"
    )
    assert broken_links(page) == [f"{page}#other", f"{tmp_path / 'gone.png'}#"]
    assert missing_paths(page) == ["router/gone.py"]
    refused = [refusal.partition(":")[0] for refusal in refused_commands(page)]
    assert refused == ["tokenyard serve --workers two", "tokenyard secrets", "tokenyard chat --loud"]
