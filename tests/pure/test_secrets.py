"""A secret is known by the words of its name."""

import pytest

from scrapy_polite.config.names import storable
from scrapy_polite.config.secrets import is_secret, split_queries
from scrapy_polite.reporting.text import printable

SECRETS = """key sig appid app_id wstoken consumer_key jsessionid PHPSESSID bot_token
serviceKey apikey X-Amz-Signature oauth_token client_secret user[password] newPassword2
hapikey Ocp-Apim-Subscription-Key access-token AWSAccessKey session_id http_user ftp_password
auth token api_key_value admin_token api_key_prod password[first] client_secret_b64
AWSAccessKeyId auth_code"""
HARMLESS = """keyword keywords author authority monkey design signal passenger compass page_token
nextPageToken resumptionToken continuation-token sort_key polite_key cookiejar session tokenizer
max_tokens application id q"""


@pytest.mark.parametrize("name", SECRETS.split())
def test_a_secret_is_taken_out_of_a_url(name):
    assert split_queries(f"http://a.test/x?a=1&{name}=v&b=2") == ("http://a.test/x?a=1&b=2", [name])


@pytest.mark.parametrize("name", HARMLESS.split())
def test_other_names_stay(name):
    assert not is_secret(name)


def test_a_session_in_the_path_is_taken_out():
    url = "http://a.test/cart;jsessionid=0A1B.node1;lang=de?item=2"
    assert split_queries(url) == ("http://a.test/cart;lang=de?item=2", ["jsessionid"])


@pytest.mark.parametrize(
    "name",
    [
        "https://api.test/v1?api_key={}&page=2",
        "token={}",
        "token=a/{}",
        "api.test_{}0123456789abcdef0123",
        "api.test:AIzaSyD-{}_MnMX-a7eZSW0jkFM-x",
        "vendor token:{}",
        "vendor-{}0123456789abcdefXYZ",
    ],
)
def test_a_keys_name_keeps_only_a_digest_of_a_secret(name):
    """Two secrets still give two keys, and the name that the log shows is the key's own."""
    first, second = (storable(name.format(secret)) for secret in ("hunter22", "hunter33"))
    assert ("hunter" in first, first == second) == (False, False)
    assert storable(printable(first)) == first


@pytest.mark.parametrize(
    "name", ["tenant:1", "key:2", "Shop/eu", "d111111abcdef8x7y6z5w4.cdn.test"]
)
def test_other_names_of_keys_stay(name):
    assert storable(name) == name
