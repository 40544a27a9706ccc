"""A pool is read in every form that people write one, and no error shows a password."""

import json
import traceback

import pytest

from scrapy_polite.config.proxies import read_pool
from scrapy_polite.errors import SettingError

SECRET = "hunter" + "2"  # so that no line of source in a traceback shows it
LINES = ["# bought in May", "10.0.0.1:8080", "", "  gw.test:9000:anna:pä#ss  # Berlin", "direct"]
LISTED = [
    ("http://10.0.0.1:8080", "", ""),
    ("http://gw.test:9000", "anna", "pä#ss"),
    (None, "", ""),
]


def logins(value):
    return [(exit.url, exit.user, exit.password) for exit in read_pool("POLITE_PROXIES", value)]


@pytest.mark.parametrize(
    ("entry", "login"),
    [
        ("Proxy.test:8080", ("http://proxy.test:8080", "", "")),
        ("[::1]:8080", ("http://[::1]:8080", "", "")),
        ("https://p.test/", ("https://p.test:443", "", "")),
        ("socks5://u:p@p.test", ("socks5://p.test:1080", "u", "p")),
        ("http://a%40b:p%3A%2F%25@p.test:81", ("http://p.test:81", "a@b", "p:/%")),
        ("u:p@ss@p.test:81", ("http://p.test:81", "u", "p@ss")),
        ("http://key:@p.test:81", ("http://p.test:81", "key", "")),
        ("p.test:81:u:p%41:@x", ("http://p.test:81", "u", "p%41:@x")),
        ("p.test:81:me@mail.test:pw", ("http://p.test:81", "me@mail.test", "pw")),
        ("http://p.test:81:u:p", ("http://p.test:81", "u", "p")),
        ({"url": "p.test:81", "user": "u", "pass": "%41"}, ("http://p.test:81", "u", "%41")),
        ({"url": "http://u:p@p.test:81"}, ("http://p.test:81", "u", "p")),
        ("direct", (None, "", "")),
    ],
)
def test_each_form_of_entry(entry, login):
    """An entry means the same alone, in a list, and in the JSON that -s gives."""
    assert logins(entry) == logins([entry]) == logins(json.dumps([entry])) == [login]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        "\r\n".join([*LINES, "", ""]).encode("utf-8-sig"),
        "\r".join(LINES).encode() + "  # für".encode("cp1252"),
        "\r\n".join(LINES).encode("utf-16"),
        "\n\ufeff".join(LINES).encode(),
        json.dumps([LINES[1], "gw.test:9000:anna:pä#ss", "direct"], indent=2).encode(),
    ],
    ids=["plain", "notepad", "legacy", "powershell", "joined", "json"],
)
def test_a_file_as_people_save_it(tmp_path, data):
    """Comments, blank lines, line ends and encodings change nothing."""
    path = tmp_path / "my proxies, new"
    path.write_bytes(data)
    assert logins(path) == logins(str(path)) == LISTED


def test_a_login_in_a_legacy_encoding_is_refused(tmp_path):
    """A guess could send a wrong password to the proxy."""
    (path := tmp_path / "proxies.txt").write_text("\n".join(LINES), "cp1252")
    with pytest.raises(SettingError, match=r"Line 4 of .* is not UTF-8"):
        logins(path)


def test_forms_mix_freely(tmp_path):
    """Files and entries share one list, in which a repeated exit counts once."""
    path = tmp_path / "proxies.txt"
    path.write_text("a.test:1\nb.test:2\n")
    urls = [url for url, *_ in logins([str(path), "http://b.test:2", {"url": "c.test:3"}])]
    assert urls == ["http://a.test:1", "http://b.test:2", "http://c.test:3"]
    assert logins(f"{path}, c.test:3") == logins([path, "c.test:3"])


def test_each_login_of_a_gateway_is_an_exit():
    """Names differ by login, show none of it, and do not depend on the order of the pool."""
    pool = [f"gw.test:1:anna:{SECRET}", f"gw.test:1:bob:{SECRET}a", f"gw.test:1:bob:{SECRET}b"]
    exits = read_pool("POLITE_PROXIES", pool)
    assert len({exit.name for exit in exits}) == 3
    assert exits == read_pool("POLITE_PROXIES", pool[::-1])[::-1]
    assert not any(word in repr(exits) for word in ("anna", "bob", SECRET))


@pytest.mark.parametrize(
    "entry",
    [
        f"u:{SECRET}:p.test:81",
        f"u:{SECRET}@p.test",
        f"http://u:{SECRET}@p.test:99999",
        f"ftp://u:{SECRET}@p.test:21",
        f"p.test:81 u {SECRET}",
        *(f"http://u:{SECRET}@a.test:1{gap}http://v:w@b.test:2" for gap in (" ", ",", ";", "")),
        f"u:{SECRET}@a.test:1,v:w@b.test:2",
        f"u:{SECRET}@a.test,v:w@b.test:2",
        f"a.test:1:u:{SECRET};b:2:v:w",
        f"a.test:1:u:{SECRET},b.test:2:v:w",
        f"p.test:81:u:{SECRET} Berlin, until May",
        f"p.test:81:u:{SECRET}\tUS",
        f'{{"url": "p.test:81", "pass": "{SECRET}"',
        f'{{"url": "p.test:81", "password": "{SECRET}"}}',
    ],
)
def test_a_bad_line_is_named_and_not_shown(tmp_path, entry):
    """The error gives the line's number, and no traceback has its password."""
    path = tmp_path / "proxies.txt"
    path.write_text(f"a.test:1\n{entry}\n")
    with pytest.raises(SettingError, match=r"(?i)line 2 of .*proxies\.txt") as caught:
        logins(path)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("text", "complaint"), [(None, "No such file"), ("# none", "no proxy")])
def test_a_file_without_proxies_is_an_error(tmp_path, text, complaint):
    """A missing or empty file is named, and never leaves the crawl to go direct."""
    path = tmp_path / "proxies.txt"
    if text:
        path.write_text(text)
    with pytest.raises(SettingError, match=rf"proxies\.txt.*{complaint}"):
        logins(str(path))
