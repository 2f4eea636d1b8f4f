import random
import re
import string

import pytest

from zsvc.store.urls import redact, strip_queries


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ann:p@ss@host/a.mp4?X-Amz-Signature=abc%2F&X-Amz-Date=1", "https://host/a.mp4"),
        ("403, url='https://host/a.mp4?sig=abc'", "403, url='https://host/a.mp4'"),
        ("cannot read HTTP://host/a?token=abc: gone", "cannot read HTTP://host/a: gone"),
        ("https://host/0.tar?sig=abc#512/a.jpg", "https://host/0.tar#512/a.jpg"),
        ("https://host/my clip.mp4?sig=abc", "https://host/my clip.mp4"),
        ("https://host/get?id=red&api_key=abc", "https://host/get?id=red"),
        ("https://host/watch?v=dQw4w9WgXcQ", "https://host/watch?v=dQw4w9WgXcQ"),
        ("https://host/a.mp4;jsessionid=abc", "https://host/a.mp4"),
        ("https://host/a.mp4#access_token=abc", "https://host/a.mp4"),
        ("https://host/a.mp4#t=1,3", "https://host/a.mp4#t=1,3"),
        ("s3://KEY:se/cr+et@bucket/a.mp4", "s3://bucket/a.mp4"),
        ("az://box/a.mp4?sv=1&se=2027&sp=r&sig=abc", "az://box/a.mp4"),
        ("abfss://container@account.dfs.core.windows.net/a", "abfss://container@account.dfs.core.windows.net/a"),
        ("abfss://user:secret@account/a.mp4", "abfss://account/a.mp4"),
        ("s3://bucket/why? me@home.mp4", "s3://bucket/why? me@home.mp4"),
        ("http://host:80/me@2x.png", "http://host:80/me@2x.png"),
        ("/clips/who@where?.mp4", "/clips/who@where?.mp4"),
    ],
)
def test_redaction_removes_credentials_and_nothing_else(text, expected):
    assert redact(text) == expected


RESOURCES = ["get?id={}&", "get.php?asset={}&", "a.mp4?variant={}&", "{}.mp4?", "download?file=clips%2F{}.mp4&"]
SIGNATURES = [
    "X-Amz-Credential={0}&X-Amz-Date={1}&X-Amz-Signature={0}",
    "AWSAccessKeyId={0}&Expires={1}&Signature={0}",
    "GoogleAccessId={0}&X-Goog-Signature={0}",
    "Policy={0}&Key-Pair-Id={0}&Signature={0}",
    "sv={1}&st={1}&se={1}&sr=b&sp=r&sig={0}",
    "access_token={0}",
]


def make_secret(rng):
    return "".join(rng.choices(string.ascii_letters + string.digits, k=24))


@pytest.mark.parametrize("resource", RESOURCES)
def test_a_redacted_url_identifies_its_resource_whatever_the_signature(resource):
    rng = random.Random(0)
    redacted_urls = set()
    for name in ("red", "blue"):
        for signature in SIGNATURES:
            secret = make_secret(rng)
            url = f"https://user:{secret}@host/{resource.format(name)}{signature.format(secret, rng.randrange(10**10))}"
            redacted = redact(url)
            assert secret not in redacted and redact(redacted) == redacted
            assert strip_queries(redacted) == strip_queries(url)
            redacted_urls.add((name, redacted))
    assert len(redacted_urls) == len({url for _, url in redacted_urls}) == 2


def test_the_value_of_an_unknown_parameter_is_never_kept():
    rng = random.Random(0)
    for _ in range(300):
        secret = "Q" + make_secret(rng)[: rng.randint(3, 24)]
        key = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))
        parameter = rng.choice([f"{key}={secret}", secret, f"file=https%3A%2F%2Fcdn%2Fa.mp4%3Fsig%3D{secret}"])
        text = f"cannot read 'https://host/{rng.choice(RESOURCES).format('red')}{parameter}': not found"
        assert re.fullmatch(r"cannot read 'https://host/[^Q]*': not found", redact(text))
