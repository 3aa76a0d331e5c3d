"""The page's static files, as a browser fetches them."""

import hashlib
import re
from graphlib import TopologicalSorter
from importlib.resources import files

import pytest

STATIC = files("agent_journal.fleet.web") / "static"


def names_in(folder):
    return sorted(path.name for path in (STATIC / folder).iterdir())


def test_the_page_links_every_style_sheet(site):
    assert sorted(re.findall(r'href="static/css/(.+?)"', site.ask("/").text)) == names_in("css")


def test_the_modules_import_each_other_without_a_cycle(site):
    sources = {name: site.ask(f"/static/js/{name}").text for name in names_in("js")}
    imports = {name: re.findall(r'from "\./(.+?)"', text) for name, text in sources.items()}

    order = list(TopologicalSorter(imports).static_order())

    assert (sorted(order), order[-1]) == (names_in("js"), "main.js")


@pytest.mark.parametrize("path", ["/", "/static/js/dom.js", "/static/css/theme.css"])
def test_a_browser_reuses_its_copy_of_a_file_only_if_the_content_is_the_same(site, path):
    first = site.ask(path)
    etag = first.headers["etag"]
    same_time = {"if-modified-since": first.headers["last-modified"]}

    assert etag.strip('"') == hashlib.sha256(first.text.encode()).hexdigest()[:32]
    assert first.headers["cache-control"] == "no-cache"
    assert site.ask(path, {"if-none-match": etag}).status == 304
    assert site.ask(path, same_time | {"if-none-match": '"older"'}).status == 200
