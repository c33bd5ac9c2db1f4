"""The demo's REST service, as shop.yaml describes it. It keeps its data in memory, and demands a token."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

Record = dict[str, Any]

PREFIXES = {"products": "prd", "customers": "cus", "orders": "ord"}
# What each action needs an order's status to be, and what it makes it.
ACTIONS = {
    "shipment": ("paid", "shipped"),
    "refund": ("delivered", "refunded"),
    "cancel": ("paid", "cancelled"),
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Shop:
    def __init__(self) -> None:
        self._tables: dict[str, dict[str, Record]] = {table: {} for table in PREFIXES}
        for name, category, price, stock in (
            ("Sencha, 100 g", "tea", 1150, 42),
            ("Assam breakfast, 250 g", "tea", 890, 120),
            ("Jasmine pearls, 50 g", "tea", 1475, 3),
            ("Cast iron teapot", "teaware", 5400, 8),
            ("Gooseneck kettle", "teaware", 7900, 5),
        ):
            self._add("products", {"name": name, "category": category, "priceCents": price, "stock": stock})
        for name in ("Corner Cafe", "Harbour Hotel"):
            self._add("customers", {"name": name, "email": f"{name.split()[0].lower()}@example.com"})
        for customer, product, quantity, status in (
            (1, 4, 1, "delivered"),
            (2, 2, 12, "paid"),
            (2, 1, 4, "delivered"),
        ):
            order = {
                "customerId": f"cus_100{customer}",
                "productId": f"prd_100{product}",
                "quantity": quantity,
            }
            self._place(order)["status"] = status

    def answer(self, method: str, path: list[str], query: dict[str, str], body: Record) -> Any:
        match method, path:
            case "GET", [table] if table in PREFIXES:
                rows = self._tables[table].values()
                return {table: [row for row in rows if all(_matches(row, *each) for each in query.items())]}
            case "GET", [table, key] if table in PREFIXES:
                return self._get(table, key)
            case "POST", ["orders"]:
                return self._place(body)
            case "POST", [table] if table in PREFIXES:
                return self._add(table, body)
            case "PATCH", ["products" | "customers" as table, key]:
                self._get(table, key).update(body | {"id": key})
                return self._get(table, key)
            case "DELETE", ["customers", key]:
                return self._tables["customers"].pop(self._get("customers", key)["id"])
            case "POST", ["orders", key, action] if action in ACTIONS:
                order, (before, after) = self._get("orders", key), ACTIONS[action]
                if order["status"] != before:
                    raise Refusal(
                        409, f"Only a {before} order can be {after}; this one is {order['status']}."
                    )
                order.update({"status": after, action: body})
                return order
            case "GET", ["reports", "sales"]:
                sold = [
                    row
                    for row in self._tables["orders"].values()
                    if row["status"] not in ("refunded", "cancelled")
                ]
                return {"orders": len(sold), "revenueCents": sum(row["totalCents"] for row in sold)}
        raise Refusal(404, "There is no such operation.")

    def _get(self, table: str, key: str) -> Record:
        if key not in self._tables[table]:
            raise Refusal(404, f"There is no {table.removesuffix('s')} {key}.")
        return self._tables[table][key]

    def _add(self, table: str, fields: Record) -> Record:
        rows = self._tables[table]
        key = f"{PREFIXES[table]}_{max((int(key[4:]) for key in rows), default=1000) + 1}"
        rows[key] = {"id": key} | fields | {"id": key}
        return rows[key]

    def _place(self, order: Record) -> Record:
        self._get("customers", order["customerId"])
        product = self._get("products", order["productId"])
        if product["stock"] < order["quantity"]:
            raise Refusal(409, f"Only {product['stock']} of {product['name']} are in stock.")
        product["stock"] -= order["quantity"]
        return self._add(
            "orders", order | {"status": "paid", "totalCents": product["priceCents"] * order["quantity"]}
        )


def _matches(row: Record, parameter: str, value: str) -> bool:
    return value.lower() in row["name"].lower() if parameter == "name" else str(row.get(parameter)) == value


@contextlib.contextmanager
def serve(token: str) -> Iterator[str]:
    shop, one_at_a_time = Shop(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                if self.headers.get("Authorization") != f"Bearer {token}":
                    raise Refusal(401, "The shop needs its token.")
                with one_at_a_time:
                    found = shop.answer(
                        self.command,
                        url.path.split("/")[1:],
                        dict(parse_qsl(url.query)),
                        json.loads(body or "{}"),
                    )
                    status, reply = 200, json.dumps(found).encode()
            except Refusal as refusal:
                status, reply = refusal.status, json.dumps({"error": str(refusal)}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_PATCH = do_DELETE = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
