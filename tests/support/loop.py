"""The event loop of async tests."""

import uvloop


class Loop(uvloop.Loop):
    """gRPC has one completion queue for a process, and each test has a loop of its own.

    A call that one test cancels may complete during the next, which cannot hand it to a closed loop.
    """

    def call_exception_handler(self, context):
        is_from_grpc = "PollerCompletionQueue" in context.get("message", "")
        if not (is_from_grpc and str(context.get("exception")) == "Event loop is closed"):
            super().call_exception_handler(context)
