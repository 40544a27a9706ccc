"""Which keys a request draws on, by its URL, its headers and its meta."""

from cProfile import Profile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scrapy import Request
from scrapy.settings import Settings

from scrapy_polite.config import names
from scrapy_polite.config.keys import Keys
from scrapy_polite.errors import SettingError

RATE = {"rate": "1/s"}


def keys_with(rules=None, **settings):
    return Keys(Settings({"POLITE_KEYS": rules, **settings}))


def nest(keys, url, **options):
    return list(keys.route(Request(url, **options)).nest.keys)


@pytest.mark.parametrize(
    ("name", "url", "key"),
    [
        ("shop.test:8080", "http://shop.test:8080/", "shop.test"),
        ("https://Shop.test/", "http://shop.test/a", "shop.test"),
        ("https://ann:s3cret@shop.test", "http://shop.test/", "shop.test"),
        ("shop.test.", "http://shop.test/", "shop.test"),
        ("shop.test", "http://SHOP.test.:81/", "shop.test"),
        ("Shop.Test", "http://shop.test/", "Shop.Test"),
        ("bücher.test", "http://BÜCHER.test/", "xn--bcher-kva.test"),
        ("*.bücher.test", "http://a.xn--bcher-kva.test/", "*.xn--bcher-kva.test"),
        ("[::1]", "http://[::1]:8080/", "::1"),
        ("[0:0::1]:80", "http://[::1]/", "::1"),
        ("*://*.shop.test:443/", "https://a.shop.test/", "*.shop.test"),
        ("cdn[12].*", "http://cdn2.test/", "cdn[12].*"),
        ("https://shop.test/café/", "http://shop.test/café/1", "shop.test/caf%C3%A9"),
    ],
)
def test_names_are_normalised_as_hosts_are(name, url, key):
    """However a rule's name is spelt, it binds the URL, and a person may use it for the key."""
    keys = keys_with({name: RATE})
    route = keys.route(Request(url))
    assert (route.key, route.terms.rule.interval) == (key, 1)
    assert keys.key_of(name.replace("ann:s3cret@", "")) == key
    assert keys.unused_rules() == []


@pytest.mark.parametrize(
    ("path", "inner"),
    [
        ("/search", "/search*"),
        ("/searches?q=1", "/search*"),
        ("/search/code?q=1", "/search/code"),
        ("/search/code/2", "/search/code"),
        ("/search/codes", "/search*"),
        ("/users/ann/repos?page=2", "/users/*/repos"),
        ("/w.php?action=edit&x=1", "/w.php?action=edit"),
        ("/w.phpXaction=edit", None),
        ("/Search", None),
        ("/", None),
    ],
)
def test_the_longest_path_wins(path, inner):
    """Its key lies within the host's. A name with no star ends at a part of the path."""
    paths = "/search*", "/search/code", "/users/*/repos", "/w.php?action=edit"
    keys = keys_with({f"api.test{each}": RATE for each in paths})
    assert nest(keys, f"http://api.test{path}") == [f"api.test{inner}"] * bool(inner) + ["api.test"]


def test_an_inner_key_inherits_no_pace():
    """The host keeps the load and DOWNLOAD_DELAY, and passes on its other fields."""
    rules = {"api.test": {"max_wait": 9, "quota": "5/s"}, "api.test/a": {"quota": "2/s"}}
    inner, host = keys_with(rules, DOWNLOAD_DELAY=3).route(Request("http://api.test/a")).nest.rules
    assert (inner.interval, inner.max_load, inner.quota, inner.max_wait) == (0, None, ((2, 1),), 9)
    assert (host.interval, host.max_load, host.quota) == (3, 100, ((5, 1),))


