"""CPU time of one AWS signature, beside botocore's: python -m benchmarks.signing"""

import time
import timeit
from functools import partial

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from dataplane.credentials.sigv4 import Signer

URL = "https://api.example.com/v1/orders/1002?expand=lines&limit=20"
HEADERS = {"content-type": "application/json"}


def main() -> None:
    ours = Signer("AKID", "secret", "execute-api", "eu-west-1", time.time)
    theirs = SigV4Auth(Credentials("AKID", "secret"), "execute-api", "eu-west-1")

    def with_botocore(body: bytes) -> None:
        theirs.add_auth(AWSRequest("POST", URL, HEADERS, body))

    for size, runs in ((200, 1000), (1 << 20, 20)):
        for name, sign in (
            ("toolway", partial(ours.sign, "POST", URL, HEADERS)),
            ("botocore", with_botocore),
        ):
            rounds = timeit.repeat(partial(sign, bytes(size)), timer=time.process_time, number=runs)
            print(f"{size:>8} bytes  {name:<9}{min(rounds) / runs * 1e6:8.0f} µs")


if __name__ == "__main__":
    main()
