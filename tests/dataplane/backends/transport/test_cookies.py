from multidict import CIMultiDict

from dataplane.backends.transport.cookies import CookieJar


def jar_after(*lines):
    jar = CookieJar()
    jar.take(CIMultiDict(("Set-Cookie", line) for line in lines))
    return jar


def test_a_cookie_is_replaced_and_deleted_by_its_name():
    lines = ["a=1; Path=/", "b=x/+=; Secure; Partitioned", "c=3", "a=2", "c=; Max-Age=0"]
    assert jar_after(*lines).header == "b=x/+=; a=2"


def test_a_cookie_that_cannot_be_sent_or_is_too_large_is_passed_over():
    assert jar_after("a=1", "b=\udce9", "c=" + "x" * 5000, "nameless").header == "a=1"


def test_a_cookie_of_the_credential_stays_and_wins():
    assert jar_after("node=1", "key=theirs").added_to({"cookie": "key=ours"}) == {
        "Cookie": "node=1; key=ours"
    }