@pytest.mark.parametrize(("per", "place"), [("header:x-key", "headers"), ("meta:X-Key", "meta")])
def test_each_value_gets_a_key_within_the_hosts(per, place):
    """It has the rule's rate to itself and shows only as a digest. The load stays the host's."""
    keys = keys_with({"api.test": {"per": per, "max_load": 200, **RATE}})
    routes = [
        keys.route(Request("http://api.test/", **{place: value}))
        for value in ({"X-Key": "s3cret-1"}, {"X-Key": "s3cret-2"}, {"X-Key": "s3cret-1"}, {})
    ]
    assert routes[0].key == routes[2].key != routes[1].key
    assert routes[3].nest.keys == ("api.test#none", "api.test")
    assert "s3cret" not in repr(routes)
    assert [(rule.interval, rule.max_load) for rule in routes[0].nest.rules] == [
        (1, None),
        (0, 200),
    ]


def test_per_host_makes_a_default_rule():
    """Each host has the rule and a key of its own, and a longer name still wins."""
    keys = keys_with({"*": {"per": "host", **RATE}, "*.shop.test": {}})
    route = keys.route(Request("http://a.test/"))
    assert (route.key, route.terms.rule.interval, keys.terms("b.test").rule.interval) == (
        "a.test",
        1,
        1,
    )
    assert nest(keys, "http://a.shop.test/") == ["*.shop.test"]


@pytest.mark.parametrize(
    ("host", "keys"),
    [
        ("a.b.example.co.uk", ["a.b.example.co.uk", "example.co.uk"]),
        ("ann.blogspot.com", ["ann.blogspot.com", "blogspot.com"]),
        ("a.operator.test", ["a.operator.test", "operator.test"]),
        ("co.uk", ["co.uk"]),
        ("localhost", ["localhost"]),
        ("10.0.0.1", ["10.0.0.1"]),
        ("[::ffff:10.0.0.1]", [names.host_of("::ffff:10.0.0.1")]),
        ("api.example.com", ["api.example.com", "example.com"]),
    ],
)
def test_a_domain_is_one_key(host, keys):
    """Each of its hosts has a key of its own within it, so that a dead one stops only itself."""
    grouped = keys_with({"api.example.com": RATE}, POLITE_GROUP_BY="domain")
    assert nest(grouped, f"http://{host}/") == keys


@pytest.mark.parametrize(
    ("meta", "key"),
    [
        ({"download_slot": "p.test", "proxy": "http://ann:s3cret@p.test:1"}, "a.test"),
        ({"download_slot": "p.test:1:ann:s3cret", "proxy": "http://p.test:1"}, "a.test"),
        ({"download_slot": "http://ann:s3cret@p.test:1"}, "a.test"),
        ({"download_slot": "zyte-api@a.test"}, "a.test"),
        ({"download_slot": "zyte-api@before-a-redirect.test"}, "a.test"),
        ({"download_slot": "a.test:443"}, "a.test"),
        ({"download_slot": "images", "proxy": "http://p.test:1"}, "images"),
        ({"download_slot": "cdn.a.test"}, "cdn.a.test"),
    ],
)
def test_a_plugins_slot_is_no_key(meta, key):
    """One that the user chose is, unless a rule names the host."""
    assert nest(keys_with(), "http://a.test/", meta=meta) == [key]
    assert nest(keys_with({"a.test": RATE}), "http://a.test/", meta=meta) == ["a.test"]
    by_path = keys_with({"a.test/x": RATE})
    assert nest(by_path, "http://a.test/x", meta=meta) == ["a.test/x", "a.test"]


@pytest.mark.parametrize("name", ["http://ann:s3cret@p.test:1", "ann:s3cret@p.test:1"])
def test_a_login_in_a_name_becomes_a_digest(name):
    """The name still finds its rule, and another login is another key."""
    keys = keys_with({name: RATE}, DOWNLOAD_SLOTS={name: {"delay": 1}})
    route = keys.route(Request("http://a.test/", meta={"polite_key": name, "download_slot": name}))
    assert route.terms.rule.interval == route.slot_delay == 1
    assert "s3cret" not in repr(route)
    assert nest(keys, "http://a.test/", meta={"polite_key": name.replace("ann", "bob")}) != [
        route.key
    ]


