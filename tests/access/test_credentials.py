"""Files of keys and certificates that cannot be used."""

import os

import pytest
import trustme

from proxy.config import ConfigError, Settings
from proxy.config.credentials import digest, load_credentials


def load_key_file(path):
    return load_credentials(Settings(access={"keys": [{"file": str(path)}]}))


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_as_editors_and_shells_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# Two\r\nfirst \r\n\r\nsecond".encode(encoding))
    assert set(load_key_file(tmp_path / "keys").clients) == {digest("first"), digest("second")}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "holds no key"),
        (b"# SECRET\n", "holds no key"),
        (b"alice SECRET\n", "one key on each line"),
        (b"SECRET\xff", "is not text"),
        (b"SECRET\n" * 200_000, "is larger than"),
        (None, "not a regular file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_key_file_is_refused_and_not_quoted(tmp_path, content, problem):
    path = tmp_path / "keys"
    os.mkfifo(path) if content is None else path.write_bytes(content)
    with pytest.raises(ConfigError, match=problem) as caught:
        load_key_file(path)
    assert "SECRET" not in str(caught.value)


def test_a_revoked_client_does_not_keep_lifeline_from_starting_for_the_others(tmp_path):
    credentials = load_credentials(Settings(access={"keys": ["kept", {"file": str(tmp_path / "gone")}]}))
    assert set(credentials.clients) == {digest("kept")}
    assert "access.keys[1].file" in credentials.warnings[0]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ([{"env": "SECRET_THAT_IS_UNSET"}], "that variable holds no key"),
        (["SECRET", {"name": "other", "key": "SECRET"}], "key-0 has the same key"),
        ([{"name": "a", "key": "SECRET1"}, {"name": "a", "key": "SECRET2"}], "a is listed twice"),
    ],
)
def test_keys_that_would_open_the_api_or_be_ambiguous_are_refused(keys, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        load_credentials(Settings(access={"keys": keys}))
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"cert": "cert", "key": "other-key"}, "tls.cert: expected a certificate and the key that belongs"),
        ({"cert": "cert", "key": "missing"}, "tls.key: cannot read"),
        ({"cert": "cert", "key": "key", "ca": "key"}, "tls.ca: expected certificates"),
    ],
)
def test_a_bad_certificate_names_its_setting(tmp_path, files, problem):
    own, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    for name, pem in {
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "other-key": other.private_key_pem,
    }.items():
        pem.write_to_path(tmp_path / name)
    with pytest.raises(ConfigError, match=problem):
        load_credentials(Settings(tls={name: str(tmp_path / file) for name, file in files.items()}))


@pytest.mark.parametrize("name", [" ", "a\nb", "a\x1b[0m", "a" * 201])
def test_a_keys_name_is_one_short_line(name):
    with pytest.raises(ValueError, match="one line of up to 200 printable characters"):
        Settings(access={"keys": [{"name": name, "key": "SECRET"}]})


def test_an_origin_is_spelt_as_browsers_send_it():
    given = ["HTTPS://App.example:443/", "http://app.example:80", "http://app.example:443"]
    sent = ["https://app.example", "http://app.example", "http://app.example:443"]
    assert Settings(access={"cors_origins": given}).access.cors_origins == sent


def test_a_keys_name_may_be_in_any_script():
    names = ["alice@example.com", "José", "علی\u200cرضا"]
    keys = [{"name": f" {name}", "key": f"key-{len(name)}"} for name in names]
    assert [
        client.name for client in load_credentials(Settings(access={"keys": keys})).clients.values()
    ] == names
