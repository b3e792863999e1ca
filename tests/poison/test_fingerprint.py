from proxy.apis.fingerprint import fingerprint
from proxy.apis.http import Request


def of(body, target=b"/v1/chat/completions", headers=b""):
    return fingerprint(Request("POST", target, headers, body))


def form(boundary, audio, *more):
    parts = [b'name="file"\r\n\r\n' + audio, *more]
    return b"".join(
        b"--%s\r\nContent-Disposition: form-data; %s\r\n" % (boundary, part) for part in parts
    ) + (b"--%s--\r\n" % boundary)


def test_a_retry_has_the_same_fingerprint_however_it_is_written():
    plain = of(b'{"model":"m","messages":[{"role":"user","content":"\\u00e9"}]}')
    spaced = '{ "messages": [{"content":"é","role":"user"}], "stream":true, "request_id":"x", "model":"m"}'
    assert of(spaced.encode(), b"/v1/chat/completions?try=2", b"X-Request-Id: 2\r\n") == plain
    assert of(form(b"aaa", b"sound")) == of(form(b"bbbb", b"sound", b'name="stream"\r\n\r\ntrue'))


def test_so_has_one_that_only_the_engines_lenient_parser_takes():
    text = '{"prompt": "\\ud83d", "x": [NaN, 1e999], "request_id": "%s"}'
    spellings = [(text % name).encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")]
    assert {*map(of, spellings)} == {of(b'{"x":[NaN,Infinity],"prompt":"\\uD83D"}')}
    assert of(b'{"x": NaN}') != of(b'{"x": null}')


def test_other_requests_have_other_fingerprints():
    large = b'{"prompt":"' + b"x" * 2**21
    bodies = [b"", b"[]", b"\xff", b'{"a":"bc"}', b'{"ab":"c"}', b'{"a":"bc","seed":1}', b"[" * 10**5]
    bodies += [large + b'a"}', large + b'b"}', form(b"a", b"one"), form(b"a", b"two")]
    assert len({*map(of, bodies), of(b"", b"/v1/completions")}) == len(bodies) + 1