def test_a_polite_key_stays_independent():
    """Even one that looks like a path has its whole rule, and no key around it."""
    keys = keys_with({"a.test/search": RATE, "a.test/*": {}}, POLITE_GROUP_BY="domain")
    route = keys.route(Request("http://a.test/search", meta={"polite_key": "a.test/search"}))
    assert (route.nest.keys, route.terms.rule.finds_load) == (("a.test/search",), True)
    assert keys.route_of_key(route.key).nest == route.nest


RULE_NAMES = ["*", "*.b.test", "a.b.test", "b.test", "a.b.test/s*", "*.test/s*", "*/s/*/t", "Api"]


@given(
    st.dictionaries(
        st.sampled_from(RULE_NAMES),
        st.sampled_from([None, "host", "header:K", "meta:k"]).map(lambda per: {"per": per, **RATE}),
    ),
    st.sampled_from(["host", "domain"]),
    st.booleans(),
    st.sampled_from(["a.b.test", "c.b.test", "b.test", "api"]),
    st.sampled_from(["/", "/s", "/s/1/t"]),
    st.sampled_from([{}, {"k": 1}, {"k": 1, "polite_key": "Api"}]),
)
def test_a_queues_name_tells_all_of_its_keys(rules, grouping, obeys, host, path, meta):
    """So another worker, or a later run, knows what a saved queue waits for."""
    request = Request(f"http://{host}{path}", headers={"K": "v"}, meta=meta)
    settings = {"POLITE_GROUP_BY": grouping, "ROBOTSTXT_OBEY": obeys}
    route = keys_with(rules, **settings).route(request)
    assert keys_with(rules, **settings).route_of_key(route.key).nest == route.nest


@pytest.mark.parametrize("settings", [{}, {"POLITE_GROUP_BY": "domain"}])
@pytest.mark.parametrize(
    "name",
    ["tenant:1", "Shop/eu", "MyAPI", "ann@b.test", "acct:ann@b.test", "http://u:s3cret@p.test:1"],
)
def test_a_person_means_the_key_that_requests_name(name, settings):
    """So a hold from another process lands on it, and stores no login."""
    rules = {name: RATE, "b.test": {}, "*": {"per": "host"}}
    route = keys_with(rules, **settings).route(Request("http://a.test/", meta={"polite_key": name}))
    assert keys_with(rules, **settings).key_of(name) == route.key


def test_a_host_inherits_from_its_domains_rule():
    """A rule of its own does not take it around the domain's proxies."""
    rules = {"b.test": {"proxies": ["p.test:1"], "max_wait": 5}, "a.b.test": RATE}
    terms = keys_with(rules, POLITE_GROUP_BY="domain").route(Request("http://a.b.test/")).terms
    assert (terms.exits, terms.rule.max_wait) == (("p.test:1",), 5)


def test_a_slot_with_settings_of_its_own_is_a_key():
    """The user chose it, even if it names the host."""
    keys = keys_with(DOWNLOAD_SLOTS={"a.test:images": {"delay": 10}})
    assert nest(keys, "http://a.test/", meta={"download_slot": "a.test:images"}) == [
        "a.test:images"
    ]


