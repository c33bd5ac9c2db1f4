"""Random policies, and a slow, plain reading of them to compare the gateway with."""

from fnmatch import fnmatchcase

from hypothesis import strategies as st

# Each tool, and whether it is destructive.
TOOLS = {
    "bank__read_balance": False,
    "bank__refund": True,
    "bank__Wipe_all": True,
    "docs__read_page": False,
    "docs__wipe_page": True,
}
GROUPS = {"ada": ("ops", "support"), "bob": ("support",), "cyd": ()}
ARGUMENTS = [{"amount": 5}, {"amount": 500}, {}]
# What each condition means, given the caller's name, the tool's and the arguments. Raising is failing.
CONDITIONS = {
    "": lambda who, name, args: True,
    "tool.destructive": lambda who, name, args: TOOLS[name],
    "'ops' in caller.groups": lambda who, name, args: "ops" in GROUPS.get(who, ()),
    "caller.name == 'bob' || tool.backend == 'docs'": lambda who, name, args: who == "bob" or name[0] == "d",
    "caller.claims.absent == 1": lambda who, name, args: 1 / 0,
    "tool.name.endsWith('e')": lambda who, name, args: name.endswith("e"),
    "tool.name": lambda who, name, args: 1 / 0,
    "args.amount <= 100": lambda who, name, args: args["amount"] <= 100,
    "has(args.amount) && caller.name == 'ada'": lambda who, name, args: "amount" in args and who == "ada",
}
SUBJECTS = ["anonymous", "authenticated", "identity:ada", "identity:cyd", "group:ops", "group:support"]
PATTERNS = ["*", "bank__*", "docs__*", "*__read_*", "*__wipe_*", "bank__re*", "bank__refund", "*_page"]

_POLICY = st.fixed_dictionaries(
    {
        "subjects": st.lists(st.sampled_from(SUBJECTS), min_size=1, max_size=2, unique=True),
        "allow": st.lists(st.sampled_from(PATTERNS), max_size=2),
        "deny": st.just([]) | st.lists(st.sampled_from(PATTERNS), max_size=1),
        "when": st.just("") | st.sampled_from(list(CONDITIONS)),
    }
).filter(lambda policy: policy["allow"] or policy["deny"])
POLICIES = st.lists(_POLICY, min_size=1, max_size=5).map(
    lambda policies: [{"name": f"p{number}"} | policy for number, policy in enumerate(policies)]
)


def expected(policies, who, name, arguments):
    """Whether the tool is visible, and whether the call is allowed. `who` is empty for anonymous."""
    own = {f"identity:{who}", "authenticated", *(f"group:{g}" for g in GROUPS[who])} if who else {"anonymous"}
    shown = hidden = allowed = denied = False
    for policy in policies:
        try:
            outcome = CONDITIONS[policy["when"]](who, name, arguments)
        except (KeyError, ZeroDivisionError):
            outcome = None
        on_args = "args" in policy["when"]
        if {"anonymous", *own} & {*policy["subjects"]} and any(fnmatchcase(name, p) for p in policy["allow"]):
            shown |= on_args or outcome is True
            allowed |= outcome is True
        if own & {*policy["subjects"]} and any(fnmatchcase(name.lower(), p) for p in policy["deny"]):
            hidden |= not on_args and outcome is not False
            denied |= outcome is not False
    return shown and not hidden, allowed and not denied
