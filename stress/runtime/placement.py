"""Count the nodes that each provider took.

Older releases do not say, and nor does an .ort model. There, a profile of the first call does.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from stress.runtime.releases import LISTS_NODES, RELEASE


class Placement:
    def __init__(self, options: Any, may_profile: bool, is_ort_model: bool) -> None:
        """Make this before the session, with the options that it will have."""
        self.is_listed = RELEASE >= LISTS_NODES and not is_ort_model
        self.profiled: dict[str, int] = {}
        self.scratch = None
        if self.is_listed:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        elif may_profile:
            self.scratch = tempfile.TemporaryDirectory(prefix="modelstress-")
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(self.scratch.name, "profile"))

    def after_call(self, session: Any) -> None:
        if self.scratch:
            with self.scratch:
                events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
            nodes = {event["name"]: event.get("args", {}).get("provider") for event in events}
            self.scratch, self.profiled = None, dict(Counter(filter(None, nodes.values())))

    def nodes_by_provider(self, session: Any) -> dict[str, int]:
        if not self.is_listed:
            return self.profiled
        nodes: Counter[str] = Counter()
        for part in session.get_provider_graph_assignment_info():
            nodes[part.ep_name] += len(part.get_nodes())
        return dict(nodes)
