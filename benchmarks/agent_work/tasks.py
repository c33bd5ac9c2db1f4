"""Five tasks, each as single calls and as a script. A check asks Gitea itself, and undoes what it must."""

import base64
import itertools
import json
from collections import Counter

from benchmarks.agent_work.gitea import FAILURE, OWNER, REPO

HERE = {"owner": OWNER, "repo": REPO}
PATH = f"/repos/{OWNER}/{REPO}"


def _numbers(labels, wanted):
    return [number for number, label in labels.items() if label == wanted]


class CountIssues:
    title = "Count 500 issues by label, and comment the counts"
    phrases = ("gitea list repository issues", "gitea add comment to issue")
    tools, read = ("issueListIssues", "issueCreateComment"), ("issueListIssues",)
    script = """
import json
counts, page = {}, 1
while issues := (await call_tool("gitea__issueListIssues", here | {"page": page, "limit": 50}))["result"]:
    for issue in issues:
        for label in issue["labels"]:
            counts[label["name"]] = counts.get(label["name"], 0) + 1
    page += 1
await call_tool("gitea__issueCreateComment", here | {"index": 1, "body": {"body": json.dumps(counts)}})
counts
"""

    def by_calls(self, agent):
        counts = Counter()
        for page in itertools.count(1):
            [names] = agent.call(
                "issueListIssues", HERE | {"page": page, "limit": 50}, select="[].labels[].name"
            )
            if not names:
                break
            counts.update(names)
        agent.call("issueCreateComment", HERE | {"index": 1, "body": {"body": json.dumps(counts)}})

    def check(self, api, labels):
        [comment] = api.get(f"{PATH}/issues/1/comments").json()
        assert json.loads(comment["body"]) == Counter(labels.values())
        api.delete(f"{PATH}/issues/comments/{comment['id']}")


class ReportFailure:
    title = "Find the error in a log of 1 MB, and open an issue"
    phrases = ("gitea get raw file from repository", "gitea create issue")
    tools, read = ("repoGetRawFile", "issueCreateIssue"), ()
    script = """
log = await call_tool("gitea__repoGetRawFile", here | {"filepath": "build.log"})
error = [line for line in log.splitlines() if "ERROR" in line][0]
await call_tool("gitea__issueCreateIssue", here | {"body": {"title": error}})
error
"""

    def by_calls(self, agent):
        lines = agent.lines("repoGetRawFile", HERE | {"filepath": "build.log"})
        agent.call(
            "issueCreateIssue", HERE | {"body": {"title": next(line for line in lines if "ERROR" in line)}}
        )

    def check(self, api, labels):
        [newest] = api.get(f"{PATH}/issues", params={"limit": 1}).json()
        assert newest["title"] == FAILURE
        api.delete(f"{PATH}/issues/{newest['number']}")


class CloseStale:
    title = "Comment on each stale issue, and close it"
    phrases = ("gitea list repository issues", "gitea add comment to issue", "gitea edit issue")
    tools, read = ("issueListIssues", "issueCreateComment", "issueEditIssue"), ("issueListIssues",)
    script = """
stale = (await call_tool("gitea__issueListIssues", here | {"labels": "stale", "limit": 50}))["result"]
for issue in stale:
    one = here | {"index": issue["number"]}
    await call_tool("gitea__issueCreateComment", one | {"body": {"body": "Closed as stale."}})
    await call_tool("gitea__issueEditIssue", one | {"body": {"state": "closed"}})
len(stale)
"""

    def by_calls(self, agent):
        [stale] = agent.call("issueListIssues", HERE | {"labels": "stale", "limit": 50}, select="[].number")
        agent.call(
            "issueCreateComment", *(HERE | {"index": n, "body": {"body": "Closed as stale."}} for n in stale)
        )
        agent.call("issueEditIssue", *(HERE | {"index": n, "body": {"state": "closed"}} for n in stale))

    def check(self, api, labels):
        closed = api.get(f"{PATH}/issues", params={"state": "closed", "limit": 50}).json()
        assert sorted(issue["number"] for issue in closed) == _numbers(labels, "stale")
        for issue in closed:
            [comment] = api.get(f"{PATH}/issues/{issue['number']}/comments").json()
            api.delete(f"{PATH}/issues/comments/{comment['id']}")
            api.patch(f"{PATH}/issues/{issue['number']}", json={"state": "open"})


class PlanMilestone:
    title = "Put the security issues in a new milestone"
    phrases = ("gitea create milestone", "gitea list repository issues", "gitea edit issue")
    tools = ("issueCreateMilestone", "issueListIssues", "issueEditIssue")
    read = ("issueCreateMilestone", "issueListIssues")
    script = """
milestone = await call_tool("gitea__issueCreateMilestone", here | {"body": {"title": "Audit"}})
issues = (await call_tool("gitea__issueListIssues", here | {"labels": "security", "limit": 50}))["result"]
for issue in issues:
    change = {"index": issue["number"], "body": {"milestone": milestone["id"]}}
    await call_tool("gitea__issueEditIssue", here | change)
len(issues)
"""

    def by_calls(self, agent):
        [milestone] = agent.call("issueCreateMilestone", HERE | {"body": {"title": "Audit"}})
        [numbers] = agent.call(
            "issueListIssues", HERE | {"labels": "security", "limit": 50}, select="[].number"
        )
        agent.call(
            "issueEditIssue", *(HERE | {"index": n, "body": {"milestone": milestone}} for n in numbers)
        )

    def check(self, api, labels):
        planned = api.get(f"{PATH}/issues", params={"milestones": "Audit", "limit": 50}).json()
        assert sorted(issue["number"] for issue in planned) == _numbers(labels, "security")
        api.delete(f"{PATH}/milestones/Audit")


class Release:
    title = "Create a repository, commit a file and cut a release"
    phrases = ("gitea create repository", "gitea create file in repository", "gitea create release")
    tools, read = ("createCurrentUserRepo", "repoCreateFile", "repoCreateRelease"), ()
    script = """
import base64
await call_tool("gitea__createCurrentUserRepo", {"body": {"name": "docs", "auto_init": True}})
docs = here | {"repo": "docs"}
content = base64.b64encode(b"1.0").decode()
await call_tool("gitea__repoCreateFile", docs | {"filepath": "VERSION", "body": {"content": content}})
(await call_tool("gitea__repoCreateRelease", docs | {"body": {"tag_name": "v1.0"}}))["id"]
"""

    def by_calls(self, agent):
        docs, file = HERE | {"repo": "docs"}, {"content": base64.b64encode(b"1.0").decode()}
        agent.call("createCurrentUserRepo", {"body": {"name": "docs", "auto_init": True}})
        agent.call("repoCreateFile", docs | {"filepath": "VERSION", "body": file}, select="commit.sha")
        agent.call("repoCreateRelease", docs | {"body": {"tag_name": "v1.0"}})

    def check(self, api, labels):
        [release] = api.get(f"/repos/{OWNER}/docs/releases").json()
        assert api.get(f"/repos/{OWNER}/docs/raw/VERSION", params={"ref": release["tag_name"]}).text == "1.0"
        api.delete(f"/repos/{OWNER}/docs")


TASKS = (CountIssues(), ReportFailure(), CloseStale(), PlanMilestone(), Release())