def test_robots_txt_draws_on_no_inner_key():
    """A spent quota of the requests without a credential would otherwise stop all others."""
    keys = keys_with({"a.test": {"per": "meta:k"}, "a.test/*": {}})
    assert nest(keys, "http://a.test/robots.txt", meta={"dont_obey_robotstxt": True}) == ["a.test"]


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("*.site{}.test", "http://www.site{}.test/"),
        ("site{}.*", "http://site{}.test/"),
        ("site{}.test/search*", "http://site{}.test/search"),
        ("api.test/v1/*/thing{}/*", "http://api.test/v1/a/thing{}/b"),
    ],
)
def test_few_of_many_rules_are_tried(name, url):
    """So matching against 10,000 rules costs about what 100 do. The cost is counted in calls."""
    asked = range(0, 10_000, 101)

    def calls_with(numbers):
        keys = keys_with({name.format(n): {} for n in numbers})
        requests = [Request(url.format(n)) for n in asked]
        with Profile() as profile:
            found = [keys.route(request).key for request in requests]
        assert found == [name.format(n) for n in asked]
        return sum(entry.callcount for entry in profile.getstats())

    calls_with(asked)  # which compiles the patterns
    assert calls_with(range(10_000)) < 2 * calls_with(asked)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"POLITE_GROUP_BY": "site"}, "'host', 'domain', 'ip'"),
        *(
            ({"POLITE_KEYS": {"a": {"per": per}}}, '"host", "header:NAME" or "meta:NAME"')
            for per in (
                "X-Key",
                "header:",
                "header:X-Key: s3cret",
                "meta:",
                "cookie:a",
                1,
                ["host"],
            )
        ),
        *(
            ({"POLITE_KEYS": {"a": {"quota": quota}}}, '"2000/day"')
            for quota in (2000, "0/day", "1.5/s", "5/month", ["1/s", 2], "9" * 400 + "/s", "1/0s")
        ),
    ],
)
def test_a_bad_value_says_what_is_allowed(settings, message):
    """The error names the place too, and no credential that was put there by mistake."""
    with pytest.raises(SettingError, match=r"POLITE_(GROUP_BY|KEYS\['a'\])") as raised:
        Keys(Settings(settings))
    assert message in str(raised.value)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("name", ["faß.de", "*.faß.de", "FAß.de/search"])
def test_a_name_is_encoded_as_scrapy_encodes_a_host(name):
    """Python's own codec would make it "fass.de", which is another domain."""
    url = f"http://{name.replace('*', 'www')}"
    assert keys_with({name: RATE}).route(Request(url)).terms.rule.interval == 1


@pytest.mark.parametrize("site", ["a.test", "*.test", "a.test/search", "*.test/search"])
@pytest.mark.parametrize("grouping", ["host", "domain"])
def test_a_slots_rule_binds_beside_the_sites(site, grouping):
    """Its pool is used, and the name that the request waits under tells all of that."""
    rules = {"premium": {"interval": 5, "proxies": ["p.test:1"]}, site: RATE}
    request = Request("http://a.test/search", meta={"download_slot": "premium"})
    route = keys_with(rules, POLITE_GROUP_BY=grouping).route(request)
    assert {1, 5} <= {rule.interval for rule in route.nest.rules}
    assert list(route.terms.pool) == ["p.test:1"]
    assert keys_with(rules, POLITE_GROUP_BY=grouping).route_of_key(route.key).nest == route.nest


@pytest.mark.parametrize(
    ("text", "quota"),
    [
        ("10,000/day", ((10_000, 86400),)),
        ("10/s,1,000,000 per week", ((10, 1), (1_000_000, 604800))),
    ],
)
def test_a_quota_may_have_thousands_and_weeks(text, quota):
    """Only a comma after a period parts two quotas."""
    assert keys_with({"a": {"quota": text}}).terms("a").rule.quota == quota


@pytest.mark.parametrize("slot", ["images", "ruled"])
@pytest.mark.parametrize("site", ["shop.test", "*.shop.test"])
def test_a_slot_does_not_escape_the_sites_pool(site, slot):
    """That holds for a domain's rule and a pattern's, whether or not the slot has a rule."""
    keys = keys_with({site: {"proxies": ["p.test:1"]}, "ruled": RATE}, POLITE_GROUP_BY="domain")
    request = Request("http://www.shop.test/", meta={"download_slot": slot})
    assert list(keys.route(request).terms.pool) == ["p.test:1"]
