"""The pages that a user sees while connecting an account. They hold no script and load nothing."""

from html import escape

Response = tuple[int, list[tuple[bytes, bytes]], bytes]

_HEADERS = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'",
    ),
]
_STYLE = (
    ":root{color-scheme:light dark}body{font:16px/1.5 system-ui,sans-serif;max-width:34rem;margin:12vh auto;"
    "padding:0 1rem;overflow-wrap:anywhere}#code{font:600 2rem ui-monospace,monospace;user-select:all}"
    "input{width:100%;box-sizing:border-box;font:inherit;padding:.5rem}.button{display:inline-block;font:inherit;"
    "padding:.5rem 1.25rem;border:0;border-radius:6px;background:#1f5fd0;color:#fff;text-decoration:none}"
)


def _page(status: int, title: str, body: str) -> Response:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
    title = escape(title)
    text = f'<!doctype html><html lang="en">{head}<title>{title}</title><main><h1>{title}</h1>{body}</main>'
    return status, list(_HEADERS), text.encode()


def _warning(backend: str, subject: str) -> str:
    return (
        f"<p>This lets <strong>{escape(subject)}</strong> use your {escape(backend)} account through "
        "toolway. If that is not you, or someone else sent you here, close this page.</p>"
    )


def sign_in(backend: str, subject: str, url: str) -> Response:
    link = f'<p><a class="button" id="continue" href="{escape(url)}">Continue to sign in</a></p>'
    return _page(200, f"Connect {backend}", _warning(backend, subject) + link)


def ask_for_secret(backend: str, subject: str, instructions: str, problem: str = "") -> Response:
    alert = f'<p role="alert"><strong>{escape(problem)}</strong></p>' if problem else ""
    form = (
        f'<p>{escape(instructions)}</p>{alert}<form method="post"><label>Your secret for {escape(backend)}'
        '<input type="password" name="secret" autocomplete="off" required autofocus></label>'
        '<p><button class="button">Save</button></p></form>'
    )
    return _page(400 if problem else 200, f"Connect {backend}", _warning(backend, subject) + form)


def confirm(backend: str, subject: str, code: str) -> Response:
    body = (
        f'<p>To finish, give this code to your own assistant:</p><p id="code">{escape(code)}</p>'
        f"<p>Never send it to another person. It lets <strong>{escape(subject)}</strong> use your "
        f"{escape(backend)} account.</p>"
    )
    return _page(200, "One step left", body)


def failure(status: int, problem: str) -> Response:
    return _page(status, "Not connected", f"<p>{escape(problem)}</p>")
