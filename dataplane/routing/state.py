"""What a worker serves at this moment."""

import asyncio
from dataclasses import dataclass, field

from dataplane.routing.config import Config


@dataclass(slots=True, eq=False)
class ServingState:
    # None until the control plane has sent the first config.
    config: Config | None = None
    draining: bool = False
    # Set when a caller's rights or tools may have changed, so that open calls and streams are checked again.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
