import os
import pickle

import pytest

from serve_app.config import parse_config
from serve_app.errors import SetupError
from serve_app.keys import ApiKeys, UnauthorizedError, exposure_warning

FIPS_180_ABC = "ba7816bf8f01"


def config(**settings):
    return parse_config({"models": [{"source": "unused"}], **settings})


def valid(keys, *candidates):
    def passes(key):
        try:
            return keys.identify([key]) is not None
        except UnauthorizedError:
            return False

    return [*filter(passes, candidates)]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys.txt").write_text("abc\n")
    return tmp_path / "keys.txt"


def test_a_fingerprint_is_the_start_of_the_keys_sha256(file):
    assert ApiKeys(config(api_keys_file=str(file))).identify(["abc"]).fingerprint == FIPS_180_ABC
    assert ApiKeys(config()).identify(["abc"]).fingerprint == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(file, encoding, monkeypatch, caplog):
    file.write_bytes(" one \r\n\r\n# old\r\nt#o  # for Zoë\r\nmy secret\r\nend".encode(encoding))
    monkeypatch.setenv("HOME", str(file.parent))
    keys = ApiKeys(config(api_keys_file="~/keys.txt"))
    others = ("", " ", "on", "ONE", "old", "# old", "t", "my", "my secret", "\ud800")
    assert valid(keys, "one", "t#o", "end", *others) == ["one", "t#o", "end"]
    assert "line 5" in caplog.text and "secret" not in caplog.text


def test_the_environments_keys_join_the_files(file, monkeypatch):
    monkeypatch.setenv("TOKENRAY_API_KEYS", " one, two,\nthree,")
    assert len(valid(ApiKeys(config()), "one", "two", "three", "", "abc")) == 3
    keys = ApiKeys(config(api_keys_file=str(file)))
    assert valid(keys, "one", "abc") == ["one", "abc"]
    file.unlink()
    assert valid(keys, "one", "abc") == ["one"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text(""),
        lambda file: file.write_text("# abc\n \n"),
        lambda file: file.write_bytes(b"\xff\x00"),
        lambda file: (file.unlink(), os.mkfifo(file)),
    ],
    ids=["missing", "empty", "comments", "binary", "pipe"],
)
def test_a_damaged_file_stops_a_start_and_shuts_a_running_server(file, damage):
    settings = config(api_keys_file=str(file))
    keys = ApiKeys(settings)
    damage(file)
    assert valid(keys, "abc", "") == []
    with pytest.raises(SetupError, match=r"^[^\n]*api_keys_file '.*keys.txt'[^\n]*$"):
        ApiKeys(settings)
    file.unlink(missing_ok=True)
    file.write_text("abc\n")
    assert valid(keys, "abc", "") == ["abc"]


def test_a_setting_that_was_left_blank_does_not_open_the_server(monkeypatch):
    for blank in (None, "", " "):
        with pytest.raises(SetupError, match="api_keys_file"):
            config(api_keys_file=blank)
    monkeypatch.setenv("TOKENRAY_API_KEYS", "")
    with pytest.raises(SetupError, match="TOKENRAY_API_KEYS is empty"):
        ApiKeys(config())


def test_a_node_without_the_variable_does_not_start(monkeypatch):
    monkeypatch.setenv("TOKENRAY_API_KEYS", "secret")
    sent = pickle.dumps(config().model_copy())
    monkeypatch.delenv("TOKENRAY_API_KEYS")
    assert b"secret" not in sent
    with pytest.raises(SetupError, match="every node"):
        ApiKeys(pickle.loads(sent))


def test_the_warning_is_for_other_addresses_than_loopback_with_no_keys(file):
    for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        assert exposure_warning(host, config()) is None
    for host in ("0.0.0.0", "::", "10.0.0.5", "example.com", ""):
        assert "no API keys" in exposure_warning(host, config())
        assert exposure_warning(host, config(api_keys_file=str(file))) is None


def test_only_a_marked_key_is_an_admin_and_only_while_it_is_marked(file):
    file.write_text("abc admin # the operator\nadmin\nxyz administrator\n")
    keys = ApiKeys(config(api_keys_file=str(file)))
    assert valid(keys, "abc", "admin", "xyz", "abc admin") == ["abc", "admin"]
    assert [keys.identify([key]).admin for key in ("abc", "admin")] == [True, False]
    file.write_text("abc\n")
    assert not keys.identify(["abc"]).admin


def read(file, text):
    file.write_text(text)
    return ApiKeys(config(api_keys_file=str(file)))


@pytest.mark.parametrize(
    "line",
    [
        "abc name=team-a rpm=60 tpm=90000 models=a,org/b:q4 admin",
        'abc\tadmin  models = a, org/b:q4 TPM=90000 rpm=60 name="team-a" # rpm=1',
        "abc rpm=60 tpm=99999 models=a,org/b:q4,c\nabc name=team-a admin\n"
        "abc rpm=61 tpm=90000 models=a,org/b:q4,d",
    ],
)
def test_a_key_has_the_settings_of_its_lines(file, line):
    key = read(file, line).identify(["abc"])
    assert (key.name, key.rpm, key.tpm, key.admin) == ("team-a", 60, 90000, True)
    assert key.models == {"a", "org/b:q4"}


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"secret rpm={value}"
            for value in ("", "0", "-1", "1.5", "6o", "1,000", "²", "9" * 5000)
        ),
        *(f"secret models={value}" for value in ("", "a,", "a b", "a, rpm=5")),
        *(f"secret {rest}" for rest in ("rpm=1 rpm=2", "rmp=1", "admin=false", "name= rpm=5")),
        *("secret name='a", "secret name=\x1b[2J", "name=a secret", "rpm=5", "admin name=a"),
    ],
    ids=lambda line: line[:30],
)
def test_a_malformed_line_is_named_and_grants_nothing(file, line, caplog):
    keys = read(file, f"good\n\n{line}\n")
    assert valid(keys, "good", *line.split(), line) == ["good"]
    assert "line 3 of" in caplog.text and "secret" not in caplog.text
    with pytest.raises(SetupError, match="holds no key; line 1 of"):
        read(file, line)


def test_limits_are_not_lost_to_another_mention_of_the_key_or_to_a_wrapped_line(file, monkeypatch):
    monkeypatch.setenv("TOKENRAY_API_KEYS", "one,two")
    keys = read(file, "one rpm=5\ntwo rpm=x\nthree\nthree tpm=\nfour name=a\n  rpm=5\nb64==")
    assert valid(keys, "one", "two", "three", "four", "rpm=5", "b64==") == ["one", "b64=="]
    assert keys.identify(["one"]).rpm == 5
