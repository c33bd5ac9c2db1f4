"""The event streams that clients hold open on this worker."""

from collections.abc import Callable

from dataplane.http.asgi import unavailable
from dataplane.routing.state import ServingState
from dataplane.routing.view import View
from dataplane.sessions.feed import Feed, Stream

# An open stream takes about 20 KB. Past this another gets 503.
MAX_STREAMS = 50_000


class Streams:
    """`fingerprints` gives a number for each of a view's lists, which changes when the list does."""

    def __init__(self, state: ServingState, fingerprints: Callable[[View], tuple[int, ...]]) -> None:
        self._state, self._fingerprints = state, fingerprints
        # The feeds that have an open stream.
        self.feeds: set[Feed] = set()

    def check_room(self) -> None:
        if len(self.feeds) >= MAX_STREAMS:
            raise unavailable("This worker holds too many streams")

    def show(self, feed: Feed, view: View, *, missed_changes: bool = False) -> None:
        """Give a feed a newer view, so that it tells its client which lists have changed."""
        feed.look(view, self._fingerprints(view), missed_changes=missed_changes)

    async def serve(self, feed: Feed, stream: Stream) -> None:
        """Write the feed's events to the stream until either side ends it."""
        self.feeds.add(feed)
        if feed.view.config is not self._state.config:
            self._state.changed.set()
        try:
            await stream.run()
        finally:
            if feed.stream is stream:
                self.feeds.discard(feed)
                feed.rest()

    def end_all(self) -> None:
        for feed in self.feeds:
            if feed.stream:
                feed.stream.end()
