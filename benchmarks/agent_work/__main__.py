"""The turns and tokens of five tasks on a real Gitea, done in three ways.

    micromamba create --prefix /tmp/gitea --channel conda-forge gitea
    python -m benchmarks.agent_work /tmp/gitea/bin/gitea

No model takes part: each way takes the steps that a model without mistakes would take.
"""

import argparse

from benchmarks.agent_work.agent import Agent
from benchmarks.agent_work.gitea import fill, gitea
from benchmarks.agent_work.tasks import HERE, TASKS
from tests.support.gateway import Gateway
from toolway_cli.evaluate.tokens import counter

LISTED, SINGLE, SCRIPT = WAYS = "Every tool listed", "Search and single calls", "Search and a script"


def attempt(gateway, count, task, way):
    agent = Agent(gateway, count, listed=way == LISTED)
    agent.find(task.phrases, task.tools, task.read)
    if way == SCRIPT:
        agent.turn(("run_code", {"code": f"here = {HERE!r}{task.script}"}))
    else:
        task.by_calls(agent)
    agent.turn()
    return agent.turns, agent.context, agent.sent


def row(title, figures):
    print(
        f"| {title} | " + " | ".join(" / ".join(f"{n:,}" for n in one) for one in figures) + " |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("gitea")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    count = counter(options.tokenizer)
    with gitea(options.gitea) as api:
        labels = fill(api)
        backend = {
            "name": "gitea",
            "openapi": str(api.base_url.join("/swagger.v1.json")),
            "urls": [str(api.base_url)],
            "headers": {"Authorization": {"env": "GITEA_AUTHORIZATION"}},
        }
        with Gateway(
            {"backends": [backend]}, {"GITEA_AUTHORIZATION": api.headers["Authorization"]}
        ) as gateway:
            print("Each cell: turns / tokens in the context at the end / tokens sent over all turns")
            print(f"| Task | {' | '.join(WAYS)} |")
            table = []
            for task in TASKS:
                table.append([])
                for way in WAYS:
                    table[-1].append(attempt(gateway, count, task, way))
                    task.check(api, labels)
                row(task.title, table[-1])
    totals = [[sum(column) for column in zip(*way, strict=True)] for way in zip(*table, strict=True)]
    row("All five", totals)
    (_, context, sent), _, (_, script_context, script_sent) = totals
    savings = context / script_context, sent / script_sent
    print("A script takes {:.0f} times less context, and {:.0f} times fewer tokens in all.".format(*savings))


if __name__ == "__main__":
    main()
